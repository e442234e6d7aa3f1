"""Reading runs back from MLflow."""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from pipeline.data.arrays import Array
from pipeline.data.metrics import SCORE
from pipeline.errors import PipelineError, choices
from pipeline.runs.code import CODE
from pipeline.runs.description import gist
from pipeline.runs.journal import safe_key
from pipeline.runs.run import SENT_TO
from pipeline.settings.migrate import RENAMED, migrate
from pipeline.settings.nested import Block, flattened, put
from pipeline.tracking.store import connect, store_file, store_uri, without_password
from pipeline.tracking.views import COLOR, TRAINING_MODE

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

Axis = Literal["steps", "ticks", "seconds"]
#: What a curve can be drawn against.
AXES: dict[Axis, str] = {
    "steps": "Agent steps",
    "ticks": "Environment steps (ticks)",
    "seconds": "Seconds of training",
}
_CLOCKS: dict[Axis, str] = {"ticks": "Environment/Ticks", "seconds": "Time/Train Seconds"}
#: The file in a search's folder that lists its trials, and the outcome there of a pruned one.
SEARCH, PRUNED = "search.json", "stopped early"
#: How a pruned trial's error begins.
PRUNING = "The search stopped this trial"
#: MLflow's statuses. Ctrl-C gives the second.
FAILED, STOPPED = "FAILED", "KILLED"


@dataclass(frozen=True, eq=False)
class RunHistory:
    """One training run, with the curve of the metric that it is compared by."""

    run_id: str
    url: str
    status: str
    params: dict[str, str]  # one that a resume changed reads "OLD then NEW"
    x: dict[Axis, Array]  # [points]
    values: Array  # [points]
    metrics: frozenset[str] = frozenset()  # the names of all that it logged
    changed: tuple[str, ...] = ()  # the params that a resume changed
    confirmation: bool = False  # whether it repeats a search's winner on a fresh seed
    name: str = ""
    color: str | None = None  # in the UI
    error: str = ""
    build: str | None = None
    code: dict[str, str] | None = None  # checksums by module; None if it did not record them
    commit: str | None = None
    from_training: bool = False  # whether its last score is that of training episodes

    @property
    def seed(self) -> str:
        return self.params.get("seed", "")


def run_page(experiment_id: str, run_id: str, tab: str = "") -> str:
    return f"#/experiments/{experiment_id}/runs/{run_id}{tab}?{TRAINING_MODE}"


def read_runs(
    output_dir: Path, experiment: str, only: Sequence[str] | None, metric: str, port: int | None
) -> list[RunHistory]:
    """An experiment's training runs, oldest first, or `only` those that have these ids.

    Their links lead to the tracking server. A local store has an address only if the user has
    named the `port` of `stage=ui`.
    """
    uri = store_uri(output_dir)
    if (file := store_file(uri)) and not file.exists():
        raise PipelineError(f"There is no store at {file}. Train first, or run stage=sync.")
    client = connect(uri, output_dir)
    from mlflow.exceptions import MlflowException

    local = f"http://127.0.0.1:{port}" if port else ""
    server = without_password(uri) if uri.startswith("http") else local
    try:
        runs = sorted(_find(client, experiment, only), key=lambda run: run.info.start_time)
        # A sweep's parent, an evaluation and a tournament have the tag `stage`.
        return [_read(client, r, metric, server) for r in runs if "stage" not in r.data.tags]
    except MlflowException as error:
        raise PipelineError(
            f"Cannot read the runs from MLflow: {error}\nNothing is lost. Try stage=report later."
        ) from None


def _find(client: "MlflowClient", experiment: str, only: Sequence[str] | None) -> list["Run"]:
    if only is not None:
        return _runs_with_ids(client, only)
    found = client.get_experiment_by_name(experiment)
    if found is None:
        names = [each.name for each in client.search_experiments()]
        raise PipelineError(f"experiment: there is no '{experiment}'. {choices(experiment, names)}")
    page = client.search_runs([found.experiment_id])
    runs = list(page)
    while page.token:
        page = client.search_runs([found.experiment_id], page_token=page.token)
        runs += page
    return runs


