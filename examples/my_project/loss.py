"""A loss of your own for `coma`: a quadratic penalty on the ratio, in place of clipping."""

from torch import Tensor

from pipeline.algos.ppo_loss import PPOLoss
from pipeline.nets.critics import Critic
from pipeline.nets.policy import Policy


class PenaltyLoss(PPOLoss):
    def __init__(self, policy: Policy, critic: Critic, weight: float = 1.0) -> None:
        super().__init__(policy, critic)
        self.weight = weight  # From algo.loss_kwargs.weight.

    def surrogate(self, ratio: Tensor, advantage: Tensor, epsilon: float) -> Tensor:
        """It is highest where the ratio has moved by epsilon / weight, as the advantage wants."""
        penalty = advantage.abs() / (2 * epsilon) * (ratio - 1).square()
        return ratio * advantage - self.weight * penalty
