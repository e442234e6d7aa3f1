"""Critics for the on-policy learners: one agent's, and a group's."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.data.arrays import NONE, Array
from pipeline.data.credit import Alone, Credit, Together
from pipeline.data.table import Table
from pipeline.nets.batch import picked, tensor
from pipeline.nets.encoders import Body, Encoder
from pipeline.nets.layers import HEADS, IMPOSSIBLE, MLP, linear
from pipeline.nets.memory import Memory, Runs
from pipeline.nets.policy import Policy

#: Attention holds every pair's features only while that is at most this many times the tokens'.
_SMALL = 2.5


class ValueHead(nn.Module):
    """One value for each reward stream, learnt on the scale of that stream's returns (PopArt)."""

    mean: Tensor
    std: Tensor
    updates: Tensor

    def __init__(self, inputs: int, streams: int) -> None:
        super().__init__()
        self.layer = linear(inputs, streams)
        nn.init.xavier_uniform_(self.layer.weight)
        self.register_buffer("mean", torch.zeros(streams))
        self.register_buffer("std", torch.ones(streams))
        self.register_buffer("updates", torch.zeros(()))

    @torch.no_grad()
    def set_first_guess(self, optimistic: bool) -> None:
        """Value unusual states most, since their features are larger, or else all states alike.

        Until rewards differ, the policy follows the critic's first guess. A random one drowns
        small rewards, and is as likely to hold the agent still as to move it.
        """
        if optimistic:
            self.layer.weight.abs_()
        else:
            self.layer.weight.mul_(0.1)

    @torch.no_grad()
    def rescale(self, returns: Tensor) -> None:
        """Move the scale toward that of `returns` [N, streams], and keep the predictions."""
        self.updates += 1
        mean = returns.mean(0)
        variance = self.std.square().lerp(
            returns.var(0, correction=0), (1 / self.updates).clamp(min=0.1)
        )
        std = variance.sqrt().clamp(min=1e-2)
        self.layer.weight *= (self.std / std)[:, None]
        self.layer.bias.copy_((self.layer.bias * self.std + self.mean - mean) / std)
        self.mean, self.std = mean, std


class Critic(nn.Module):
    """Gives each row `outputs` estimates for each stream: its value, then any baseline."""

    outputs = 1

    def __init__(self, policy: Policy, streams: int, memory: Memory | None = None) -> None:
        super().__init__()
        network = policy.settings
        self.memory = memory
        if memory is None and network.memory:
            self.memory = Memory(network.hidden_units, network.memory_size)
        self.head = ValueHead(policy.width, streams)

    def credit(self, table: Table) -> Credit:
        raise NotImplementedError

    def features(
        self, inputs: Sequence[Tensor], actions: Tensor, credit: Credit, rows: Array
    ) -> Tensor:
        """[rows, outputs, hidden], given the inputs and actions of the whole table."""
        raise NotImplementedError

    def forward(self, features: Tensor, runs: Runs, memory: Tensor) -> Tensor:
        """[N, outputs, streams] on the head's own scale. `memory` is [R, outputs, size]."""
        if self.memory is not None:
            starts = runs.starts(memory)
            streams = [self.memory(features[:, i], runs, starts[:, i]) for i in range(self.outputs)]
            features = torch.stack(streams, 1)
        return self.head.layer.forward(features)


class AgentCritic(Critic):
    """The value of one agent's own future, from its own observation."""

    def __init__(self, policy: Policy, streams: int, shared: bool) -> None:
        super().__init__(policy, streams, policy.memory if shared else None)
        self.body = policy.body if shared else Body(policy.spec.sensors, policy.settings)

    def credit(self, table: Table) -> Credit:
        return Alone(table)

    def features(
        self, inputs: Sequence[Tensor], actions: Tensor, credit: Credit, rows: Array
    ) -> Tensor:
        return self.body.forward(picked(inputs, tensor(rows, actions.device)))[:, None]


