"""When a learner with a replay buffer updates. A subclass says what an update is."""

import logging
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np
from torch import Tensor

from pipeline.algos.base import LearnerContext, MinibatchMetrics
from pipeline.algos.cloning import clone
from pipeline.algos.reinforcement import ReinforcementLearner
from pipeline.algos.replay import ReplayBuffer
from pipeline.algos.settings import ReinforcementSettings
from pipeline.algos.smoothing import Stretches
from pipeline.data.arrays import NONE, Array
from pipeline.data.returns import n_step_discounts
from pipeline.data.table import Table
from pipeline.demos.reading import figures_of
from pipeline.demos.rewards import reward_mismatch
from pipeline.nets.batch import tensor
from pipeline.nets.policy import Policy
from pipeline.nets.value_scale import ValueScale
from pipeline.rewards.signal import Metrics, RewardSignal
from pipeline.settings.base import Count, Fixed, Natural, Positive

log = logging.getLogger(__name__)

#: The scale of values sees each of the first minibatches, and then one in so many.
_FIRST_BATCHES, _SCALE_EVERY = 64, 8
#: The counts of the game's transitions at which its rewards are compared with the recorded ones.
_COMPARE_AT = (1000, 4000, 16000)
_RECENT_ROWS = 4096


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
    def share_of_recordings(self) -> float:
        """In a minibatch."""
        return 0.0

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
        *("recorded", "reward_mismatch"),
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
        periods = [settings.steps_per_update, settings.steps_per_signal_update]
        self.update_rates = 1 / np.array(periods)
        #: Why the recordings are not replayed, if their rewards are unlike the game's.
        self.reward_mismatch: str | None = None
        self._read_recordings = context.recordings

    def begin(self, has_weights: bool) -> None:
        """Start from a clone of any recordings, and keep them to replay (Ball et al. 2023)."""
        if (recordings := self._pin_recordings()) is None:
            return
        if self.table.pinned:
            self.update_normalizers(np.arange(self.table.pinned))
        else:
            self.policy.inputs.update(recordings.obs, np.arange(len(recordings)))
            log.info(
                "Recordings lack the critic-only sensors, so they are cloned and not replayed."
            )
        if not has_weights:
            clone(self.policy, recordings, self.rng)

    def _pin_recordings(self) -> Table | None:
        if (recordings := self._read_recordings()) is not None:
            self.recorded = figures_of(recordings)
            if len(recordings.sensors) == len(self.table.sensors):
                self.table.pin(recordings)
        return recordings

    @property
    def recorded_share(self) -> float:
        """Of the next minibatch."""
        is_replayed = self.table.pinned and not self.reward_mismatch
        return self.settings.share_of_recordings if is_replayed else 0.0

    def recent_rows(self) -> Array:
        """Those whose states are like the ones that the present policy meets."""
        return self.table.latest(_RECENT_ROWS)

    def recent_stretches(self) -> Stretches | None:
        return self.stretches(self.recent_rows()) if self.smoothing else None

    def _compare_rewards(self) -> None:
        table = self.table
        rewards, acted = table["reward"] + table["group_reward"], table["age"] > 0
        parts = (slice(table.pinned), slice(table.pinned, None))
        self.reward_mismatch = reward_mismatch(*(rewards[part][acted[part]] for part in parts))
        if self.reward_mismatch:
            self.scale.forget()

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
        before, self.stored = self.stored, self.stored + stored
        if self.recorded_share and any(before < count <= self.stored for count in _COMPARE_AT):
            self._compare_rewards()
        # Counted as they fall due, so that a warm-up or an empty buffer leaves none pending.
        has_a_batch = len(self.table) - self.table.pinned >= settings.batch_size
        if self.stored + self.table.pinned >= settings.buffer_init_steps and has_a_batch:
            self.pending_updates = self.pending_updates + stored * self.update_rates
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
        """Without its replay buffer, the learner warms up again, and reads any recordings again."""
        if state["table"] is None:
            state = state | {"stored": 0, "unnormalized_rows": 0, "pending_updates": np.zeros(2)}
            self._pin_recordings()
        super().load_state_dict(state)
