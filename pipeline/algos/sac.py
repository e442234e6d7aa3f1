"""Soft actor-critic (Haarnoja et al. 2018), for continuous, discrete and hybrid actions."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.algos import soft
from pipeline.algos.base import LearnerContext, Values, target_network
from pipeline.algos.off_policy import OffPolicy
from pipeline.algos.recording import RecordingActor
from pipeline.algos.reinforcement import build_signals
from pipeline.algos.replay import ReplayBatch, ReplayBuffer, States, sample_batch
from pipeline.algos.smoothing import Stretches
from pipeline.data.arrays import Array
from pipeline.data.credit import AgentCredit
from pipeline.data.sequences import chunks
from pipeline.data.step import TERMINATED
from pipeline.errors import PipelineError
from pipeline.nets.adam import Adam, AdamStep
from pipeline.nets.batch import Batch, read, tensor
from pipeline.nets.lstm import Sequences
from pipeline.nets.players import Actor
from pipeline.nets.policy import Policy
from pipeline.nets.q_critics import QCritics, joined
from pipeline.rewards.signal import Metrics, RewardSignal
from pipeline.settings.base import Natural, Positive


class SACSettings(soft.SoftSettings):
    reward_signal_steps_per_update: Positive | None
    burn_in: Natural
    save_replay_buffer: bool

    @property
    def steps_per_signal_update(self) -> float:
        return self.reward_signal_steps_per_update or self.steps_per_update


class SAC(OffPolicy[ReplayBatch]):
    """Soft actor-critic with a learnt temperature (Haarnoja et al. 2018).

    Each discrete branch has a temperature of its own. Unlike in the paper, targets look `n_step`
    steps ahead, and the policy's updates may be delayed (Fujimoto et al. 2018). Values, losses and
    temperatures are all on the standard scale.
    """

    saved = (*OffPolicy.saved, "critics", "targets", "temperature", "actor_adam", "critic_adam")
    settings: SACSettings

    def __init__(
        self,
        settings: SACSettings,
        context: LearnerContext,
        policy: Policy,
        table: ReplayBuffer,
        signals: dict[str, RewardSignal],
        critics: QCritics,
    ) -> None:
        super().__init__(settings, context, policy, table, signals)
        self.critics, self.targets = critics, target_network(critics)
        self._target_weights: list[Tensor] = list(self.targets.parameters())
        self.branches = max(len(context.spec.actions.branches), 1)
        self.shares = soft.entropy_shares(context.spec.actions).to(self.device)
        self.log_alpha = nn.Parameter(torch.full_like(self.shares, math.log(settings.init_entcoef)))
        self.temperature = nn.ParameterDict({"log_alpha": self.log_alpha})
        self.actor_adam = Adam([*self.policy.parameters(), self.log_alpha], settings.max_grad_norm)
        self.critic_adam = Adam(self.critics.parameters(), settings.max_grad_norm)

    @classmethod
    def build(cls, settings: SACSettings, context: LearnerContext) -> Self:
        spec, network = context.spec, settings.network
        policy = context.new_policy(network, "tanh")
        signals = build_signals(settings, context)
        replay = ReplayBuffer(spec, settings.buffer_size, memory=network.memory_size)
        critics = QCritics(spec, network, len(signals), settings.twins).to(context.device)
        return cls(settings, context, policy, replay, signals, critics)

    def networks(self) -> dict[str, nn.Module]:
        return {"policy": self.policy, "critics": self.critics, "targets": self.targets}

    def value_networks(self) -> dict[str, nn.Module]:
        return {"critics": self.critics, "scale": self.scale, "temperature": self.temperature}

    def optimizers(self) -> dict[str, Adam]:
        return {"the critics": self.critic_adam, "the policy": self.actor_adam}

    def recording_actor(self, actor: Actor) -> RecordingActor:
        return RecordingActor(actor, self.table, self.settings.noise_hold)

    def sample(self) -> ReplayBatch:
        sizes = (self.settings.batch_size, self.settings.n_step, self.settings.burn_in)
        share = self.recorded_share
        return sample_batch(self.table, self.rng, self.policy, self.critics, *sizes, share)

    def update(self, batch: ReplayBatch) -> Metrics:
        reward, discounts, metrics = self.n_step_rewards(batch)
        steps = soft.next_steps(
            self.critic_adam, self.actor_adam, self.settings, self.learning_rate
        )
        stretches = self.recent_stretches() if steps[1] else None
        return metrics | self.traced(batch, reward, discounts, *steps, stretches)

    def gradient_step(
        self,
        batch: ReplayBatch,
        reward: Tensor,
        discounts: Array,
        critic_step: AdamStep,
        actor_step: AdamStep | None,
        stretches: Stretches | None,
    ) -> Metrics:
        """Of the critics, and perhaps of the policy and the temperatures."""
        alpha = self.log_alpha.detach().exp()
        errors, values = self.critic_loss(batch, reward, discounts, alpha)
        self._check_shapes("critic_loss", (errors, values), [[2], [len(self.signals)]])
        self.critic_adam.descend(errors.sum(), critic_step)
        self.critics.twins.project()
        metrics = self.by_stream("Value", self.scale.in_game_units(values))
        metrics |= {"Losses/Q1 Loss": errors[0].detach(), "Losses/Q2 Loss": errors[1].detach()}
        if actor_step:
            loss, entropies = self.policy_loss(batch, alpha)
            self._check_shapes("policy_loss", (loss, entropies), [[], [len(alpha)]])
            # The temperature's loss is log(alpha) times this: it rises while entropy is too low.
            surplus = (entropies.detach() - self.target_entropy(batch.first.mask)) * self.shares
            total, more = self.smoothed(loss + self.log_alpha @ surplus, stretches)
            self.actor_adam.descend(total, actor_step)
            metrics |= more
            metrics |= {"Losses/Policy Loss": loss.detach(), "Policy/Entropy": entropies.sum()}
            metrics |= soft.temperature_metrics(self.policy.spec.actions, alpha)
        soft.polyak_average(self._target_weights, self.critic_adam.parameters, self.settings.tau)
        return metrics

    def _check_shapes(self, method: str, results: Iterable[Any], wanted: list[list[int]]) -> None:
        found = [list(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in results]
        if found != wanted:
            raise PipelineError(
                f"{type(self).__name__}.{method} must return two tensors of the shapes {wanted}, "
                f"but it returned {found}. docs/python.md says what they hold."
            )

    def critic_loss(
        self, batch: ReplayBatch, reward: Tensor, discounts: Array, alpha: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each twin's error [2] against the soft Bellman target, and the mean values [streams].

        The target is the n-step reward, the entropy bonus of every state on the way, and the
        smaller twin's value of the last one.
        """
        state = batch.first.features(self.critics)
        with torch.no_grad():
            following = self.sample_policy(batch.following)
            discount = tensor(discounts, self.device)
            bonus = (following.entropy @ (alpha * self.shares)).view(len(discount), -1)  # [n, N]
            last, last_state = following.last(len(reward)), batch.last.features(self.targets)
            q = self.targets(last_state, last.action, beside=joined(state, batch.action))
            value = soft.soft_value(q, last, bonus[-1], self.branches)
            target = reward + (discount * bonus[:, :, None])[:-1].sum(0) + discount[-1] * value
        q = self.critics(state, batch.action, beside=joined(last_state, last.action))
        taken = soft.q_of_taken(q, batch.one_hot, self.branches)
        return self.td_loss(taken, target.expand_as(taken)).mean((1, 2)), value.mean(0)

    def td_loss(self, q: Tensor, target: Tensor) -> Tensor:
        """Each estimate's loss. All three are [twins, N, streams]."""
        return 0.5 * (q - target).square()

    def policy_loss(self, batch: ReplayBatch, alpha: Tensor) -> tuple[Tensor, Tensor]:
        """Minus the soft value of what the policy would do. Also the entropies [temperatures]."""
        sample, twin = self.sample_policy(batch.first), self.settings.policy_q
        with torch.no_grad():
            state, beside = batch.first.features(self.critics), None
            if sample.action is None and self.settings.critic_batch_norm:
                # With no action among the inputs, a few like states have almost no variance, and
                # running statistics would then magnify their own lag.
                beside = batch.last.features(self.critics)
        q = self.critics(state, sample.action, twin != "first", beside)
        bonus = sample.entropy @ (alpha * self.shares)
        value = soft.soft_value(q, sample, bonus, self.branches, twin)
        return -value.mean(), sample.entropy.detach().mean(0)

    def target_entropy(self, mask: Tensor | None) -> Tensor:
        """[temperatures] averaged over the rows."""
        spec = self.policy.spec.actions
        own = torch.ones(1 if mask is None else len(mask), spec.continuous, device=self.device)
        mask = own.new_ones(1, spec.choices) if mask is None else mask
        return soft.entropy_targets(self.settings, spec, mask, own).mean(0)

    def n_step_rewards(self, batch: ReplayBatch) -> tuple[Tensor, Array, Metrics]:
        """The standard n-step reward [N, streams], and a discount for each of `batch.following`."""
        path = batch.path
        moved = path[:, 1:] != path[:, :-1]  # [N, n]
        rows = np.where(moved, path[:, :-1], path[:, :1])  # Past a life's end, any row will do.
        rewards = torch.add(*self.rewards(rows.ravel())).reshape(*moved.shape, -1)
        ended = self.table["status"][path[:, -1]] == TERMINATED
        return *self.n_step_reward(rewards, moved, ended), self.reward_metrics(rewards[:, 0])

    def sample_policy(self, states: States) -> soft.PolicySample:
        return soft.sample_policy(self.policy, states.outputs(self.policy), states.mask)

    @torch.no_grad()
    def estimate_values(self, stream: int) -> Values:
        table, policy, critics = self.table, self.policy, self.critics
        compared = np.zeros((len(table), 3, len(self.signals)), np.float32)
        lives = chunks(table, int(table["age"].max()) if critics.memory else 1)
        parts = min(len(table.in_chunks(table.transitions())), len(lives))
        for sequences in map(Sequences.of, np.array_split(lives, parts)):
            batch = Batch.of(table, sequences.rows, self.device)
            (memory,) = read(table, ["memory"], sequences.first, self.device)
            (outputs,) = read(table, ["outputs"], sequences.rows, self.device)
            compared[sequences.rows] = soft.compare_with_policy(
                partial(critics, critics.state(critics.inputs(batch.obs), sequences, memory)),
                partial(soft.sample_policy, policy, outputs, batch.mask),
                table.spec.actions,
                policy.actions(*batch.taken),
                self.log_alpha.exp() * self.shares,
            ).numpy()
        return soft.plain_values(self, AgentCredit(table), compared, stream)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return state if self.settings.save_replay_buffer else state | {"table": None}
