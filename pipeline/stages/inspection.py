"""`stage=inspect`: what is in some demonstrations, or where an exported model came from."""

import json
import logging
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.data.action_change import action_changes
from pipeline.data.arrays import Array
from pipeline.data.table import Table
from pipeline.demos.parsing import Demonstration
from pipeline.demos.reading import append, demo_files, read, returns_in
from pipeline.errors import PipelineError
from pipeline.nets.export import stamp_of
from pipeline.runs import journal
from pipeline.runs.scores import Score
from pipeline.stages.sources import Sources
from pipeline.system import shell
from pipeline.tracking.lookup import is_run_id

log = logging.getLogger(__name__)


def inspect_model(source: str, sources: Sources) -> None:
    if not source.endswith(".onnx"):
        raise PipelineError("run: stage=inspect reads an .onnx file. For runs, use stage=runs.")
    about = stamp_of(Path(source).expanduser())
    if not is_run_id(about.get("run", "")):
        raise PipelineError(
            f"{source} does not say which run it is from. Another trainer or an earlier release "
            "exported it."
        )
    # `pipeline-learn` keeps its runs in `results`, and a file may still be in its run's folder.
    homes = (sources.output_dir, Path("results").absolute())
    folder = next(filter(None, (Sources(home).nearby(source) for home in homes)), None)
    if folder is None and not sources.stands_alone(source):
        folder = sources.folder(source)
    lines = [f"Run: {about['run']} ({folder or f'not under {sources.output_dir}'})"]
    named = {
        "mlflow_run_id": "MLflow run",
        "behavior": "Behaviour",
        "step": "Step",
        "build": "Build",
    }
    lines += [f"{name}: {about[key]}" for key, name in named.items() if key in about]
    scores = Score.all_in({"scores": json.loads(about.get("scores", "[]"))})
    tasks = journal.events(folder, "task") if folder else []
    names = {task["key"]: task["name"] for task in tasks}
    for score in scores:
        key = score.conditions.task
        lines.append(f"Score: {replace(score, task_name=names.get(key, f'the task {key}'))}")
    if not scores:
        lines.append(f"It was not scored. For that: {shell.command(stage='evaluate', run=source)}")
    lines.append(f"To repeat its run: {shell.command(repeat=folder or about['run'])}")
    log.info("%s", "\n".join(lines))


def inspect(path: str) -> None:
    demos, unreadable = [], []
    for file in demo_files(path):
        try:
            demos.append(read(file))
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
    rows, returns = table.transitions(), returns_in(table)
    unfinished = len(np.unique(table["episode"][rows])) - len(returns)
    lines = [
        f"Files: {len(matching)}",
        *(f"  {demo.path.name}: {_summary(demo)}" for demo in matching),
        f"Behaviour: {matching[0].behavior or 'unnamed'}",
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


def _summary(demo: Demonstration) -> str:
    append(table := Table(demo.spec), demo)
    rows, returns = table.transitions(), returns_in(table)
    parts = [f"{len(rows):,} decisions", f"{len(returns)} whole episodes"]
    if len(returns):
        parts.append(f"return {returns.mean():.4g}")
    if len(changes := action_changes(table, rows)):
        parts.append(f"action change {changes.mean():.2g}")
    return ", ".join(parts)


def _histograms(table: Table, rows: Array) -> list[str]:
    lines = []
    for index, size in enumerate(table.spec.actions.branches):
        counts = np.bincount(table["discrete"][rows, index], minlength=size)
        shares = (f"{choice}: {n} ({n / len(rows):.0%})" for choice, n in enumerate(counts))
        lines.append(f"  branch {index}: {', '.join(shares)}")
    for index, values in enumerate(table["continuous"][rows].T):
        counts, edges = np.histogram(values, 8)
        bins, (low, high) = " ".join(map(str, counts)), edges[[0, -1]].round(6)
        lines.append(f"  continuous {index}: from {low:.3g} to {high:.3g} in eighths: {bins}")
    return lines
