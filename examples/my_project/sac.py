"""A loss of your own for `sac`: Huber's in place of the squared TD error."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from pipeline.algos.sac import SAC, SACSettings


class HuberSettings(SACSettings):
    delta: float = 1.0  # From algo.delta.


class HuberSAC(SAC):
    def __init__(self, settings: HuberSettings, *parts: Any) -> None:
        super().__init__(settings, *parts)
        self.delta = settings.delta

    def td_loss(self, q: Tensor, target: Tensor) -> Tensor:
        return functional.huber_loss(q, target, reduction="none", delta=self.delta)
