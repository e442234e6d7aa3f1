"""What a policy might do, in the game's own terms."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from pipeline.data.arrays import Array
from pipeline.data.step import Actions
from pipeline.nets.distributions import Distribution
from pipeline.nets.policy import CLIP, Policy


@dataclass(frozen=True)
class ActionDistribution:
    """Of N agents' next actions."""

    probabilities: tuple[Array, ...]  # [N, choices] for each branch; 0 where a choice is masked
    mean: Array  # [N, continuous] the action with no noise, in the game's units
    std: Array  # [N, continuous] half the gap between the actions one deviation either side

    @classmethod
    def of(cls, policy: Policy, outputs: Array, mask: Array | None) -> Self:
        spec, size = policy.spec.actions, policy.spec.actions.continuous
        allowed = None if mask is None else torch.from_numpy(mask)
        branches = Distribution(spec, torch.from_numpy(outputs), allowed).branches
        probabilities = [branch.exp().T.numpy() for branch in branches]
        if policy.greedy:  # Its outputs are Q-values, and it takes the highest.
            probabilities = [np.eye(p.shape[1], dtype=p.dtype)[p.argmax(1)] for p in probabilities]
        raw, noise = outputs[:, :size], np.exp(outputs[:, size : 2 * size]) * (not policy.steady)
        low, mean, high = (spec.reach * policy.squashed(raw + side * noise) for side in (-1, 0, 1))
        return cls(tuple(probabilities), spec.middle + mean, (high - low) / 2)


def probability_of(actions: Actions, policy: Policy, outputs: Array, mask: Array | None) -> Array:
    """[N] the product over the action's parts. A continuous part gives its density.

    That is in the game's units. At an end of its range, a part gives the chance of that end.
    """
    spec, size = policy.spec.actions, policy.spec.actions.continuous
    probability, each = np.ones(len(outputs)), np.arange(len(outputs))
    for branch, chances in enumerate(ActionDistribution.of(policy, outputs, mask).probabilities):
        probability *= chances[each, actions.discrete[:, branch]]
    if not size or policy.steady:
        return probability
    reach = np.maximum(spec.reach, 1e-9)
    unit = ((actions.continuous - spec.middle) / reach).astype(np.float64).clip(-1 + 1e-6, 1 - 1e-6)
    if policy.squash == "clip":
        raw, slope = CLIP * unit, reach / CLIP
    else:
        raw, slope = np.arctanh(unit), reach * (1 - unit**2)
    std = np.exp(outputs[:, size : 2 * size])
    z = (raw - outputs[:, :size]) / std
    density = np.exp(-(z**2) / 2) / (np.sqrt(2 * np.pi) * std * slope)
    beyond = torch.special.ndtr(torch.from_numpy(-np.sign(unit) * z)).numpy()
    return np.asarray(probability * np.where(abs(unit) < 1 - 1e-6, density, beyond).prod(axis=1))
