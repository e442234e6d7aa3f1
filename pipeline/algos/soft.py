"""The maths of soft actor-critic (Haarnoja et al. 2018), which `sac` and `masac` share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from pipeline.algos.base import Values
from pipeline.algos.off_policy import OffPolicy, OffPolicySettings
from pipeline.algos.settings import SmoothingSettings
from pipeline.data.arrays import Array
from pipeline.data.credit import Credit
from pipeline.data.returns import lambda_returns
from pipeline.data.specs import ActionSpec
from pipeline.nets.adam import Adam, AdamStep
from pipeline.nets.distributions import Distribution, tanh_log_jacobian
from pipeline.nets.policy import Policy
from pipeline.nets.twins import TwinShape
from pipeline.rewards.signal import Metrics
from pipeline.settings.base import Count, Fixed, Initial, Positive, Share

PolicyQ = Literal["first", "mean", "smaller"]
_DRAWS = 16  # of a continuous action, to explain one state


class SoftSettings(OffPolicySettings, SmoothingSettings):
    demo_path: Initial[str | None]
    recorded_share: Annotated[float, Field(ge=0, lt=1)]
    tau: Share
    init_entcoef: Initial[Positive]
    target_entropy: float
    entropy_share: Share
    policy_delay: Count
    policy_q: PolicyQ
    noise_hold: Count
    critic_batch_norm: Fixed[bool]
    critic_units: Fixed[Count | None]
    critic_layers: Fixed[Count | None]

    @property
    def takes_demos(self) -> bool:
        return True

    @property
    def own_demos(self) -> str | None:
        return self.demo_path

    @property
    def share_of_recordings(self) -> float:
        return self.recorded_share

    @property
    def twins(self) -> TwinShape:
        hidden = self.critic_units or self.network.hidden_units
        layers = self.critic_layers or self.network.num_layers
        return TwinShape(hidden, layers, self.critic_batch_norm)


@dataclass(slots=True)
class PolicySample:
    """What the present policy would do in N states."""

    action: Tensor | None  # [N, continuous] a reparameterised sample, in -1..1
    probs: Tensor | None  # [N, choices, 1]
    entropy: Tensor  # [N, parts]: the continuous part's, then each branch's

    def at(self, rows: slice | Tensor) -> "PolicySample":
        action, probs = (None if x is None else x[rows] for x in (self.action, self.probs))
        return PolicySample(action, probs, self.entropy[rows])

    def last(self, count: int) -> "PolicySample":
        return self.at(slice(-count, None))

    def expected(self, q: Tensor) -> Tensor:
        """[twins, N, streams], summed over the branches."""
        return q[:, :, 0] if self.probs is None else (q * self.probs).sum(2)


def sample_policy(
    policy: Policy, outputs: Tensor, mask: Tensor | None, own: Tensor | float = 1.0
) -> PolicySample:
    """Branches give all their probabilities, for an exact expectation (Christodoulou 2019).

    In a team, `own` [N, continuous] is 0 for the values that only pad a member's action.
    """
    spec, action, probs, entropies = policy.spec.actions, None, None, []
    distribution = Distribution(spec, outputs, mask)
    if spec.continuous:
        raw, noise = distribution.sample()
        action = policy.squashed(raw) * own
        entropies.append(((tanh_log_jacobian(raw) - distribution.gaussian(noise)) * own).sum(1))
    if log_probs := distribution.branches:
        branches = [branch.exp() for branch in log_probs]
        entropies += [-(p * log).sum(0) for p, log in zip(branches, log_probs, strict=True)]
        probs = torch.cat(branches).T[:, :, None]
    return PolicySample(action, probs, torch.stack(entropies, 1))


def entropy_shares(spec: ActionSpec) -> Tensor:
    """[parts] A value is the mean over the branches, so their entropies are averaged too."""
    continuous = [1.0] if spec.continuous else []
    return torch.tensor(continuous + [1 / len(spec.branches) for _ in spec.branches])


def entropy_targets(settings: SoftSettings, spec: ActionSpec, mask: Tensor, own: Tensor) -> Tensor:
    """[N, parts] what each entropy should be. A branch with one legal choice can have none."""
    targets = [settings.target_entropy * own.sum(1)] if spec.continuous else []
    for span in spec.spans:
        targets.append(settings.entropy_share * mask[:, span].sum(1).clamp(min=1).log())
    return torch.stack(targets, 1)


def q_of_taken(q: Tensor, one_hot: Tensor | None, branches: int) -> Tensor:
    """[twins, N, choices or 1, streams] to [twins, N, streams], by `one_hot` [N, choices, 1]."""
    return q[:, :, 0] if one_hot is None else (q * one_hot).sum(2) / branches


def soft_value(
    q: Tensor, sample: PolicySample, bonus: Tensor, branches: int, twin: PolicyQ = "smaller"
) -> Tensor:
    """[N, streams] the policy's expected Q, plus its entropy `bonus` [N]."""
    expected = sample.expected(q) / branches
    if twin == "first":
        value = expected[0]
    elif twin == "mean":
        value = expected.mean(0)
    else:
        value = expected.amin(0)
    return value + bonus[:, None]


