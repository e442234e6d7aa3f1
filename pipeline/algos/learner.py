"""What the training loop asks of an algorithm."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor, nn

from pipeline.algos.settings import AlgoSettings, scheduled
from pipeline.data.arrays import Array
from pipeline.data.ledger import Entry
from pipeline.data.specs import BehaviorSpec
from pipeline.data.step import Actions, Step
from pipeline.data.table import Table
from pipeline.memory import check_fits
from pipeline.nets.players import Actor, Player
from pipeline.nets.policy import Policy, Squash
from pipeline.rewards.signal import Metrics, Surroundings
from pipeline.state import Stateful


@dataclass(frozen=True)
class Context(Surroundings):
    """What the run tells a learner that it is about to make."""

    max_steps: int
    demos: str | None
    load_player: Callable[[str], Player]  # from a run, an ONNX file or a function's name
    tick_progress: Callable[[], float] = lambda: 0.0  # the share of `max_ticks` that is used


class Learner(Stateful):
    """Each tick the loop calls `observe`, `learn` and `act`, for the agents that learn."""

    saved: ClassVar[tuple[str, ...]] = ("policy", "actor", "table", "rng", "steps")

    table: Table
    has_jobs = False  # whether its updates give work to `threads.run`

    def __init__(self, settings: AlgoSettings, context: Context, squash: Squash = "clip") -> None:
        self.device, self.max_steps = context.device, context.max_steps
        self._tick_progress = context.tick_progress
        self._rate = (settings.learning_rate_schedule, settings.learning_rate)
        self.rng = np.random.default_rng(context.seed)
        self.policy = Policy(context.spec, settings.network, squash).to(self.device)
        self.actor = Actor(self.policy, self.new_seed(), settings.network.deterministic)
        self.steps = 0

    def new_seed(self) -> int:
        return int(self.rng.integers(2**63))

    @property
    def finished(self) -> bool:
        return self.steps >= self.max_steps or self._tick_progress() >= 1

    @property
    def progress(self) -> float:
        return min(max(self.steps / self.max_steps, self._tick_progress()), 1.0)

    @property
    def learning_rate(self) -> float:
        return scheduled(*self._rate, 1e-10, self.progress)

    def networks(self) -> dict[str, nn.Module]:
        """What `init_from` may fill."""
        return {"policy": self.policy}

    def observe(self, step: Step, entry: Entry) -> int:
        """Store these reports. Returns how many transitions they complete."""
        self.table.add(step, entry)
        completed = int(np.count_nonzero(entry.age))
        self.steps += completed
        return completed

    def learn(self) -> dict[str, float]:
        """Update if it is time to, and return the metrics of that."""
        raise NotImplementedError

    def act(self, step: Step, age: Array) -> Actions:
        """Decide for agents whose reports were just observed, and store what they do."""
        decision = self.actor.decide(step, age)
        self.table.decide(step.slot, decision.actions, memory=decision.memory)
        return decision.actions

    def results(self) -> dict[str, float]:
        """Figures for the run's summary."""
        return {}

    def demonstrated(self, arena: Array) -> Array | None:
        """Which of these arenas a teacher plays, if any. Their rewards are reported apart."""
        return None


def check_fits_in_memory(spec: BehaviorSpec, rows: int, **extra: int) -> None:
    size = rows * Table.row_bytes(spec, **extra)
    check_fits(size, f"buffer_size: a buffer of {rows:,} rows", "Make it smaller.")


class Averages:
    """Metrics over an update's minibatches. They are read back from the device once."""

    def __init__(self) -> None:
        self._values: dict[str, list[float | Tensor]] = defaultdict(list)

    def add(self, metrics: Metrics) -> None:
        for name, value in metrics.items():
            self._values[name].append(value)

    def means(self) -> Metrics:
        return {name: sum(v[1:], v[0]) / len(v) for name, v in self._values.items()}

    def read(self) -> dict[str, float]:
        return {name: float(mean) for name, mean in self.means().items()}
