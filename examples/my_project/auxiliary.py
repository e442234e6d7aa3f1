"""A loss with parameters of its own: `algo.loss=my_project.auxiliary.ReturnPrediction`."""

from torch import Tensor, nn

from pipeline.algos.ppo_loss import PPOLoss, RolloutBatch
from pipeline.nets.batch import tensor
from pipeline.nets.critics import Critic
from pipeline.nets.lstm import Sequences
from pipeline.nets.policy import Policy


class ReturnPrediction(PPOLoss):
    """The policy's body also predicts the return, with a weight that fades as the run goes on."""

    trained = ("head",)  # So the learner's optimiser trains it, and checkpoints hold it.

    def __init__(self, policy: Policy, critic: Critic, weight: float = 0.5) -> None:
        super().__init__(policy, critic)
        self.head, self.weight = nn.Linear(policy.body.width, 1), weight

    def policy_loss(
        self, batch: RolloutBatch, minibatch: Sequences, epsilon: float, beta: float
    ) -> tuple[Tensor, dict[str, float | Tensor]]:
        loss, metrics = super().policy_loss(batch, minibatch, epsilon, beta)
        rows = tensor(minibatch.rows, self.policy.device)
        features = self.policy.body([sensor[rows] for sensor in batch.inputs])
        error = (self.head(features)[:, 0] - batch.target[rows][:, 0]).square().mean()
        weight = self.weight * (1 - batch.progress)
        metrics |= {"Auxiliary/Error": error.detach(), "Auxiliary/Weight": weight}
        return loss + weight * error, metrics
