"""What the training loop asks of an algorithm."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from torch import Tensor, nn

from pipeline.algos.recording import RecordingActor
from pipeline.algos.settings import AlgoSettings, scheduled
from pipeline.data.arrays import Array
from pipeline.data.specs import BehaviorSpec
from pipeline.data.state import Stateful
from pipeline.data.table import Table
from pipeline.data.teams import TeamSpec, members_of
from pipeline.nets.players import Actor, Player
from pipeline.nets.policy import Policy, Squash
from pipeline.nets.settings import NetworkSettings
from pipeline.nets.teams import TeamPolicy
from pipeline.rewards.signal import Metrics, SignalContext
from pipeline.system.memory import check_fits

Network = TypeVar("Network", bound=nn.Module)


@dataclass(frozen=True)
class LearnerContext(SignalContext):
    """What the run tells a learner that it is about to make."""

    max_steps: int
    #: Reads the run's recordings of these agents, as their policy sees them, if there are any.
    recordings: Callable[[], Table | None]
    load_player: Callable[[str], Player]  # from a run, an ONNX file or a function's name
    tick_progress: Callable[[], float] = lambda: 0.0  # the share of `max_ticks` that is used
    networks: Mapping[str, NetworkSettings] = field(default_factory=dict)  # of a team's members

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    def new_seed(self) -> int:
        return int(self.rng.integers(2**63))

    def new_policy(self, network: NetworkSettings, squash: Squash, greedy: bool = False) -> Policy:
        """On the run's device. A team's has a policy inside it for each member."""
        if not isinstance(self.spec, TeamSpec):
            return Policy(self.spec, network, squash, greedy).to(self.device)
        members = members_of("", self.spec).items()
        policies = [Policy(spec, self.networks[name], squash, greedy) for name, spec in members]
        return TeamPolicy(self.spec, policies).to(self.device)


class Values(NamedTuple):
    """What a critic makes of each of a table's R transitions, in the units of their reward."""

    value: Array  # [R] the return that it expects
    advantage: Array  # [R] how much better than expected the action was
    baseline: Array | None = None  # [R] what that is measured from, if not from the value


class Learner(Stateful):
    """Improves a policy from the rows that are written to its table.

    It is handed its parts, and knows no environment. `build` makes the usual parts from settings.
    """

    saved: ClassVar[tuple[str, ...]] = ("policy", "table", "rng", "steps", "version")

    def __init__(
        self, settings: AlgoSettings, context: LearnerContext, policy: Policy, table: Table
    ) -> None:
        self.policy, self.table, self.rng = policy, table, context.rng
        self.device, self.max_steps = context.device, context.max_steps
        self._tick_progress = context.tick_progress
        self._rate = (settings.learning_rate_schedule, settings.learning_rate)
        self.steps = 0
        self.recorded: dict[str, float] = {}  # figures of its recordings, to log beside its own
        self.version = 0  # of the policy's weights and normaliser; it rises when they change

    @classmethod
    def build(cls, settings: Any, context: LearnerContext) -> "Learner":
        policy = context.new_policy(settings.network, "clip")
        return cls(settings, context, policy, Table(context.spec))

    @property
    def finished(self) -> bool:
        return self.steps >= self.max_steps or self._tick_progress() >= 1

    @property
    def progress(self) -> float:
        return min(max(self.steps / self.max_steps, self._tick_progress()), 1.0)

    @property
    def learning_rate(self) -> float:
        return scheduled(*self._rate, 1e-10, self.progress)

    def reconfigure(self, settings: AlgoSettings) -> None:
        """Take up settings that differ only in those that are `Steerable`."""
        self._rate = (settings.learning_rate_schedule, settings.learning_rate)
        if isinstance(own := vars(self).get("settings"), type(settings)):
            # In place, so that a traced step is built again only if it reads what has changed.
            vars(own).update({key: new for key, new in settings if new != getattr(own, key)})

    def networks(self) -> dict[str, nn.Module]:
        """What `init_from` may fill."""
        return {"policy": self.policy}

    def value_networks(self) -> dict[str, nn.Module]:
        """What `estimate_values` needs besides the policy, by the attribute that holds each."""
        return {}

    def estimate_values(self, stream: int) -> Values:
        """Of one reward signal. The table has the policy's `outputs` and `memory` at each row."""
        raise NotImplementedError

    def begin(self, has_weights: bool) -> None:
        """Before a run's first step, and never on a resume. `has_weights` are another run's."""

    def recording_actor(self, actor: Actor) -> RecordingActor:
        """What a collector acts with, given an actor that plays the policy."""
        return RecordingActor(actor, self.table)

    def published(self) -> dict[str, float]:
        """The attributes of its recording actor that it keeps up to date, besides the weights."""
        return {"version": self.version}

    @property
    def rollout_size(self) -> int | None:
        """The steps between two updates of an on-policy learner, for which old rows are no use."""
        return None

    def receive(self, rows: slice) -> int:
        """Take note of the table's new rows. Returns how many transitions they complete."""
        completed = int(np.count_nonzero(self.table["age"][rows]))
        self.steps += completed
        return completed

    def learn(self) -> dict[str, float]:
        """Update if it is time to, and return the metrics of that."""
        raise NotImplementedError

    def gradient_steps_in(self, steps: int) -> int | None:
        """How many it takes in a run of this length, if that is known."""
        return None

    def results(self) -> dict[str, float]:
        """Figures for the run's summary."""
        return {}


def check_fits_in_memory(spec: BehaviorSpec, rows: int, **extra: int) -> None:
    size = rows * Table.row_bytes(spec, **extra)
    check_fits(size, f"buffer_size: a buffer of {rows:,} rows", "Make it smaller.")


def target_network(online: Network) -> Network:
    """A copy that takes no gradient, and shares the online network's normaliser."""
    return copy.deepcopy(online, {id(online.inputs): online.inputs}).requires_grad_(False)


class MinibatchMetrics:
    """Means over an update's minibatches. They are read back from the device once."""

    def __init__(self) -> None:
        self._values: dict[str, list[float | Tensor]] = defaultdict(list)

    def add(self, metrics: Metrics) -> None:
        for name, value in metrics.items():
            self._values[name].append(value)

    def means(self) -> Metrics:
        return {name: sum(v[1:], v[0]) / len(v) for name, v in self._values.items()}

    def read(self) -> dict[str, float]:
        return {name: float(mean) for name, mean in self.means().items()}
