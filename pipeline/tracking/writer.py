"""Writing a journal's events to MLflow. Writing one twice does no harm."""

import contextlib
import shutil
import tempfile
import zlib
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Metric, Param, Run, RunTag, ViewType
from mlflow.exceptions import MlflowException

from pipeline.runs import description
from pipeline.runs.journal import Event, safe_key
from pipeline.settings.migrate import RENAMED
from pipeline.tracking.store import LONGEST_VALUE, UID
from pipeline.tracking.views import SWEEP, TASK, View, name_and_color

#: A checksum of the description that was last sent, which tells whether the user has edited it.
_DESCRIBED = "pipeline.described"


class Writer:
    """The calls to MLflow's client that each kind of event needs."""

    def __init__(self, client: MlflowClient) -> None:
        self._client = client

    def find_run(self, run_id: str | None) -> Run | None:
        try:
            return self._client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None

    def find_run_by_uid(self, uid: str) -> Run | None:
        experiments = [each.experiment_id for each in self._client.search_experiments()]
        return next(iter(self._client.search_runs(experiments, f"tags.`{UID}` = '{uid}'")), None)

    def find_or_create_experiment(self, name: str, artifacts: str | None) -> str:
        found = self._client.get_experiment_by_name(name)
        if found is None:
            kind = {"mlflow.experimentKind": "custom_model_development"}
            return self._client.create_experiment(name, artifacts, kind)
        if found.lifecycle_stage == "deleted":  # It would block both its name and new runs.
            self._client.restore_experiment(found.experiment_id)
        return str(found.experiment_id)

    def find_or_create_run(self, experiment: str, identity: Event, time: int) -> str:
        """The id of the run with the uid in `identity`. An earlier attempt may have made it."""
        uid = identity["uid"]
        if found := self._client.search_runs([experiment], f"tags.`{UID}` = '{uid}'", ViewType.ALL):
            if found[0].info.lifecycle_stage == "deleted":
                self.restore_run(found[0])
            return str(found[0].info.run_id)
        name, tags = name_and_color(
            self._client, experiment, identity["name"], identity.get("params", {})
        )
        return str(self._client.create_run(experiment, time, tags | {UID: uid}, name).info.run_id)

    def restore_run(self, run: Run) -> None:
        if self._client.get_experiment(run.info.experiment_id).lifecycle_stage == "deleted":
            self._client.restore_experiment(run.info.experiment_id)
        self._client.restore_run(run.info.run_id)

    def log_start(self, run_id: str, event: Event, parent_id: str | None) -> None:
        """The settings and tags of a run that begins or resumes."""
        self._client.update_run(run_id, status="RUNNING")
        run = self._client.get_run(run_id)
        tags, config = dict(event["tags"]), event.get("config", {})
        if "error" in run.data.tags:
            self._client.delete_tag(run_id, "error")
        is_a_job = event["parent"] and "stage" not in tags | run.data.tags
        sweep = event["parent"] if is_a_job else config.get("sweep")
        if sweep:
            tags[SWEEP] = sweep["uid"]
        if parent_id:
            tags["mlflow.parentRunId"] = parent_id
        elif "sweep" in config:
            View.of_sweep(config["sweep"]).save(self._client, run.info.experiment_id)
        if origin := event.get("origin"):
            tags |= self._link_fork(run, origin)
        params = []
        for key, value in event["params"].items():
            key, value = safe_key(key), str(value)[:LONGEST_VALUE]
            if key not in run.data.params:
                params.append(Param(key, value))
            elif _needs_a_tag(run, key, value, event["resumes"]):
                tags[f"resume.{event['resumes']}.{key}"] = value
        self._client.log_batch(run_id, params=params)
        self.log_tags(run_id, tags)

    def _link_fork(self, run: Run, origin: dict[str, Any]) -> dict[str, Any]:
        """Returns the fork's tags, and gives its parent one, if the store has that."""
        parent = self.find_run(origin["run_id"])
        if parent is None:
            query = f"tags.`{UID}` = '{origin['uid']}'"
            parent = next(iter(self._client.search_runs([run.info.experiment_id], query)), None)
        tags = {"forked_at_step": origin["step"]}
        if parent is not None:
            tags["forked_from"] = parent.info.run_id
            if parent.info.lifecycle_stage != "deleted":
                self.log_tags(parent.info.run_id, {f"fork.{run.info.run_id}": origin["step"]})
        return tags

    def log_task(self, run_id: str, task: Event) -> None:
        """As a dataset too, since the UI has a column for that in every list of runs."""
        run, tags = self._client.get_run(run_id), {"task": task["name"]}
        if task["build"]:
            tags["build"] = task["build"]
        if "stage" not in run.data.tags:
            tags[TASK] = task["key"]
            View.of_task(task["key"], task["name"]).save(self._client, run.info.experiment_id)
        self.log_tags(run_id, tags)
        dataset = Dataset(task["name"], task["key"], "code", '{"tags": {}}')
        with contextlib.suppress(MlflowException):  # Some services have no datasets.
            self._client.log_inputs(run_id, [DatasetInput(dataset, [])])

    def log_metrics(self, run_id: str, events: list[Event]) -> None:
        """The store drops a point that it has with the same key, step, time and value."""
        points = [
            Metric(key, value, event["time"], event["step"])
            for event in events
            for key, value in event["values"].items()
        ]
        self._client.log_batch(run_id, points)

    def log_tags(self, run_id: str, values: dict[str, Any]) -> None:
        """A description that the user has written or edited is kept."""
        tags = {safe_key(key): str(value)[:LONGEST_VALUE] for key, value in values.items()}
        if description.TAG in tags:
            text, stored = tags.pop(description.TAG), self._client.get_run(run_id).data.tags
            if not (old := stored.get(description.TAG)) or _checksum(old) == stored.get(_DESCRIBED):
                tags |= {description.TAG: text, _DESCRIBED: _checksum(text)}
        self._client.log_batch(run_id, tags=[RunTag(*tag) for tag in tags.items()])

    def log_artifact(self, run_id: str, folder: Path, event: Event) -> None:
        name = Path(event["name"])
        with tempfile.TemporaryDirectory() as scratch:
            try:
                copy = shutil.copyfile(folder / event["path"], Path(scratch, name.name))
            except FileNotFoundError:  # A checkpoint that a later one has replaced.
                return
            self._client.log_artifact(
                run_id, str(copy), name.parent.as_posix() if name.parent.name else None
            )


def _needs_a_tag(run: Run, key: str, value: str, resumes: int) -> bool:
    """A param keeps its first value for good, so from its first change on it is given in tags."""
    first = run.data.params[key]
    was_changed = any(f"resume.{number}.{key}" in run.data.tags for number in range(resumes))
    return was_changed or RENAMED.get(first, first) != RENAMED.get(value, value)


def _checksum(text: str) -> str:
    return str(zlib.crc32(text.encode(errors="replace")))
