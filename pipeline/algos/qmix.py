"""Value decomposition for teams: QMIX and VDN."""

import copy
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from pydantic import field_validator, model_validator
from torch import Tensor, nn
from torch.nn import functional

from pipeline.algos.base import LearnerContext, Values
from pipeline.algos.recording import DecisionRecord, GroupRecordingActor, RecordingActor
from pipeline.algos.reinforcement import build_signals
from pipeline.algos.settings import BaselineSettings
from pipeline.algos.team_learner import TeamLearner, TeamReplaySettings, TeamRows
from pipeline.algos.team_replay import TeamReplay, TeamTransitions
from pipeline.data.arrays import NONE, Array
from pipeline.data.credit import GroupCredit
from pipeline.data.step import Actions, Step
from pipeline.errors import PipelineError
from pipeline.nets.adam import Adam, AdamStep
from pipeline.nets.batch import Batch, select_rows, tensor
from pipeline.nets.layers import MASKED
from pipeline.nets.mixers import BoundedMixer, Mixer, MonotonicMixer, SumMixer, check_monotonic
from pipeline.nets.players import Actor, best_allowed
from pipeline.nets.policy import Policy
from pipeline.rewards.signal import Metrics, RewardSignal
from pipeline.settings.base import Count, Fixed, Positive, Share
from pipeline.settings.components import built_in_or_subclass, check_keywords
from pipeline.settings.names import locate
from pipeline.settings.nested import Block

MIXERS = {"bounded": BoundedMixer, "monotonic": MonotonicMixer, "sum": SumMixer}
_CHECK_MIXER_EVERY = 256  # gradient steps


class QMIXSettings(TeamReplaySettings, BaselineSettings):
    mixer: Fixed[str]
    mixer_kwargs: Fixed[Block | None]
    target_update_interval: Count
    exploration_initial: Share
    exploration_final: Share
    exploration_fraction: Positive

    @property
    def mixer_class(self) -> Any:
        return MIXERS.get(self.mixer) or locate(self.mixer)

    @field_validator("mixer")
    @classmethod
    def _a_mixer(cls, name: str) -> str:
        return built_in_or_subclass(MIXERS, Mixer, name)

    @model_validator(mode="after")
    def _its_arguments_fit(self) -> Self:
        check_keywords("mixer_kwargs", self.mixer_class, 2, self.mixer_kwargs)
        return self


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
        mixer: Mixer,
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
        mixer = settings.mixer_class(spec, network, **settings.mixer_kwargs or {})
        replay = TeamReplay(spec, settings.buffer_size, memory=network.memory_size)
        signals = build_signals(settings, context)
        return cls(settings, context, policy, replay, signals, mixer.to(context.device))

    def networks(self) -> dict[str, nn.Module]:
        return {"policy": self.policy} | ({"mixer": self.mixer} if self.mixer.state_dict() else {})

    def value_networks(self) -> dict[str, nn.Module]:
        return {"mixer": self.mixer, "scale": self.scale}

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
        prepared = self.prepare(batch)
        if self.adam.steps % self.settings.target_update_interval == 0:
            self.targets.load_state_dict(self._online.state_dict())
        if self.settings.mixer not in MIXERS and self.adam.steps % _CHECK_MIXER_EVERY == 0:
            seen = select_rows(prepared.rows.data.obs, prepared.now)
            check_monotonic(self.target_mixer, prepared.present, seen)
        metrics = self.traced(prepared, self.adam.next_step(self.learning_rate))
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
            value = self.target_mixer(q_later.view_as(present), present_later, seen).flatten()
            target = reward[:, 0] + discount[:, 0] * value

        q_now = q.gather(1, taken).mean(1).index_select(0, now)
        total = self.mixer(q_now.view_as(present), present, select_rows(data.obs, now))
        if total.shape != target.shape:
            raise PipelineError(
                f"{type(self.mixer).__name__}.forward must return one Q for each moment, which is "
                f"the shape {list(target.shape)} here, but it returned {list(total.shape)}."
            )
        loss = functional.mse_loss(total, target)
        return loss, {
            "Losses/Q Loss": loss.detach(),
            "Policy/Extrinsic Value": self.scale.in_game_units(total.detach()).mean(),
        }

    @torch.no_grad()
    def estimate_values(self, stream: int) -> Values:
        """The baseline is the team's Q if this member had chosen at random."""
        table, device, credit = self.table, self.device, GroupCredit(self.table)
        spans, q, allowed = table.spec.actions.spans, table["outputs"], table["mask"]
        taken = np.take_along_axis(q, table["discrete"] + [span.start for span in spans], 1).mean(1)
        at_random = np.mean([q[:, span].mean(1, where=allowed[:, span]) for span in spans], 0)
        value, baseline = np.zeros((2, len(table)), np.float32)
        for rows in table.in_chunks(table.transitions()):
            members = credit.members[credit.moment[rows]]  # [N, K]
            obs = Batch.of(table, members.clip(0).ravel(), device).obs
            present, each = tensor((members != NONE).astype(np.float32), device), taken[members]
            for result, own in ((value, taken), (baseline, at_random)):
                each[np.arange(len(rows)), credit.position[rows]] = own[rows]
                total = self.mixer(tensor(each, device), present, obs)
                result[rows] = self.scale.in_game_units(total).numpy()
        return Values(value, value - baseline, baseline)
