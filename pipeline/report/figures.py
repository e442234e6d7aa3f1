"""A report's figures. Each panel is drawn alone for the page, and in a grid for a paper."""

import math
import re
import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from pipeline.data.arrays import Array
from pipeline.report.comparison import Comparison
from pipeline.report.pictures import new_figure, thousands
from pipeline.report.statistics import Estimate, performance_profile, stratified_bootstrap
from pipeline.tracking.history import AXES, PRUNED, Axis

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Panel = Callable[["Axes"], None]
_MOST_GROUPS = 10


def draw(panels: Sequence[Panel], *files: Path | IO[bytes]) -> None:
    """Draw the panels in a grid, with one legend below them."""
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    with new_figure(4.4 * columns, 3.0 * rows, *files) as figure:
        entries: dict[str, Any] = {}
        for index, panel in enumerate(panels):
            panel(axes := figure.add_subplot(rows, columns, index + 1))
            handles, labels = axes.get_legend_handles_labels()
            entries |= zip(labels, handles, strict=True)
        if entries:
            labels = [textwrap.fill(label.strip(), 46 * columns) for label in entries]
            across = max(46 * columns // (sum(map(len, labels)) // len(labels) + 6), 1)
            figure.legend(entries.values(), labels, loc="outside lower center", ncols=across)
            lines = sum(label.count("\n") + 1 for label in labels)
            figure.set_figheight(3.0 * rows + 0.22 * math.ceil(lines / across))


class Panels:
    """Makes the panels of a report, in all of which a setting has the same colour."""

    def __init__(self, comparisons: Sequence[Comparison], metric: str) -> None:
        groups = [group for each in comparisons for group in each.groups[:_MOST_GROUPS]]
        shown = {group.label: group.runs[0].color for group in reversed(groups)}
        self._metric = metric
        self._styles: dict[str, dict[str, Any]] = {}
        for index, (label, color) in enumerate(sorted(shown.items())):
            # That of its runs in MLflow's UI, where the user can choose it.
            color = color if re.fullmatch(r"#[0-9a-fA-F]{6}", color or "") else f"C{index % 10}"
            earlier = sum(style["color"] == color for style in self._styles.values())
            self._styles[label] = {"color": color, "linestyle": ("-", "--", ":")[earlier % 3]}

    def learning_curves(self, comparison: Comparison, axis: Axis) -> Panel:
        curves = {group.label: group.curve(axis) for group in comparison.groups[:_MOST_GROUPS]}
        across = len(comparison.leader.by_task) > 1

        def panel(axes: "Axes") -> None:
            self._bands(axes, curves)
            axes.set_title("Sample efficiency" if across else textwrap.fill(comparison.title, 40))
            axes.set(xlabel=AXES[axis], ylabel="Normalised score (IQM)" if across else self._metric)
            axes.xaxis.set_major_formatter(thousands)

        return panel

    def aggregate(self, comparison: Comparison, axis: Axis) -> list[Panel]:
        """The four figures of Agarwal et al. (2021)."""
        groups, thresholds = comparison.groups[:_MOST_GROUPS], np.linspace(0, 1, 101)
        profiles = {}
        for group in groups:
            above = (partial(performance_profile, threshold=each) for each in thresholds)
            profiles[group.label] = (
                thresholds,
                [stratified_bootstrap(f, group.scores) for f in above],
            )

        def scores(axes: "Axes") -> None:
            self._intervals(axes, {group.label: group.score for group in groups})
            axes.set(title="Final score", xlabel="Normalised score (IQM)")

        def improvement(axes: "Axes") -> None:
            self._intervals(
                axes, {g.label: comparison.challenges[g.label].chance for g in groups[1:]}
            )
            axes.axvline(0.5, color="grey", linestyle=":")
            chance = textwrap.fill(f"Chance of beating {comparison.leader.label}", 36)
            axes.set(title="Probability of improvement", xlabel=chance, xlim=(-0.03, 1.03))

        def profile(axes: "Axes") -> None:
            self._bands(axes, profiles)
            axes.set(title="Performance profile", xlabel="Normalised score τ")
            axes.set_ylabel("Fraction of runs above τ")

        compared = [improvement] if comparison.challenges else []
        return [scores, *compared, profile, self.learning_curves(comparison, axis)]

    def _bands(self, axes: "Axes", curves: dict[str, tuple[Array, list[Estimate]]]) -> None:
        for label, (x, estimates) in sorted(curves.items()):
            (middle, low, high), style = np.transpose(estimates), self._styles[label]
            # The space is there since matplotlib hides a label that begins with an underscore.
            axes.plot(x, middle, label=f" {label}", marker="o" if len(x) == 1 else "", **style)
            axes.fill_between(x, low, high, color=style["color"], alpha=0.18, linewidth=0)

    def _intervals(self, axes: "Axes", estimates: dict[str, Estimate]) -> None:
        axes.use_sticky_edges = False
        for row, (label, (value, low, high)) in enumerate(estimates.items()):
            axes.barh(row, high - low, 0.5, low, color=self._styles[label]["color"], alpha=0.6)
            axes.vlines(value, row - 0.25, row + 0.25, color="black")
        axes.set_yticks(range(len(estimates)), [textwrap.fill(label, 18) for label in estimates])
        axes.set_ylim(len(estimates), -1)


def score_against(key: str, search: dict[str, Any]) -> Panel:
    """A search's scores against one of the settings that it searched."""
    trials = [trial for trial in search["trials"] if trial["score"] is not None]
    values = [trial["values"][key] for trial in trials]
    numeric = all(isinstance(value, int | float) for value in values)
    x, y = np.array(values, float if numeric else str), np.array([t["score"] for t in trials])

    def panel(axes: "Axes") -> None:
        for outcome, marker, colour in (("finished", "o", "C0"), (PRUNED, "x", "grey")):
            if own := [index for index, each in enumerate(trials) if each["outcome"] == outcome]:
                axes.scatter(x[own], y[own], marker=marker, color=colour, label=outcome)
        won = [trial["number"] == search.get("winner") for trial in trials]
        axes.scatter(x[won], y[won], 200, marker="*", color="C1", label="best")
        axes.set(xlabel=key, ylabel="Score")
        if key in search["logarithmic"] or (numeric and 0 < 8 * x.min() <= x.max()):
            axes.set_xscale("log")
            axes.xaxis.set(major_formatter="{x:g}", minor_formatter="")
        if all(isinstance(value, int) for value in values) and len(set(values)) <= 6:
            axes.set_xticks(np.unique(x))

    return panel
