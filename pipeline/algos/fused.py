"""Hand-written gradients for the commonest networks: vectors, plain layers, an LSTM; on the CPU.

At these sizes autograd's bookkeeping costs more than the arithmetic. This module computes what
the losses in `clipped.py` and `sac.py` define, and the tests hold it to their gradients. Arrays
here are [networks, features, N], which suits both the matrix products and the sums over features.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.data.arrays import Array
from pipeline.nets.adam import Adam
from pipeline.nets.encoders import Body
from pipeline.nets.layers import IMPOSSIBLE, Twins
from pipeline.nets.memory import Memory, Runs
from pipeline.nets.policy import Policy
from pipeline.rewards.signal import Metrics

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
_ONE = torch.ones(())


@dataclass(slots=True)
class _Layer:
    weight: Tensor  # [networks, outputs, inputs], a view of the parameter
    bias: Tensor  # [networks, outputs, 1]
    weight_gradient: Tensor | None = None  # views into the optimiser's vector
    bias_gradient: Tensor | None = None


def _layer(parameters: Iterable[Tensor], adam: Adam) -> _Layer:
    weight, bias = parameters
    slopes = (adam.gradient_of(weight)[None], adam.gradient_of(bias)[None, :, None])
    return _Layer(weight.detach()[None], bias.detach()[None, :, None], *slopes)


Past = tuple[Runs, Tensor]
"""The runs that a minibatch's rows make, and the memory [S, size] that each starts from."""


class _Recurrent:
    """The LSTM. Inside it arrays are [L, features, S], and a run that is short ends in padding."""

    def __init__(self, memory: Memory, adam: Adam) -> None:
        parameters, self._width = list(memory.parameters()), memory.width
        self._entry, self._loop = _layer(parameters[::2], adam), _layer(parameters[1::2], adam)
        # A sigmoid is tanh(x / 2) / 2 + 1 / 2, so one tanh serves the gates and the new content.
        self._scale = np.repeat(np.array([0.5, 0.5, 1, 0.5], np.float32), memory.width)[:, None]

    def forward(self, x: Tensor, runs: Runs, memory: Tensor) -> Tensor:
        width, scale, count = self._width, self._scale, len(runs.first)
        run, time = np.divmod(runs.place, runs.length)
        arriving = torch.bmm(self._entry.weight, x).add_(self._entry.bias + self._loop.bias)
        gates = np.zeros((runs.length, 4 * width, count), np.float32)
        gates[time, :, run] = arriving[0].numpy().T
        state = np.empty((runs.length + 1, 2 * width, count), np.float32)
        state[0] = memory.numpy().T
        outputs, cells = state[:, :width], state[:, width:]
        squashed, weight = np.empty_like(cells[1:]), self._loop.weight[0].numpy()
        scale = np.repeat(scale, count, 1)  # Broadcasting would double the time of each use.
        shift = 1 - scale
        for t, now in enumerate(gates):
            now += weight.dot(outputs[t])
            now *= scale
            np.tanh(now, now)
            now *= scale
            now += shift
            admit, keep, content, show = now.reshape(4, width, count)
            np.tanh(np.add(keep * cells[t], admit * content, cells[t + 1]), squashed[t])
            np.multiply(show, squashed[t], outputs[t + 1])
        self._kept = (x, time, run, gates, outputs, cells, squashed)
        return _gathered(outputs[1:], time, run)

    def backward(self, slope: Tensor) -> Tensor:
        x, time, run, gates, outputs, cells, squashed = self._kept
        admit, keep, content, show = np.split(gates, 4, 1)
        by_output = np.zeros_like(squashed)
        by_output[time, :, run] = slope[0].numpy().T
        # All that does not depend on later steps is multiplied out first, for all steps at once.
        into_cell = show * (1 - squashed * squashed)
        by_gate = np.stack([content, cells[:-1], admit, squashed], 1)
        by_gate *= (self._scale**2 - (gates - (1 - self._scale)) ** 2).reshape(by_gate.shape)
        flat, weight = by_gate.reshape(gates.shape), self._loop.weight[0].numpy().T
        by_cell = np.zeros_like(cells[0])
        for t in reversed(range(len(gates))):
            by_cell += by_output[t] * into_cell[t]
            by_gate[t, :3] *= by_cell
            by_gate[t, 3] *= by_output[t]
            if t:
                by_cell *= keep[t]
                by_output[t - 1] += weight.dot(flat[t])
        slope = _gathered(flat, time, run)
        _write_gradients(self._entry, slope, x)
        _write_gradients(self._loop, slope, _gathered(outputs, time, run))
        return torch.bmm(self._entry.weight.mT, slope)


def _gathered(padded: Array, time: Array, run: Array) -> Tensor:
    return torch.from_numpy(padded[time, :, run].T[None])


