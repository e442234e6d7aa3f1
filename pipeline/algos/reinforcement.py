"""What every learner from rewards has: reward signals, and cloning on the side."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.algos.base import Learner, LearnerContext
from pipeline.algos.cloning import Cloning
from pipeline.algos.settings import AlgoSettings, ReinforcementSettings
from pipeline.algos.smoothing import Smoothing, Stretches
from pipeline.data.arrays import Array
from pipeline.data.table import Table
from pipeline.demos.reading import figures_of
from pipeline.nets.adam import Adam
from pipeline.nets.batch import tensor
from pipeline.nets.policy import Policy
from pipeline.nets.preprocessing import Preprocessor
from pipeline.rewards.signal import Metrics, RewardSignal, SignalContext
from pipeline.tracing.traced import Traced


def build_signals(
    settings: ReinforcementSettings, context: LearnerContext
) -> dict[str, RewardSignal]:
    return {
        name: signal.build(
            SignalContext(context.spec.for_policy, context.new_seed(), context.device)
        )
        for name, signal in settings.reward_signals.items()
    }


class ReinforcementLearner(Learner):
    """Learns from one stream of rewards for each signal, and perhaps from demonstrations too."""

    saved = (*Learner.saved, "signals", "cloning", "smoothing", "recent_lives", "traced")

    def __init__(
        self,
        settings: ReinforcementSettings,
        context: LearnerContext,
        policy: Policy,
        table: Table,
        signals: dict[str, RewardSignal],
    ) -> None:
        super().__init__(settings, context, policy, table)
        self.settings, self.signals, self.cloning = settings, signals, None
        self.gammas = np.array([signal.gamma for signal in signals.values()], np.float32)
        self.episodic = np.array([signal.episodic for signal in signals.values()])
        if settings.behavioral_cloning:
            self.cloning = Cloning(settings, policy, context.new_seed())
        for each in (*signals.values(), self.cloning):
            if isinstance(expert := getattr(each, "expert", None), Table):
                self.recorded = figures_of(expert)
        bound = settings.bound_on_action_change
        self.smoothing = Smoothing(bound, context) if bound else None
        self.recent_lives = np.zeros(2)  # decaying totals: their decisions, and their number
        self.traced = Traced(self.gradient_step, f"The gradient step of {settings.name}")

    def gradient_step(self, *args: Any, **kwargs: Any) -> Metrics:
        """Losses, gradients and Adam's step, on tensors alone. Call it through `self.traced`."""
        raise NotImplementedError

    def stretches(self, rows: Array) -> Stretches | None:
        """What `smoothed` needs, drawn from those rows of the table."""
        return self.smoothing.draw(self.policy, self.table, rows) if self.smoothing else None

    def smoothed(self, loss: Tensor, stretches: Stretches | None) -> tuple[Tensor, Metrics]:
        """The policy's loss, with any penalty for `max_action_change`."""
        if self.smoothing is None or stretches is None:
            return loss, {}
        penalty, metrics = self.smoothing.penalty(self.policy, stretches)
        return loss + penalty, metrics

    def optimizers(self) -> dict[str, Adam]:
        """By what each trains, as a message names it."""
        raise NotImplementedError

    def reconfigure(self, settings: AlgoSettings) -> None:
        super().reconfigure(settings)
        if self.cloning:
            self.cloning.rate = settings.learning_rate * self.cloning.settings.strength

    def receive(self, rows: slice) -> int:
        if ended := np.count_nonzero(self.table["status"][rows]):
            lengths = self.table["age"][rows][:ended]
            self.recent_lives = self.recent_lives * 0.99 + (lengths.sum(), ended)
        return super().receive(rows)

    def rewards(self, rows: Array) -> tuple[Tensor, Tensor]:
        """[rows, streams] twice: what each transition earns for the agent, and for its group."""
        table, signals = self.table, self.signals.values()
        own = [signal.reward(table, part) for signal in signals for part in table.in_chunks(rows)]
        shared = np.array([signal.group_reward(table, rows) for signal in signals])
        return torch.cat(own).view(len(signals), -1).T, tensor(shared.T, self.device)

    def by_stream(self, metric: str, values: Iterable[float | Tensor]) -> Metrics:
        """Name each stream's value as ML-Agents does, such as `Policy/Gail Reward`."""
        pairs = zip(self.signals, values, strict=True)
        return {f"Policy/{name.capitalize()} {metric}": value for name, value in pairs}

    def reward_metrics(self, reward: Tensor) -> Metrics:
        """Each stream's mean reward, over a life of the usual length."""
        decisions, lives = self.recent_lives.tolist()
        return self.by_stream("Reward", reward.mean(0) * (decisions / lives)) if lives else {}

    def update_normalizers(self, rows: Array) -> None:
        """Show new rows to the normalisers of the networks, and of the reward signals."""
        found = (getattr(network, "inputs", None) for network in self.networks().values())
        # Once each, since a target network or a shared critic has another network's.
        for inputs in {each for each in found if isinstance(each, Preprocessor)}:
            inputs.update(self.table.obs, rows)
        for signal in self.signals.values():
            signal.update_normalizers(self.table, rows)

    def update_signals(self, rows: Array) -> Metrics:
        metrics: Metrics = {}
        for signal in self.signals.values():
            metrics |= signal.update(self.table, rows)
        return metrics

    def check(self) -> None:
        """Raise NotFiniteError if learning has diverged."""
        for what, adam in self.optimizers().items():
            adam.check(what)
        for signal in self.signals.values():
            signal.check()
        if self.cloning:
            self.cloning.adam.check("the cloning loss")