class GroupCritic(Critic):
    """Attention over a group's living members (after Cohen et al. 2021, MA-POCA).

    The value attends from the group's mean over each member's observation, g(o). Agent j's
    baseline attends from its own g(o) over the others' observations and actions, f(o, a), so it
    never sees j's action. Each member is embedded once, and the value is computed once.
    """

    def __init__(self, policy: Policy, streams: int, baseline: bool) -> None:
        super().__init__(policy, streams)
        settings = policy.settings
        self.outputs = 1 + baseline
        self.width = width = HEADS * math.ceil(settings.hidden_units / HEADS)
        self.encoder = Encoder(policy.spec.sensors, settings)
        self.seeing = MLP(self.encoder.width, width, 1)
        self.doing = MLP(self.encoder.width + policy.actions.width, width, 1) if baseline else None
        self.query = linear(width, width)
        self.mlp = MLP(2 * width + 1, settings.hidden_units, settings.num_layers)

    def credit(self, table: Table) -> Credit:
        return Together(table)

    def features(
        self, inputs: Sequence[Tensor], actions: Tensor, credit: Credit, rows: Array
    ) -> Tensor:
        assert isinstance(credit, Together)
        device, width = actions.device, self.width
        moments, moment = np.unique(credit.moment[rows], return_inverse=True)
        members = credit.members[moments].T
        members = members[: np.count_nonzero((members != NONE).any(axis=1))]
        seats, count = members.shape  # K seats in each of M moments
        index = tensor(members.clip(0).ravel(), device)
        present = tensor((members != NONE).astype(np.float32), device)  # [K, M]
        size = present.sum(0)[:, None]

        encoded = self.encoder(picked(inputs, index))
        seen = self.seeing(encoded).view(seats, count, width)
        mean = (seen * present[..., None]).sum(0) / size
        mixed = attend(self.query(mean)[None], seen, present[:, None])[0]
        # Attention averages, so the group's size goes in beside it.
        value = self.mlp(torch.cat([mean, mixed, size.log()], 1))
        value = value.index_select(0, by_row := tensor(moment, device))
        if self.doing is None:
            return torch.stack([value], 1)

        acted = self.doing(torch.cat([encoded, actions.index_select(0, index)], 1))
        others = present[:, None] * (1 - torch.eye(seats, device=device))[..., None]
        mixed = attend(self.query(seen), acted.view(seats, count, width), others)
        token = tensor(credit.seat[rows].clip(max=seats - 1) * count + moment, device)
        own, mixed = picked((seen.flatten(0, 1), mixed.flatten(0, 1)), token)
        # The size is negated here, which tells the shared layers that this is a baseline.
        baseline = self.mlp(torch.cat([own, mixed, -1 - size[by_row].log()], 1))
        return torch.stack([value, baseline], 1)


def attend(queries: Tensor, tokens: Tensor, visible: Tensor) -> Tensor:
    """Multi-head attention of `queries` [Q, M, width] over `tokens` [K, M, width].

    `visible` [K, Q, M] is 1 where a query may see a token. One that sees none gets zeros.
    """
    (seats, count, width), hidden = tokens.shape, IMPOSSIBLE * (1 - visible)
    if seats * len(queries) > _SMALL * (seats + len(queries)):
        q, k = (x.view(len(x), count, HEADS, -1).permute(1, 2, 0, 3) for x in (queries, tokens))
        mask = hidden.permute(2, 1, 0)[:, None]
        mixed = functional.scaled_dot_product_attention(q, k, k, mask, scale=1 / math.sqrt(width))
        return mixed.permute(2, 0, 1, 3).reshape(-1, count, width) * visible.amax(0)[..., None]
    # For a few members, plain products are several times faster than tiny batched matrices.
    q, k = queries.unflatten(2, (HEADS, -1)), tokens.unflatten(2, (HEADS, -1))[:, None]
    scores = (q * k).sum(4) / math.sqrt(width) + hidden[..., None]  # [K, Q, M, heads]
    return torch.mul((scores.softmax(0) * visible[..., None])[..., None], k).sum(0).flatten(2)