class Network:
    """Layers of (linear, Swish), any LSTM, then linear heads. `backward` follows one `forward`."""

    def __init__(
        self, hidden: Sequence[_Layer], heads: Sequence[_Layer], memory: _Recurrent | None = None
    ) -> None:
        self._hidden, self._heads, self._memory = hidden, heads, memory
        self._inputs: list[Tensor] = []
        self._gates: list[Tensor] = []

    @classmethod
    def of(
        cls, body: Body, memory: Memory | None, heads: Sequence[nn.Module | None], adam: Adam
    ) -> "Network":
        return cls(
            [_layer(each.parameters(), adam) for each in body.mlp.layers],
            [_layer(each.parameters(), adam) for each in heads if each],
            _Recurrent(memory, adam) if memory else None,
        )

    @classmethod
    def of_twins(cls, twins: Twins, count: int, adam: Adam | None = None) -> "Network":
        """The first `count` twins. With no optimiser, only the input's gradient is computed."""
        layers = []
        for pair in zip(twins.weights, twins.biases, strict=True):
            slopes = [adam.gradient_of(parameter) for parameter in pair] if adam else []
            layers.append(_Layer(*(each.detach()[:count] for each in (*pair, *slopes))))
        return cls(layers[:-1], layers[-1:])

    def forward(self, x: Tensor, past: Past | None = None) -> list[Array]:
        """[inputs, N] to each head's [networks, outputs, N]."""
        x = x.expand(self._heads[0].weight.shape[0], -1, -1)
        self._inputs, self._gates = [x], []
        for layer in self._hidden:
            x = torch.bmm(layer.weight, x).add_(layer.bias)
            self._gates.append(gate := x.sigmoid())
            self._inputs.append(x.mul_(gate))
        if self._memory and past:
            self._inputs.append(x := self._memory.forward(x, *past))
        return [torch.baddbmm(head.bias, head.weight, x).numpy() for head in self._heads]

    def predict(self, x: Tensor) -> list[Array]:
        """As `forward` with no LSTM, but it keeps nothing for a `backward`."""
        x = x.expand(self._heads[0].weight.shape[0], -1, -1)
        for layer in self._hidden:
            x = nn.functional.silu(torch.bmm(layer.weight, x).add_(layer.bias), inplace=True)
        return [torch.baddbmm(head.bias, head.weight, x).numpy() for head in self._heads]

    def backward(self, slopes: Sequence[Array], to_input: bool = False) -> Tensor:
        """Write the gradients, given the loss's slope at each head. May go on to the input's."""
        slope = torch.empty(())
        for index, (head, given) in enumerate(zip(self._heads, slopes, strict=True)):
            above = torch.from_numpy(np.ascontiguousarray(given, np.float32))
            _write_gradients(head, above, self._inputs[-1])
            back = head.weight.mT
            slope = slope.baddbmm_(back, above) if index else torch.bmm(back, above)
        if self._memory:
            self._inputs.pop()
            slope = self._memory.backward(slope)
        for index, layer in reversed(list(enumerate(self._hidden))):
            # Swish is y = z * gate, and its derivative is y + gate * (1 - y). Both are let go at
            # once, so that the next product gets memory that is still in the cache.
            slope.mul_(self._inputs.pop().lerp_(_ONE, self._gates.pop()))
            _write_gradients(layer, slope, self._inputs[index])
            if index or to_input:
                slope = torch.bmm(layer.weight.mT, slope)
        return slope


def _write_gradients(layer: _Layer, slope: Tensor, inputs: Tensor) -> None:
    if layer.weight_gradient is not None:
        if inputs.shape[1] < slope.shape[1] // 2:  # A narrow product is fast only one way round.
            layer.weight_gradient.copy_(torch.bmm(inputs, slope.mT).mT)
        else:
            layer.weight_gradient.copy_(torch.bmm(slope, inputs.mT))
        torch.sum(slope, 2, keepdim=True, out=layer.bias_gradient)


def columns(rows: Array, *tensors: Tensor) -> list[Array]:
    """Those rows of each [R, features], as [features, N]."""
    return [np.ascontiguousarray(each.numpy().take(rows, 0).T) for each in tensors]


