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
from pipeline.nets.layers import HEADS, IMPOSSIBLE, MLP, linear, normed
from pipeline.nets.memory import Memory, Runs
from pipeline.nets.policy import Policy


class ValueHead(nn.Module):
    """One value for each reward stream, learnt on the scale of that stream's returns (PopArt)."""

    mean: Tensor
    std: Tensor
    updates: Tensor

    def __init__(self, inputs: int, streams: int) -> None:
        super().__init__()
        self.layer = linear(inputs, streams, 0.1)
        self.register_buffer("mean", torch.zeros(streams))
        self.register_buffer("std", torch.ones(streams))
        self.register_buffer("updates", torch.zeros(()))

    @torch.no_grad()
    def rescale(self, returns: Tensor) -> None:
        """Move the scale toward that of `returns` [N, streams], and keep every prediction."""
        self.updates += 1
        rate = (1 / self.updates).clamp(min=0.1)
        mean = self.mean.lerp(returns.mean(0), rate)
        variance = self.std.square().lerp((returns - mean).square().mean(0), rate)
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
            starts = memory[runs.first]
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
    """Attention over a group's living members (Cohen et al. 2021, MA-POCA).

    The value attends over every member's observation g(o). Agent j's baseline attends, from j's
    own g(o), over the others' observations and actions f(o, a), so it never sees j's action.
    Each member is embedded once and the value is computed once, however large the group.
    """

    def __init__(self, policy: Policy, streams: int, baseline: bool) -> None:
        super().__init__(policy, streams)
        settings = policy.settings
        self.outputs = 1 + baseline
        self.width = width = HEADS * math.ceil(settings.hidden_units / HEADS)
        self.encoder = Encoder(policy.spec.sensors, settings)
        self.seeing = MLP(self.encoder.width, width, 1)
        self.doing = MLP(self.encoder.width + policy.actions.width, width, 1) if baseline else None
        self.query, self.key, self.value, self.out = (
            linear(width, width, math.sqrt(0.125)) for _ in range(4)
        )
        self.mlp = MLP(width + 1, settings.hidden_units, settings.num_layers)

    def credit(self, table: Table) -> Credit:
        return Together(table)

    def features(
        self, inputs: Sequence[Tensor], actions: Tensor, credit: Credit, rows: Array
    ) -> Tensor:
        assert isinstance(credit, Together)
        device, width = actions.device, self.width
        moments, moment = np.unique(credit.moment[rows], return_inverse=True)
        members = credit.members[moments]
        members = members[:, : np.count_nonzero((members != NONE).any(axis=0))]
        count, seats = members.shape  # M moments of K seats
        index = tensor(members.clip(0).ravel(), device)
        present = tensor((members != NONE).astype(np.float32), device)  # [M, K]
        size = present.sum(1, keepdim=True)
        share = (present / size)[:, None]  # [M, 1, K]
        absent = IMPOSSIBLE * (1 - present[:, None, None])

        def heads(x: Tensor) -> Tensor:
            return x.view(count, seats, HEADS, -1).transpose(1, 2)  # [M, heads, K, width / heads]

        encoded = self.encoder(picked(inputs, index))
        seen = normed(self.seeing(encoded), width)  # [M * K, width]
        query = heads(self.query(seen)) / math.sqrt(width)
        values, scores = heads(self.value(seen)), query @ heads(self.key(seen)).mT
        mixed = (share[:, None] @ _softmax(scores + absent) @ values).view(count, width)
        own = (share @ seen.view(count, seats, width)).view(count, width)
        by_row = tensor(moment, device)
        if self.doing is None:
            return self._finish(mixed, own, size).index_select(0, by_row)[:, None]

        acted = normed(self.doing(torch.cat([encoded, actions.index_select(0, index)], 1)), width)
        itself = torch.eye(seats, dtype=torch.bool, device=device)
        scores = torch.where(itself, scores, query @ heads(self.key(acted)).mT)
        weights = _softmax(scores + absent)
        others = weights.masked_fill(itself, 0.0) @ heads(self.value(acted))
        blind = torch.addcmul(others, weights.diagonal(dim1=2, dim2=3)[..., None], values)
        token = tensor(moment * seats + credit.seat[rows].clip(max=seats - 1), device)
        both = self._finish(
            torch.cat([mixed, blind.transpose(1, 2).reshape(-1, width).index_select(0, token)]),
            torch.cat([own, seen.index_select(0, token)]),
            torch.cat([size, size[by_row]]),
        )
        order = np.stack([moment, count + np.arange(len(rows))], 1).ravel()
        return both.index_select(0, tensor(order, device)).view(len(rows), 2, -1)

    def _finish(self, mixed: Tensor, own: Tensor, size: Tensor) -> Tensor:
        """Attention averages, so the group's size goes in beside it."""
        return self.mlp.forward(
            torch.cat([normed(self.out(mixed) + own, self.width), size.log()], 1)
        )


def _softmax(scores: Tensor) -> Tensor:
    """Over the last axis. It is short, and softmax is many times faster with a long one inside."""
    return functional.softmax(scores.movedim(-1, 0), 0).movedim(0, -1)
