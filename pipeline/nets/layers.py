"""Small parts that the networks share. All export to ONNX opset 9."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

HEADS = 4
#: Added to a score or a logit to rule it out. It is finite so that ruling out all is harmless.
MASKED = -1e8


def linear(inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=gain / math.sqrt(max(inputs, 1)))
    nn.init.zeros_(layer.bias)
    return layer


def layer_norm(x: Tensor, width: int) -> Tensor:
    return functional.layer_norm(x, (width,))


def concat(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def may_take_shortcuts(values: Tensor) -> bool:
    """An export must hold the general way, and a GPU would wait to be asked about the values."""
    return values.is_cpu and not torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]


class MLP(nn.Module):
    """Layers of (linear, Swish)."""

    def __init__(self, inputs: int, hidden: int, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(linear(hidden if i else inputs, hidden) for i in range(layers))
        self.width = hidden if layers else inputs

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = functional.silu(layer(x))
        return x


class HyperLayer(nn.Module):
    """A (linear, Swish) layer whose weights a two-layer network makes from the goal."""

    def __init__(self, inputs: int, outputs: int, goal: int) -> None:
        super().__init__()
        self.inputs, self.outputs = inputs, outputs
        self.code = MLP(goal, outputs, 2)
        self.weights = linear(outputs, inputs * outputs, 1 / math.sqrt(3 * inputs))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def weights_for(self, goal: Tensor) -> Tensor:
        """[N, inputs, outputs]"""
        weights: Tensor = self.weights(layer_norm(self.code(goal), self.outputs))
        return weights.reshape(-1, self.inputs, self.outputs)

    def forward(self, x: Tensor, goal: Tensor) -> Tensor:
        if self._has_few_kinds(goal):  # Then weights are made for each kind, and not for each row.
            placed = (goal[:, :, None] * x[:, None]).flatten(1)  # [N, goals * inputs]
            y = placed @ self.weights_for(torch.eye(goal.shape[1])).flatten(0, 1)
        else:
            y = x.reshape(-1, 1, self.inputs) @ self.weights_for(goal)
        return functional.silu(y.reshape(-1, self.outputs) + self.bias)

    def _has_few_kinds(self, goal: Tensor) -> bool:
        """Whether it is one-hot, with fewer kinds than rows."""
        count, kinds = goal.shape
        if not may_take_shortcuts(goal) or goal.requires_grad or kinds >= min(count, self.outputs):
            return False
        return torch.equal(goal, torch.eye(kinds)[goal.argmax(1)])
