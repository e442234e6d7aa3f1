"""Statistics for a few runs on each of several tasks, after Agarwal et al. (2021).

Scores are one array for each task, with one value for each seed. Tasks weigh the same even if they
have different numbers of seeds. With equal numbers, the estimates are those of `rliable`.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.data.arrays import Array

#: For each task, [..., seeds]. The leading axes are bootstrap resamples.
Scores = Sequence[Array]
SIGNIFICANCE = 0.05
_PERMUTATIONS = 20_000


class Estimate(NamedTuple):
    """A statistic and its 95% interval, which is NaN if a task has only one seed."""

    value: float
    low: float
    high: float


def interquartile_mean(scores: Scores) -> Array:
    """The IQM: the mean of the middle half of all runs."""
    pooled = np.concatenate(scores, axis=-1)
    weights = np.concatenate([np.full(task.shape[-1], 1 / task.shape[-1]) for task in scores])
    order, cut = pooled.argsort(), len(weights) // 4 / len(weights)
    kept = np.diff((weights[order].cumsum(-1) / len(scores)).clip(cut, 1 - cut), prepend=cut)
    mean = np.average(np.take_along_axis(pooled, order, -1), axis=-1, weights=kept)
    return np.asarray(mean.round(12))  # So that rounding errors break no ties.


def performance_profile(scores: Scores, threshold: float) -> Array:
    """The fraction of runs that score above `threshold`."""
    return np.asarray(np.mean([(task > threshold).mean(-1) for task in scores], axis=0))


def probability_of_improvement(ours: Scores, theirs: Scores) -> Array:
    """The chance that one of our runs beats one of theirs on a random task. A tie counts half."""
    wins = [_signs(x, y).mean((-1, -2)) for x, y in zip(ours, theirs, strict=True)]
    return np.asarray((np.mean(wins, axis=0) + 1) / 2)


def stratified_bootstrap(
    statistic: Callable[..., Array], *samples: Scores, resamples: int = 2000
) -> Estimate:
    """The statistic and its percentile interval, with the seeds of each task resampled apart."""
    value, rng = float(statistic(*samples)), np.random.default_rng(0)
    if min(len(task) for scores in samples for task in scores) < 2:
        return Estimate(value, math.nan, math.nan)
    resampled = ([rng.choice(t, (resamples, len(t))) for t in scores] for scores in samples)
    return Estimate(value, *np.percentile(statistic(*resampled), [2.5, 97.5]).tolist())


def rank_test(ours: Scores, theirs: Scores) -> float:
    """The two-sided p-value of the probability of improvement, by permuting runs within tasks.

    On one task this is the Mann-Whitney test. Unlike a bootstrap, it holds with very few seeds.
    """
    rng, observed, shuffled = np.random.default_rng(0), 0.0, np.zeros(_PERMUTATIONS)
    for x, y in zip(ours, theirs, strict=True):
        pooled = np.concatenate([x, y])
        ranks = _signs(pooled, pooled).sum(-1) / (len(x) * len(y))  # centred on zero
        observed += ranks[: len(x)].sum()
        shuffled += rng.permuted(np.tile(ranks, (_PERMUTATIONS, 1)), axis=1)[:, : len(x)].sum(-1)
    return float(np.mean(abs(shuffled) >= abs(observed) - 1e-9))


def seeds_needed(probability: float, tasks: int) -> float:
    """The seeds for each setting and task that give the rank test a power of 80% (Noether 1987)."""
    z = 1.96 + 0.84  # the normal quantiles of the significance level and of the power
    return z**2 / (6 * tasks * (probability - 0.5) ** 2) if probability != 0.5 else math.inf


def _signs(x: Array, y: Array) -> Array:
    """[..., n] and [..., m] to [..., n, m]."""
    return np.asarray(np.sign(x[..., :, None] - y[..., None, :]))
