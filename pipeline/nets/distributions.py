"""A Gaussian for each continuous value, and a categorical for each branch."""

import math

import torch
from torch import Tensor

from pipeline.data.specs import ActionSpec
from pipeline.nets.layers import MASKED, concat

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


class Distribution:
    """From a policy's outputs [N, mean + log std + logits] and the mask [N, choices]."""

    def __init__(self, spec: ActionSpec, outputs: Tensor, mask: Tensor | None) -> None:
        self.spec, size = spec, spec.continuous
        if size:
            self.mean, self.log_std, outputs = outputs.split([size, size, spec.choices], 1)
        #: For each branch, [its choices, N]. Softmax is many times faster along a long axis.
        self.branches: list[Tensor] = []
        if spec.branches:
            logits = (outputs if mask is None else outputs.masked_fill(~mask, MASKED)).T
            parts = logits.split(list(spec.branches)) if len(spec.branches) > 1 else [logits]
            self.branches = [part.log_softmax(0) for part in parts]

    def log_probs(self, raw: Tensor, discrete: Tensor) -> Tensor:
        """[N, continuous + branches], one for each part of the action."""
        parts = [self.gaussian((raw - self.mean) / self.log_std.exp())] if raw.shape[1] else []
        return concat(parts + self.chosen(discrete))

    def chosen(self, discrete: Tensor) -> list[Tensor]:
        """[N, 1] for each branch: the log-probability of the choice."""
        return [branch.gather(0, discrete[None, :, i]).T for i, branch in enumerate(self.branches)]

    def gaussian(self, noise: Tensor) -> Tensor:
        """The log-density at mean + std * noise."""
        return -(0.5 * noise.square() + LOG_ROOT_TWO_PI).add(self.log_std)

    def sample(self) -> tuple[Tensor, Tensor]:
        """A raw continuous action that gradients flow through, and its noise."""
        noise = torch.randn(self.mean.shape, device=self.mean.device)
        return torch.addcmul(self.mean, self.log_std.exp(), noise), noise

    def entropy(self, weight: Tensor | None = None) -> Tensor:
        """The batch's mean: summed over branches, and averaged over continuous values.

        That average can have a `weight` [N, continuous].
        """
        parts = [-(branch.exp() * branch).sum() / branch.shape[1] for branch in self.branches]
        if self.spec.continuous and weight is not None:
            parts.append((weight * (self.log_std + (LOG_ROOT_TWO_PI + 0.5))).mean())
        elif self.spec.continuous:
            parts.append(self.log_std.mean() + (LOG_ROOT_TWO_PI + 0.5))
        return sum(parts[1:], parts[0])


def tanh_log_jacobian(raw: Tensor) -> Tensor:
    """log(1 - tanh(raw)^2), in a form that stays finite (Haarnoja et al. 2018, appendix C)."""
    return 2 * (math.log(2) - raw - torch.nn.functional.softplus(-2 * raw))
