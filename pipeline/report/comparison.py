"""Settings ranked by their final scores, on one task or across several, and the verdict."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pipeline.data.arrays import Array
from pipeline.report import statistics
from pipeline.report.grouping import LabelledRun
from pipeline.report.statistics import Estimate, interquartile_mean, stratified_bootstrap
from pipeline.tracking.history import FAILED, Axis, RunHistory

_CURVE_POINTS, _MOST_SEEDS = 60, 100


@dataclass(frozen=True)
class Group:
    """The runs of one setting."""

    label: str
    by_task: list[list[RunHistory]]  # [tasks][seeds]

    @property
    def runs(self) -> list[RunHistory]:
        return [run for task in self.by_task for run in task]

    @property
    def failed(self) -> int:
        return sum(run.status == FAILED for run in self.runs)

    @cached_property
    def scores(self) -> list[Array]:
        return [np.array([run.values[-1] for run in task]) for task in self.by_task]

    @cached_property
    def score(self) -> Estimate:
        return stratified_bootstrap(interquartile_mean, self.scores, resamples=50_000)

    def curve(self, axis: Axis) -> tuple[Array, list[Estimate]]:
        """The IQM along the axis. A run that stopped sooner than others keeps its last value."""
        whole = [run for run in self.runs if run.status != FAILED] or self.runs
        first, last = (max(run.x[axis][end] for run in whole) for end in (0, -1))
        x = np.unique(np.concatenate([run.x[axis] for run in self.runs]).clip(first))
        x = x if len(x) <= _CURVE_POINTS else np.linspace(first, last, _CURVE_POINTS)
        curves = [np.array([np.interp(x, r.x[axis], r.values) for r in t]) for t in self.by_task]
        points = ([task[:, index] for task in curves] for index in range(len(x)))
        return x, [stratified_bootstrap(interquartile_mean, scores) for scores in points]

    def time_to(self, target: float, axis: Axis) -> Array:
        """[runs]: when each first scored `target`, or infinity if it never did."""
        reached = ((r.x[axis], (r.values >= target) & (r.status != FAILED)) for r in self.runs)
        return np.array([x[when].min(initial=np.inf) for x, when in reached])


@dataclass(frozen=True)
class Challenge:
    """How a group fares against the leader."""

    chance: Estimate  # its probability of improvement over the leader
    p_value: float  # corrected for the number of pairs

    @property
    def lost(self) -> bool:
        return self.chance.value < 0.5 and self.p_value < statistics.SIGNIFICANCE


class Comparison:
    """Groups with the best IQM first, and among equals the soonest to reach `target`."""

    def __init__(self, title: str, groups: Sequence[Group], target: float | None = None) -> None:
        def rank(group: Group) -> tuple[float, float, float]:
            steps = 0 if target is None else np.median(group.time_to(target, "steps"))
            return -group.score.value, group.failed / len(group.runs), float(steps)

        self.title, self.target = title, target
        self.groups = sorted(groups, key=rank)
        self.leader = self.groups[0]
        # The leader was chosen by its score, so every pair has been looked at.
        corrected = np.zeros(len(groups))
        if len(groups) > 2:
            corrected = statistics.all_pairs_test([group.scores for group in self.groups])[0]
        self.challenges = {
            group.label: self._challenge(group, float(least))
            for group, least in zip(self.groups[1:], corrected[1:], strict=True)
        }

    def _challenge(self, group: Group, least_p_value: float) -> Challenge:
        samples = (group.scores, self.leader.scores)
        chance = stratified_bootstrap(statistics.probability_of_improvement, *samples)
        return Challenge(chance, max(statistics.rank_test(*samples), least_p_value))

    @property
    def rivals(self) -> list[Group]:
        """The groups that the data cannot tell from the leader."""
        return [group for group in self.groups[1:] if not self.challenges[group.label].lost]

    def written(self, score: float) -> str:
        """All the scores of one comparison have the same number of decimals."""
        size = math.floor(math.log10(max(abs(group.score.value) for group in self.groups) or 1))
        decimals = max(3 - size, 0) if size > 0 else max(2 - size, 3)
        return f"{score:,.{decimals}f}"

    def headline(self) -> str:
        """Who won, or how many more seeds it would take to tell."""
        leader = self.leader
        failures = f" But {leader.failed} of the {len(leader.runs)} runs of {leader.label} failed."
        return self._verdict() + (failures if leader.failed else "")

    def _verdict(self) -> str:
        name, score = self.leader.label, self.written(self.leader.score.value)
        tasks = len(self.leader.by_task)
        scope = f" across {tasks} tasks" if tasks > 1 else ""
        if not self.challenges:
            return f"There is only {name}, which scores {score}{scope}."
        second = (self.rivals or self.groups[1:])[0]
        lead = f"{score} against {self.written(second.score.value)} for {second.label}"
        if not self.rivals:
            return f"{name} wins{scope}, with {lead}."
        losers = [label for label, challenge in self.challenges.items() if challenge.lost]
        worse = f" Clearly worse: {', '.join(losers)}." if losers else ""
        if second.score.value == self.leader.score.value:
            return f"No winner{scope}: {name} and {second.label} both score {score}.{worse}"
        wins = 1 - self.challenges[second.label].chance.value
        doubt = f"wins only {wins:.0%} of pairs of runs" if wins < 0.8 else "that could be luck"
        return (
            f"No winner yet{scope}: {name} leads with {lead}, but {doubt}. {self._advice()}{worse}"
        )

    def _advice(self) -> str:
        chance = max(self.challenges[group.label].chance.value for group in self.rivals)
        needed = statistics.seeds_needed(
            min(chance, 0.5), len(self.leader.by_task), len(self.groups)
        )
        if needed > _MOST_SEEDS:
            return f"It would take over {_MOST_SEEDS} seeds of each setting to tell."
        have = min(len(task) for group in (self.leader, *self.rivals) for task in group.by_task)
        more = max(math.ceil(needed) - have, 1)
        return f"About {more} more seed{'s' * (more > 1)} of each setting would tell."


def compare_each_task(runs: Sequence[LabelledRun], target: float | None) -> list[Comparison]:
    tasks: dict[str, dict[str, list[RunHistory]]] = defaultdict(lambda: defaultdict(list))
    for each in runs:
        if not each.left_out:
            tasks[each.task][each.label].append(each.counted)
    comparisons = []
    for task, members in tasks.items():
        groups = [Group(label, [own]) for label, own in members.items()]
        worst, _ = score_range(groups)
        best = max(group.score.value for group in groups)
        default = worst + 0.9 * (best - worst) if best > worst + 1e-9 else None  # Nobody learnt.
        comparisons.append(Comparison(task, groups, default if target is None else target))
    return comparisons


def compare_across(tasks: Sequence[Comparison]) -> Comparison | None:
    """The normalised scores on the tasks that every setting was run on, if there are several."""
    labels = sorted({group.label for task in tasks for group in task.groups})
    shared = [task for task in tasks if len(task.groups) == len(labels)]
    if len(shared) < 2:
        return None
    groups = [Group(label, []) for label in labels]
    for task in shared:
        for group in task.groups:
            runs = [replace(run, values=normalised(run.values, task)) for run in group.runs]
            groups[labels.index(group.label)].by_task.append(runs)
    left_out = ", ".join(task.title for task in tasks if task not in shared)
    title = f"Across the tasks, without {left_out}" if left_out else "Across all tasks"
    return Comparison(title, groups)


def score_range(groups: Sequence[Group]) -> tuple[float, float]:
    """The lowest and the highest value that any run logged at any time."""
    values = np.concatenate([run.values for group in groups for run in group.runs])
    return float(values.min()), float(values.max())


def normalised(values: Array, task: Comparison) -> Array:
    low, high = score_range(task.groups)
    return (values - low) / (high - low or 1)
