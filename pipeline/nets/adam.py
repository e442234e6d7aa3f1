"""Adam on one flat vector.

For networks this small, torch.optim spends longer on bookkeeping than on arithmetic, and
importing it takes seconds.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.data.state import Stateful
from pipeline.errors import NotFiniteError

_BETAS, _EPSILON = (0.9, 0.999), 1e-8


class AdamStep(NamedTuple):
    """The two numbers that change from step to step, with the bias correction folded in."""

    size: float
    epsilon: float


class Adam(Stateful):
    """Adam (Kingma and Ba 2015). A gradient longer than `max_norm` is first scaled down."""

    saved = ("moments", "steps")

    def __init__(self, parameters: Iterable[Tensor], max_norm: float | None = None) -> None:
        self.parameters = list(dict.fromkeys(parameters))
        self.max_norm = max_norm
        self._sizes = tuple(parameter.numel() for parameter in self.parameters)
        self.moments = self.parameters[0].new_zeros(2, sum(self._sizes))
        self.steps = 0

    def minimise(self, loss: Tensor, rate: float) -> None:
        """Take one step. No gradient but those of its own parameters is computed."""
        self.descend(loss, self.next_step(rate))

    def next_step(self, rate: float) -> AdamStep:
        """Count a step. This is apart from `descend`, since a traced function cannot count."""
        self.steps += 1
        self.moments = self.moments.to(self.parameters[0].device)  # A checkpoint's are on the CPU.
        first, second = (1 - beta**self.steps for beta in _BETAS)
        return AdamStep(rate * math.sqrt(second) / first, _EPSILON * math.sqrt(second))

    def descend(self, loss: Tensor, step: AdamStep) -> None:
        gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        with torch.no_grad():
            gradient = torch.cat([each.reshape(-1) for each in gradients])
            if self.max_norm is not None:
                gradient *= (self.max_norm / (gradient.dot(gradient).sqrt() + 1e-6)).clamp(max=1.0)
            mean, square = self.moments
            mean.lerp_(gradient, 1 - _BETAS[0])
            square.lerp_(gradient.square_(), 1 - _BETAS[1])
            change = mean / torch.sqrt(square, out=gradient).add_(step.epsilon)
            pieces = zip(change.mul_(step.size).split(self._sizes), self.parameters, strict=True)
            torch._foreach_sub_(self.parameters, [piece.view_as(like) for piece, like in pieces])

    def check(self, what: str) -> None:
        """A bad gradient stays in the moments, so one look after many steps is enough."""
        if not math.isfinite(self.moments.sum()):
            raise NotFiniteError(
                f"A gradient of {what} became a NaN or an infinity, though every observation and "
                "reward was finite. Lower learning_rate, or set normalize to true."
            )
