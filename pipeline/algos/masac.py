"""Soft actor-critic for a team, with an attention critic over its living members."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.algos.base import LearnerContext, target_network
from pipeline.algos.team_learner import TeamLearner, TeamReplaySettings
from pipeline.algos.team_replay import TeamReplay, TeamTransitions
from pipeline.data.arrays import NONE, Array
from pipeline.data.specs import BehaviorSpec
from pipeline.data.step import ACTIVE
from pipeline.nets.adam import Adam
from pipeline.nets.batch import Batch, read, select_rows, tensor
from pipeline.nets.critics import attend
from pipeline.nets.distributions import Distribution, tanh_log_jacobian
from pipeline.nets.encoders import Encoder
from pipeline.nets.layers import HEADS, MLP, TwinMLP, layer_norm, linear
from pipeline.nets.policy import Policy
from pipeline.nets.preprocessing import preprocessor_for
from pipeline.nets.settings import NetworkSettings
from pipeline.nets.teams import TeamPolicy
from pipeline.rewards.signal import Metrics
from pipeline.settings.base import Initial, Positive, Share


class MASACSettings(TeamReplaySettings):
    tau: Share
    init_entcoef: Initial[Positive]
    entropy_share: Share


class TeamQCritics(nn.Module):
    """Twin Q functions of the team, as each member sees its own part in it.

    A member attends from its own observation over its groupmates' observations and actions, as in
    MAAC (Iqbal and Sha 2019). Its continuous action is an input, and each choice has an output.
    """

    def __init__(self, spec: BehaviorSpec, network: NetworkSettings) -> None:
        super().__init__()
        actions, width = spec.actions, HEADS * math.ceil(network.hidden_units / HEADS)
        self.inputs = preprocessor_for(spec, network.normalize)
        self.encoder = Encoder(spec.sensors, network)
        seen = self.encoder.width + network.memory_size
        self.obs_embed = MLP(seen, width, 1)
        self.obs_action_embed = MLP(seen + actions.continuous + actions.choices, width, 1)
        self.query = linear(width, width)
        inputs, outputs = 2 * width + 1 + actions.continuous, max(actions.choices, 1)
        self.twins = TwinMLP(inputs, network.hidden_units, network.num_layers, outputs)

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

    def forward(self, state: Tensor, continuous: Tensor) -> Tensor:
        """[2, N, choices or 1], for continuous actions [N, continuous] in -1..1."""
        q: Tensor = self.twins(torch.cat([state, continuous], 1))
        return q


class Sample(NamedTuple):
    """What the present policy would do at N rows."""

    continuous: Tensor  # [N, continuous] a reparameterised sample, in -1..1
    probs: Tensor  # [N, choices]
    action: Tensor  # [N, continuous + choices] one whole action, with no gradient
    entropy: Tensor  # [N, 2] of the continuous part, and of the branches
    target: Tensor  # [N, 2] what those should be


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
        critics: TeamQCritics,
    ) -> None:
        super().__init__(settings, context, policy, table)
        self.critics, self.targets = critics, target_network(critics)
        start = torch.full((2,), math.log(settings.init_entcoef), device=self.device)
        self.temperature = nn.ParameterDict({"log_alpha": nn.Parameter(start)})
        actor = [*policy.parameters(), *self.temperature.parameters()]
        self.actor_adam = Adam(actor, settings.max_grad_norm)
        self.critic_adam = Adam(critics.parameters(), settings.max_grad_norm)
        self.branches = max(len(context.spec.actions.branches), 1)

    @classmethod
    def build(cls, settings: MASACSettings, context: LearnerContext) -> Self:
        spec, network = context.spec, settings.network
        policy, critics = context.new_policy(network, "tanh"), TeamQCritics(spec, network)
        replay = TeamReplay(spec, settings.buffer_size, memory=network.memory_size)
        return cls(settings, context, policy, replay, critics.to(context.device))

    def networks(self) -> dict[str, nn.Module]:
        return {"policy": self.policy, "critics": self.critics, "targets": self.targets}

    def check(self) -> None:
        self.critic_adam.check("the critics")
        self.actor_adam.check("the policy")

    def update(self, batch: TeamTransitions) -> Metrics:
        """One gradient step of the critics, then of the policy and the temperatures."""
        device, rows, spec = self.device, self.rows_of(batch), self.table.spec.actions
        data, memory = Batch.of(self.table, rows, device), self.memory_at(rows)
        sample = self.sample_policy(data, rows)
        taken = self.policy.actions(data.continuous, data.discrete)
        log_alpha = self.temperature["log_alpha"]
        alpha = log_alpha.detach().exp()

        def moment(members: Array, deciding: Array) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            """Its members' places among `rows`, who is present, and each decider's weight."""
            index = tensor(rows.searchsorted(members.T.ravel()), device)  # Padding lands anywhere.
            present = tensor(members.T != NONE, device).float()
            decides = tensor((deciding & (members != NONE)).T, device).float()
            weight = (decides / decides.sum(0).clamp(min=1)).flatten()
            fresh = torch.where(weight[:, None] > 0, sample.action[index], taken[index])
            return index, present, weight, fresh

        def soft_value(q: Tensor, index: Tensor) -> Tensor:
            """[2, K * M] with the expectation over the member's own choices."""
            expected = (
                (q * sample.probs[index]).sum(2) / self.branches if spec.branches else q[..., 0]
            )
            return torch.add(expected, sample.entropy[index] @ alpha)

        with torch.no_grad():
            index, present, weight, fresh = moment(batch.next_members, batch.deciding)
            state = self.targets.state(select_rows(data.obs, index), memory[index], fresh, present)
            value = soft_value(self.targets(state, sample.continuous[index]), index).amin(0)
            value = (value * weight).view_as(present).sum(0)
            strength = self.settings.reward_signals["extrinsic"].strength
            target = (
                strength * tensor(batch.reward, device) + tensor(batch.discount, device) * value
            )

        index, present, weight, fresh = moment(batch.members, batch.first_deciding)
        obs, weight = select_rows(data.obs, index), weight / len(target)
        state = self.critics.state(obs, memory[index], taken[index], present)
        continuous, one_hot = taken[index].split([spec.continuous, spec.choices], 1)
        q = self.critics(state, continuous)
        q = (q * one_hot).sum(2) / self.branches if spec.branches else q[..., 0]
        errors = 0.5 * (q - target.repeat(len(present))).square() @ weight
        self.critic_adam.minimise(errors.sum(), self.learning_rate)

        with torch.no_grad():
            state = self.critics.state(obs, memory[index], fresh, present)
        loss = -soft_value(self.critics(state, sample.continuous[index]), index).mean(0) @ weight
        surplus = weight @ (sample.entropy - sample.target).detach()[index]
        self.actor_adam.minimise(loss + log_alpha @ surplus, self.learning_rate)
        with torch.no_grad():  # Polyak averaging.
            for old, new in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
                old.lerp_(new, self.settings.tau)

        metrics: Metrics = {
            "Losses/Q1 Loss": errors[0].detach(),
            "Losses/Q2 Loss": errors[1].detach(),
        }
        metrics |= {"Losses/Policy Loss": loss.detach(), "Policy/Extrinsic Value": value.mean()}
        metrics["Policy/Entropy"] = weight @ sample.entropy.detach()[index].sum(1)
        for part, (name, size) in enumerate(
            (("Continuous", spec.continuous), ("Discrete", spec.choices))
        ):
            metrics |= {f"Policy/{name} Entropy Coeff": alpha[part]} if size else {}
        return metrics

    def memory_at(self, rows: Array) -> Tensor:
        """[N, memory] the policy's. No one acts at a last row, so that takes the row before's."""
        previous = self.table["previous"][rows]
        is_last = (self.table["status"][rows] != ACTIVE) & (previous != NONE)
        return read(self.table, ["memory"], np.where(is_last, previous, rows), self.device)[0]

    def sample_policy(self, data: Batch, rows: Array) -> Sample:
        policy, spec, count = self.policy, self.table.spec.actions, len(rows)
        distribution = Distribution(spec, self.outputs(policy, data, rows), data.mask)
        zeros, continuous = data.continuous.new_zeros(count), data.continuous
        entropy, target, probs, chosen = [zeros, zeros], [zeros, zeros], [continuous[:, :0]], []
        if spec.continuous:
            own = torch.ones_like(continuous)  # A team's padding is no part of a member's action.
            if isinstance(policy, TeamPolicy):
                own = (policy.weights_of_parts(data.obs)[1] > 0).float()
            raw, noise = distribution.sample()
            continuous = policy.squashed(raw) * own
            entropy[0] = ((tanh_log_jacobian(raw) - distribution.gaussian(noise)) * own).sum(1)
            target[0] = -own.sum(1)
        for log, span in zip(distribution.branches, spec.spans, strict=True):
            probs.append(log.exp().T)
            entropy[1] = entropy[1] - (log.exp() * log).sum(0) / self.branches
            legal = zeros + len(log) if data.mask is None else data.mask[:, span].sum(1)
            target[1] = target[1] + self.settings.entropy_share * legal.log() / self.branches
            chosen.append(functional.gumbel_softmax(log.detach().T, hard=True))
        action = torch.cat([continuous.detach(), *chosen], 1)
        return Sample(
            continuous, torch.cat(probs, 1), action, *map(torch.stack, (entropy, target), (1, 1))
        )