def _runs_with_ids(client: "MlflowClient", ids: Sequence[str]) -> list["Run"]:
    from pipeline.tracking.writer import Writer  # It imports MLflow, so after `connect`.

    found = map(Writer(client).find_run, ids)
    return [run for run in found if run and run.info.lifecycle_stage != "deleted"]


def _read(client: "MlflowClient", run: "Run", metric: str, server: str) -> RunHistory:
    info, data = run.info, run.data

    def curve(key: str) -> Array:
        points = sorted((p.step, p.value) for p in client.get_metric_history(info.run_id, key))
        return np.array(points, float).reshape(-1, 2).T

    steps, values = curve(metric)
    final = data.metrics.get("eval_return") if metric == SCORE else None
    is_the_score = metric == safe_key(f"Evaluation/{data.tags.get('score.metric')}")
    if is_the_score and len(steps) and float(data.tags["score.steps"]) == steps[-1]:
        final = float(data.tags["score.value"])
    elif info.status != "FINISHED":  # It may have gone on since it was last scored.
        final = None
    if final is not None and len(values) and final != values[-1]:
        # A run that stops at its target, or is scored again, has two evaluations at one step.
        steps, values = np.append(steps, steps[-1]), np.append(values, final)
    x: dict[Axis, Array] = {"steps": steps}
    for axis, key in _CLOCKS.items():
        x[axis] = np.interp(steps, *np.insert(curve(key), 0, 0, axis=1))

    first = _migrated(data.params)
    params = dict(first)
    for key, value in _changes_by_resumes(data.tags):
        if key in params and params[key].rpartition(" then ")[2] != value:
            params[key] += f" then {value}"
    changed = tuple(key for key in params if params[key] != first[key])
    if lessons := data.tags.get(SENT_TO):
        params["lesson"] = lessons
    return RunHistory(
        info.run_id,
        server and f"{server}/{run_page(info.experiment_id, info.run_id)}",
        PRUNED if data.tags.get("error", "").startswith(PRUNING) else info.status,
        params,
        x,
        values,
        metrics=frozenset(data.metrics),
        changed=changed,
        confirmation=data.tags.get("search") == "confirmation",
        name=info.run_name,
        color=data.tags.get(COLOR),
        error=gist(data.tags.get("error", "")),
        build=data.tags.get("build"),
        code=_code(data.tags),
        commit=data.tags.get("mlflow.source.git.commit"),
        from_training=data.tags.get("score.source") == "training",
    )


def _changes_by_resumes(tags: dict[str, str]) -> list[tuple[str, str]]:
    """Keys and values, oldest first. MLflow cannot change a param, so these are in tags."""
    changes = []
    for tag, value in tags.items():
        if match := re.fullmatch(r"resume\.(\d+)\.(.+)", tag):
            changes.append((int(match[1]), match[2], RENAMED.get(value, value)))
    return [(key, value) for _, key, value in sorted(changes)]


def _migrated(params: dict[str, str]) -> dict[str, str]:
    """With the keys that later formats added, so that their absence tells no runs apart."""
    nested: Block = {}
    for key, value in params.items():
        if value != "None":  # A block that was null may have keys since a resume.
            put(nested, tuple(key.split(".")), value)
    added = {key: str(value) for key, value in flattened(migrate(nested)).items()}
    return params | added


def _code(tags: dict[str, str]) -> dict[str, str] | None:
    """A module that a resume found changed has both checksums."""
    versions = defaultdict(set)
    recorded = [text for tag, text in tags.items() if tag.endswith(CODE)]
    for text in recorded:
        with contextlib.suppress(ValueError):  # MLflow cuts a long tag short.
            for module, checksum in json.loads(text).items():
                versions[module].add(checksum)
    return {module: " ".join(sorted(own)) for module, own in versions.items()} if recorded else None
