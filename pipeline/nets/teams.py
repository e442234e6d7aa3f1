"""The policies of a team's members as one policy, and their players as one player."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.data.arrays import Array
from pipeline.data.specs import BehaviorSpec
from pipeline.data.state import Stateful
from pipeline.data.step import Actions, Step
from pipeline.data.teams import TeamSpec, members_of, rows_by_member
from pipeline.nets.batch import tensor
from pipeline.nets.lstm import Sequences
from pipeline.nets.players import Player
from pipeline.nets.policy import Policy
from pipeline.nets.preprocessing import ActionPreprocessor, Preprocessor


class TeamPolicy(Policy):
    """Gives each row to the policy of its member, and pads the outputs with zeros.

    The members share no weights. Each is an ordinary `Policy`, and is saved and exported as one.
    Layers such as `body` and `memory` are the members', under `policies`.
    """

    spec: TeamSpec

    def __init__(self, spec: TeamSpec, policies: Sequence[Policy]) -> None:
        nn.Module.__init__(self)  # It has no layers of its own.
        first, size = policies[0], spec.actions.continuous
        self.spec, self.policies = spec.for_policy, list(policies)
        self.settings, self.squash, self.greedy = first.settings, first.squash, first.greedy
        self.members = nn.ModuleList(policies)
        self.inputs = _MemberNormalizers(self.spec, self.policies)
        self.actions = ActionPreprocessor(spec.actions)
        self._columns = []  # for each member, where its outputs are among the team's
        for policy, choices in zip(policies, spec.choices, strict=True):
            means = np.arange(policy.spec.actions.continuous)
            self._columns.append(np.concatenate([means, size + means, 2 * size + choices]))

    def forward(
        self, inputs: Sequence[Tensor], sequences: Sequences | None, memory: Tensor | None
    ) -> Tensor:
        outputs = self._zeros(inputs)
        for member, rows in rows_by_member([inputs[0].cpu().numpy()]):
            policy, index = self.policies[member], tensor(rows, self.device)
            own, start = None, None
            if sequences is not None and memory is not None:
                own, numbers = sequences.among(rows)
                start = memory[tensor(numbers, self.device)]
            seen = policy.inputs([inputs[i][index] for i in self.spec.places[member]])
            columns = tensor(self._columns[member], self.device)
            outputs[index[:, None], columns] = policy(seen, own, start)
        return outputs

    def step(self, obs: Sequence[Tensor], memory: Tensor) -> tuple[Tensor, Tensor]:
        outputs, after = self._zeros(obs), torch.empty_like(memory)
        for member, rows in rows_by_member([obs[0].cpu().numpy()]):
            index, columns = tensor(rows, self.device), tensor(self._columns[member], self.device)
            seen = [obs[i][index] for i in self.spec.places[member]]
            own, after[index] = self.policies[member].step(seen, memory[index])
            outputs[index[:, None], columns] = own
        return outputs, after

    def weights_of_parts(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Weights that make a mean over an action's parts a mean over the member's own.

        They are [N, continuous + branches], and the same for the continuous values alone.
        """
        size, branches = self.spec.actions.continuous, len(self.spec.actions.branches)
        own = np.array(
            [
                np.append(
                    np.arange(size) < actions.continuous,
                    np.arange(branches) < len(actions.branches),
                )
                for actions in (spec.actions for spec in self.spec.members)
            ],
            np.float32,
        )
        member = inputs[0][:, 0].long()
        every, gaussians = (
            x * x.shape[1] / x.sum(1, keepdims=True).clip(1) for x in (own, own[:, :size])
        )
        return tensor(every, self.device)[member], tensor(gaussians, self.device)[member]

    def _zeros(self, obs: Sequence[Tensor]) -> Tensor:
        actions = self.spec.actions
        return obs[0].new_zeros(len(obs[0]), 2 * actions.continuous + actions.choices)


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
