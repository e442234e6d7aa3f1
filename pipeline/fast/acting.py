"""`Policy.step` in NumPy, for the commonest network and a few agents.

There a call into torch costs several times the arithmetic. The arrays are views of the policy's
own tensors, so they follow every update.
"""

from collections.abc import Sequence

import numpy as np
from torch import nn

from pipeline.data.arrays import Array
from pipeline.fast import switch
from pipeline.fast.networks import is_plain
from pipeline.nets.players import Actor
from pipeline.nets.policy import Policy
from pipeline.nets.preprocessing import Normalizer

#: For more agents than this, torch's vector code wins.
FEW = 64
_HALF, _LOW, _HIGH = (np.array(value, np.float32) for value in (0.5, -5, 5))


def _views(linear: nn.Module) -> tuple[Array, Array]:
    weight, bias = (parameter.detach().numpy() for parameter in linear.parameters())
    return weight.T, bias


def make_actor(policy: Policy, seed: int, deterministic: bool = False) -> Actor:
    sensors = policy.spec.sensors
    plain = all(sensor.kind == "vector" for sensor in sensors) and is_plain(policy, sensors)
    return (NumpyActor if plain and switch.applies_to(policy) else Actor)(
        policy, seed, deterministic
    )


class NumpyActor(Actor):
    def __init__(self, policy: Policy, seed: int, deterministic: bool) -> None:
        super().__init__(policy, seed, deterministic)
        self._scales = [
            (part.mean.numpy(), part.std.numpy()) if isinstance(part, Normalizer) else None
            for part in policy.inputs.parts
        ]
        self._layers = [_views(layer) for layer in policy.body.mlp.layers]
        self._lstm = policy.memory and [p.detach().numpy().T for p in policy.memory.parameters()]
        self._mean, self._log_std_head, self._logits = (
            head and _views(head) for head in (policy.mean, policy.log_std_head, policy.logits)
        )
        self._log_std = None if policy.log_std is None else policy.log_std.detach().numpy()

    def _step(self, obs: Sequence[Array], memory: Array) -> tuple[Array, Array]:
        if len(memory) > FEW:
            return super()._step(obs, memory)
        parts = [
            np.minimum(np.maximum((x - scale[0]) / scale[1], _LOW), _HIGH) if scale else x
            for x, scale in zip(obs, self._scales, strict=False)
        ]
        x = parts[0] if len(parts) == 1 else np.concatenate(parts, 1)
        for weight, bias in self._layers:
            x = (x.dot(weight) + bias) * _HALF
            x += x * np.tanh(x)  # Swish, in a form that cannot overflow.
        if self._lstm:
            x, memory = _lstm_step(x, memory, *self._lstm)
        parts = []
        if self._mean:
            parts.append(x.dot(self._mean[0]) + self._mean[1])
        if self._log_std_head:
            parts.append((x.dot(self._log_std_head[0]) + self._log_std_head[1]).clip(-20, 2))
        if self._log_std is not None:
            parts.append(self._log_std.repeat(len(x), 0))
        if self._logits:
            parts.append(x.dot(self._logits[0]) + self._logits[1])
        return parts[0] if len(parts) == 1 else np.concatenate(parts, 1), memory


def _lstm_step(x: Array, memory: Array, *lstm: Array) -> tuple[Array, Array]:
    (from_input, from_output, bias, second_bias), width = lstm, memory.shape[1] // 2
    gates = x.dot(from_input) + memory[:, :width].dot(from_output) + (bias + second_bias)
    opened = np.tanh(gates * _HALF) * _HALF + _HALF  # The sigmoid.
    cell = opened[:, width : 2 * width] * memory[:, width:]
    cell += opened[:, :width] * np.tanh(gates[:, 2 * width : 3 * width])
    output = opened[:, 3 * width :] * np.tanh(cell)
    return output, np.concatenate([output, cell], 1)
