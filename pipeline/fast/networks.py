"""Hand-written backpropagation for the commonest networks: vectors, an MLP, an LSTM; on the CPU.

At these sizes autograd's bookkeeping costs more than the arithmetic. Arrays here are
[networks, features, N], which suits both the matrix products and the sums over features.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.data.arrays import Array
from pipeline.data.specs import Sensor
from pipeline.nets.adam import Adam
from pipeline.nets.encoders import Body
from pipeline.nets.lstm import LSTM, Sequences
from pipeline.nets.policy import Policy
from pipeline.nets.twins import TwinMLP

_ONE = torch.ones(())


@dataclass(slots=True)
class _Layer:
    weight: Tensor  # [networks, outputs, inputs], a view of the parameter
    bias: Tensor  # [networks, outputs, 1]
    weight_gradient: Tensor | None = None  # views into the optimiser's vector
    bias_gradient: Tensor | None = None


def _layer(parameters: Iterable[Tensor], adam: Adam) -> _Layer:
    weight, bias = parameters
    gradients = (adam.gradient_of(weight)[None], adam.gradient_of(bias)[None, :, None])
    return _Layer(weight.detach()[None], bias.detach()[None, :, None], *gradients)


History = tuple[Sequences, Tensor]
"""The sequences that a minibatch's rows make, and the memory [S, size] that each starts from."""


class _FusedLSTM:
    """Inside it arrays are [L, features, S], and a short sequence ends in padding."""

    def __init__(self, memory: LSTM, adam: Adam) -> None:
        parameters, self._width = list(memory.parameters()), memory.width
        self._ih, self._hh = _layer(parameters[::2], adam), _layer(parameters[1::2], adam)
        # A sigmoid is tanh(x / 2) / 2 + 1 / 2, so one tanh serves the gates and the new candidate.
        self._scale = np.repeat(np.array([0.5, 0.5, 1, 0.5], np.float32), memory.width)[:, None]

    def forward(self, x: Tensor, sequences: Sequences, memory: Tensor) -> Tensor:
        width, scale, count = self._width, self._scale, len(sequences.first)
        sequence, time = np.divmod(sequences.place, sequences.length)
        projected = torch.bmm(self._ih.weight, x).add_(self._ih.bias + self._hh.bias)
        gates = np.zeros((sequences.length, 4 * width, count), np.float32)
        gates[time, :, sequence] = projected[0].numpy().T
        state = np.empty((sequences.length + 1, 2 * width, count), np.float32)
        state[0] = memory.numpy().T
        outputs, cells = state[:, :width], state[:, width:]
        squashed, weight = np.empty_like(cells[1:]), self._hh.weight[0].numpy()
        scale = np.repeat(scale, count, 1)  # Broadcasting would double the time of each use.
        shift = 1 - scale
        for t, now in enumerate(gates):
            now += weight.dot(outputs[t])
            now *= scale
            np.tanh(now, now)
            now *= scale
            now += shift
            input_gate, forget_gate, candidate, output_gate = now.reshape(4, width, count)
            np.tanh(
                np.add(forget_gate * cells[t], input_gate * candidate, cells[t + 1]), squashed[t]
            )
            np.multiply(output_gate, squashed[t], outputs[t + 1])
        self._kept = (x, time, sequence, gates, outputs, cells, squashed)
        return _gathered(outputs[1:], time, sequence)

    def backward(self, gradient: Tensor) -> Tensor:
        x, time, sequence, gates, outputs, cells, squashed = self._kept
        input_gate, forget_gate, candidate, output_gate = np.split(gates, 4, 1)
        d_output = np.zeros_like(squashed)
        d_output[time, :, sequence] = gradient[0].numpy().T
        # All that does not depend on later steps is multiplied out first, for all steps at once.
        into_cell = output_gate * (1 - squashed * squashed)
        d_gate = np.stack([candidate, cells[:-1], input_gate, squashed], 1)
        d_gate *= (self._scale**2 - (gates - (1 - self._scale)) ** 2).reshape(d_gate.shape)
        flat, weight = d_gate.reshape(gates.shape), self._hh.weight[0].numpy().T
        d_cell = np.zeros_like(cells[0])
        for t in reversed(range(len(gates))):
            d_cell += d_output[t] * into_cell[t]
            d_gate[t, :3] *= d_cell
            d_gate[t, 3] *= d_output[t]
            if t:
                d_cell *= forget_gate[t]
                d_output[t - 1] += weight.dot(flat[t])
        gradient = _gathered(flat, time, sequence)
        _write_gradients(self._ih, gradient, x)
        _write_gradients(self._hh, gradient, _gathered(outputs, time, sequence))
        return torch.bmm(self._ih.weight.mT, gradient)


