"""On-policy critics: one agent's value, a group's, and a counterfactual baseline."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.data.arrays import Array
from pipeline.data.credit import AgentCredit, Credit, GroupCredit, Places
from pipeline.data.specs import BehaviorSpec
from pipeline.nets.batch import select_rows, tensor
from pipeline.nets.encoders import Body, Encoder
from pipeline.nets.layers import HEADS, MASKED, MLP, linear
from pipeline.nets.lstm import LSTM, Sequences
from pipeline.nets.policy import Policy
from pipeline.nets.preprocessing import ActionPreprocessor, preprocessor_for
from pipeline.nets.settings import NetworkSettings
from pipeline.nets.value_scale import ValueScale

#: As shares of the size of returns: a new critic's guesses, and the least deviation.
_FIRST_GUESS, _LEAST_STD = 0.1, 1e-3
_FEW_PAIRS = 64  # of a query and a token


class ValueHead(ValueScale):
    """A value for each reward stream, on a scale that follows the returns (PopArt)."""

    def __init__(self, inputs: int, streams: int) -> None:
        super().__init__(streams)
        self.layer = linear(inputs, streams)
        nn.init.xavier_uniform_(self.layer.weight)

    @torch.no_grad()
    def initialize(self, optimistic: bool) -> None:
        """Value unusual states most, since their features are larger, or else all states alike.

        Until rewards differ, the policy follows the critic's first guess. A random one drowns
        small rewards, and is as likely to hold the agent still as to move it.
        """
        if optimistic:
            self.layer.weight.abs_()
        else:
            self.layer.weight.mul_(0.1)

    def start(self, reward: Tensor, discount: Tensor) -> None:
        """Take the units of the first rewards [N, streams], if they are not all 0."""
        self.observe(reward, discount)
        if self.unit:
            self.std *= _FIRST_GUESS

    def keep_units(self) -> None:
        """For trained weights that had no scale, whose values `start` would change."""
        if not self.unit:
            self.unit.copy_(self.std.max())

    @torch.no_grad()
    def rescale(self, returns: Tensor) -> None:
        """Move the scale toward that of `returns` [N, streams], and keep the predictions."""
        self.updates += 1
        mean = returns.mean(0)
        variance = self.std.square().lerp(
            returns.var(0, correction=0), (1 / self.updates).clamp(min=0.1)
        )
        std = variance.sqrt().clamp(min=_LEAST_STD * self.unit)
        self.layer.weight *= (self.std / std)[:, None]
        self.layer.bias.copy_((self.layer.bias * self.std + self.mean - mean) / std)
        self.mean.copy_(mean)
        self.std.copy_(std)


class Critic(nn.Module):
    """Gives each row `outputs` estimates for each reward stream: its value, then any baseline.

    A subclass computes `features`. This class preprocesses the observations before them, with a
    normaliser of its own, and adds any LSTM and the value head after them.
    """

    outputs: ClassVar[int] = 1
    #: Whose rewards the value is of.
    credit: ClassVar[type[Credit]] = AgentCredit

    def __init__(
        self, spec: BehaviorSpec, network: NetworkSettings, streams: int, memory: LSTM | None = None
    ) -> None:
        super().__init__()
        self.inputs = preprocessor_for(spec, network.normalize)
        self.actions = ActionPreprocessor(spec.actions)
        self.memory = memory
        if memory is None and network.memory:
            self.memory = LSTM(network.hidden_units, network.memory_size)
        self.head = ValueHead(self.memory.width if self.memory else network.hidden_units, streams)

    def features(
        self, inputs: Sequence[Tensor], actions: Tensor, credit: Any, rows: Array
    ) -> Tensor:
        """[rows, outputs, hidden_units], given the whole table's inputs and actions [R, ...].

        `credit` is the table as the class of that name reads it.
        """
        raise NotImplementedError

    def forward(self, features: Tensor, sequences: Sequences, memory: Tensor) -> Tensor:
        """[N, outputs, streams] on the head's own scale. `memory` is [R, outputs, size]."""
        if self.memory is not None:
            starts, outputs = sequences.starts(memory), range(self.outputs)
            each = [self.memory(features[:, i], sequences, starts[:, i]) for i in outputs]
            features = torch.stack(each, 1)
        estimates: Tensor = self.head.layer(features)
        return estimates


class AgentCritic(Critic):
    """The value of one agent's own future, from its own observation."""

    def __init__(
        self,
        spec: BehaviorSpec,
        network: NetworkSettings,
        streams: int,
        shared: Policy | None = None,
    ) -> None:
        """With a `shared` policy, only the value head is the critic's own."""
        super().__init__(spec, network, streams, shared.memory if shared else None)
        self.inputs = shared.inputs if shared else self.inputs
        self.body = shared.body if shared else Body(spec.sensors, network)

    def features(
        self, inputs: Sequence[Tensor], actions: Tensor, credit: Any, rows: Array
    ) -> Tensor:
        return torch.unsqueeze(self.body(select_rows(inputs, tensor(rows, actions.device))), 1)


