"""The losses of `ppo`, `mappo` and `coma`. `algo.loss` names a subclass to use instead."""

import logging
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from pipeline.data.credit import Credit
from pipeline.data.state import Stateful
from pipeline.errors import PipelineError
from pipeline.nets.adam import Adam
from pipeline.nets.batch import select_rows, tensor
from pipeline.nets.critics import Critic
from pipeline.nets.distributions import Distribution
from pipeline.nets.lstm import Sequences
from pipeline.nets.policy import Policy
from pipeline.nets.teams import TeamPolicy
from pipeline.rewards.signal import Metrics

log = logging.getLogger(__name__)


@dataclass(slots=True)
class RolloutBatch:
    """The table's R rows on the device, with all that stays fixed during an update."""

    any_length: ClassVar[bool] = True  # For tracing: a loss reads only a minibatch's rows.

    credit: Credit
    inputs: tuple[Tensor, ...]  # [R, ...] for each sensor, preprocessed for the policy
    critic_inputs: tuple[Tensor, ...]  # the same for the critic
    mask: Tensor | None  # [R, choices]
    raw: Tensor  # [R, continuous] the Gaussian samples, before they were squashed
    discrete: Tensor  # [R, branches]
    actions: Tensor  # [R, continuous + choices] as a critic takes them
    log_probs: Tensor  # [R, continuous + branches] when the action was chosen
    memory: Tensor  # [R, size] the policy's, before each row
    critic_memory: Tensor  # [R, outputs, size]
    estimates: Tensor  # [R, outputs, streams] the critic's before the update, on the head's scale
    advantage: Tensor  # [R, 1]
    target: Tensor  # [R, streams] the lambda-return, on the value head's scale
    steps: Tensor  # [] that the learner has taken
    progress: Tensor  # [] the share of its budget that those are


class PPOLoss(Stateful):
    """Schulman et al. 2017, eq. 9, negated for descent.

    As in ML-Agents, each continuous value and each branch has a probability ratio of its own,
    unless `joint_ratio` makes one of them all, as in the paper. The value loss is not clipped.
    """

    joint_ratio = False
    #: The attributes, each an `nn.Parameter` or an `nn.Module`, that are trained and saved.
    trained: ClassVar[tuple[str, ...]] = ()

    def __init__(self, policy: Policy, critic: Critic) -> None:
        self.policy, self.critic = policy, critic

    def trained_parameters(self) -> list[nn.Parameter]:
        parameters: list[nn.Parameter] = []
        for name in self.trained:
            part = getattr(self, name, None)
            if not isinstance(part, nn.Parameter | nn.Module):
                raise PipelineError(
                    f"{type(self).__name__}.trained names '{name}', which __init__ must set to an "
                    "nn.Parameter or an nn.Module."
                )
            parameters += part.parameters() if isinstance(part, nn.Module) else [part]
        own = vars(self)
        if not any(
            isinstance(each, Adam) or hasattr(each, "param_groups") for each in own.values()
        ):
            for name in own.keys() - self.trained:
                if isinstance(own[name], nn.Parameter) and own[name].requires_grad:
                    log.warning(
                        "Nothing trains %s.%s. Name it in the class attribute `trained`.",
                        type(self).__name__,
                        name,
                    )
        return parameters

    def surrogate(self, ratio: Tensor, advantage: Tensor, epsilon: float) -> Tensor:
        """The clipped surrogate objective (eq. 7), for ratios [N, parts] and advantages [N, 1]."""
        return torch.minimum(ratio * advantage, ratio.clamp(1 - epsilon, 1 + epsilon) * advantage)

    def policy_loss(
        self, batch: RolloutBatch, minibatch: Sequences, epsilon: float, beta: float
    ) -> tuple[Tensor, Metrics]:
        """Minus the surrogate, and minus `beta` times the entropy."""
        index = tensor(minibatch.rows, self.policy.device)
        parts = (batch.raw, batch.discrete, batch.log_probs, batch.advantage)
        raw, discrete, old_log_probs, advantage = select_rows(parts, index)
        mask = None if batch.mask is None else batch.mask.index_select(0, index)
        memory = minibatch.starts(batch.memory) if self.policy.settings.memory else None
        outputs = self.policy(inputs := select_rows(batch.inputs, index), minibatch, memory)
        distribution = Distribution(self.policy.spec.actions, outputs, mask)

        log_ratio = distribution.log_probs(raw, discrete) - old_log_probs
        if self.joint_ratio:
            log_ratio = log_ratio.sum(1, keepdim=True)
        ratio = log_ratio.exp()
        objective = self.surrogate(ratio, advantage, epsilon)
        if objective.numel() > ratio.numel():  # As when [N] and [N, 1] broadcast to [N, N].
            raise PipelineError(
                f"{type(self).__name__}.surrogate returned the shape {list(objective.shape)} for "
                f"ratios of shape {list(ratio.shape)}. Look for an unintended broadcast."
            )
        entropy, kl = distribution.entropy(), (log_ratio.expm1() - log_ratio).detach()
        clipped = ((ratio.detach() - 1).abs() > epsilon).float()
        if isinstance(self.policy, TeamPolicy):  # Padding must not dilute a member's own parts.
            parts_weight, gaussians_weight = self.policy.weights_of_parts(inputs)
            entropy = distribution.entropy(gaussians_weight)
            if not self.joint_ratio:
                objective, kl, clipped = (x * parts_weight for x in (objective, kl, clipped))
        surrogate = objective.mean()
        with torch.no_grad():
            metrics: Metrics = {
                "Losses/Policy Loss": surrogate.abs(),
                "Policy/Entropy": entropy.detach(),
                "Policy/KL": kl.mean(),
                "Policy/Clip Fraction": clipped.mean(),
            }
        return -surrogate - beta * entropy, metrics

    def value_loss(self, batch: RolloutBatch, minibatch: Sequences) -> tuple[Tensor, Metrics]:
        """The value and any baseline are both fitted to the lambda-return."""
        rows = minibatch.rows
        features = self.critic.features(batch.critic_inputs, batch.actions, batch.credit, rows)
        estimates = self.critic(features, minibatch, batch.critic_memory)
        target = batch.target.index_select(0, tensor(rows, self.policy.device))
        value, *baseline = (estimates - target[:, None]).square().mean((0, 2)).unbind()
        metrics: Metrics = {"Losses/Value Loss": value.detach()}
        if not baseline:
            return 0.5 * value, metrics
        metrics["Losses/Baseline Loss"] = baseline[0].detach()
        return 0.5 * (value + 0.5 * baseline[0]), metrics

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A resume may have changed the loss. What the old one did not save starts fresh."""
        super().load_state_dict(self.state_dict() | state)
