"""When a learner with a replay buffer updates. A subclass says what an update is."""

from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np
from torch import Tensor

from pipeline.algos.base import LearnerContext, MinibatchMetrics
from pipeline.algos.reinforcement import ReinforcementLearner
from pipeline.algos.replay import ReplayBuffer
from pipeline.algos.settings import ReinforcementSettings
from pipeline.data.arrays import NONE, Array
from pipeline.data.returns import n_step_discounts
from pipeline.nets.batch import tensor
from pipeline.nets.policy import Policy
from pipeline.nets.value_scale import ValueScale
from pipeline.rewards.signal import Metrics, RewardSignal
from pipeline.settings.base import Count, Fixed, Natural, Positive

#: The scale of values sees each of the first minibatches, and then one in so many.
_FIRST_BATCHES, _SCALE_EVERY = 64, 8


class OffPolicySettings(ReinforcementSettings):
    off_policy = True

    buffer_init_steps: Natural
    steps_per_update: Positive
    n_step: Count
    scale_rewards: Fixed[bool]

    @property
    def scales_values(self) -> bool:
        return self.scale_rewards

    @property
    def steps_per_signal_update(self) -> float:
        return self.steps_per_update


class Transitions(Protocol):
    @property
    def rows(self) -> Array:
        """The table's rows at which they start, for the reward signals to learn from."""


Minibatch = TypeVar("Minibatch", bound=Transitions)


class OffPolicy(ReinforcementLearner, Generic[Minibatch]):
    """After a warm-up, draws a minibatch and takes a gradient step every `steps_per_update`."""

    saved = (
        *ReinforcementLearner.saved,
        *("scale", "pending_updates", "unnormalized_rows", "stored", "batches"),
    )
    settings: OffPolicySettings
    table: ReplayBuffer
    #: New rows are taken in this many at a time, which spreads the cost of a call.
    rows_at_once: ClassVar[int] = 64

    def __init__(
        self,
        settings: OffPolicySettings,
        context: LearnerContext,
        policy: Policy,
        table: ReplayBuffer,
        signals: dict[str, RewardSignal],
    ) -> None:
        super().__init__(settings, context, policy, table, signals)
        self.scale = ValueScale(len(signals), frozen=not settings.scale_rewards).to(self.device)
        self.pending_updates = np.zeros(2)  # of the networks, and of the reward signals
        self.unnormalized_rows = 0  # those that the normalisers have yet to see
        self.stored = 0  # transitions that have gone into this replay buffer
        self.batches = 0  # that have been learnt from
        self._rates = 1 / np.array([settings.steps_per_update, settings.steps_per_signal_update])

    def sample(self) -> Minibatch | None:
        """None if the replay buffer has nothing to draw yet."""
        raise NotImplementedError

    def update(self, batch: Minibatch) -> Metrics:
        """One gradient step. If the policy took part, the metrics hold `Losses/Policy Loss`."""
        raise NotImplementedError

    def take_in(self, rows: Array) -> None:
        """See the table's new rows, each once."""
        self.update_normalizers(rows)

    def gradient_steps_in(self, steps: int) -> int:
        return int(max(steps - self.settings.buffer_init_steps, 0) / self.settings.steps_per_update)

    def receive(self, rows: slice) -> int:
        settings = self.settings
        self.unnormalized_rows += rows.stop - rows.start
        # Fewer than are completed where the buffer lacks the earlier row, as after a resume.
        stored = int(np.count_nonzero(self.table["previous"][rows] != NONE))
        self.stored += stored
        # Counted as they fall due, so that a warm-up or an empty buffer leaves none pending.
        if self.stored >= settings.buffer_init_steps and len(self.table) >= settings.batch_size:
            self.pending_updates = self.pending_updates + stored * self._rates
        return super().receive(rows)

    def learn(self) -> dict[str, float]:
        if self.unnormalized_rows >= min(self.rows_at_once, self.settings.buffer_size // 4):
            self.take_in(self.table.latest(self.unnormalized_rows))
            self.unnormalized_rows, self.version = 0, self.version + 1
        if max(self.pending_updates) < 1:
            return {}
        metrics = MinibatchMetrics()
        (updates, signal_updates), self.pending_updates = np.divmod(self.pending_updates, 1)
        for number in range(int(max(updates, signal_updates))):
            if (batch := self.sample()) is None:
                return {}
            if number < updates:
                metrics.add(update := self.update(batch))
                if self.cloning and "Losses/Policy Loss" in update:
                    metrics.add(self.cloning.update(self.steps, once=True))
            if number < signal_updates:
                metrics.add(self.update_signals(batch.rows))
        self.check()
        return metrics.read() | {"Policy/Learning Rate": self.learning_rate}

    def n_step_reward(self, rewards: Tensor, moved: Array, ended: Array) -> tuple[Tensor, Array]:
        """The discounted sum [N, streams] on the standard scale, and the discounts [n, N, streams].

        `rewards` [N, n, streams] are in the game's units. `n_step_discounts` explains the rest.
        """
        weights, discounts = n_step_discounts(moved, ended, self.gammas, self.episodic)
        reward = (rewards * tensor(weights, self.device)).sum(1)
        last = tensor(discounts[-1], self.device)
        if self.batches < _FIRST_BATCHES or self.batches % _SCALE_EVERY == 0:
            self.scale.observe(reward, last)
        self.batches += 1
        return self.scale.standard_reward(reward, last), discounts

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Without its replay buffer, the learner warms up again."""
        if state["table"] is None:
            state = state | {"stored": 0, "unnormalized_rows": 0, "pending_updates": np.zeros(2)}
        super().load_state_dict(state)
