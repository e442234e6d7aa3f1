"""A report's tables, as text for people and as CSV files that name the runs behind each number."""

import csv
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data.arrays import Array
from pipeline.report.comparison import Comparison, Group, normalised
from pipeline.report.grouping import LabelledRun
from pipeline.report.statistics import Estimate
from pipeline.runs.description import markdown_text
from pipeline.tracking.history import AXES, Axis

#: Rows of cells, with the heading first.
Table = list[list[str]]
Record = dict[str, Any]
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
_LATEX |= {character: f"\\{character}" for character in "&%$#_{}"} | {"\n": " "}


def ranking(comparison: Comparison, axis: Axis) -> Table:
    """Every cell is about the setting on its own row."""
    across, rows = len(comparison.leader.by_task) > 1, []
    for group in comparison.groups:
        count = f"{len(group.runs)} ({group.failed} failed)" if group.failed else len(group.runs)
        row = {"Settings": group.label, "Runs" if across else "Seeds": str(count)}
        row["Normalised score" if across else "Final score"] = _written(
            group.score, comparison.written
        )
        if (target := comparison.target) is not None:
            row[f"{axis.title()} to score {target:.4g}"] = _arrival(group.time_to(target, axis))
        if comparison.challenges:
            row["Verdict"], row["Chance of beating the top row"] = _verdict(comparison, group)
        rows.append(row)
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def for_a_paper(comparison: Comparison, axis: Axis) -> Table:
    """The ranking, with p-values in place of verdicts."""
    table = ranking(comparison, axis)
    if comparison.challenges:
        column = table[0].index("Verdict")
        table[0][column] = "Corrected p"
        for row, group in zip(table[1:], comparison.groups, strict=True):
            challenge = comparison.challenges.get(group.label)
            row[column] = "" if challenge is None else f"{max(challenge.p_value, 0.001):.3f}"
            row[-1] = "" if challenge is None else f"{challenge.chance.value:.2f}"
    return table


def _written(estimate: Estimate, written: Callable[[float], str]) -> str:
    """An interval is left out if it is NaN, or has no width and so would read as certainty."""
    value, low, high = map(written, estimate)
    return value if low == high else f"{value} ({low} to {high})"


def _arrival(times: Array) -> str:
    reached = f"{np.isfinite(times).sum()} of {len(times)} got there"
    return f"{np.median(times):,.0f} ({reached})" if np.isfinite(np.median(times)) else reached


def _verdict(comparison: Comparison, group: Group) -> tuple[str, str]:
    best = comparison.leader.score.value
    if group is comparison.leader:
        if not comparison.rivals:
            return "winner", ""
        return "tied" if comparison.rivals[0].score.value == best else "leads so far", ""
    challenge = comparison.challenges[group.label]
    chance = _written(challenge.chance, "{:.2f}".format)
    if challenge.lost:
        return "worse", chance
    verdict = "tied" if group.score.value == best else "trails so far"
    # A bootstrap of a few seeds can be certain where the rank test is not.
    return verdict, chance if challenge.chance.high >= 0.5 else "too few seeds"


def trials(search: Sequence[Record]) -> Table:
    """A search's trials, best first."""
    rows = [["Trial", "Score", "Outcome", *(k.removeprefix("algo.") for k in search[0]["values"])]]
    for trial in sorted(search, key=lambda t: (t["outcome"] != "finished", -(t["score"] or 0))):
        score = "" if trial["score"] is None else f"{trial['score']:.4g}"
        values = map(str, trial["values"].values())
        rows.append([str(trial["number"]), score, trial["outcome"], *values])
    return rows


def as_text(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def as_markdown(table: Table) -> str:
    """MLflow's tables have no space between cells, so each cell brings its own."""
    cells = ([f"{markdown_text(cell)}&emsp;&emsp;" for cell in row] for row in table)
    head, *body = (f"| {' | '.join(row)} |" for row in cells)
    return "\n".join([head, "|:--" * len(table[0]) + "|", *body])


def as_latex(title: str, table: Table) -> str:
    escapes, columns = str.maketrans(_LATEX), len(table[0])
    head, *body = (" & ".join(cell.translate(escapes) for cell in row) + r" \\" for row in table)
    lines = [
        rf"\begin{{tabular}}{{l{'r' * (columns - 1)}}}",
        rf"\multicolumn{{{columns}}}{{l}}{{{title.translate(escapes)}}} \\",
        r"\hline",
        head,
        r"\hline",
        *body,
        r"\hline",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def group_records(comparison: Comparison) -> list[Record]:
    records, target = [], comparison.target
    for group in comparison.groups:
        record: Record = {"settings": group.label, "seeds": len(group.runs), "failed": group.failed}
        record |= dict(zip(("iqm", "iqm_low", "iqm_high"), group.score, strict=True))
        times = {x: group.time_to(math.inf if target is None else target, x) for x in AXES}
        record |= {"target": target, "steps_to_target": np.median(times["steps"])}
        record["reached"] = None if target is None else np.isfinite(times["steps"]).sum()
        challenge = comparison.challenges.get(group.label)
        value, low, high = challenge.chance if challenge else [math.nan] * 3
        record |= {"p_first_better": 1 - value, "p_low": 1 - high, "p_high": 1 - low}
        record |= {"p_value": challenge and challenge.p_value, "task": comparison.title}
        record |= {f"{x}_to_target": np.median(times[x]) for x in AXES}
        records.append(record | {"run_ids": " ".join(run.run_id for run in group.runs)})
    return records


def run_records(runs: Sequence[LabelledRun], tasks: Sequence[Comparison]) -> list[Record]:
    records, by_title = [], {task.title: task for task in tasks}
    for each in runs:
        run = each.counted
        record: Record = {"task": each.task, "settings": each.label, "seed": run.seed}
        record |= dict.fromkeys(("score", "normalised_score", *AXES))
        if len(run.values):
            record |= {"score": run.values[-1]} | {x: run.x[x][-1] for x in AXES}
        if not each.left_out:
            record["normalised_score"] = normalised(run.values, by_title[each.task])[-1]
        record |= {"left_out": each.left_out, "run_id": run.run_id, "url": run.url}
        records.append(record | {"status": run.status, "name": run.name})
    return records


def curve_records(runs: Sequence[LabelledRun]) -> list[Record]:
    """Every point of every run, as it was logged."""
    return [
        {"task": each.task, "settings": each.label, "seed": each.run.seed}
        | {axis: each.run.x[axis][index] for axis in AXES}
        | {"score": value, "run_id": each.run.run_id}
        for each in runs
        for index, value in enumerate(each.run.values)
    ]


def write_csv(path: Path, records: Sequence[Record]) -> None:
    def cell(value: Any) -> Any:
        if isinstance(value, str):  # A spreadsheet would run text that begins like a formula.
            return re.sub(r"^(?=[=+\-@\t\r])", "'", value)
        return value if value is not None and math.isfinite(value) else ""

    with path.open("w", newline="", encoding="utf-8-sig") as file:  # The mark is for Excel.
        csv.writer(file).writerows([records[0], *(map(cell, each.values()) for each in records)])
