"""Reading runs back from MLflow."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from pipeline.data.arrays import Array
from pipeline.data.metrics import SCORE
from pipeline.errors import PipelineError, choices
from pipeline.settings.migrate import RENAMED
from pipeline.tracking.store import connect, store_file, store_uri, without_password
from pipeline.tracking.views import TRAINING_MODE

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

    @property
    def seed(self) -> str:
        return self.params.get("seed", "")


def run_page(experiment_id: str, run_id: str, tab: str = "") -> str:
    return f"#/experiments/{experiment_id}/runs/{run_id}{tab}?{TRAINING_MODE}"


def read_runs(
    output_dir: Path, experiment: str, only: Sequence[str] | None, metric: str, port: int
) -> list[RunHistory]:
    """An experiment's training runs, oldest first, or `only` those that have these ids.

    Their links lead to the tracking server, or else to `stage=ui` on `port`.
    """
    uri = store_uri(output_dir)
    if (file := store_file(uri)) and not file.exists():
        raise PipelineError(f"There is no store at {file}. Train first, or run stage=sync.")
    client = connect(uri, output_dir)
    from mlflow.exceptions import MlflowException

    server = without_password(uri) if uri.startswith("http") else f"http://127.0.0.1:{port}"
    try:
        runs = sorted(_find(client, experiment, only), key=lambda run: run.info.start_time)
        # A sweep's parent and a tournament have the tag `stage`.
        return [_read(client, r, metric, server) for r in runs if "stage" not in r.data.tags]
    except MlflowException as error:
        raise PipelineError(
            f"Cannot read the runs from MLflow: {error}\nNothing is lost. Try stage=report later."
        ) from None


def _find(client: "MlflowClient", experiment: str, only: Sequence[str] | None) -> list["Run"]:
    if only is not None:
        runs = _runs_with_ids(client, only)
    elif found := client.get_experiment_by_name(experiment):
        runs = list(page := client.search_runs([found.experiment_id]))
        while page.token:
            runs += (page := client.search_runs([found.experiment_id], page_token=page.token))
    else:
        names = [each.name for each in client.search_experiments()]
        raise PipelineError(f"experiment: there is no '{experiment}'. {choices(experiment, names)}")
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
    if final is not None and len(values) and final != values[-1]:
        # A run that stops at its target has two evaluations at one step.
        steps, values = np.append(steps, steps[-1]), np.append(values, final)
    x: dict[Axis, Array] = {"steps": steps}
    for axis, key in _CLOCKS.items():
        x[axis] = np.interp(steps, *np.insert(curve(key), 0, 0, axis=1))

    # MLflow cannot change a param, so a resume logs its changes as tags: resume.NUMBER.KEY.
    changes = [(re.fullmatch(r"resume\.(\d+)\.(.+)", tag), v) for tag, v in data.tags.items()]
    first = {key: RENAMED.get(value, value) for key, value in data.params.items()}
    params = dict(first)
    for _, key, value in sorted((int(match[1]), match[2], v) for match, v in changes if match):
        if key in params and params[key].rpartition(" then ")[2] != value:
            params[key] += f" then {value}"
    changed = tuple(key for key in params if params[key] != first[key])
    url = f"{server}/{run_page(info.experiment_id, info.run_id)}"
    fresh = data.tags.get("search") == "confirmation"
    return RunHistory(
        info.run_id, url, info.status, params, x, values, frozenset(data.metrics), changed, fresh
    )
