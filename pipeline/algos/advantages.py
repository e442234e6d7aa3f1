"""The advantages of `ppo`, `mappo` and `coma`. `algo.advantage` names a subclass to use instead."""

from typing import NamedTuple

import numpy as np

from pipeline.data.arrays import Array


class Estimates(NamedTuple):
    """A rollout's R rows, in the game's units. For a group critic, rewards are the whole group's.

    The newest rows and the final ones begin no transition, and their advantages are not used.
    """

    reward: Array  # [R, streams] earned on the way to `next`
    value: Array  # [R, streams]
    baseline: Array  # [R, streams] the counterfactual one of `coma`, or else the value
    returns: Array  # [R, streams] the lambda-return, which the critic is fitted to
    discount: Array  # [R, streams] of the value at `next`; 0 after a termination
    next: Array  # [R] the row of the following state
    linked: Array  # [R] whether that row begins a transition too


class AdvantageEstimator:
    """GAE (Schulman et al. 2016): the lambda-return minus the baseline."""

    def __call__(self, estimates: Estimates) -> Array:
        """[R, streams]. The learner averages the streams, and standardises the result."""
        return np.asarray(estimates.returns - estimates.baseline)


def standardised(advantage: Array, rows: Array) -> Array:
    """[R] with a mean of 0 and a deviation of 1 over `rows`."""
    return np.asarray((advantage - advantage[rows].mean()) / (advantage[rows].std() or 1))
