"""The policies of a team's members as one policy, and their players as one player."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.data.arrays import Array, padded
from pipeline.data.specs import BehaviorSpec
from pipeline.data.state import Stateful
from pipeline.data.step import Actions, Step
from pipeline.data.teams import TeamSpec, members_of, rows_by_member
from pipeline.nets.batch import select_rows, tensor
from pipeline.nets.lstm import Sequences
from pipeline.nets.players import Player
from pipeline.nets.policy import Policy
from pipeline.nets.preprocessing import ActionPreprocessor, Preprocessor


class Route(NamedTuple):
    """The rows that go to one member."""

    member: int
    rows: Array
    sequences: Sequences | None  # Those that they make, if the policy has memory,
    numbers: Array | None  # and which of the team's sequences those are.


@dataclass(frozen=True)
class RoutedSequences(Sequences):
    routes: list[Route]
    back: Array  # [N] each row's place among those of all the routes


class TeamPolicy(Policy):
    """Gives each row to the policy of its member, and pads the outputs with zeros.

    The members share no weights. Each is an ordinary `Policy`, and is saved and exported as one.
    Layers such as `body` and `memory` are the members', under `policies`.
    """

    spec: TeamSpec
    sources: Tensor  # [members, outputs] the member's own output for each, or the one past its last
    parts: Tensor  # [members, continuous + branches] the weight of each part of the action
    gaussians: Tensor  # [members, continuous] the same among the continuous values alone

    def __init__(self, spec: TeamSpec, policies: Sequence[Policy]) -> None:
        nn.Module.__init__(self)  # It has no layers of its own.
        first, size = policies[0], spec.actions.continuous
        self.spec, self.policies = spec.for_policy, list(policies)
        self.settings, self.squash, self.greedy = first.settings, first.squash, first.greedy
        self.members = nn.ModuleList(policies)
        self.inputs = _MemberNormalizers(self.spec, self.policies)
        self.actions = ActionPreprocessor(spec.actions)
        branches = len(spec.actions.branches)
        sources = np.empty((len(policies), 2 * size + spec.actions.choices), np.int64)
        parts = np.zeros((len(policies), size + branches), np.float32)
        for member, (policy, choices) in enumerate(zip(policies, spec.choices, strict=True)):
            means = np.arange(policy.spec.actions.continuous)
            columns = np.concatenate([means, size + means, 2 * size + choices])
            sources[member] = len(columns)
            sources[member, columns] = np.arange(len(columns))
            parts[member, means] = 1
            parts[member, size : size + len(policy.spec.actions.branches)] = 1
        self.register_buffer("sources", torch.tensor(sources), persistent=False)
        for name, own in (("parts", parts), ("gaussians", parts[:, :size])):
            weights = own * own.shape[1] / own.sum(1, keepdims=True).clip(1)
            self.register_buffer(name, torch.tensor(weights), persistent=False)

    def routed(self, sequences: Sequences, obs: Sequence[Array], rows: Array) -> Sequences:
        routes, back = self._routes(obs[0][rows], sequences)
        return RoutedSequences(**vars(sequences), routes=routes, back=back)

    def _routes(self, member: Array, sequences: Sequences | None) -> tuple[list[Route], Array]:
        routes, back, start = [], np.empty(len(member), np.int64), 0
        for number, rows in rows_by_member([member]):
            back[rows] = start + np.arange(len(rows))
            if sequences is not None and self.settings.memory:
                routes.append(Route(number, rows, *sequences.among(rows)))
            else:
                routes.append(Route(number, padded(rows), None, None))
            start += len(routes[-1].rows)
        return routes, back

    def forward(
        self, inputs: Sequence[Tensor], sequences: Sequences | None, memory: Tensor | None
    ) -> Tensor:
        if isinstance(sequences, RoutedSequences):
            routes, back = sequences.routes, sequences.back
        else:
            routes, back = self._routes(inputs[0].cpu().numpy(), sequences)
        outputs = []
        for member, rows, own, numbers in routes:
            policy, start = self.policies[member], None
            if numbers is not None and memory is not None:
                start = memory[tensor(numbers, self.device)]
            seen = policy.inputs(self._seen_by(member, inputs, tensor(rows, self.device)))
            outputs.append(self._widened(member, policy(seen, own, start)))
        return torch.cat(outputs).index_select(0, tensor(back, self.device))

    def step(self, obs: Sequence[Tensor], memory: Tensor) -> tuple[Tensor, Tensor]:
        outputs = obs[0].new_empty(len(memory), self.sources.shape[1])
        after = torch.empty_like(memory)
        for member, rows in rows_by_member([obs[0].cpu().numpy()]):
            index, policy = tensor(rows, self.device), self.policies[member]
            own, after[index] = policy.step(self._seen_by(member, obs, index), memory[index])
            outputs[index] = self._widened(member, own)
        return outputs, after

    def weights_of_parts(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Weights that make a mean over an action's parts a mean over the member's own.

        They are [N, continuous + branches], and the same for the continuous values alone.
        """
        member = inputs[0][:, 0].long()
        return self.parts[member], self.gaussians[member]

    def _seen_by(self, member: int, obs: Sequence[Tensor], index: Tensor) -> tuple[Tensor, ...]:
        return select_rows((obs[i] for i in self.spec.places[member]), index)

    def _widened(self, member: int, outputs: Tensor) -> Tensor:
        """A member's outputs in the team's columns."""
        with_zero = torch.cat([outputs, outputs.new_zeros(len(outputs), 1)], 1)
        return with_zero.index_select(1, self.sources[member])


class _MemberNormalizers(Preprocessor):
    """Leaves observations raw, since each member preprocesses its own rows."""

    def __init__(self, spec: TeamSpec, policies: Sequence[Policy]) -> None:
        super().__init__((), False)
        self._spec, self._policies = spec, policies

    def forward(self, obs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(obs[: len(self._spec.sensors)])

    def update(self, obs: Sequence[Array], rows: Array) -> None:
        for member, own in rows_by_member([obs[0][rows]]):
            seen = [obs[i] for i in self._spec.places[member]]
            self._policies[member].inputs.update(seen, rows[own])


def policies_of(name: str, policy: Policy) -> dict[str, Policy]:
    """By behaviour: a team's members, or else the one policy."""
    if isinstance(policy, TeamPolicy):
        return dict(zip(policy.spec.names, policy.policies, strict=True))
    return {name: policy}


class TeamPlayer(Stateful):
    saved = ("players",)

    def __init__(self, spec: TeamSpec, players: Mapping[str, Player]) -> None:
        self.spec, self.players = spec, dict(players)

    def act(self, step: Step, age: Array) -> Actions:
        spec, actions = self.spec, Actions.zeros(len(step), self.spec)
        for member, rows in rows_by_member(step.obs):
            own = self.players[spec.names[member]].act(spec.unpad(member, step[rows]), age[rows])
            actions[rows] = spec.pad_actions(member, own)
        return actions


def player_for(
    name: str, spec: BehaviorSpec, make: Callable[[str, BehaviorSpec], Player]
) -> Player:
    """The player of a behaviour or a team. `make` gives the player of one behaviour."""
    spec = spec.for_policy
    players = {each: make(each, own) for each, own in members_of(name, spec).items()}
    return TeamPlayer(spec, players) if isinstance(spec, TeamSpec) else players[name]
