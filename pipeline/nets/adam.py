"""Adam on one flat vector.

For networks this small, torch.optim spends longer on bookkeeping than on arithmetic, and
importing it takes seconds.
"""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from pipeline.data.state import Stateful
from pipeline.errors import NotFiniteError

_BETAS, _EPSILON = (0.9, 0.999), 1e-8


class Adam(Stateful):
    """Adam (Kingma and Ba 2015). A gradient longer than `max_norm` is first scaled down."""

    saved = ("moments", "steps")

    def __init__(self, parameters: Iterable[Tensor], max_norm: float | None = None) -> None:
        self.parameters = list(dict.fromkeys(parameters))
        self.max_norm = max_norm
        sizes = [parameter.numel() for parameter in self.parameters]
        self._flat = self.parameters[0].new_zeros(sum(sizes))  # the gradient, and then the step
        pieces = zip(self._flat.split(sizes), self.parameters, strict=True)
        self._gradients: dict[Tensor, Tensor] = {
            parameter: piece.view_as(parameter) for piece, parameter in pieces
        }
        self.moments = self._flat.new_zeros(2, sum(sizes))
        self.steps = 0

    def gradient_of(self, parameter: Tensor) -> Tensor:
        """Where its gradient goes. Every one must be written before each `step`."""
        return self._gradients[parameter]

    def differentiate(self, loss: Tensor, parameters: Sequence[Tensor] | None = None) -> None:
        """Write the gradients of `parameters` (by default all). No other is computed."""
        parameters = parameters or self.parameters
        self.write(parameters, torch.autograd.grad(loss, parameters, materialize_grads=True))

    def write(self, parameters: Sequence[Tensor], *gradients: tuple[Tensor, ...]) -> None:
        """Write the sum of these gradients."""
        for parameter, first, *more in zip(parameters, *gradients, strict=True):
            self._gradients[parameter].copy_(sum(more, first))

    def minimise(self, loss: Tensor, rate: float) -> None:
        self.differentiate(loss)
        self.step(rate)

    @torch.no_grad()
    def step(self, rate: float) -> None:
        self.steps += 1
        self.moments = self.moments.to(self._flat.device)  # A checkpoint's come on the CPU.
        gradient, (mean, square) = self._flat, self.moments
        if self.max_norm is not None:
            gradient *= (self.max_norm / (gradient.dot(gradient).sqrt() + 1e-6)).clamp(max=1.0)
        mean.lerp_(gradient, 1 - _BETAS[0])
        square.lerp_(gradient.square_(), 1 - _BETAS[1])
        first, second = (1 - beta**self.steps for beta in _BETAS)
        denominator = torch.sqrt(square, out=self._flat).add_(_EPSILON * math.sqrt(second))
        torch.div(mean, denominator, out=self._flat)
        alpha = rate * math.sqrt(second) / first
        torch._foreach_sub_(self.parameters, list(self._gradients.values()), alpha=alpha)

    def check(self, what: str) -> None:
        """A bad gradient stays in the moments, so one look after many steps is enough."""
        if not math.isfinite(self.moments.sum()):
            raise NotFiniteError(
                f"A gradient of {what} became a NaN or an infinity, though every observation and "
                "reward was finite. Lower learning_rate, or set normalize to true."
            )
