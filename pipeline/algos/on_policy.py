"""When an on-policy learner updates. A subclass says what an update is."""

import numpy as np
from torch import Tensor

from pipeline.algos.base import LearnerContext, MinibatchMetrics
from pipeline.algos.reinforcement import ReinforcementLearner
from pipeline.algos.settings import ReinforcementSettings
from pipeline.data.arrays import NONE, Array
from pipeline.data.credit import Credit
from pipeline.data.specs import BehaviorSpec
from pipeline.data.table import Table
from pipeline.nets.batch import tensor
from pipeline.nets.critics import Critic
from pipeline.nets.policy import Policy
from pipeline.rewards.signal import RewardSignal
from pipeline.system.memory import check_fits

#: A weight, its gradient twice, Adam's two moments and its step, and a checkpoint's or a model's.
_COPIES_OF_A_WEIGHT = 8


def rollout_table(
    spec: BehaviorSpec, rows: int, policy: Policy, critic: Critic, **columns: int
) -> Table:
    """An empty one, if an update on so many rows will fit in memory."""
    obs = [tensor(np.zeros((1, *each.shape), each.dtype), policy.device) for each in spec.sensors]
    theirs = critic.inputs(obs)
    seen = {*theirs, *policy.inputs.beside(critic.inputs, theirs, obs)}.difference(obs)
    stored, preprocessed = Table.row_bytes(spec, **columns), sum(each.nbytes for each in seen)
    weights = sum(each.nbytes for each in {*policy.parameters(), *critic.parameters()})
    # As the table grows, it is held twice for a moment.
    size = rows * (stored + max(stored, preprocessed)) + _COPIES_OF_A_WEIGHT * weights
    check_fits(size, f"buffer_size: an update on {rows:,} rows", "Make it smaller.")
    return Table(spec, None, **columns)


class OnPolicy(ReinforcementLearner):
    """Collects `buffer_size` transitions, learns from them, and lets them go."""

    saved = (*ReinforcementLearner.saved, "collected")

    def __init__(
        self,
        settings: ReinforcementSettings,
        context: LearnerContext,
        policy: Policy,
        table: Table,
        signals: dict[str, RewardSignal],
    ) -> None:
        super().__init__(settings, context, policy, table, signals)
        self.collected = 0  # transitions since the last update

    def update(self, rows: Array, metrics: MinibatchMetrics) -> None:
        """Learn from the rollout, whose transitions start at these rows of the table."""
        raise NotImplementedError

    @property
    def rollout_size(self) -> int:
        return self.settings.buffer_size

    def receive(self, rows: slice) -> int:
        completed = super().receive(rows)
        self.collected += completed
        return completed

    def learn(self) -> dict[str, float]:
        if self.collected < self.rollout_size:
            return {}
        rows, metrics = self.table.transitions(), MinibatchMetrics()
        # A normaliser that moved between acting and updating would shift the probability ratio.
        # But a new policy acts alike on any input, and must not first learn in the raw units.
        is_new = self.version == 0 and self.policy.is_blank
        if is_new:
            self.update_normalizers(rows)
        self.update(rows, metrics)
        if self.cloning:
            metrics.add(self.cloning.update(self.steps))
        self.check()
        if not is_new:
            self.update_normalizers(rows)
        self.table.carry_over()
        self.collected = 0
        return metrics.read() | {"Policy/Learning Rate": self.learning_rate}

    def rollout_rewards(self) -> tuple[Array, Array]:
        """[R, streams] twice: what each row's transition earns for the agent, and for its group."""
        known = np.flatnonzero(self.table["next"] != NONE)
        own, shared = np.zeros((2, len(self.table), len(self.signals)), np.float32)
        own[known], shared[known] = (part.cpu().numpy() for part in self.rewards(known))
        return own, shared

    def discounts(self, credit: Credit) -> Tensor:
        """[R, streams] of the value that follows each row's transition."""
        ended = credit.over[credit.next, None] & self.episodic
        return tensor(self.gammas * ~ended, self.device)
