"""`PPO.compute_gradients`, by hand where the networks allow it, and on two threads."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pipeline.algos.ppo import PPO
from pipeline.algos.ppo_loss import RolloutBatch
from pipeline.algos.reinforcement import in_chunks
from pipeline.data.arrays import Array
from pipeline.fast import threads
from pipeline.fast.group_critic import FusedGroupCritic
from pipeline.fast.networks import FusedNetwork, is_plain
from pipeline.nets.critics import AgentCritic, GroupCritic
from pipeline.nets.distributions import LOG_ROOT_TWO_PI
from pipeline.nets.layers import MASKED
from pipeline.nets.lstm import Sequences
from pipeline.rewards.signal import Metrics

#: With fewer rows times weights than this, handing a job to the helper costs more than it saves.
_WORTH_SHARING = 2**23
Job = Callable[[], Metrics]


class FastPPO:
    """For a policy and a critic that share no weights, so that their gradients are apart."""

    def __init__(self, learner: PPO) -> None:
        self._loss, self._adam = learner.loss, learner.adam
        self._policy, self._critic = policy, critic = learner.policy, learner.critic
        self._of_policy, self._of_critic = list(policy.parameters()), list(critic.parameters())
        self._weights = sum(parameter.numel() for parameter in self._of_policy)
        self.fused_policy = self.fused_critic = self.group_critic = None
        if is_plain(policy, learner.table.spec.sensors):
            heads = [policy.mean, policy.logits]
            self.fused_policy = FusedNetwork.of(policy.body, policy.memory, heads, self._adam)
            if isinstance(critic, AgentCritic):
                heads = [critic.head.layer]
                self.fused_critic = FusedNetwork.of(critic.body, critic.memory, heads, self._adam)
            elif isinstance(critic, GroupCritic) and critic.memory is None:
                self.group_critic = FusedGroupCritic(critic, self._adam)

    def map_chunks(self, function: Callable[[Array], Tensor], rows: Array) -> list[Tensor]:
        jobs = [partial(function, chunk) for chunk in in_chunks(rows)]
        return threads.run(jobs, self._is_worth_sharing(rows))

    def compute_gradients(
        self, batch: RolloutBatch, minibatch: Sequences, epsilon: float, beta: float
    ) -> Metrics:
        critic: Job = partial(self._value_gradients, batch, minibatch)
        policy: Job = partial(self._policy_gradients, batch, minibatch, epsilon, beta)
        more, metrics = threads.run([critic, policy], self._is_worth_sharing(minibatch.rows))
        return metrics | more

    def _is_worth_sharing(self, rows: Array) -> bool:
        return len(rows) * self._weights >= _WORTH_SHARING

    def _value_gradients(self, batch: RolloutBatch, minibatch: Sequences) -> Metrics:
        """Of `PPOLoss.value_loss`."""
        if self.group_critic is not None and self.group_critic.suits(batch.credit):
            return self.group_critic.value_gradients(batch, minibatch.rows)
        if (network := self.fused_critic) is None:
            loss, metrics = self._loss.value_loss(batch, minibatch)
            self._adam.differentiate(loss, self._of_critic)
            return metrics
        target, *inputs = _columns(minibatch.rows, batch.target, *batch.critic_inputs)
        memory = batch.critic_memory
        history = (minibatch, minibatch.starts(memory)[:, 0]) if self._critic.memory else None
        error = network.forward(torch.from_numpy(np.concatenate(inputs)), history)[0] - target
        network.backward([error / error.size])
        return {"Losses/Value Loss": _mean(error * error)}

    def _policy_gradients(
        self, batch: RolloutBatch, minibatch: Sequences, epsilon: float, beta: float
    ) -> Metrics:
        """Of `PPOLoss.policy_loss`."""
        policy, network, rows = self._policy, self.fused_policy, minibatch.rows
        if network is None:
            loss, metrics = self._loss.policy_loss(batch, minibatch, epsilon, beta)
            self._adam.differentiate(loss, self._of_policy)
            return metrics
        parts = (batch.raw, batch.discrete, batch.log_probs, batch.advantage, *batch.inputs)
        raw, discrete, old_log_probs, advantage, *inputs = _columns(rows, *parts)
        mask = None if batch.mask is None else _columns(rows, batch.mask)[0]
        history = (minibatch, minibatch.starts(batch.memory)) if policy.memory else None
        outputs = [h[0] for h in network.forward(torch.from_numpy(np.concatenate(inputs)), history)]

        log_probs, entropy, branches, size = np.empty_like(old_log_probs), 0.0, [], len(raw)
        if policy.log_std is not None:
            std = np.exp(log_std := policy.log_std.detach().numpy().T)
            noise = (raw - outputs[0]) / std
            log_probs[:size] = -0.5 * noise * noise - (log_std + LOG_ROOT_TWO_PI)
            entropy += _mean(log_std) + LOG_ROOT_TWO_PI + 0.5
        for index, span in enumerate(policy.spec.actions.spans):
            log = outputs[-1][span]
            log = log if mask is None else np.where(mask[span], log, np.float32(MASKED))
            log = log - log.max(0)
            probs = np.exp(log)
            total = probs.sum(0)
            log, probs = log - np.log(total), probs / total
            chosen = discrete[index] == np.arange(len(log))[:, None]
            log_probs[size + index] = (log * chosen).sum(0)
            entropies = -(probs * log).sum(0)
            entropy += _mean(entropies)
            # The gradients in the logits: of the log-probability, and of minus the entropy.
            branches.append((chosen - probs, probs * (log + entropies)))

        log_ratio = log_probs - old_log_probs
        if self._loss.joint_ratio:
            log_ratio = log_ratio.sum(0, keepdims=True)
        ratio = np.exp(log_ratio)
        unclipped, clipped = ratio * advantage, ratio.clip(1 - epsilon, 1 + epsilon) * advantage
        d_log_probs = unclipped * (unclipped <= clipped) * (-1 / unclipped.size)
        if self._loss.joint_ratio:
            d_log_probs = d_log_probs.repeat(len(log_probs), 0)

        gradients = []
        if policy.log_std is not None:
            gradients.append(d_log_probs[:size] * noise / std)
            d_log_std = (d_log_probs[:size] * (noise * noise - 1)).sum(1) - beta / size
            self._adam.gradient_of(policy.log_std).numpy()[0] = d_log_std
        if branches:
            pairs = zip(d_log_probs[size:], branches, strict=True)
            gradients.append(np.concatenate([d * a + beta / len(rows) * b for d, (a, b) in pairs]))
        network.backward([gradient[None] for gradient in gradients])
        return {
            "Losses/Policy Loss": abs(_mean(np.minimum(unclipped, clipped))),
            "Policy/Entropy": entropy,
            "Policy/KL": _mean(ratio - 1 - log_ratio),
            "Policy/Clip Fraction": np.count_nonzero(abs(ratio - 1) > epsilon) / ratio.size,
        }


def _mean(values: Array) -> float:
    """On a minibatch, NumPy's own `mean` takes three times as long."""
    return float(values.sum()) / values.size


def _columns(rows: Array, *tensors: Tensor) -> list[Array]:
    """Those rows of each [R, features], as [features, N]."""
    return [np.ascontiguousarray(each.numpy().take(rows, 0).T) for each in tensors]
