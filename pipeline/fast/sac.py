"""`SAC.critic_gradients` and `SAC.policy_gradients` by hand, for continuous actions."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pipeline.algos.replay import ReplayBatch
from pipeline.algos.sac import SAC
from pipeline.data.arrays import Array
from pipeline.fast.networks import FusedNetwork
from pipeline.nets.distributions import LOG_ROOT_TWO_PI
from pipeline.nets.layers import concat


class FastSAC:
    def __init__(self, learner: SAC) -> None:
        policy, twins = learner.policy, learner.critics.twins
        heads = [policy.mean, policy.log_std_head]
        self._policy = FusedNetwork.of(policy.body, None, heads, learner.actor_adam)
        self._critics = FusedNetwork.of_twins(twins, 2, learner.critic_adam)
        self._first_critic = FusedNetwork.of_twins(twins, 1)
        self._targets = FusedNetwork.of_twins(learner.targets.twins, 2)

    def critic_gradients(
        self, batch: ReplayBatch, reward: Tensor, discounts: Array, alpha: Tensor
    ) -> tuple[Tensor, Tensor]:
        assert batch.action is not None
        count, discounts = len(reward), discounts.swapaxes(1, 2)  # [n, streams, N]
        action, entropy, _, _ = _sample(*self._policy.predict(_columns(batch.following.inputs)))
        bonus = float(alpha) * entropy.reshape(-1, 1, count)
        last = [_columns(batch.last.critic_inputs), torch.from_numpy(action[:, -count:])]
        (twins,) = self._targets.predict(torch.cat(last))
        value = np.minimum(twins[0], twins[1]) + bonus[-1]
        target = reward.numpy().T + (discounts * bonus)[:-1].sum(0) + discounts[-1] * value
        first = torch.cat([_columns(batch.first.critic_inputs), batch.action.T])
        error = self._critics.forward(first)[0] - target
        self._critics.backward([error / value.size])
        losses = (error * error).sum((1, 2)) * (0.5 / value.size)
        return torch.from_numpy(losses), torch.from_numpy(value.sum(1) / count)

    def policy_gradients(self, batch: ReplayBatch, alpha: Tensor) -> tuple[float, Tensor]:
        action, entropy, offset, free = _sample(*self._policy.forward(_columns(batch.first.inputs)))
        state = _columns(batch.first.critic_inputs)
        (q,) = self._first_critic.forward(torch.cat([state, torch.from_numpy(action)]))
        d_input = self._first_critic.backward([np.full_like(q, -1 / q.size)], to_input=True)
        weight = float(alpha) / len(entropy)
        d_raw = d_input.numpy()[0, len(state) :] * (1 - action * action) + 2 * weight * action
        self._policy.backward([d_raw[None], ((d_raw * offset - weight) * free)[None]])
        mean = entropy.sum(keepdims=True) / len(entropy)
        return -float(q.sum()) / q.size - float(alpha) * mean.item(), torch.from_numpy(mean)


def _columns(inputs: Sequence[Tensor]) -> Tensor:
    """[features, N]"""
    return concat(list(inputs)).T


def _sample(mean: Array, log_std_output: Array) -> tuple[Array, Array, Array, Array]:
    """A squashed action, its entropy [N], std * noise, and where the log std is not clamped."""
    log_std = np.minimum(np.maximum(log_std_output[0], -20.0), 2.0)
    noise = torch.randn(log_std.shape[::-1]).numpy().T
    offset = np.exp(log_std) * noise
    raw = mean[0] + offset
    doubled = -2 * abs(raw)
    jacobian = doubled - 2 * np.log1p(np.exp(doubled))  # log(1 - tanh(raw)^2), less log(4)
    entropy = (jacobian + 0.5 * noise * noise + log_std + (LOG_ROOT_TWO_PI + math.log(4))).sum(0)
    return np.tanh(raw), entropy, offset, log_std == log_std_output[0]
