"""The layers of twin Q functions (Fujimoto et al. 2018), for `sac` and `masac` alike."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_MOMENTUM, _EPSILON = 0.05, 1e-3


class TwinShape(NamedTuple):
    hidden: int
    layers: int
    batch_norm: bool

    def build(self, inputs: int, outputs: int) -> "TwinMLP":
        kind = NormalizedTwinMLP if self.batch_norm else TwinMLP
        return kind(inputs, self.hidden, self.layers, outputs)


class TwinMLP(nn.Module):
    """Two MLPs of (linear, Swish) with a linear head, evaluated as one batched product."""

    def __init__(self, inputs: int, hidden: int, layers: int, outputs: int) -> None:
        super().__init__()
        sizes = list(zip([inputs] + [hidden] * layers, [hidden] * layers + [outputs], strict=True))
        self.weights = nn.ParameterList(torch.randn(2, o, i) / math.sqrt(i) for i, o in sizes)
        self.biases = nn.ParameterList(torch.zeros(2, o, 1) for _, o in sizes)

    def forward(self, x: Tensor, both: bool = True, beside: Tensor | None = None) -> Tensor:
        """[N, inputs] to [2, N, outputs], or to [1, N, outputs] for the first twin alone."""
        x = x.T.expand(2 if both else 1, -1, -1)
        layers = zip(self.weights.parameters(), self.biases.parameters(), strict=True)
        for index, (weight, bias) in enumerate(layers):
            x = functional.silu(x) if index else x
            x = torch.baddbmm(bias, weight, x) if both else torch.baddbmm(bias[:1], weight[:1], x)
        return x.mT

    def project(self) -> None:
        """Restore any constraint on the weights, after a gradient step."""


class NormalizedTwinMLP(TwinMLP):
    """Layers of (linear, batch norm, ReLU) with weights of unit length (Palenicek et al. 2025).

    The two sides of a Bellman equation come from different distributions, so each is normalised
    together with the other (Bhatt et al. 2024). Rows alone get the running statistics.
    """

    means: Tensor  # [layers, 2 * hidden]
    variances: Tensor

    def __init__(self, inputs: int, hidden: int, layers: int, outputs: int) -> None:
        super().__init__(inputs, hidden, layers, outputs)
        self.gains = nn.ParameterList(torch.ones(2 * hidden) for _ in range(layers))
        self.register_buffer("means", torch.zeros(layers, 2 * hidden))
        self.register_buffer("variances", torch.ones(layers, 2 * hidden))
        self.weights[-1].data *= 0.1  # So that the first values are near the scale's mean.
        self.project()

    def forward(self, x: Tensor, both: bool = True, beside: Tensor | None = None) -> Tensor:
        count, jointly = len(x), beside is not None
        x = x if beside is None else torch.cat([x, beside])
        *weights, head = self.weights.parameters()
        *shifts, bias = self.biases.parameters()
        hidden = zip(weights, shifts, self.gains.parameters(), strict=True)
        for layer, (weight, shift, gain) in enumerate(hidden):
            if layer == 0:  # The twins have the same input.
                x = (weight.flatten(0, 1) @ x.T).view(2, -1, len(x))
            else:  # [twins, features, rows]
                x = torch.bmm(weight, x)
            channels = x.view(1, len(gain), -1)  # Each unit of each twin has its own statistics.
            running = self.means[layer], self.variances[layer]
            channels = functional.batch_norm(
                channels, *running, gain, shift.view(-1), jointly, _MOMENTUM, _EPSILON
            )
            x = channels.relu_().view_as(x)
        q = torch.baddbmm(bias, head, x[:, :, :count]).mT
        return q if both else q[:1]

    @torch.no_grad()
    def project(self) -> None:
        """Batch norm ignores a weight's length, which would grow and so slow the learning."""
        *weights, _ = self.weights.parameters()
        for weight in weights:
            weight.mul_(weight.square().sum(2, keepdim=True).clamp_(min=1e-12).rsqrt_())