def attend(queries: Tensor, tokens: Tensor, visible: Tensor) -> Tensor:
    """Multi-head attention of `queries` [Q, M, width] over `tokens` [K, M, width].

    `visible` [K, Q, M] is 1 where a query may see a token. One that sees none gets zeros.
    """
    _, count, width = tokens.shape
    if len(queries) * len(tokens) <= _FEW_PAIRS:
        # A few long products are far faster than thousands of tiny matrices.
        heads = torch.eye(HEADS, device=tokens.device).repeat_interleave(width // HEADS, 0)
        scores = (tokens[:, None] * queries) @ (heads / math.sqrt(width))  # [K, Q, M, heads]
        weights = (scores + MASKED * (1 - visible[..., None])).softmax(0) * visible[..., None]
        return ((weights @ heads.T) * tokens[:, None]).sum(0)
    q, k = (x.view(len(x), count, HEADS, -1).permute(1, 2, 0, 3) for x in (queries, tokens))
    mask = (MASKED * (1 - visible)).permute(2, 1, 0)[:, None]
    mixed = functional.scaled_dot_product_attention(q, k, k, mask, scale=1 / math.sqrt(width))
    return mixed.permute(2, 0, 1, 3).reshape(-1, count, width) * visible.amax(0)[..., None]


class Members(NamedTuple):
    """What is in the K places of each of the M moments that N rows belong to."""

    places: Places
    moment: Tensor  # [N] each row's moment, from 0 to M
    rows: Tensor  # [K * M] the member's latest row in the table
    present: Tensor  # [K, M] 1 for a member, and 0 for padding
    size: Tensor  # [M, 1] how many are present
    encoded: Tensor  # [K * M, features] its observation
    embedded: Tensor  # [K, M, width] g(o)


class GroupCritic(Critic):
    """A centralised value function, as in MAPPO (Yu et al. 2022).

    In place of a global state it attends over the group's living members, as MA-POCA does (Cohen
    et al. 2021), so groups can have any size. The only query is the members' mean embedding,
    where MA-POCA has a whole layer of self-attention.
    """

    credit = GroupCredit

    def __init__(self, spec: BehaviorSpec, network: NetworkSettings, streams: int) -> None:
        super().__init__(spec, network, streams)
        width = HEADS * math.ceil(network.hidden_units / HEADS)
        self.encoder = Encoder(spec.sensors, network)
        self.obs_embed = MLP(self.encoder.width, width, 1)
        if self.outputs > 1:  # For a baseline.
            self.obs_action_embed = MLP(self.encoder.width + self.actions.width, width, 1)
        self.query = linear(width, width)
        self.mlp = MLP(2 * width + 1, network.hidden_units, network.num_layers)

    def features(
        self, inputs: Sequence[Tensor], actions: Tensor, credit: GroupCredit, rows: Array
    ) -> Tensor:
        return self.value(self.members(inputs, credit, rows))[:, None]

    def members(self, inputs: Sequence[Tensor], credit: GroupCredit, rows: Array) -> Members:
        """Embeds each member once, however many of its groupmates are among `rows`."""
        places, device = credit.places_of(rows), inputs[0].device
        moment, present = tensor(places.moment, device), tensor(places.present, device)
        index = tensor(places.members, device).flatten()
        encoded = self.encoder(select_rows(inputs, index))
        embedded = self.obs_embed(encoded).view(*present.shape, -1)
        return Members(places, moment, index, present, present.sum(0)[:, None], encoded, embedded)

    def value(self, group: Members) -> Tensor:
        """[N, hidden] for V(s), from all the members' observations."""
        mean = (group.embedded * group.present[..., None]).sum(0) / group.size
        mixed = attend(self.query(mean)[None], group.embedded, group.present[:, None])[0]
        # Attention averages, so the group's size goes in beside it.
        value: Tensor = self.mlp(torch.cat([mean, mixed, group.size.log()], 1))
        return value.index_select(0, group.moment)


class CounterfactualCritic(GroupCritic):
    """The group's value, and MA-POCA's counterfactual baseline for each agent (Cohen et al. 2021).

    The baseline is learnt directly. That of Foerster et al. (2018) sums a Q function over the
    agent's own actions instead.
    """

    outputs = 2

    def features(
        self, inputs: Sequence[Tensor], actions: Tensor, credit: GroupCredit, rows: Array
    ) -> Tensor:
        group = self.members(inputs, credit, rows)
        return torch.stack([self.value(group), self.counterfactual_baseline(group, actions)], 1)

    def counterfactual_baseline(self, group: Members, actions: Tensor) -> Tensor:
        """[N, hidden] for the expected return, given every action but the agent's own.

        The agent attends from its own observation g(o) over its groupmates' observations and
        actions f(o, a).
        """
        (places, count), device = group.present.shape, actions.device
        pairs = torch.cat([group.encoded, actions.index_select(0, group.rows)], 1)
        tokens = self.obs_action_embed(pairs).view_as(group.embedded)
        askers, asker = tensor(group.places.askers, device), tensor(group.places.asker, device)
        index = askers * count + torch.arange(count, device=device)  # [Q, M] among the K * M
        own = group.embedded.flatten(0, 1).index_select(0, index.flatten())
        is_other = torch.arange(places, device=device)[:, None, None] != askers  # [K, Q, M]
        queries = self.query(own).view(*askers.shape, -1)
        mixed = attend(queries, tokens, group.present[:, None] * is_other)
        parts = select_rows((own, mixed.flatten(0, 1)), asker)
        # The size is negated here, which tells the shared layers that this is a baseline.
        size = -1 - group.size.index_select(0, group.moment).log()
        baseline: Tensor = self.mlp(torch.cat([*parts, size], 1))
        return baseline
