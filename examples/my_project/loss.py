"""A loss of your own for `coma`: a quadratic penalty on the ratio, in place of clipping."""

from torch import Tensor

from pipeline.algos.ppo_loss import PPOLoss


class PenaltyLoss(PPOLoss):
    def surrogate(self, ratio: Tensor, advantage: Tensor, epsilon: float) -> Tensor:
        """It is highest where the ratio has moved by `epsilon`, as the advantage wants."""
        return ratio * advantage - advantage.abs() / (2 * epsilon) * (ratio - 1).square()
