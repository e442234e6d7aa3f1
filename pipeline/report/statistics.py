"""Statistics for a few runs on each of several tasks, after Agarwal et al. (2021).

Scores are one array for each task, with one value for each seed. Tasks weigh the same even if they
have different numbers of seeds. With equal numbers, the estimates are those of `rliable`.
"""

import math
from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from pipeline.data.arrays import Array

#: For each task, [..., seeds]. The leading axes are bootstrap resamples.
Scores = Sequence[Array]
SIGNIFICANCE = 0.05
_PERMUTATIONS, _PERMUTATIONS_OF_ALL = 20_000, 1999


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


def all_pairs_test(settings: Sequence[Scores]) -> Array:
    """[settings, settings] p-values that allow for every pair having been looked at.

    Each pair's Welch statistic is set against the largest of any pair when runs are permuted within
    tasks: the max-T method of Westfall and Young (1993). Ranks would have no power here, since
    among a dozen like settings of five seeds, some pair is often wholly apart by chance.
    """
    rng, count = np.random.default_rng(0), len(settings)
    means, variances = np.zeros((2, 1 + _PERMUTATIONS_OF_ALL, count))  # Row 0 is what was seen.
    for task in zip(*settings, strict=True):
        pooled = np.concatenate(task)
        pooled = (pooled - pooled.mean()) / (pooled.std() or 1)
        shuffled = rng.permuted(np.tile(pooled, (_PERMUTATIONS_OF_ALL, 1)), axis=1)
        ends = np.cumsum([len(seeds) for seeds in task])[:-1]
        for index, own in enumerate(np.split(np.vstack([pooled, shuffled]), ends, axis=1)):
            seeds = own.shape[1]
            means[:, index] += own.mean(1)
            variances[:, index] += own.var(1, ddof=1) / seeds if seeds > 1 else np.inf
    seen, largest = np.zeros((count, count)), np.zeros(len(means))
    for index in range(count):
        spread = np.sqrt(variances + variances[:, index, None] + 1e-12)
        statistic = np.abs(means - means[:, index, None]) / spread
        seen[index], largest = statistic[0], np.maximum(largest, statistic.max(1))
    return np.asarray(1 - np.searchsorted(np.sort(largest), seen * (1 - 1e-9)) / len(largest))


def seeds_needed(probability: float, tasks: int, settings: int = 2) -> float:
    """The seeds for each setting and task that give the rank test a power of 80% (Noether 1987)."""
    level = SIGNIFICANCE / math.comb(settings, 2)
    z = NormalDist().inv_cdf(1 - level / 2) + NormalDist().inv_cdf(0.8)
    return z**2 / (6 * tasks * (probability - 0.5) ** 2) if probability != 0.5 else math.inf


def _signs(x: Array, y: Array) -> Array:
    """[..., n] and [..., m] to [..., n, m]."""
    return np.asarray(np.sign(x[..., :, None] - y[..., None, :]))
