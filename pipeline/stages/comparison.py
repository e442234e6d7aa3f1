"""Runs grouped by their settings, and what can be said of the groups (Agarwal et al. 2021)."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from pipeline.data.arrays import Array
from pipeline.tracking.history import Trial

#: Settings that do not change what is learnt.
_INCIDENTAL = re.compile(
    r"seed|run_name|experiment|output_dir|device|threads|summary_freq|keep_checkpoints"
    r"|checkpoint_.*|tracking\..*|evaluation\.gif"
)
_TELLING = ("algo.name", "env.name", "env.id")
_LEVEL, _RESAMPLES, _GRID = 0.05, 2000, 60


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float  # of the 95% interval; NaN with a single seed
    high: float


@dataclass(frozen=True)
class Group:
    label: str
    trials: list[Trial]  # those that finished with a score

    @property
    def task(self) -> tuple[str | None, ...]:
        return tuple(map(self.trials[0].params.get, ("env.name", "env.id", "env.path")))

    @property
    def scores(self) -> Array:
        return np.array([trial.values[-1] for trial in self.trials])


@dataclass(frozen=True)
class Row:
    group: Group
    score: Estimate
    reached: int  # how many seeds reached the target
    steps_to_target: float  # their median over all seeds; infinite if half or more never did
    improvement: Estimate | None  # the chance that a run of the first row beats one of this
    beaten: bool  # whether the data can tell that the first row is better


def grouped(trials: Sequence[Trial], by_name: bool = False) -> tuple[list[Group], list[str]]:
    """The groups, and a line for every run or seed that is not in one.

    With `by_name` a group is called after its runs, as suits a sweep's jobs.
    """
    members: dict[tuple[tuple[str, str], ...], list[Trial]] = defaultdict(list)
    for trial in trials:
        settings = sorted(
            item for item in trial.params.items() if not _INCIDENTAL.fullmatch(item[0])
        )
        members[tuple(settings)].append(trial)
    labels = _labels([{k: v for k, v in key if v != "None"} for key in members])
    seeds = {trial.params.get("seed") for trial in trials if not trial.confirmation}
    groups, absences = [], []
    for label, own in zip(labels, members.values(), strict=True):
        if by_name:
            label = re.sub(r"(^| )seed=\d+", "", own[0].name).strip() or label
        scored: dict[str | None, Trial] = {}
        confirmed = any(trial.confirmation for trial in own)
        for trial in own:
            seed = trial.params.get("seed")
            if confirmed and not trial.confirmation:
                absences.append(f"{label}, seed {seed}: won the search, so only fresh seeds count")
                continue
            if trial.status != "FINISHED" or not len(trial.values):
                problem = trial.status if trial.status != "FINISHED" else "it logged no such metric"
                absences.append(f"{label}, seed {seed}: {problem}")
                continue
            if seed in scored:  # Counting both would narrow the interval for nothing.
                absences.append(f"{label}, seed {seed}: run more than once, and the latest is used")
            scored[seed] = trial
        if by_name or len(own) > 1:  # A run by itself was never meant to have the others' seeds.
            for seed in sorted(seeds - {trial.params.get("seed") for trial in own}, key=str):
                absences.append(f"{label}, seed {seed}: missing")
        if scored:
            # In a fixed order, so that a bootstrap does not depend on which job began first.
            groups.append(Group(label, [scored[seed] for seed in sorted(scored, key=str)]))
    return groups, absences


def _labels(settings: list[dict[str, str]]) -> list[str]:
    """The fewest keys that tell the groups apart, names first."""
    keys = sorted(
        {key for each in settings for key in each}, key=lambda k: (k not in _TELLING, len(k), k)
    )
    chosen: list[str] = []

    def kinds(among: list[str]) -> int:
        return len({tuple(each.get(key) for key in among) for each in settings})

    for key in keys:
        if kinds([*chosen, key]) > kinds(chosen):
            chosen.append(key)
    shown = chosen or ["algo.name"]
    return [
        " ".join(f"{k.removesuffix('.name')}={each[k]}" for k in shown if k in each) or "the rest"
        for each in settings
    ]


def interquartile_mean(values: Array, axis: int = -1) -> Array:
    return np.asarray(stats.trim_mean(values, 0.25, axis=axis))


def _beats(ours: Array, theirs: Array, axis: int = -1) -> Array:
    return np.asarray(
        (np.sign(ours[..., :, None] - theirs[..., None, :]).mean(axis=(-1, -2)) + 1) / 2
    )


def bootstrap(statistic: Callable[..., Array], *samples: Array) -> tuple[Any, Any, Any]:
    """The statistic and its 95% percentile interval. Seeds are the last axis."""
    value = statistic(*samples)
    if min(sample.shape[-1] for sample in samples) < 2:
        return value, value * np.nan, value * np.nan
    with warnings.catch_warnings(action="ignore"):  # That all the seeds agree.
        result = stats.bootstrap(
            samples,
            statistic,
            n_resamples=_RESAMPLES,
            method="percentile",
            axis=-1,
            rng=np.random.default_rng(0),
        )
    return value, result.confidence_interval.low, result.confidence_interval.high


def band(group: Group, axis: str) -> tuple[Array, Array, Array, Array]:
    """x (`steps` or `seconds`), and there the interquartile mean over seeds and its interval."""
    xs = [getattr(trial, axis) for trial in group.trials]
    # A seed that stopped sooner keeps its last value.
    grid = np.linspace(max(x[0] for x in xs), max(x[-1] for x in xs), _GRID)
    curves = [np.interp(grid, x, trial.values) for x, trial in zip(xs, group.trials, strict=True)]
    return grid, *bootstrap(interquartile_mean, np.stack(curves, axis=-1))


def default_target(groups: Sequence[Group]) -> float:
    worst = min(trial.values.min() for group in groups for trial in group.trials)
    best = max(float(interquartile_mean(group.scores)) for group in groups)
    return float(worst + 0.9 * (best - worst))


def table(groups: Sequence[Group], target: float) -> list[Row]:
    """Best first, and among equals the soonest to the target."""

    def arrivals(group: Group) -> Array:
        return np.array([t.steps[t.values >= target].min(initial=np.inf) for t in group.trials])

    ranked = sorted(groups, key=lambda g: (-interquartile_mean(g.scores), np.median(arrivals(g))))
    rows = []
    for group in ranked:
        improvement, beaten = None, False
        if group is not ranked[0] and group.task == ranked[0].task:
            samples = (ranked[0].scores, group.scores)
            improvement = Estimate(*map(float, bootstrap(_beats, *samples)))
            # A bootstrap over a few seeds is too sure of itself, so a rank test must agree.
            beaten = improvement.low > 0.5 and stats.mannwhitneyu(*samples).pvalue < _LEVEL
        score, steps = (
            Estimate(*map(float, bootstrap(interquartile_mean, group.scores))),
            arrivals(group),
        )
        reached = int(np.isfinite(steps).sum())
        rows.append(Row(group, score, reached, float(np.median(steps)), improvement, bool(beaten)))
    return rows


def verdict(rows: Sequence[Row]) -> str:
    if len(rows) < 2:
        return "There is one group of runs, so there is nothing to compare."
    if len({row.group.task for row in rows}) > 1:
        return (
            "No winner: these runs are on different environments, whose scores do not compare. "
            "Report on one sweep, or give each environment its own experiment."
        )
    level = [row.group.label for row in rows[1:] if not row.beaten]
    if not level:
        return f"{rows[0].group.label} has the best final score."
    return (
        f"No winner: these seeds cannot tell the final score of {rows[0].group.label} from that of "
        f"{', '.join(level)}."
    )
