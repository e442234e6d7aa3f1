"""Soft actor-critic for a team, with an attention critic over its living members."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.algos import soft
from pipeline.algos.base import LearnerContext, Values, target_network
from pipeline.algos.recording import GroupRecordingActor, RecordingActor
from pipeline.algos.reinforcement import build_signals
from pipeline.algos.smoothing import Stretches
from pipeline.algos.team_learner import TeamLearner, TeamReplaySettings, TeamRows
from pipeline.algos.team_replay import TeamReplay, TeamTransitions
from pipeline.data.arrays import NONE, Array, padded, round_length
from pipeline.data.credit import GroupCredit
from pipeline.data.specs import BehaviorSpec
from pipeline.data.step import ACTIVE
from pipeline.nets.adam import Adam, AdamStep
from pipeline.nets.batch import Batch, read, select_rows, tensor
from pipeline.nets.critics import attend
from pipeline.nets.encoders import Encoder
from pipeline.nets.layers import HEADS, MLP, layer_norm, linear
from pipeline.nets.players import Actor
from pipeline.nets.policy import Policy
from pipeline.nets.preprocessing import preprocessor_for
from pipeline.nets.q_critics import joined
from pipeline.nets.settings import NetworkSettings
from pipeline.nets.teams import TeamPolicy
from pipeline.nets.twins import TwinShape
from pipeline.rewards.signal import Metrics, RewardSignal


class MASACSettings(TeamReplaySettings, soft.SoftSettings):
    pass


class TeamQCritics(nn.Module):
    """Twin Q functions of the team, as each member sees its own part in it.

    A member attends from its own observation over its groupmates' observations and actions, as in
    MAAC (Iqbal and Sha 2019). Its continuous action is an input, and each choice has an output.
    """

    def __init__(
        self, spec: BehaviorSpec, network: NetworkSettings, streams: int, twins: TwinShape
    ) -> None:
        super().__init__()
        self.streams = streams
        actions, width = spec.actions, HEADS * math.ceil(network.hidden_units / HEADS)
        self.inputs = preprocessor_for(spec, network.normalize)
        self.encoder = Encoder(spec.sensors, network)
        seen = self.encoder.width + network.memory_size
        self.obs_embed = MLP(seen, width, 1)
        self.obs_action_embed = MLP(seen + actions.continuous + actions.choices, width, 1)
        self.query = linear(width, width)
        inputs, outputs = 2 * width + 1 + actions.continuous, max(actions.choices, 1)
        self.twins = twins.build(inputs, outputs * streams)

    def state(
        self, obs: Sequence[Tensor], memory: Tensor, actions: Tensor, present: Tensor
    ) -> Tensor:
        """[K * M, features] for each member: all but its own action. `present` is [K, M]."""
        seen = torch.cat([self.encoder(self.inputs(obs)), memory], 1)
        own = self.obs_embed(seen)
        tokens = self.obs_action_embed(torch.cat([seen, actions], 1)).view(*present.shape, -1)
        others = present[:, None] * (1 - torch.eye(len(present), device=seen.device))[..., None]
        mixed = attend(self.query(own).view_as(tokens), tokens, others).flatten(0, 1)
        size = present.sum(0).log().repeat(len(present))[:, None]
        return torch.cat([layer_norm(torch.cat([own, mixed], 1), 2 * own.shape[1]), size], 1)

    def forward(self, state: Tensor, action: Tensor | None, beside: Tensor | None = None) -> Tensor:
        """[2, N, choices or 1, streams], as `QCritics` gives them."""
        q = self.twins(joined(state, action), beside=beside)
        return torch.unflatten(q, 2, (-1, self.streams))


class Moments(NamedTuple):
    """The K places in each of M moments, and the D members among them that decide.

    To make D a round number, the first deciders come again. They have no weight in a loss, and to
    batch norm they are a few more rows of the same kind.
    """

    members: Tensor  # [K * M] each place's row among the batch's. Padding lands on any.
    present: Tensor  # [K, M] 1 for a member, and 0 for padding
    places: Tensor  # [D] the deciders', among the K * M
    rows: Tensor  # [D] their rows among the batch's
    deciding: Tensor  # [K * M, 1] whether each place is among those
    moment: Tensor  # [D] from 0 to M
    weight: Tensor  # [D] each one's share of its moment

    @classmethod
    def of(
        cls, members: Array, deciding: Array, count: int, rows: Array, device: torch.device
    ) -> Self:
        """`members` and `deciding` are [M, K], `count` is D, and `rows` are the batch's."""
        index, present = rows.searchsorted(members.T.ravel()), members.T != NONE
        decides = deciding.T & present
        places = padded(np.flatnonzero(decides), count)
        moment = places % len(members)
        weight = (1 / decides.sum(0)[moment]).astype(np.float32)
        weight[np.count_nonzero(decides) :] = 0
        whole = (index, present.astype(np.float32), places, index[places], decides.reshape(-1, 1))
        return cls(*(tensor(each, device) for each in (*whole, moment, weight)))

    def mean(self, values: Tensor) -> Tensor:
        """[D, features] to the mean [M, features] of each moment's deciders."""
        total = values.new_zeros(self.present.shape[1], values.shape[1])
        return total.index_add(0, self.moment, self.weight[:, None] * values)


