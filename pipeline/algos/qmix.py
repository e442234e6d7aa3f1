"""Value decomposition for teams: QMIX and VDN."""

import copy
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.algos.base import LearnerContext
from pipeline.algos.recording import DecisionRecord, GroupRecordingActor, RecordingActor
from pipeline.algos.reinforcement import build_signals
from pipeline.algos.settings import BaselineSettings
from pipeline.algos.team_learner import TeamLearner, TeamReplaySettings, TeamRows
from pipeline.algos.team_replay import TeamReplay, TeamTransitions
from pipeline.data.arrays import NONE, Array
from pipeline.data.specs import BehaviorSpec
from pipeline.data.step import Actions, Step
from pipeline.errors import PipelineError
from pipeline.nets.adam import Adam, AdamStep
from pipeline.nets.batch import select_rows, tensor
from pipeline.nets.encoders import Encoder
from pipeline.nets.layers import MASKED, MLP, linear
from pipeline.nets.players import Actor, best_allowed
from pipeline.nets.policy import Policy
from pipeline.nets.preprocessing import preprocessor_for
from pipeline.nets.settings import NetworkSettings
from pipeline.rewards.signal import Metrics, RewardSignal
from pipeline.settings.base import Count, Fixed, Positive, Share

_MIXING_UNITS = 32  # As in the paper.


class QMIXSettings(TeamReplaySettings, BaselineSettings):
    mixer: Fixed[Literal["bounded", "monotonic", "sum"]]
    target_update_interval: Count
    exploration_initial: Share
    exploration_final: Share
    exploration_fraction: Positive


class SumMixer(nn.Module):
    """VDN: the team's Q is the sum of its living members'."""

    def forward(self, q: Tensor, present: Tensor, obs: Sequence[Tensor]) -> Tensor:
        """[M, K] each member's Q to [M]. `present` is 0 for padding, and `obs` are [M * K, ...]."""
        return (q * present).sum(1)


class MonotonicMixer(SumMixer):
    """QMIX: two layers over the members' Q, with non-negative weights that hypernetworks make.

    The paper has a fixed list of agents. Here the state is the mean embedding of what the living
    members' critics may see, and a member's weights come from that and from its own embedding.
    """

    def __init__(self, spec: BehaviorSpec, network: NetworkSettings) -> None:
        super().__init__()
        self.inputs = preprocessor_for(spec, network.normalize)
        self.encoder, width = Encoder(spec.sensors, network), network.hidden_units
        self.embed, self.state = MLP(self.encoder.width, width, 1), MLP(width + 1, width, 1)
        self.member_weights = linear(2 * width, _MIXING_UNITS, 0.3)
        self.team_weights = linear(width, 2 * _MIXING_UNITS + 1, 0.3)

    def forward(self, q: Tensor, present: Tensor, obs: Sequence[Tensor]) -> Tensor:
        embedded = self.embed(self.encoder(self.inputs(obs))).view(*q.shape, -1)  # [M, K, width]
        size = present.sum(1, keepdim=True)
        mean = (embedded * present[..., None]).sum(1) / size
        state = self.state(torch.cat([mean, size.log()], 1))
        w1 = self.member_weights(torch.cat([embedded, state[:, None].expand_as(embedded)], 2))
        b1, w2, b2 = self.team_weights(state).split(_MIXING_UNITS, 1)
        w1, w2 = self.non_negative(w1, w2)
        hidden = functional.elu(((q * present)[..., None] * w1).sum(1) + b1)
        total: Tensor = (hidden * w2).sum(1) + b2[:, 0]
        return total

    def non_negative(self, w1: Tensor, w2: Tensor) -> tuple[Tensor, Tensor]:
        """The weights of the two layers: [M, K, units], and [M, units]."""
        return w1.abs(), w2.abs()


class BoundedMixer(MonotonicMixer):
    """Its weights start as VDN's, and the team's Q moves at most twice as far as a member's.

    With no bound, the mixer's gain and the members' errors feed each other through the targets.
    """

    def non_negative(self, w1: Tensor, w2: Tensor) -> tuple[Tensor, Tensor]:
        return 2 * w1.sigmoid(), w2.softmax(1)


class EpsilonGreedyActor(GroupRecordingActor):
    """In each branch, with probability epsilon, takes any allowed choice in place of the best."""

    epsilon = 1.0

    def act(self, step: Step, age: Array) -> tuple[Actions, DecisionRecord]:
        decision, rng, spec = self.actor.decide(step, age), self.actor.rng, self.spec.actions
        actions, anything = decision.actions, rng.random((len(step), spec.choices))
        explores = rng.random(actions.discrete.shape) < self.epsilon
        actions.discrete[explores] = best_allowed(anything, step.mask, spec)[explores]
        return actions, self.record_of(step, decision)


class QBatch(NamedTuple):
    """M transitions of groups that have at most K members."""

    rows: TeamRows
    now: Tensor  # [M * K] the members' places among those rows. Padding lands on any.
    later: Tensor  # the same, up to n moments later
    present: Tensor  # [M, K] 1 for a member, and 0 for padding
    present_later: Tensor
    deciding: Tensor  # [M * K, 1] who decides later; the rest keep to their actions
    reward: Tensor  # [M, 1] on the way
    discount: Tensor  # [M, 1] of the later value