class ClippedActor:
    """The gradient of `Objective.policy_loss`."""

    def __init__(self, policy: Policy, adam: Adam) -> None:
        self._spec = policy.spec.actions
        self._network = Network.of(policy.body, policy.memory, [policy.mean, policy.logits], adam)
        if policy.log_std is not None:
            self._log_std = policy.log_std.detach().numpy().T
            self._log_std_gradient = adam.gradient_of(policy.log_std).numpy()

    def differentiate(
        self,
        x: Array,
        past: Past | None,
        mask: Array | None,
        taken: tuple[Array, Array],
        before: Array,
        advantage: Array,
        epsilon: float,
        beta: float,
    ) -> Metrics:
        spec, (raw, discrete), count = self._spec, taken, x.shape[1]
        outputs = [head[0] for head in self._network.forward(torch.from_numpy(x), past)]
        log_probs, entropy, branches = np.empty_like(before), 0.0, []
        if size := spec.continuous:
            std = np.exp(self._log_std)
            noise = (raw - outputs[0]) / std
            log_probs[:size] = -0.5 * noise * noise - (self._log_std + _LOG_ROOT_TWO_PI)
            entropy += float(self._log_std.mean()) + _LOG_ROOT_TWO_PI + 0.5
        for index, span in enumerate(spec.spans):
            log = outputs[-1][span]
            log = log if mask is None else np.where(mask[span], log, np.float32(IMPOSSIBLE))
            log = log - log.max(0)
            chance = np.exp(log)
            total = chance.sum(0)
            log, chance = log - np.log(total), chance / total
            chosen = discrete[index] == np.arange(len(log))[:, None]
            log_probs[size + index] = (log * chosen).sum(0)
            surprise = -(chance * log).sum(0)
            entropy += float(surprise.mean())
            branches.append((chosen - chance, chance * (log + surprise)))

        log_ratio = log_probs - before
        ratio = np.exp(log_ratio)
        free, clipped = ratio * advantage, ratio.clip(1 - epsilon, 1 + epsilon) * advantage
        pull = free * (free <= clipped) * (-1 / free.size)  # The loss's slope in each log-prob.

        slopes = []
        if size:
            slopes.append(pull[:size] * noise / std)
            self._log_std_gradient[0] = (pull[:size] * (noise * noise - 1)).sum(1) - beta / size
        if branches:
            pairs = zip(pull[size:], branches, strict=True)
            slopes.append(np.concatenate([p * a + beta / count * b for p, (a, b) in pairs]))
        self._network.backward([slope[None] for slope in slopes])
        return {
            "Losses/Policy Loss": abs(float(np.minimum(free, clipped).mean())),
            "Policy/Entropy": entropy,
            "Policy/KL": float((ratio - 1 - log_ratio).mean()),
        }


def differentiate_value(network: Network, x: Array, past: Past | None, target: Array) -> Metrics:
    """The gradient of `Objective.value_loss`, for one agent's own critic."""
    error = network.forward(torch.from_numpy(x), past)[0] - target
    network.backward([error / error.size])
    return {"Losses/Value Loss": float((error * error).mean())}


class SoftActorCritic:
    """The gradients of `SAC.critic_loss` and `SAC.policy_loss`, for continuous actions."""

    def __init__(
        self, policy: Policy, twins: Twins, targets: Twins, adams: tuple[Adam, Adam]
    ) -> None:
        self._actor = Network.of(policy.body, None, [policy.mean, policy.spread], adams[0])
        self._critics = Network.of_twins(twins, 2, adams[1])
        self._first, self._targets = Network.of_twins(twins, 1), Network.of_twins(targets, 2)

    def differentiate_critics(
        self,
        now: Tensor,
        done: Tensor,
        ahead: Tensor,
        reward: Array,
        discounts: Array,
        alpha: float,
    ) -> tuple[list[float], list[float]]:
        """Returns each twin's loss, and each stream's mean value.

        `ahead` is [inputs, n * N], and `discounts` is [n, streams, N].
        """
        count = now.shape[1]
        unit, entropy, _, _ = _squashed_sample(*self._actor.predict(ahead))
        bonus = alpha * entropy.reshape(-1, 1, count)
        later = torch.cat([ahead[:, -count:], torch.from_numpy(unit[:, -count:])])
        (twins,) = self._targets.predict(later)
        value = np.minimum(twins[0], twins[1]) + bonus[-1]
        target = reward + (discounts * bonus)[:-1].sum(0) + discounts[-1] * value
        error = self._critics.forward(torch.cat([now, done]))[0] - target
        self._critics.backward([error / value.size])
        losses = (error * error).sum((1, 2)) * (0.5 / value.size)
        return losses.tolist(), (value.sum(1) / count).tolist()

    def differentiate_policy(self, now: Tensor, alpha: float) -> tuple[float, Tensor]:
        """Returns the loss and the mean entropy."""
        unit, entropy, offset, free = _squashed_sample(*self._actor.forward(now))
        (q,) = self._first.forward(torch.cat([now, torch.from_numpy(unit)]))
        by_input = self._first.backward([np.full_like(q, -1 / q.size)], to_input=True)
        weight = alpha / len(entropy)
        by_raw = by_input.numpy()[0, now.shape[0] :] * (1 - unit * unit) + 2 * weight * unit
        self._actor.backward([by_raw[None], ((by_raw * offset - weight) * free)[None]])
        mean = entropy.sum(keepdims=True) / len(entropy)
        return -float(q.sum()) / q.size - alpha * mean.item(), torch.from_numpy(mean)


def _squashed_sample(mean: Array, spread: Array) -> tuple[Array, Array, Array, Array]:
    """A fresh action, its entropy [N], std * noise, and where the spread is not clamped."""
    log_std = np.minimum(np.maximum(spread[0], -20.0), 2.0)
    noise = torch.randn(log_std.shape[::-1]).numpy().T
    offset = np.exp(log_std) * noise
    raw = mean[0] + offset
    doubled = -2 * abs(raw)
    slope = doubled - 2 * np.log1p(np.exp(doubled))  # log(1 - tanh(raw)^2), less log(4)
    entropy = (slope + 0.5 * noise * noise + log_std + (_LOG_ROOT_TWO_PI + math.log(4))).sum(0)
    return np.tanh(raw), entropy, offset, log_std == spread[0]
