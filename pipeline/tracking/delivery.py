"""Carrying a journal to MLflow. Every part can be done twice with no harm, so none is lost."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from filelock import FileLock

from pipeline.files import read_json, write_json
from pipeline.tracking import journal
from pipeline.tracking.folder import CURSOR, SUMMARY, if_idle, update_summary
from pipeline.tracking.journal import Event, safe_key
from pipeline.tracking.store import connect, creation_lock, is_server, store_file

UID = "pipeline.uid"
_MOST_METRICS, _MOST_PARAMS, _LONGEST_VALUE = 1000, 100, 6000


class Delivery:
    """One folder's journal, on its way to one store."""

    def __init__(self, folder: Path, uri: str, output_dir: Path) -> None:
        self._folder, self._uri, self._output_dir = folder, uri, output_dir
        self._client = connect(uri, output_dir)
        self._cursor: dict[str, Any] = {}

    def catch_up(self) -> None:
        """Deliver all that is in the journal now. After an error, call it again."""
        with FileLock(self._folder / "upload.lock"):
            saved = read_json(self._folder / CURSOR)
            # A cursor from another store says nothing of this one.
            known = saved.get("run_id") == self._cursor.get("run_id") or self._exists(saved)
            self._cursor = saved if known else {}
            points: list[Event] = []
            events = list(journal.read(self._folder, self._cursor.get("offset", 0)))
            for index, (event, offset) in enumerate(events):
                if event["event"] == "metrics":
                    points.append(event)
                    if len(points) < 100 and index + 1 < len(events):
                        continue
                self._log_metrics(points)
                points = []
                if event["event"] != "metrics":
                    getattr(self, f"_{event['event']}")(event)
                self._cursor["offset"] = offset
                write_json(self._folder / CURSOR, self._cursor)
        if read_json(self._folder / SUMMARY).get("run_id") != self._cursor.get("run_id"):
            with if_idle(self._folder) as idle:
                if idle:
                    update_summary(self._folder)

    @property
    def _run_id(self) -> str:
        return str(self._cursor["run_id"])

    def _exists(self, cursor: dict[str, Any]) -> bool:
        from mlflow.exceptions import MlflowException

        try:
            return "run_id" in cursor and bool(self._client.get_run(cursor["run_id"]))
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    def _start(self, event: Event) -> None:
        from mlflow.entities import Param, RunTag

        client, tags = self._client, dict(event["tags"])
        with creation_lock(self._uri, self._output_dir):
            experiment = self._experiment(event["experiment"])
            if event["parent"]:
                tags["mlflow.parentRunId"] = self._run(experiment, event["parent"], event["time"])
            run_id = self._run(experiment, event, event["time"])
        self._cursor |= {"run_id": run_id, "experiment_id": experiment}
        client.update_run(run_id, status="RUNNING")

        # MLflow keeps a parameter for good, so one that a resume changes becomes a tag.
        logged, params = client.get_run(run_id).data.params, []
        for key, value in event["params"].items():
            key, value = safe_key(key), str(value)[:_LONGEST_VALUE]
            if key not in logged:
                params.append(Param(key, value))
            elif logged[key] != value:
                tags[f"resume.{event['resumes']}.{key}"] = value
        entries = [RunTag(safe_key(k), str(v)[:_LONGEST_VALUE]) for k, v in tags.items()]
        for start in range(0, max(len(params), len(entries)), _MOST_PARAMS):
            part = slice(start, start + _MOST_PARAMS)
            client.log_batch(run_id, params=params[part], tags=entries[part])

    def _experiment(self, name: str) -> str:
        found = self._client.get_experiment_by_name(name)
        if found is None:
            beside = file.parent if (file := store_file(self._uri)) else self._output_dir
            artifacts = None if is_server(self._uri) else (beside / "mlartifacts").as_uri()
            kind = {"mlflow.experimentKind": "custom_model_development"}
            return self._client.create_experiment(name, artifacts, kind)
        if found.lifecycle_stage == "deleted":  # It would block both its name and new runs.
            self._client.restore_experiment(found.experiment_id)
        return str(found.experiment_id)

    def _run(self, experiment: str, identity: Event, time: int) -> str:
        """The run with this uid. It is made only if no earlier attempt made it."""
        found = self._client.search_runs([experiment], f"tags.`{UID}` = '{identity['uid']}'")
        run = found[0] if found else None
        run = run or self._client.create_run(
            experiment, time, {UID: identity["uid"]}, identity["name"]
        )
        return str(run.info.run_id)

    def _log_metrics(self, events: list[Event]) -> None:
        """The store drops a point that it has with the same key, step, time and value."""
        from mlflow.entities import Metric

        points = [
            Metric(key, value, event["time"], event["step"])
            for event in events
            for key, value in event["values"].items()
        ]
        for start in range(0, len(points), _MOST_METRICS):
            self._client.log_batch(self._run_id, points[start : start + _MOST_METRICS])

    def _tags(self, event: Event) -> None:
        for key, value in event["tags"].items():
            self._client.set_tag(self._run_id, safe_key(key), str(value)[:_LONGEST_VALUE])

    def _artifact(self, event: Event) -> None:
        name = Path(event["name"])
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(scratch, name.name)
            try:
                shutil.copyfile(self._folder / event["path"], copy)
            except FileNotFoundError:  # A checkpoint that a later one has replaced.
                return
            into = name.parent.as_posix() if name.parent.name else None
            self._client.log_artifact(self._run_id, os.fspath(copy), into)

    def _model(self, event: Event) -> None:
        from pipeline.tracking.models import log_model

        log_model(self._client, self._cursor, self._folder, event)

    def _end(self, event: Event) -> None:
        self._client.set_terminated(self._run_id, event["status"], event["time"])