class SoftBatch(NamedTuple):
    """M transitions of a group."""

    rows: TeamRows
    memory: Tensor  # [N, size] the policy's at each of those rows
    now: Moments
    later: Moments
    reward: Tensor  # [M, streams] on the way
    discount: Tensor  # [M, streams] of the later value


class MASAC(TeamLearner):
    """SAC (Haarnoja et al. 2018) with a centralised critic, and one reward for the whole group.

    Each member improves against its groupmates' present policies. The soft value of a moment is
    the mean of its deciding members' own estimates, each with its own entropy bonus.
    """

    saved = (*TeamLearner.saved, "critics", "targets", "temperature", "actor_adam", "critic_adam")
    settings: MASACSettings

    def __init__(
        self,
        settings: MASACSettings,
        context: LearnerContext,
        policy: Policy,
        table: TeamReplay,
        signals: dict[str, RewardSignal],
        critics: TeamQCritics,
    ) -> None:
        super().__init__(settings, context, policy, table, signals)
        self.critics, self.targets = critics, target_network(critics)
        self._target_weights: list[Tensor] = list(self.targets.parameters())
        # There is one temperature for the continuous part, and one for all the branches.
        start = torch.full((2,), math.log(settings.init_entcoef), device=self.device)
        self.temperature = nn.ParameterDict({"log_alpha": nn.Parameter(start)})
        actor = [*policy.parameters(), *self.temperature.parameters()]
        self.actor_adam = Adam(actor, settings.max_grad_norm)
        self.critic_adam = Adam(critics.parameters(), settings.max_grad_norm)
        actions = context.spec.actions
        self.branches = max(len(actions.branches), 1)
        self.shares = soft.entropy_shares(actions).to(self.device)
        # [parts] which temperature each part of the action has.
        self._temperature_of = torch.ones_like(self.shares, dtype=torch.int64)
        self._temperature_of[0] = 0 if actions.continuous else 1

    @classmethod
    def build(cls, settings: MASACSettings, context: LearnerContext) -> Self:
        spec, network = context.spec, settings.network
        policy, signals = context.new_policy(network, "tanh"), build_signals(settings, context)
        critics = TeamQCritics(spec, network, len(signals), settings.twins)
        replay = TeamReplay(spec, settings.buffer_size, memory=network.memory_size)
        return cls(settings, context, policy, replay, signals, critics.to(context.device))

    def networks(self) -> dict[str, nn.Module]:
        return {"policy": self.policy, "critics": self.critics, "targets": self.targets}

    def value_networks(self) -> dict[str, nn.Module]:
        return {"critics": self.critics, "scale": self.scale, "temperature": self.temperature}

    def optimizers(self) -> dict[str, Adam]:
        return {"the critics": self.critic_adam, "the policy": self.actor_adam}

    def recording_actor(self, actor: Actor) -> RecordingActor:
        return GroupRecordingActor(actor, self.table, self.settings.noise_hold)

    def update(self, batch: TeamTransitions) -> Metrics:
        rows, device = self.rows_of(batch), self.device
        ends = [(batch.members, batch.first_deciding), (batch.next_members, batch.deciding)]
        # One number of deciders, with the rows in step with it, makes for few graphs.
        count = round_length(max(np.count_nonzero(asks & (who != NONE)) for who, asks in ends))
        seen = self.read_rows(rows, 2 * count)
        now, later = (Moments.of(*each, count, rows, device) for each in ends)
        prepared = SoftBatch(
            seen,
            self.memory_at(padded(rows, len(seen.data.discrete))),
            now,
            later,
            *self.team_reward(batch),
        )
        steps = soft.next_steps(
            self.critic_adam, self.actor_adam, self.settings, self.learning_rate
        )
        return self.traced(prepared, *steps, self.recent_stretches() if steps[1] else None)

    def gradient_step(
        self,
        batch: SoftBatch,
        critic_step: AdamStep,
        actor_step: AdamStep | None,
        stretches: Stretches | None,
    ) -> Metrics:
        """Of the critics, and perhaps of the policy and the temperatures."""
        rows, memory, now, later, reward, discount = batch
        settings, spec, data = self.settings, self.table.spec.actions, rows.data
        with torch.set_grad_enabled(actor_step is not None):
            outputs = rows.outputs(self.policy)
            sample = soft.sample_policy(self.policy, outputs, data.mask, self.own_values(data))
        taken = self.policy.actions(*data.taken)
        fresh = self.whole_action(sample)
        log_alpha = self.temperature["log_alpha"][self._temperature_of]
        alpha = log_alpha.detach().exp()
        bonus = sample.entropy @ (alpha * self.shares)

        def state(critics: TeamQCritics, moments: Moments, decisions: Tensor) -> Tensor:
            """[D, features] if the deciders do as `decisions` says, and the rest keep on."""
            index, places = moments.members, moments.places
            actions = torch.where(moments.deciding, decisions[index], taken[index])
            obs = select_rows(data.obs, index)
            return critics.state(obs, memory[index], actions, moments.present)[places]

        state_now = state(self.critics, now, taken)
        action, one_hot = taken[now.rows].split([spec.continuous, spec.choices], 1)
        with torch.no_grad():
            state_later, ahead = state(self.targets, later, fresh), sample.at(later.rows)
            q = self.targets(state_later, ahead.action, beside=joined(state_now, action))
            value = later.mean(soft.soft_value(q, ahead, bonus[later.rows], self.branches))
            target = reward + discount * value
        q = self.critics(state_now, action, beside=joined(state_later, ahead.action))
        q = soft.q_of_taken(q, one_hot[:, :, None] if spec.branches else None, self.branches)
        weight = now.weight / len(target)
        errors = 0.5 * (q - target[now.moment]).square().mean(2) @ weight
        self.critic_adam.descend(errors.sum(), critic_step)
        self.critics.twins.project()
        metrics = self.by_stream("Value", self.scale.in_game_units(value.mean(0)))
        metrics |= {"Losses/Q1 Loss": errors[0].detach(), "Losses/Q2 Loss": errors[1].detach()}

        if actor_step:
            with torch.no_grad():
                state_now = state(self.critics, now, fresh)
            own = sample.at(now.rows)
            q = self.critics(state_now, own.action)
            value = soft.soft_value(q, own, bonus[now.rows], self.branches, settings.policy_q)
            loss, entropy = -weight @ value.mean(1), weight @ own.entropy.detach()
            surplus = (entropy - weight @ self.target_entropy(data)[now.rows]) * self.shares
            total, more = self.smoothed(loss + log_alpha @ surplus, stretches)
            self.actor_adam.descend(total, actor_step)
            metrics |= more | {
                "Losses/Policy Loss": loss.detach(),
                "Policy/Entropy": entropy @ self.shares,
            }
            metrics |= soft.temperature_metrics(spec, alpha)
        soft.polyak_average(self._target_weights, self.critic_adam.parameters, settings.tau)
        return metrics

    @torch.no_grad()
    def estimate_values(self, stream: int) -> Values:
        """A member's value is given what its groupmates did, so it is a counterfactual baseline."""
        table, device, credit = self.table, self.device, GroupCredit(self.table)
        compared = np.zeros((len(table), 3, len(self.signals)), np.float32)
        alpha = self.temperature["log_alpha"][self._temperature_of].exp()
        for rows in table.in_chunks(table.transitions()):
            moments, moment = np.unique(credit.moment[rows], return_inverse=True)
            members = credit.members[moments].T  # [K, M]
            index, present = members.clip(0).ravel(), (members != NONE).astype(np.float32)
            group, own = Batch.of(table, index, device), Batch.of(table, rows, device)
            actions = self.policy.actions(*group.taken)
            state = self.critics.state(
                group.obs, self.memory_at(index), actions, tensor(present, device)
            )
            (outputs,) = read(table, ["outputs"], rows, device)
            places = tensor(credit.position[rows] * len(moments) + moment, device)  # among K * M
            compared[rows] = soft.compare_with_policy(
                partial(self.critics, state[places]),
                partial(soft.sample_policy, self.policy, outputs, own.mask, self.own_values(own)),
                table.spec.actions,
                self.policy.actions(*own.taken),
                alpha * self.shares,
            ).numpy()
        return soft.plain_values(self, credit, compared, stream)

    def memory_at(self, rows: Array) -> Tensor:
        """[N, memory] the policy's. No one acts at a last row, so that takes the row before's."""
        previous = self.table["previous"][rows]
        is_last = (self.table["status"][rows] != ACTIVE) & (previous != NONE)
        return read(self.table, ["memory"], np.where(is_last, previous, rows), self.device)[0]

    def own_values(self, data: Batch) -> Tensor:
        """[N, continuous] 1 for a value of the member's own action, and 0 for a team's padding."""
        if isinstance(self.policy, TeamPolicy):
            return (self.policy.weights_of_parts(data.obs)[1] > 0).float()
        return torch.ones_like(data.continuous)

    def target_entropy(self, data: Batch) -> Tensor:
        """[N, parts]"""
        spec, own = self.table.spec.actions, self.own_values(data)
        mask = own.new_ones(len(own), spec.choices) if data.mask is None else data.mask
        return soft.entropy_targets(self.settings, spec, mask, own)

    @torch.no_grad()
    def whole_action(self, sample: soft.PolicySample) -> Tensor:
        """[N, continuous + choices] one draw of each whole action, as groupmates would see it."""
        parts = [] if sample.action is None else [sample.action]
        if sample.probs is not None:
            for probs in sample.probs[:, :, 0].split(list(self.table.spec.actions.branches), 1):
                # The Gumbel-max trick, on probabilities.
                choice = (probs / torch.empty_like(probs).exponential_()).argmax(1, keepdim=True)
                parts.append(torch.zeros_like(probs).scatter_(1, choice, 1.0))
        return torch.cat(parts, 1)
