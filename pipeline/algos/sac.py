"""Soft actor-critic (Haarnoja et al. 2018), for continuous, discrete and hybrid actions."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.algos.base import LearnerContext, MinibatchMetrics, target_network
from pipeline.algos.reinforcement import ReinforcementLearner, build_signals
from pipeline.algos.replay import ReplayBatch, ReplayBuffer, States, sample_batch
from pipeline.algos.reward_scale import RewardScale
from pipeline.algos.settings import ReinforcementSettings
from pipeline.data.arrays import NONE, Array
from pipeline.data.step import TERMINATED
from pipeline.errors import PipelineError
from pipeline.nets.adam import Adam
from pipeline.nets.batch import tensor
from pipeline.nets.distributions import Distribution, tanh_log_jacobian
from pipeline.nets.policy import Policy
from pipeline.nets.q_critics import QCritics
from pipeline.rewards.signal import Metrics, RewardSignal
from pipeline.settings.base import Count, Fixed, Initial, Natural, Positive, Share

_NORMALISE_EVERY = 64
#: A branch aims at this share of the most entropy that its legal choices allow.
_ENTROPY_SHARE = 0.2


class SACSettings(ReinforcementSettings):
    off_policy = True

    buffer_init_steps: Natural
    steps_per_update: Positive
    reward_signal_steps_per_update: Positive | None
    tau: Share
    init_entcoef: Initial[Positive]
    n_step: Count
    burn_in: Natural
    save_replay_buffer: bool
    policy_delay: Count
    target_entropy: float
    scale_rewards: Fixed[bool]


@dataclass(slots=True)
class PolicySample:
    """What the present policy would do in N states."""

    action: Tensor | None  # [N, continuous] a reparameterised sample, in -1..1
    probs: Tensor | None  # [N, choices, 1]
    entropy: Tensor  # [N, temperatures]: the continuous part's, then each branch's

    def last(self, count: int) -> "PolicySample":
        action, probs = (None if x is None else x[-count:] for x in (self.action, self.probs))
        return PolicySample(action, probs, self.entropy[-count:])

    def expected(self, q: Tensor) -> Tensor:
        """[twins, N, streams], summed over the branches."""
        return q[:, :, 0] if self.probs is None else (q * self.probs).sum(2)


class SAC(ReinforcementLearner):
    """Soft actor-critic with a learnt temperature (Haarnoja et al. 2018).

    Discrete branches take the exact expectation over their choices (Christodoulou 2019), and each
    has a temperature of its own. Unlike in the paper, targets look `n_step` steps ahead, and the
    policy is trained against the first critic alone, as in ML-Agents. Rewards may be scaled, and
    the policy's updates delayed (Fujimoto et al. 2018).
    """

    saved = (
        *ReinforcementLearner.saved,
        *("critics", "targets", "temperature", "actor_adam", "critic_adam"),
        *("pending_updates", "unnormalized_rows", "stored", "reward_scale"),
    )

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
        self.settings, self.critics, actions = settings, critics, context.spec.actions
        self.targets = target_network(critics)
        pairs = zip(self.targets.parameters(), critics.parameters(), strict=True)
        self._averaged = [(target.detach(), online.detach()) for target, online in pairs]

        targets = [settings.target_entropy * actions.continuous] if actions.continuous else []
        targets += [_ENTROPY_SHARE * math.log(size) for size in actions.branches]
        self._unmasked_target = torch.tensor(targets, device=self.device)
        self.log_alpha = nn.Parameter(self._unmasked_target * 0 + math.log(settings.init_entcoef))
        self.temperature = nn.ParameterDict({"log_alpha": self.log_alpha})
        self.branches = max(len(actions.branches), 1)
        # A value averages over the branches, so their entropies are averaged too.
        shares = [1.0] if actions.continuous else []
        shares += [1 / self.branches] * len(actions.branches)
        self.shares = torch.tensor(shares, device=self.device)
        self.gammas = np.array([signal.gamma for signal in self.signals.values()], np.float32)
        self.episodic = np.array([signal.episodic for signal in self.signals.values()])

        self.actor_adam = Adam([*self.policy.parameters(), self.log_alpha], settings.max_grad_norm)
        self.critic_adam = Adam(self.critics.parameters(), settings.max_grad_norm)
        self.pending_updates = np.zeros(2)  # of the networks, and of the reward signals
        self.unnormalized_rows = 0  # those that the normalisers have yet to see
        self.stored = 0  # transitions that have gone into this replay buffer
        self.reward_scale = RewardScale()
        signal_period = settings.reward_signal_steps_per_update or settings.steps_per_update
        self._rates = 1 / np.array([settings.steps_per_update, signal_period])

    @classmethod
    def build(cls, settings: SACSettings, context: LearnerContext) -> Self:
        spec, network = context.spec, settings.network
        policy = context.new_policy(network, "tanh")
        signals = build_signals(settings, context)
        replay = ReplayBuffer(spec, settings.buffer_size, memory=network.memory_size)
        critics = QCritics(spec, network, len(signals)).to(context.device)
        return cls(settings, context, policy, replay, signals, critics)

    def networks(self) -> dict[str, nn.Module]:
        return {"policy": self.policy, "critics": self.critics, "targets": self.targets}

    def receive(self, rows: slice) -> int:
        settings = self.settings
        self.unnormalized_rows += rows.stop - rows.start
        # Fewer than are completed where the buffer lacks the earlier row, as after a resume.
        stored = int(np.count_nonzero(self.table["previous"][rows] != NONE))
        self.stored += stored
        # Counted as they fall due, so that a warm-up or an empty buffer leaves none pending.
        if self.stored >= settings.buffer_init_steps and len(self.table) >= settings.batch_size:
            self.pending_updates = self.pending_updates + stored * self._rates
        return super().receive(rows)

    def gradient_steps_in(self, steps: int) -> int:
        return int(max(steps - self.settings.buffer_init_steps, 0) / self.settings.steps_per_update)

    def learn(self) -> dict[str, float]:
        if self.unnormalized_rows >= _NORMALISE_EVERY:
            rows = self.table.latest(self.unnormalized_rows)
            self.update_normalizers(rows, self.critics.inputs)
            if self.settings.scale_rewards and "extrinsic" in self.signals:
                extrinsic = self.settings.reward_signals["extrinsic"]
                self.reward_scale.update(self.table, rows, extrinsic)
            self.unnormalized_rows, self.version = 0, self.version + 1
        if max(self.pending_updates) < 1:
            return {}
        metrics = MinibatchMetrics()
        (updates, signal_updates), self.pending_updates = np.divmod(self.pending_updates, 1)
        for number in range(int(max(updates, signal_updates))):
            batch = self.sample()
            if number < updates:
                policy_steps = self.actor_adam.steps
                metrics.add(self.update(batch))
                if self.cloning and self.actor_adam.steps > policy_steps:
                    metrics.add(self.cloning.update(self.steps, once=True))
            if number < signal_updates:
                metrics.add(self.update_signals(batch.path[:, 0]))
        metrics.add(self.temperatures() | {"Policy/Learning Rate": self.learning_rate})
        self.critic_adam.check("the critics")
        self.actor_adam.check("the policy")
        self.check_auxiliary_losses()
        return metrics.read()

    def sample(self) -> ReplayBatch:
        sizes = (self.settings.batch_size, self.settings.n_step, self.settings.burn_in)
        return sample_batch(self.table, self.rng, self.policy, self.critics, *sizes)

    def update(self, batch: ReplayBatch) -> Metrics:
        """One gradient step of the critics, and perhaps of the policy and the temperatures."""
        rate, alpha = self.learning_rate, self.log_alpha.detach().exp()
        (reward, discounts, metrics), scale = self.n_step_rewards(batch), self.reward_scale.divisor
        errors, values = self.critic_gradients(batch, reward / scale, discounts, alpha)
        policy_is_due = self.critic_adam.steps % self.settings.policy_delay == 0
        self.critic_adam.step(rate)
        metrics |= {"Losses/Q1 Loss": errors[0], "Losses/Q2 Loss": errors[1]}
        if policy_is_due:
            loss, entropies = self.policy_gradients(batch, alpha)
            # The temperature's loss is log(alpha) times this: it rises while entropy is too low.
            surplus = (entropies - self.target_entropy(batch.first.mask)) * self.shares
            self.actor_adam.gradient_of(self.log_alpha).copy_(surplus)
            self.actor_adam.step(rate)
            metrics |= {"Losses/Policy Loss": loss, "Policy/Entropy": entropies.sum()}
        for target, online in self._averaged:  # Polyak averaging.
            target.lerp_(online, self.settings.tau)
        for stream, name in enumerate(self.signals):
            metrics[f"Policy/{name.capitalize()} Value"] = values[stream] * scale
        return metrics

    def critic_gradients(
        self, batch: ReplayBatch, reward: Tensor, discounts: Array, alpha: Tensor
    ) -> tuple[Tensor | list[float], Tensor | list[float]]:
        errors, values = self.critic_loss(batch, reward, discounts, alpha)
        self._check_shapes("critic_loss", (errors, values), [[2], [len(self.signals)]])
        self.critic_adam.differentiate(errors.sum())
        return errors.detach(), values

    def policy_gradients(self, batch: ReplayBatch, alpha: Tensor) -> tuple[Tensor | float, Tensor]:
        loss, entropies = self.policy_loss(batch, alpha)
        self._check_shapes("policy_loss", (loss, entropies), [[], [len(alpha)]])
        self.actor_adam.differentiate(loss, list(self.policy.parameters()))
        return loss.detach(), entropies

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
        with torch.no_grad():
            following = self.sample_policy(batch.following)
            discount = tensor(discounts, self.device)
            bonus = following.entropy @ (alpha * self.shares)
            bonus, last = bonus.view(len(discount), -1, 1), following.last(len(reward))  # [n, N, 1]
            q = self.targets(batch.last.features(self.targets), last.action)
            value = last.expected(q).amin(0) / self.branches + bonus[-1]
            target = reward + (discount * bonus)[:-1].sum(0) + discount[-1] * value
        q = self.critics(batch.first.features(self.critics), batch.action)
        taken = q[:, :, 0] if batch.one_hot is None else (q * batch.one_hot).sum(2) / self.branches
        return self.td_loss(taken, target.expand_as(taken)).mean((1, 2)), value.mean(0)

    def td_loss(self, q: Tensor, target: Tensor) -> Tensor:
        """Each estimate's loss. All three are [twins, N, streams]."""
        return 0.5 * (q - target).square()

    def policy_loss(self, batch: ReplayBatch, alpha: Tensor) -> tuple[Tensor, Tensor]:
        """Minus the first twin's Q and the entropy bonus. Also the entropies [temperatures]."""
        sample = self.sample_policy(batch.first)
        with torch.no_grad():
            state = batch.first.features(self.critics)
        entropy = sample.entropy.mean(0)
        q = sample.expected(self.critics(state, sample.action, both=False)).mean()
        return -q - entropy @ alpha, entropy.detach()

    def target_entropy(self, mask: Tensor | None) -> Tensor:
        """[temperatures] averaged over the rows. A row with one legal choice can have none."""
        target = self._unmasked_target
        if mask is None:
            return target
        branches = self.policy.spec.actions.branches
        legal = torch.stack([part.sum(1) for part in mask.split(list(branches), 1)], 1)
        most = legal.clamp(min=1).log().mean(0)
        return torch.cat([target[: -len(branches)], _ENTROPY_SHARE * most])

    def temperatures(self) -> Metrics:
        alpha, spec = self.log_alpha.detach().exp(), self.policy.spec.actions
        metrics: Metrics = {"Policy/Continuous Entropy Coeff": alpha[0]} if spec.continuous else {}
        if spec.branches:
            metrics["Policy/Discrete Entropy Coeff"] = alpha[-len(spec.branches) :].mean()
        return metrics

    def n_step_rewards(self, batch: ReplayBatch) -> tuple[Tensor, Array, Metrics]:
        """The discounted n-step reward [N, streams], and the discounts [n, N, streams].

        There is a discount for each state of `batch.following`. It is 0 for one that only pads a
        short path, whose final state always stands last.
        """
        path = batch.path
        moved = path[:, 1:] != path[:, :-1]  # [N, n]
        rows = np.where(moved, path[:, :-1], path[:, :1])  # Past a life's end, any row will do.
        rewards = torch.add(*self.rewards(rows.ravel())).reshape(*moved.shape, -1)
        powers = self.gammas ** np.arange(moved.shape[1], dtype=np.float32)[:, None]
        weights = tensor(powers * moved[:, :, None], self.device)
        # A time limit ends the recording, not the task, so its last value counts.
        over = (self.table["status"][path[:, -1], None] == TERMINATED) & self.episodic
        discount = self.gammas ** moved.sum(axis=1, keepdims=True, dtype=np.float32) * ~over
        between = (powers * moved[:, :, None]).swapaxes(0, 1)[1:]
        discounts = np.concatenate([between, discount[None]])
        return (rewards * weights).sum(1), discounts, self.reward_metrics(rewards[:, 0])

    def sample_policy(self, states: States) -> PolicySample:
        spec, action, probs, entropies = self.policy.spec.actions, None, None, []
        distribution = Distribution(spec, states.outputs(self.policy), states.mask)
        if spec.continuous:
            raw, noise = distribution.sample()
            action = self.policy.squashed(raw)
            entropies.append((tanh_log_jacobian(raw) - distribution.gaussian(noise)).sum(1))
        if log_probs := distribution.branches:
            branches = [branch.exp() for branch in log_probs]
            entropies += [-(p * log).sum(0) for p, log in zip(branches, log_probs, strict=True)]
            probs = torch.cat(branches).T[:, :, None]
        return PolicySample(action, probs, torch.stack(entropies, 1))

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        state |= {} if self.settings.scale_rewards else {"reward_scale": None}
        return state if self.settings.save_replay_buffer else state | {"table": None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Without its replay buffer, the learner warms up again."""
        state = {"reward_scale": None} | state  # Format 1 has none.
        super().load_state_dict(state | {"stored": 0} if state["table"] is None else state)
