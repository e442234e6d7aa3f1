"""Soft actor-critic (Haarnoja et al. 2018), for continuous, discrete and hybrid actions."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.algos import fused
from pipeline.algos.learner import Averages, Context, check_fits_in_memory
from pipeline.algos.reinforcement import ReinforcementLearner
from pipeline.algos.replay import ReplayBuffer, Replayed, View, replay
from pipeline.algos.settings import ReinforcementSettings
from pipeline.data.arrays import NONE, Array
from pipeline.data.ledger import Entry
from pipeline.data.step import TERMINATED, Step
from pipeline.errors import PipelineError
from pipeline.nets.adam import Adam
from pipeline.nets.batch import tensor
from pipeline.nets.distributions import Distribution
from pipeline.nets.encoders import Body, Encoder
from pipeline.nets.layers import Twins
from pipeline.nets.memory import Memory, Runs
from pipeline.nets.policy import Policy
from pipeline.rewards.signal import Metrics
from pipeline.settings import Count, Natural, Positive, Share

_NORMALISE_EVERY = 64
#: A branch aims at this share of the most entropy that its legal choices allow.
_ENTROPY_SHARE = 0.2


class SACSettings(ReinforcementSettings):
    buffer_init_steps: Natural
    steps_per_update: Positive
    reward_signal_steps_per_update: Positive | None
    tau: Share
    init_entcoef: Positive
    n_step: Count
    burn_in: Natural
    save_replay_buffer: bool


class QCritics(nn.Module):
    """Twin Q functions on one trunk. They take the continuous action, and score every choice."""

    def __init__(self, policy: Policy, streams: int) -> None:
        super().__init__()
        spec, network = policy.spec, policy.settings
        self.streams = streams
        # Memory and goal conditioning need a body. Otherwise the twins are the whole network.
        conditioned = network.goal_conditioning_type == "hyper" and any(
            s.goal for s in spec.sensors
        )
        self.trunk = (Body if network.memory or conditioned else Encoder)(spec.sensors, network)
        self.memory = Memory(self.trunk.width, network.memory_size) if network.memory else None
        inputs = (self.memory or self.trunk).width + spec.actions.continuous
        outputs = max(spec.actions.choices, 1) * streams
        self.twins = Twins(inputs, network.hidden_units, network.num_layers, outputs)

    def state(self, inputs: Sequence[Tensor], runs: Runs | None, memory: Tensor | None) -> Tensor:
        features = self.trunk.forward(inputs)
        if self.memory is None or runs is None or memory is None:
            return features
        return self.memory.forward(features, runs, torch.zeros_like(memory))  # It burns in.

    def forward(self, state: Tensor, unit: Tensor | None, both: bool = True) -> Tensor:
        """[twins, N, choices or 1, streams]"""
        x = state if unit is None else torch.cat([state, unit], 1)
        return torch.unflatten(self.twins.forward(x, both), 2, (-1, self.streams))


@dataclass(slots=True)
class Fresh:
    """What the policy would do now."""

    unit: Tensor | None  # [N, continuous] a sample, in -1..1
    chances: Tensor | None  # [N, choices, 1]
    entropy: Tensor  # [N, temperatures]: the continuous part's, then each branch's

    def last(self, count: int) -> "Fresh":
        unit, chances = (None if x is None else x[-count:] for x in (self.unit, self.chances))
        return Fresh(unit, chances, self.entropy[-count:])

    def expected(self, q: Tensor) -> Tensor:
        """[twins, N, streams], summed over the branches."""
        return q[:, :, 0] if self.chances is None else (q * self.chances).sum(2)


class SAC(ReinforcementLearner):
    saved = (
        *ReinforcementLearner.saved,
        *("critics", "targets", "temperature", "actor_adam", "critic_adam", "owed", "unnoticed"),
        "stored",
    )

    def __init__(self, settings: SACSettings, context: Context) -> None:
        super().__init__(settings, context, "tanh")
        self.settings, actions = settings, context.spec.actions
        memory = settings.network.memory_size
        check_fits_in_memory(context.spec, settings.buffer_size, memory=memory)
        self.table = ReplayBuffer(context.spec, settings.buffer_size, memory=memory)
        self.critics = QCritics(self.policy, len(self.signals)).to(self.device)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self._averaged = (
            [p.detach() for p in self.targets.parameters()],
            [p.detach() for p in self.critics.parameters()],
        )

        targets = [-float(actions.continuous)] * bool(actions.continuous)
        targets += [_ENTROPY_SHARE * math.log(size) for size in actions.branches]
        self._unmasked_target = torch.tensor(targets, device=self.device)
        self.log_alpha = nn.Parameter(self._unmasked_target * 0 + math.log(settings.init_entcoef))
        self.temperature = nn.ParameterDict({"log_alpha": self.log_alpha})
        self.branches = max(len(actions.branches), 1)
        # A value averages over the branches, so their entropies are averaged too.
        shares = [1.0] * bool(actions.continuous) + [1 / self.branches] * len(actions.branches)
        self.shares = torch.tensor(shares, device=self.device)
        self.gammas = np.array([signal.gamma for signal in self.signals.values()], np.float32)
        self.episodic = np.array([signal.episodic for signal in self.signals.values()])

        self.actor_adam = Adam([*self.policy.parameters(), self.log_alpha], settings.max_grad_norm)
        self.critic_adam = Adam(self.critics.parameters(), settings.max_grad_norm)
        self.owed = np.zeros(2)  # updates of the networks, and of the reward signals
        self.unnoticed = 0
        self.stored = 0  # transitions that have gone into this replay buffer
        self.fused = None
        if self.policy.is_plain and not (actions.branches or memory):
            adams = (self.actor_adam, self.critic_adam)
            self.fused = fused.SoftActorCritic(
                self.policy, self.critics.twins, self.targets.twins, adams
            )
        signal_period = settings.reward_signal_steps_per_update or settings.steps_per_update
        self._rates = 1 / np.array([settings.steps_per_update, signal_period])

    def networks(self) -> dict[str, nn.Module]:
        return {"policy": self.policy, "critics": self.critics, "targets": self.targets}

    def observe(self, step: Step, entry: Entry) -> int:
        settings = self.settings
        if 4 * len(step) > settings.buffer_size:
            raise PipelineError(
                f"buffer_size: {settings.buffer_size} is too small for {len(step)} agents at once."
            )
        completed = super().observe(step, entry)
        self.unnoticed += len(step)
        # Fewer than `completed` where the buffer lacks the earlier row, as after a resume.
        stored = int(np.count_nonzero(self.table["previous"][self.table.latest(len(step))] != NONE))
        self.stored += stored
        # Counted as they fall due, so that nothing is owed for a warm-up or for an empty buffer.
        if self.stored >= settings.buffer_init_steps and len(self.table) >= settings.batch_size:
            self.owed = self.owed + stored * self._rates
        return completed

    def learn(self) -> dict[str, float]:
        if self.unnoticed >= _NORMALISE_EVERY:
            self.notice(self.table.latest(self.unnoticed))
            self.unnoticed = 0
        if max(self.owed) < 1:
            return {}
        averages = Averages()
        (updates, signal_updates), self.owed = np.divmod(self.owed, 1)
        for number in range(int(max(updates, signal_updates))):
            sample = self.sample()
            if number < updates:
                averages.add(self.update(sample))
                if self.cloning:
                    averages.add(self.cloning.update(self.steps, once=True))
            if number < signal_updates:
                averages.add(self.update_signals(sample.path[:, 0]))
        averages.add(self.temperatures() | {"Policy/Learning Rate": self.learning_rate})
        self.critic_adam.check("the critics")
        self.actor_adam.check("the policy")
        self.check_add_ons()
        return averages.read()

    def sample(self) -> Replayed:
        settings = self.settings
        return replay(
            self.table,
            self.rng,
            self.policy,
            settings.batch_size,
            settings.n_step,
            settings.burn_in,
        )

    def update(self, sample: Replayed) -> Metrics:
        rate, alpha = self.learning_rate, self.log_alpha.detach().exp()
        reward, discounts, metrics = self.rewards_ahead(sample)
        errors: Tensor | list[float]
        values: Tensor | list[float]
        loss: Tensor | float
        if self.fused is None:
            errors, values = self.critic_loss(sample, reward, discounts, alpha)
            self.critic_adam.minimise(errors.sum(), rate)
            loss, entropies = self.policy_loss(sample, alpha)
            self.actor_adam.differentiate(loss, list(self.policy.parameters()))
            errors, loss = errors.detach(), loss.detach()
        else:
            assert sample.unit is not None
            now, ahead = (torch.cat(list(view.inputs), 1).T for view in (sample.now, sample.ahead))
            errors, values = self.fused.differentiate_critics(
                now, sample.unit.T, ahead, reward.numpy().T, discounts.swapaxes(1, 2), float(alpha)
            )
            self.critic_adam.step(rate)
            loss, entropies = self.fused.differentiate_policy(now, float(alpha))
        # The temperature's loss is log(alpha) times this: it rises while entropy is too low.
        surplus = (entropies - self.target_entropy(sample.now.mask)) * self.shares
        self.actor_adam.gradient_of(self.log_alpha).copy_(surplus)
        self.actor_adam.step(rate)
        torch._foreach_lerp_(*self._averaged, self.settings.tau)

        metrics |= {"Losses/Q1 Loss": errors[0], "Losses/Q2 Loss": errors[1]}
        metrics |= {"Losses/Policy Loss": loss, "Policy/Entropy": entropies.sum()}
        for stream, name in enumerate(self.signals):
            metrics[f"Policy/{name.capitalize()} Value"] = values[stream]
        return metrics

    def critic_loss(
        self, sample: Replayed, reward: Tensor, discounts: Array, alpha: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each twin's error against the soft Bellman target, and each stream's mean value.

        The target is the n-step reward, the entropy bonus of every state on the way, and the
        smaller twin's value of the last one.
        """
        with torch.no_grad():
            ahead, discount = self.fresh(sample.ahead), tensor(discounts, self.device)
            bonus = (ahead.entropy @ (alpha * self.shares)).view(len(discount), -1, 1)  # [n, N, 1]
            later = ahead.last(len(reward))
            q = self.targets.forward(sample.later(self.targets.state), later.unit)
            value = later.expected(q).amin(0) / self.branches + bonus[-1]
            target = reward + (discount * bonus)[:-1].sum(0) + discount[-1] * value
        q = self.critics.forward(sample.now(self.critics.state), sample.unit)
        taken = (
            q[:, :, 0] if sample.one_hot is None else (q * sample.one_hot).sum(2) / self.branches
        )
        return 0.5 * (taken - target).square().mean((1, 2)), value.mean(0)

    def policy_loss(self, sample: Replayed, alpha: Tensor) -> tuple[Tensor, Tensor]:
        """Against the first twin, as in ML-Agents. Also each temperature's mean entropy."""
        now = self.fresh(sample.now)
        with torch.no_grad():
            state = sample.now(self.critics.state)
        entropy = now.entropy.mean(0)
        worth = now.expected(self.critics.forward(state, now.unit, both=False)).mean()
        return -worth - entropy @ alpha, entropy.detach()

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

    def rewards_ahead(self, sample: Replayed) -> tuple[Tensor, Array, Metrics]:
        """The discounted n-step reward [N, streams], and the discounts [n, N, streams].

        There is a discount for each state of `sample.ahead`. It is 0 for one that only pads a
        short path, whose final state always stands last.
        """
        path = sample.path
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

    def fresh(self, view: View) -> Fresh:
        choice = Distribution(self.policy.spec.actions, view(self.policy.forward), view.mask)
        unit = chances = None
        entropies = []
        if choice.spec.continuous:
            raw, noise = choice.sample()
            unit = raw.tanh()
            # log(1 - tanh(u)^2), in a form that stays finite.
            slope = 2 * (math.log(2) - raw - functional.softplus(-2 * raw))
            entropies.append((slope - choice.gaussian(noise)).sum(1))
        if choice.branches:
            branches = [branch.exp() for branch in choice.branches]
            entropies += [
                -(p * log).sum(0) for p, log in zip(branches, choice.branches, strict=True)
            ]
            chances = torch.cat(branches).T[:, :, None]
        return Fresh(unit, chances, torch.stack(entropies, 1))

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return state if self.settings.save_replay_buffer else state | {"table": None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Without its replay buffer, the learner warms up again."""
        # A checkpoint that does not count what was stored had stored every step.
        stored = 0 if state["table"] is None else state.get("stored", state["steps"])
        super().load_state_dict(state | {"stored": stored})
