"""What the learners share that replay a whole group's moments: QMIX, VDN and MASAC."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.algos.off_policy import OffPolicy, OffPolicySettings
from pipeline.algos.settings import TeamSettings
from pipeline.algos.team_replay import TeamReplay, TeamTransitions
from pipeline.data.arrays import NONE, Array, padded, round_length
from pipeline.data.sequences import chains
from pipeline.nets.batch import Batch, read, select_rows, tensor
from pipeline.nets.lstm import Sequences
from pipeline.nets.policy import Policy
from pipeline.rewards.signal import Extrinsic
from pipeline.settings.base import Count, Fixed


class TeamReplaySettings(OffPolicySettings, TeamSettings):
    buffer_size: Fixed[Count]


class TeamRows(NamedTuple):
    """The N rows of the table that a minibatch's networks must see."""

    data: Batch
    sequences: Sequences  # as places among the N
    memory: Tensor | None  # [S, size] before each sequence
    back: Tensor | None  # [N] each row's place among the sequences'

    def outputs(self, policy: Policy) -> Tensor:
        inputs = policy.inputs(self.data.obs)
        if self.back is None:
            return torch.as_tensor(policy(inputs, self.sequences, None))
        in_order = select_rows(inputs, tensor(self.sequences.rows, self.back.device))
        return torch.index_select(policy(in_order, self.sequences, self.memory), 0, self.back)


class TeamLearner(OffPolicy[TeamTransitions]):
    """Draws whole moments from its replay buffer, and pools their members' rewards."""

    table: TeamReplay
    rows_at_once = 256

    def take_in(self, rows: Array) -> None:
        self.table.index()
        super().take_in(rows)

    def sample(self) -> TeamTransitions | None:
        settings = self.settings
        sizes = (settings.batch_size, settings.network.sequence_length, settings.n_step)
        return self.table.sample(self.rng, *sizes, self.recorded_share)

    def team_reward(self, batch: TeamTransitions) -> tuple[Tensor, Tensor]:
        """[M, streams] twice: the group's standard n-step reward, and the discount after it."""
        streams = []
        for signal in self.signals.values():
            if type(signal) is Extrinsic:  # The replay has pooled it, with what the dead earned.
                streams.append(signal.strength * tensor(batch.rewards, self.device))
                continue
            known = batch.deciders != NONE
            each = torch.zeros(known.shape, device=self.device)  # [M, n, K]
            each[tensor(known, self.device)] = signal.reward(self.table, batch.deciders[known])
            streams.append(each.sum(2))
        reward, discounts = self.n_step_reward(torch.stack(streams, 2), batch.moved, batch.ended)
        return reward, tensor(discounts[-1], self.device)

    def rows_of(self, batch: TeamTransitions) -> Array:
        """All the rows that the networks must see, sorted."""
        ends = np.concatenate([batch.members, batch.next_members])
        rows = np.unique(batch.context if self.settings.network.memory else ends)
        return np.asarray(rows[rows != NONE])

    def read_rows(self, rows: Array, least: int = 0) -> TeamRows:
        """Sorted `rows` keep their places. With no LSTM, more follow to make a round number."""
        table, device, memory, back = self.table, self.device, None, None
        if self.settings.network.memory:
            sequences = Sequences.of(chains(table, rows))
            (memory,) = read(table, ["memory"], rows[sequences.first], device)
            back = tensor(sequences.rows.argsort(), device)
        else:
            rows = padded(rows, max(round_length(len(rows)), least))
            sequences = Sequences.of(np.arange(len(rows))[:, None])
        sequences = self.policy.routed(sequences, table.obs, rows[sequences.rows])
        return TeamRows(Batch.of(table, rows, device), sequences, memory, back)