class QMIX(TeamLearner):
    """QMIX (Rashid et al. 2018), or with a `SumMixer` VDN (Sunehag et al. 2017).

    The policy is each agent's Q-network, and a mixer makes the team's Q from its members'. Both
    learn by double Q-learning (van Hasselt et al. 2016), so VDN with one agent is Double DQN.
    Unlike in the papers, replay draws moments and not whole episodes, an LSTM starts from its
    stored state, and an agent with several branches has the mean of their Q.
    """

    saved = (*TeamLearner.saved, "mixer", "targets", "adam")
    settings: QMIXSettings

    def __init__(
        self,
        settings: QMIXSettings,
        context: LearnerContext,
        policy: Policy,
        table: TeamReplay,
        signals: dict[str, RewardSignal],
        mixer: SumMixer,
    ) -> None:
        super().__init__(settings, context, policy, table, signals)
        self.mixer = mixer
        self._online = nn.ModuleList([policy, mixer])
        self.target_policy, self.target_mixer = copy.deepcopy((policy, mixer))
        self.targets = nn.ModuleList([self.target_policy, self.target_mixer]).requires_grad_(False)
        self.adam = Adam(self._online.parameters(), settings.max_grad_norm)

    @classmethod
    def build(cls, settings: QMIXSettings, context: LearnerContext) -> Self:
        spec, network = context.spec, settings.network
        settings.check_actions(spec.actions)
        if settings.mixer == "sum" and len(spec.sensors) > len(spec.for_policy.sensors):
            raise PipelineError(
                f"{settings.name} has no network that could see the critic-only sensor "
                f"'{spec.sensors[-1].name}'. Use qmix, or do without env.global_state and "
                "env.critic_sensors."
            )
        policy = context.new_policy(network, "clip", greedy=True)
        kind = BoundedMixer if settings.mixer == "bounded" else MonotonicMixer
        mixer = SumMixer() if settings.mixer == "sum" else kind(spec, network)
        replay = TeamReplay(spec, settings.buffer_size, memory=network.memory_size)
        signals = build_signals(settings, context)
        return cls(settings, context, policy, replay, signals, mixer.to(context.device))

    def networks(self) -> dict[str, nn.Module]:
        return {"policy": self.policy} | ({"mixer": self.mixer} if self.mixer.state_dict() else {})

    def recording_actor(self, actor: Actor) -> RecordingActor:
        return EpsilonGreedyActor(actor, self.table)

    def published(self) -> dict[str, float]:
        return super().published() | {"epsilon": self.exploration_rate()}

    def exploration_rate(self) -> float:
        settings = self.settings
        progress = min(self.progress / settings.exploration_fraction, 1)
        first, last = settings.exploration_initial, settings.exploration_final
        return first + (last - first) * progress

    def optimizers(self) -> dict[str, Adam]:
        return {"the Q-networks": self.adam}

    def update(self, batch: TeamTransitions) -> Metrics:
        if self.adam.steps % self.settings.target_update_interval == 0:
            self.targets.load_state_dict(self._online.state_dict())
        step = self.adam.next_step(self.learning_rate)
        metrics = self.traced(self.prepare(batch), step)
        return metrics | {"Policy/Exploration Rate": self.exploration_rate()}

    def prepare(self, batch: TeamTransitions) -> QBatch:
        wanted, rows = [batch.members, batch.next_members], self.rows_of(batch)
        places = [rows.searchsorted(each.ravel()) for each in wanted]
        present = [(each != NONE).astype(np.float32) for each in wanted]
        arrays = (*places, *present, batch.deciding.reshape(-1, 1))
        tensors = (*(tensor(each, self.device) for each in arrays), *self.team_reward(batch))
        return QBatch._make((self.read_rows(rows), *tensors))

    def gradient_step(self, batch: QBatch, step: AdamStep) -> Metrics:
        loss, metrics = self.loss(batch)
        self.adam.descend(loss, step)
        return metrics

    def loss(self, batch: QBatch) -> tuple[Tensor, Metrics]:
        """The squared TD error of the team's Q (Rashid et al. 2018, eq. 6)."""
        rows, now, later, present, present_later, deciding, reward, discount = batch
        data, spec = rows.data, self.table.spec.actions
        starts = torch.tensor([span.start for span in spec.spans], device=self.device)
        q, taken = rows.outputs(self.policy), data.discrete + starts

        with torch.no_grad():  # The online network chooses, and the target network values.
            allowed = q if data.mask is None else q.masked_fill(~data.mask, MASKED)
            best = torch.stack([allowed[:, span].argmax(1) for span in spec.spans], 1) + starts
            chosen = torch.where(deciding, best[later], taken[later])
            q_later = rows.outputs(self.target_policy)[later].gather(1, chosen).mean(1)
            seen = select_rows(data.obs, later)
            value = self.target_mixer(q_later.view_as(present), present_later, seen)
            target = reward[:, 0] + discount[:, 0] * value

        q_now = q.gather(1, taken).mean(1).index_select(0, now)
        total = self.mixer(q_now.view_as(present), present, select_rows(data.obs, now))
        loss = functional.mse_loss(total, target)
        return loss, {
            "Losses/Q Loss": loss.detach(),
            "Policy/Extrinsic Value": self.scale.in_game_units(total.detach()).mean(),
        }