def compare_with_policy(
    q_of: Callable[[Tensor | None], Tensor],
    draw: Callable[[], PolicySample],
    spec: ActionSpec,
    taken: Tensor,
    weights: Tensor,
) -> Tensor:
    """[N, 3, streams] the policy's expected Q, the Q of the action taken, and the entropy bonus.

    `q_of` a continuous action is the twins' output, `taken` [N, continuous + choices] is as a
    critic takes it, and `weights` [parts] are those of the entropies.
    """
    branches = max(len(spec.branches), 1)
    action, one_hot = taken.split([spec.continuous, spec.choices], 1)
    q = q_of(action if spec.continuous else None)
    q = q_of_taken(q, one_hot[:, :, None] if spec.branches else None, branches).mean(0)
    samples = [draw() for _ in range(_DRAWS if spec.continuous else 1)]
    expected = torch.cat([each.expected(q_of(each.action)) for each in samples]).mean(0) / branches
    bonus = torch.stack([each.entropy for each in samples]).mean(0) @ weights
    return torch.stack([expected, q, bonus[:, None].expand_as(q)], 1)


def plain_values(learner: OffPolicy[Any], credit: Credit, compared: Array, stream: int) -> Values:
    """From `compare_with_policy` at every row. A soft Q also counts the entropy bonuses to come.

    Those are no reward of the game's, so the ones that did come are taken out again.
    """
    table, gamma = learner.table, float(learner.gammas[stream])
    mean, std = float(learner.scale.mean[stream]), float(learner.scale.std[stream])
    expected, taken, bonus = compared[:, :, stream].T
    beyond = np.full_like(bonus, bonus[table.transitions()].mean() / max(1 - gamma, 1e-3))
    later = lambda_returns(table, credit, bonus, beyond, gamma=gamma, lambd=1.0) - bonus
    return Values(mean + std * (expected - later), std * (taken - expected))


def next_steps(
    critics: Adam, actor: Adam, settings: SoftSettings, rate: float
) -> tuple[AdamStep, AdamStep | None]:
    """The policy has a step only at one in `policy_delay` of the critics'."""
    is_due = critics.steps % settings.policy_delay == 0
    return critics.next_step(rate), actor.next_step(rate) if is_due else None


@torch.no_grad()
def polyak_average(targets: list[Tensor], online: list[Tensor], tau: float) -> None:
    """Move each target weight toward its online one."""
    torch._foreach_lerp_(targets, online, tau)


def temperature_metrics(spec: ActionSpec, alpha: Tensor) -> Metrics:
    """`alpha` has the continuous part's first, and the branches' last."""
    metrics: Metrics = {"Policy/Continuous Entropy Coeff": alpha[0]} if spec.continuous else {}
    if spec.branches:
        metrics["Policy/Discrete Entropy Coeff"] = alpha[1 if spec.continuous else 0 :].mean()
    return metrics
