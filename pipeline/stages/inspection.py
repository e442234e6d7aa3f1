"""`stage=inspect`: what is in some demonstrations."""

import logging
from collections import Counter

import numpy as np

from pipeline.data.arrays import Array
from pipeline.data.step import ACTIVE
from pipeline.data.table import Table
from pipeline.demos.parsing import Demonstration, parse
from pipeline.demos.reading import append, demo_files
from pipeline.errors import PipelineError

log = logging.getLogger(__name__)
_MOST_LISTED = 16


def inspect(path: str) -> None:
    demos, unreadable = [], []
    for file in demo_files(path):
        try:
            demos.append(parse(file))
        except PipelineError as error:
            unreadable.append(str(error))
    if demos:
        _describe(demos)
    if unreadable:
        raise PipelineError("\n".join(unreadable))


def _describe(demos: list[Demonstration]) -> None:
    def shape(demo: Demonstration) -> str:
        return f"{[sensor.shape for sensor in demo.spec.sensors]} {demo.spec.actions}"

    usual = Counter(map(shape, demos)).most_common(1)[0][0]
    matching = [demo for demo in demos if shape(demo) == usual]
    spec, table = matching[0].spec, Table(matching[0].spec)
    for demo in matching:
        append(table, demo)
    rows, ends = table.transitions(), table["status"] != ACTIVE
    earned = np.bincount(table["episode"], table["reward"] * (table["age"] > 0))
    returns = earned[table["episode"][ends & (table["age"] > 0)]]
    unfinished = len(np.unique(table["episode"][rows])) - len(returns)
    lines = [
        f"Files: {len(matching)} ({', '.join(demo.path.name for demo in matching[:_MOST_LISTED])})",
        f"Behaviour: {matching[0].behavior}",
        f"Sensors: {', '.join(map(str, spec.sensors))}",
        f"Actions: {spec.actions}",
        f"Transitions: {len(rows)}",
        f"Episodes: {len(returns)} whole, {unfinished} unfinished",
    ]
    if len(returns):
        lines.append(
            f"Returns: mean {returns.mean():.4g}, std {returns.std():.3g}, "
            f"min {returns.min():.4g}, max {returns.max():.4g}"
        )
    if len(rows):
        lines += ["Action histogram:", *_histograms(table, rows)]
    log.info("%s", "\n".join(lines))
    for demo in demos:
        if difference := spec.difference(demo.spec):
            log.warning("%s does not match the others, and is left out: %s.", demo.path, difference)


def _histograms(table: Table, rows: Array) -> list[str]:
    lines = []
    for index, size in enumerate(table.spec.actions.branches):
        counts = np.bincount(table["discrete"][rows, index], minlength=size)
        shares = (f"{choice}: {n} ({n / len(rows):.0%})" for choice, n in enumerate(counts))
        lines.append(f"  branch {index}: {', '.join(shares)}")
    for index, values in enumerate(table["continuous"][rows].T):
        counts, edges = np.histogram(values, 8)
        bins = " ".join(map(str, counts))
        lines.append(f"  continuous {index}: {edges[0]:.3g} [{bins}] {edges[-1]:.3g}")
    return lines
