"""What every learner from rewards has: reward signals, and cloning on the side."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from pipeline.algos.cloning import Cloning
from pipeline.algos.learner import Context, Learner
from pipeline.algos.settings import ReinforcementSettings
from pipeline.data.arrays import Array
from pipeline.data.ledger import Entry
from pipeline.data.step import Step
from pipeline.nets.batch import tensor
from pipeline.nets.policy import Squash
from pipeline.rewards.signal import Metrics, RewardSignal, Surroundings

#: Rows in one pass of a network outside training. More would fall out of the processor's cache.
PASS = 1024


def passes(rows: Array) -> list[Array]:
    return [rows[start : start + PASS] for start in range(0, len(rows), PASS)]


class ReinforcementLearner(Learner):
    saved = (*Learner.saved, "signals", "cloning", "lives")

    def __init__(
        self, settings: ReinforcementSettings, context: Context, squash: Squash = "clip"
    ) -> None:
        super().__init__(settings, context, squash)
        self.signals: dict[str, RewardSignal] = {
            name: signal.build(Surroundings(context.spec, self.new_seed(), self.device))
            for name, signal in settings.reward_signals.items()
        }
        self.cloning = None
        if settings.behavioral_cloning:
            self.cloning = Cloning(settings, self.policy, self.new_seed())
        self.lives = np.zeros(2)  # the decisions in recent lives, and their number

    def observe(self, step: Step, entry: Entry) -> int:
        if step.ended:
            self.lives = self.lives * 0.99 + (entry.age[: step.ended].sum(), step.ended)
        return super().observe(step, entry)

    def rewards(self, rows: Array) -> tuple[Tensor, Tensor]:
        """[rows, streams] twice: what each transition earns for the agent, and for its group."""
        table, signals = self.table, self.signals.values()
        own = [signal.reward(table, part) for signal in signals for part in passes(rows)]
        shared = np.array([signal.group_reward(table, rows) for signal in signals])
        return torch.cat(own).view(len(signals), -1).T, tensor(shared.T, self.device)

    def by_stream(self, metric: str, values: Iterable[float | Tensor]) -> Metrics:
        """Name each stream's value as ML-Agents does, such as `Policy/Gail Reward`."""
        pairs = zip(self.signals, values, strict=True)
        return {f"Policy/{name.capitalize()} {metric}": value for name, value in pairs}

    def reward_metrics(self, reward: Tensor) -> Metrics:
        """Each stream's mean reward, over a life of the usual length."""
        decisions, lives = self.lives.tolist()
        return self.by_stream("Reward", reward.mean(0) * (decisions / lives)) if lives else {}

    def notice(self, rows: Array) -> None:
        """Let the normalisers see new rows."""
        self.policy.inputs.learn(self.table.obs, rows)
        for signal in self.signals.values():
            signal.notice(self.table, rows)

    def update_signals(self, rows: Array) -> Metrics:
        metrics: Metrics = {}
        for signal in self.signals.values():
            metrics |= signal.update(self.table, rows)
        return metrics

    def check_add_ons(self) -> None:
        for signal in self.signals.values():
            signal.check()
        if self.cloning:
            self.cloning.adam.check("the cloning loss")
