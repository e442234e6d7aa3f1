"""What the learners share that replay a whole group's moments: QMIX, VDN and MASAC."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.algos.base import Learner, LearnerContext, MinibatchMetrics
from pipeline.algos.recording import GroupRecordingActor, RecordingActor
from pipeline.algos.settings import TeamSettings
from pipeline.algos.team_replay import TeamReplay, TeamTransitions
from pipeline.data.arrays import NONE, Array
from pipeline.data.sequences import chains
from pipeline.nets.batch import Batch, read, select_rows, tensor
from pipeline.nets.lstm import Sequences
from pipeline.nets.players import Actor
from pipeline.nets.policy import Policy
from pipeline.rewards.signal import Metrics
from pipeline.settings.base import Count, Fixed, Natural, Positive

#: New rows are indexed and normalised this many at a time, which spreads the cost of a call.
_INDEX_EVERY = 256


class TeamReplaySettings(TeamSettings):
    off_policy = True

    buffer_size: Fixed[Count]
    buffer_init_steps: Natural
    steps_per_update: Positive
    n_step: Count


class TeamLearner(Learner):
    """Takes a gradient step every `steps_per_update`. A subclass says what that step is."""

    saved = (*Learner.saved, "pending_updates", "new_rows", "emptied_at")
    table: TeamReplay

    def __init__(
        self,
        settings: TeamReplaySettings,
        context: LearnerContext,
        policy: Policy,
        table: TeamReplay,
    ) -> None:
        super().__init__(settings, context, policy, table)
        self.settings, self.pending_updates = settings, 0.0
        self.new_rows = 0  # those that the replay's index and the normalisers have yet to see
        self.emptied_at = 0  # the step at which the replay was last empty

    def update(self, batch: TeamTransitions) -> Metrics:
        raise NotImplementedError

    def check(self) -> None:
        """Raise NotFiniteError if learning has diverged."""
        raise NotImplementedError

    def recording_actor(self, actor: Actor) -> RecordingActor:
        return GroupRecordingActor(actor, self.table)

    def gradient_steps_in(self, steps: int) -> int:
        return int(max(steps - self.settings.buffer_init_steps, 0) / self.settings.steps_per_update)

    def receive(self, rows: slice) -> int:
        completed = super().receive(rows)
        self.new_rows += rows.stop - rows.start
        if self.steps - self.emptied_at >= self.settings.buffer_init_steps:
            self.pending_updates += completed / self.settings.steps_per_update
        return completed

    def learn(self) -> dict[str, float]:
        settings, table, metrics = self.settings, self.table, MinibatchMetrics()
        if self.new_rows >= min(_INDEX_EVERY, settings.buffer_size // 4):
            table.index()
            networks: Iterable[Any] = self.networks().values()
            for inputs in {network.inputs for network in networks}:  # A target shares its source's.
                inputs.update(table.obs, table.latest(self.new_rows))
            self.new_rows, self.version = 0, self.version + 1
        updates, self.pending_updates = divmod(self.pending_updates, 1)
        if not updates:
            return {}
        sizes = (settings.batch_size, settings.network.sequence_length, settings.n_step)
        for _ in range(int(updates)):
            if (batch := table.sample(self.rng, *sizes, settings.gamma)) is None:
                return {}
            metrics.add(self.update(batch))
        self.check()
        return metrics.read() | {"Policy/Learning Rate": self.learning_rate}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Without its replay buffer, the learner warms up again."""
        state = {"emptied_at": 0} | state  # Format 2 has none.
        if state["table"] is None:
            state |= {"emptied_at": state["steps"], "new_rows": 0, "pending_updates": 0.0}
        super().load_state_dict(state)

    def rows_of(self, batch: TeamTransitions) -> Array:
        """All the rows that the networks must see, sorted."""
        ends = np.concatenate([batch.members, batch.next_members])
        rows = np.unique(batch.context if self.settings.network.memory else ends)
        return np.asarray(rows[rows != NONE])

    def outputs(self, policy: Policy, data: Batch, rows: Array) -> Tensor:
        """A policy's, for N sorted rows of the table, which `data` holds."""
        inputs = policy.inputs(data.obs)
        if not policy.settings.memory:
            return torch.as_tensor(policy(inputs, None, None))
        sequences = Sequences.of(chains(self.table, rows))
        (memory,) = read(self.table, ["memory"], rows[sequences.first], self.device)
        order = tensor(sequences.rows, self.device)
        return torch.index_select(
            policy(select_rows(inputs, order), sequences, memory), 0, order.argsort()
        )
