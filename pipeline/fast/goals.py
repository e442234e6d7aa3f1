"""`HyperLayer.forward` for one-hot goals: weights are made for each goal, and not for each row."""

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.nets.layers import HyperLayer


def one_hot_forward(layer: HyperLayer, x: Tensor, goal: Tensor) -> Tensor:
    """`x` is [N, inputs], and `goal` is [N, goals]. Any other goals take the general way."""
    count, goals = goal.shape
    exporting = torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
    if exporting or goal.requires_grad or goals >= min(count, layer.outputs):
        return HyperLayer.forward(layer, x, goal)
    if not torch.equal(goal, (each := torch.eye(goals))[goal.argmax(1)]):
        return HyperLayer.forward(layer, x, goal)
    placed = (goal[:, :, None] * x[:, None]).flatten(1)  # [N, goals * inputs], mostly zeros
    return functional.silu(placed @ layer.weights_for(each).flatten(0, 1) + layer.bias)
