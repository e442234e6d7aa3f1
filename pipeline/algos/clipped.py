"""The clipped objective (Schulman et al. 2017) and the critic's, and their gradients."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pipeline.algos import fused, threads
from pipeline.data.credit import Credit
from pipeline.nets.adam import Adam, gradients_of
from pipeline.nets.batch import picked, tensor
from pipeline.nets.critics import AgentCritic, Critic
from pipeline.nets.distributions import Distribution
from pipeline.nets.memory import Runs
from pipeline.nets.policy import Policy
from pipeline.rewards.signal import Metrics

#: With fewer rows times weights than this, handing a job to the helper costs more than it saves.
_WORTH_SHARING = 2**23


@dataclass(slots=True)
class Rollout:
    """The table's R rows on the device, with all that stays fixed during an update."""

    credit: Credit
    inputs: tuple[Tensor, ...]
    mask: Tensor | None
    raw: Tensor  # [R, continuous]
    discrete: Tensor  # [R, branches]
    actions: Tensor  # [R, width] as a critic takes them
    log_probs: Tensor  # [R, continuous + branches] when the action was chosen
    memory: Tensor  # [R, size] the actor's, before each row
    critic_memory: Tensor  # [R, outputs, size]
    advantage: Tensor  # [R, 1]
    target: Tensor  # [R, streams] on the value head's scale


class Objective:
    """Writes the gradient of the two losses' sum into `adam`, by hand where a network allows it."""

    def __init__(self, policy: Policy, critic: Critic, adam: Adam) -> None:
        self._policy, self._critic, self._adam = policy, critic, adam
        self._of_actor, self._of_critic = list(policy.parameters()), list(critic.parameters())
        self._shared = not set(self._of_actor).isdisjoint(self._of_critic)
        self._weights = sum(parameter.numel() for parameter in self._of_actor)
        # A user's encoder may draw random numbers, whose order two threads would not keep.
        apart = not (self._shared or policy.settings.encoders)
        self.has_jobs = apart and policy.device.type == "cpu"
        self.fused_actor = self.fused_critic = None
        if policy.is_plain and not self._shared:
            self.fused_actor = fused.ClippedActor(policy, adam)
            if isinstance(critic, AgentCritic):
                heads = [critic.head.layer]
                self.fused_critic = fused.Network.of(critic.body, critic.memory, heads, adam)

    def worth_sharing(self, rows: int) -> bool:
        """Whether passes over this many rows should go to two threads."""
        return self.has_jobs and rows * self._weights >= _WORTH_SHARING

    def differentiate(self, rollout: Rollout, runs: Runs, epsilon: float, beta: float) -> Metrics:
        if self._shared:
            policy_loss, metrics = self.policy_loss(rollout, runs, epsilon, beta)
            value_loss, more = self.value_loss(rollout, runs)
            self._adam.differentiate(policy_loss + value_loss)
            return metrics | more

        sharing = self.worth_sharing(len(runs.rows))
        actor = partial(self._differentiate_actor, rollout, runs, epsilon, beta)
        if self.fused_critic is not None:
            critic = partial(self._differentiate_fused, self.fused_critic, rollout, runs)
            more, metrics = threads.run([critic, actor], sharing)
            return metrics | more

        # A critic with baselines is many times the actor's work, so it is cut in two. That holds
        # even with no helper, so that the number of cores does not change the rounding.
        parts = runs.halves() if sharing and self._critic.outputs > 1 else [runs]
        gradients: dict[int, tuple[Tensor, ...]] = {}

        def critic_on(index: int) -> Metrics:
            loss, metrics = self.value_loss(rollout, parts[index])
            share = len(parts[index].rows) / len(runs.rows)
            gradients[index] = gradients_of(share * loss, self._of_critic)
            return {name: share * value for name, value in metrics.items()}

        jobs = [partial(critic_on, index) for index in range(len(parts))]
        *shares, metrics = threads.run([*jobs, actor], sharing)
        self._adam.write(self._of_critic, *(gradients[index] for index in range(len(parts))))
        return metrics | {name: sum(each[name] for each in shares) for name in shares[0]}

    def _differentiate_actor(
        self, rollout: Rollout, runs: Runs, epsilon: float, beta: float
    ) -> Metrics:
        if self.fused_actor is None:
            loss, metrics = self.policy_loss(rollout, runs, epsilon, beta)
            self._adam.differentiate(loss, self._of_actor)
            return metrics
        parts = (rollout.raw, rollout.discrete, rollout.log_probs, rollout.advantage)
        raw, discrete, before, advantage = fused.columns(runs.rows, *parts)
        x = np.concatenate(fused.columns(runs.rows, *rollout.inputs))
        mask = None if rollout.mask is None else fused.columns(runs.rows, rollout.mask)[0]
        past = (runs, runs.starts(rollout.memory)) if self._policy.memory else None
        return self.fused_actor.differentiate(
            x, past, mask, (raw, discrete), before, advantage, epsilon, beta
        )

    def _differentiate_fused(self, critic: fused.Network, rollout: Rollout, runs: Runs) -> Metrics:
        target, *inputs = fused.columns(runs.rows, rollout.target, *rollout.inputs)
        past = (runs, runs.starts(rollout.critic_memory)[:, 0]) if self._critic.memory else None
        return fused.differentiate_value(critic, np.concatenate(inputs), past, target)

    def policy_loss(
        self, rollout: Rollout, runs: Runs, epsilon: float, beta: float
    ) -> tuple[Tensor, Metrics]:
        """Eq. 7 and the entropy bonus, negated for descent.

        As in ML-Agents, each continuous value and each branch has a ratio of its own.
        """
        index = tensor(runs.rows, self._policy.device)
        parts = (rollout.raw, rollout.discrete, rollout.log_probs, rollout.advantage)
        raw, discrete, before, advantage = picked(parts, index)
        mask = None if rollout.mask is None else rollout.mask.index_select(0, index)
        memory = runs.starts(rollout.memory) if self._policy.memory else None
        outputs = self._policy.forward(picked(rollout.inputs, index), runs, memory)
        choice = Distribution(self._policy.spec.actions, outputs, mask)

        log_ratio = choice.log_probs(raw, discrete) - before
        ratio = log_ratio.exp()
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - epsilon, 1 + epsilon) * advantage)
        gain, entropy = gain.mean(), choice.entropy()
        with torch.no_grad():
            metrics: Metrics = {
                "Losses/Policy Loss": gain.abs(),
                "Policy/Entropy": entropy.detach(),
                "Policy/KL": (ratio - 1 - log_ratio).mean(),
            }
        return -gain - beta * entropy, metrics

    def value_loss(self, rollout: Rollout, runs: Runs) -> tuple[Tensor, Metrics]:
        """The value and any baseline are both fitted to the lambda-return."""
        features = self._critic.features(rollout.inputs, rollout.actions, rollout.credit, runs.rows)
        estimates = self._critic.forward(features, runs, rollout.critic_memory)
        target = rollout.target.index_select(0, tensor(runs.rows, self._policy.device))
        value, *baseline = (estimates - target[:, None]).square().mean((0, 2)).unbind()
        metrics: Metrics = {"Losses/Value Loss": value.detach()}
        if not baseline:
            return 0.5 * value, metrics
        metrics["Losses/Baseline Loss"] = baseline[0].detach()
        return 0.5 * (value + 0.5 * baseline[0]), metrics
