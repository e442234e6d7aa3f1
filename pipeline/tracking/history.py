"""Reading runs back from MLflow."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.data.arrays import Array
from pipeline.errors import PipelineError, choices
from pipeline.tracking.store import connect, store_file, store_uri

SECONDS, EVALUATION = "Time/Train Seconds", "Evaluation/Return"
#: The file in a search's folder that lists its trials.
SEARCH = "search.json"


@dataclass(frozen=True)
class Trial:
    """One training run, as a report needs it."""

    name: str
    status: str
    params: dict[str, str]
    steps: Array  # [points] of the metric
    values: Array  # [points]
    seconds: Array  # [points] of training, when each was logged
    keys: frozenset[str]  # all its metrics
    confirmation: bool = False  # of a search's winner, on a seed that no trial was meant to have


def read_trials(output_dir: Path, experiment: str, parent: str | None, metric: str) -> list[Trial]:
    """An experiment's training runs, or with `parent` (a run id) only that sweep's."""
    uri = store_uri(output_dir)
    if (file := store_file(uri)) and not file.exists():
        raise PipelineError(f"There is no store at {file}. Train first, or run stage=sync.")
    client = connect(uri, output_dir)
    found = client.get_experiment_by_name(experiment)
    if parent is None and found is None:
        names = [each.name for each in client.search_experiments()]
        raise PipelineError(f"experiment: there is no '{experiment}'. {choices(experiment, names)}")
    number = client.get_run(parent).info.experiment_id if parent else found.experiment_id  # type: ignore[union-attr]
    query = f"tags.`mlflow.parentRunId` = '{parent}'" if parent else ""
    runs = list(page := client.search_runs([number], query))
    while page.token:
        runs += (page := client.search_runs([number], query, page_token=page.token))

    def curve(run_id: str, key: str) -> Array:
        points = sorted((p.step, p.value) for p in client.get_metric_history(run_id, key))
        return np.array(points, float).reshape(-1, 2).T

    trials = []
    for run in reversed(runs):
        if "stage" not in run.data.tags:  # A sweep's parent and a tournament have one.
            (steps, values), clock = curve(run.info.run_id, metric), curve(run.info.run_id, SECONDS)
            final = run.data.metrics.get("eval_return") if metric == EVALUATION else None
            if final is not None and len(values) and final != values[-1]:
                # A run that stops at its target has two evaluations at one step.
                steps, values = np.append(steps, steps[-1]), np.append(values, final)
            seconds = np.interp(steps, np.append(0, clock[0]), np.append(0, clock[1]))
            params = _after_resumes(run.data.params, run.data.tags)
            keys = frozenset(run.data.metrics)
            name, status = run.info.run_name, run.info.status
            confirmation = run.data.tags.get("search") == "confirmation"
            trials.append(Trial(name, status, params, steps, values, seconds, keys, confirmation))
    return trials


def _after_resumes(params: dict[str, str], tags: dict[str, str]) -> dict[str, str]:
    changes = [
        [*tag.split(".", 2), value] for tag, value in tags.items() if tag.startswith("resume.")
    ]
    ordered = sorted((int(c[1]), c[2], c[3]) for c in changes if len(c) == 4 and c[1].isdecimal())
    return params | {key: value for _, key, value in ordered if key in params}