def _gathered(padded: Array, time: Array, sequence: Array) -> Tensor:
    return torch.from_numpy(padded[time, :, sequence].T[None])


class FusedNetwork:
    """Layers of (linear, Swish), any LSTM, then linear heads. `backward` follows one `forward`."""

    def __init__(
        self, hidden: Sequence[_Layer], heads: Sequence[_Layer], memory: _FusedLSTM | None = None
    ) -> None:
        self._hidden, self._heads, self._memory = hidden, heads, memory
        self._inputs: list[Tensor] = []
        self._gates: list[Tensor] = []

    @classmethod
    def of(
        cls, body: Body, memory: LSTM | None, heads: Sequence[nn.Module | None], adam: Adam
    ) -> "FusedNetwork":
        return cls(
            [_layer(each.parameters(), adam) for each in body.mlp.layers],
            [_layer(each.parameters(), adam) for each in heads if each],
            _FusedLSTM(memory, adam) if memory else None,
        )

    @classmethod
    def of_twins(cls, twins: TwinMLP, count: int, adam: Adam | None = None) -> "FusedNetwork":
        """The first `count` twins. With no optimiser, only the input's gradient is computed."""
        layers = []
        for pair in zip(twins.weights, twins.biases, strict=True):
            gradients = [adam.gradient_of(parameter) for parameter in pair] if adam else []
            layers.append(_Layer(*(each.detach()[:count] for each in (*pair, *gradients))))
        return cls(layers[:-1], layers[-1:])

    def forward(self, x: Tensor, history: History | None = None) -> list[Array]:
        """[inputs, N] to each head's [networks, outputs, N]."""
        x = x.expand(self._heads[0].weight.shape[0], -1, -1)
        self._inputs, self._gates = [x], []
        for layer in self._hidden:
            x = torch.bmm(layer.weight, x).add_(layer.bias)
            self._gates.append(gate := x.sigmoid())
            self._inputs.append(x.mul_(gate))
        if self._memory and history:
            self._inputs.append(x := self._memory.forward(x, *history))
        return [torch.baddbmm(head.bias, head.weight, x).numpy() for head in self._heads]

    def predict(self, x: Tensor) -> list[Array]:
        """As `forward` with no LSTM, but it keeps nothing for a `backward`."""
        x = x.expand(self._heads[0].weight.shape[0], -1, -1)
        for layer in self._hidden:
            x = nn.functional.silu(torch.bmm(layer.weight, x).add_(layer.bias), inplace=True)
        return [torch.baddbmm(head.bias, head.weight, x).numpy() for head in self._heads]

    def backward(self, gradients: Sequence[Array], to_input: bool = False) -> Tensor:
        """Write the gradients, given the loss's gradient at each head. May go on to the input's."""
        gradient = torch.empty(())
        for index, (head, given) in enumerate(zip(self._heads, gradients, strict=True)):
            above = torch.from_numpy(np.ascontiguousarray(given, np.float32))
            _write_gradients(head, above, self._inputs[-1])
            back = head.weight.mT
            gradient = gradient.baddbmm_(back, above) if index else torch.bmm(back, above)
        if self._memory:
            self._inputs.pop()
            gradient = self._memory.backward(gradient)
        for index, layer in reversed(list(enumerate(self._hidden))):
            # Swish is y = z * gate, and its derivative is y + gate * (1 - y). Both are let go at
            # once, so that the next product gets memory that is still in the cache.
            gradient.mul_(self._inputs.pop().lerp_(_ONE, self._gates.pop()))
            _write_gradients(layer, gradient, self._inputs[index])
            if index or to_input:
                gradient = torch.bmm(layer.weight.mT, gradient)
        return gradient


def _write_gradients(layer: _Layer, gradient: Tensor, inputs: Tensor) -> None:
    if layer.weight_gradient is not None:
        if inputs.shape[1] < gradient.shape[1] // 2:  # A narrow product is fast only one way round.
            layer.weight_gradient.copy_(torch.bmm(inputs, gradient.mT).mT)
        else:
            layer.weight_gradient.copy_(torch.bmm(gradient, inputs.mT))
        torch.sum(gradient, 2, keepdim=True, out=layer.bias_gradient)


def is_plain(policy: Policy, sensors: Sequence[Sensor]) -> bool:
    """Whether networks with the policy's settings, on these sensors, are of the kind above."""
    vectors = all(sensor.kind in ("vector", "categories") for sensor in sensors)
    hyper = policy.settings.goal_conditioning_type == "hyper" and any(s.goal for s in sensors)
    return vectors and not hyper and policy.device.type == "cpu"
