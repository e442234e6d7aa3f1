"""Carrying a journal to MLflow. Every part can be done twice with no harm, so none is lost."""

import itertools
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from pipeline.errors import PipelineError
from pipeline.files import read_json, write_json
from pipeline.tracking import journal
from pipeline.tracking.folder import CURSOR, SUMMARY, has_news, if_idle, update_summary
from pipeline.tracking.journal import Event, safe_key
from pipeline.tracking.relocation import bypass_proxy
from pipeline.tracking.store import artifact_root, connect, creation_lock, store_file

if TYPE_CHECKING:
    from mlflow.entities import Run

UID = "pipeline.uid"
#: The time of the last event that the store has. One restored from a backup is behind the cursor.
_DELIVERED = "pipeline.delivered"
_MOST_METRICS, _MOST_PARAMS, _LONGEST_VALUE = 1000, 100, 6000


class UploadError(PipelineError):
    """MLflow has a run's metrics and status, but not all of its files."""


class DamagedJournalError(PipelineError):
    """A journal has lost the line that says which run it belongs to."""


class Delivery:
    """One folder's journal, on its way to one store.

    Records (settings, metrics, tags and status) go in order. Files are only queued, in the cursor,
    and are sent apart, so that one that is large or refused holds nothing up.
    """

    def __init__(self, folder: Path, uri: str, output_dir: Path) -> None:
        self._folder, self._uri, self._output_dir = folder, uri, output_dir
        self._client = connect(uri, output_dir)
        self._lock = FileLock(folder / "upload.lock")
        self._cursor: dict[str, Any] = {}

    def catch_up(self) -> bool:
        """Deliver all that is in the journal now. After an error, call it again.

        Returns False for a run that was deleted in MLflow and has not gone on since.
        """
        if wanted := self.send_records():
            self.send_files()
        return wanted

    def is_behind(self) -> bool:
        """Whether the store lacks the run, or the journal has changed since it was last sent."""
        return has_news(self._folder) or not self._find(read_json(self._folder / CURSOR))

    def send_records(self) -> bool:
        with self._lock:
            saved = read_json(self._folder / CURSOR)
            if (run := self._find(saved)) and run.info.lifecycle_stage == "deleted":
                if not has_news(self._folder):
                    return False
                self._restore(run)
            self._cursor = self._still_true(saved, run) if run else {}
            if events := list(journal.read(self._folder, self._cursor.get("offset", 0))):
                self._send(events)
        with if_idle(self._folder) as idle:
            if idle and self._cursor:
                self._reconcile_summary()
        return True

    def send_files(self) -> None:
        """Try every queued file. Those that fail stay in the queue."""
        failures = []
        with FileLock(self._folder / "upload-files.lock"):
            cursor = read_json(self._folder / CURSOR)
            for key, event in cursor.get("queue", {}).items():
                try:
                    if event["event"] == "model":
                        from pipeline.tracking.models import log_model  # It imports ONNX.

                        log_model(self._client, cursor, self._folder, event)
                    else:
                        self._log_artifact(cursor["run_id"], event)
                except Exception as error:  # MLflow passes on the errors of many libraries.
                    failures.append(f"{key}: {error}")
                    continue
                with self._lock:
                    now = read_json(self._folder / CURSOR)
                    if now.get("queue", {}).get(key) == event:  # Or a newer one is waiting.
                        del now["queue"][key]
                        write_json(self._folder / CURSOR, now)
        if failures:
            raise UploadError(
                f"MLflow has the metrics of {self._folder}, but not these files. Check the "
                "server's size limit and your access to it, and sync again.\n" + "\n".join(failures)
            )

    @property
    def _run_id(self) -> str:
        return str(self._cursor["run_id"])

    def _find(self, cursor: dict[str, Any]) -> "Run | None":
        from mlflow.exceptions import MlflowException

        try:
            return self._client.get_run(cursor["run_id"]) if "run_id" in cursor else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None

    def _still_true(self, cursor: dict[str, Any], run: "Run") -> dict[str, Any]:
        """The cursor, or one at the journal's start if either the journal or the store has lost
        something since it was written."""
        checksum = journal.checksum(self._folder, cursor.get("offset", 0))
        arrived = int(run.data.tags.get(_DELIVERED, 0))
        if cursor.get("checksum") == checksum and arrived >= cursor.get("time", 0):
            return cursor
        return {"run_id": run.info.run_id, "experiment_id": run.info.experiment_id}

    def _send(self, events: list[tuple[Event, int]]) -> None:
        if not self._cursor and events[0][0]["event"] != "start":  # The journal lost its head.
            if not (starts := [event for event, _ in events if event["event"] == "start"]):
                raise DamagedJournalError(
                    f"The journal of {self._folder} has lost its first line, so the run cannot be "
                    "sent to MLflow. Resuming the run mends that."
                )
            self._start(starts[0])
        queue = self._cursor.setdefault("queue", {})
        for first in range(0, len(events), _MOST_METRICS):
            batch, offsets = zip(*events[first : first + _MOST_METRICS], strict=True)
            for kind, alike in itertools.groupby(batch, lambda event: event["event"]):
                if kind == "metrics":
                    self._log_metrics(list(alike))
                elif kind in ("artifact", "model"):
                    queue |= {f"{kind} {event['name']}": event for event in alike}
                else:
                    for event in alike:
                        {"start": self._start, "tags": self._tags, "end": self._end}[kind](event)
            self._client.set_tag(self._run_id, _DELIVERED, batch[-1]["time"])
            self._cursor |= {"offset": offsets[-1], "time": batch[-1]["time"]}
            self._cursor["checksum"] = journal.checksum(self._folder, offsets[-1])
            write_json(self._folder / CURSOR, self._cursor)

    def _reconcile_summary(self) -> None:
        """For a run that is not training. Its journal may have lost the line that ended it."""
        summary = read_json(self._folder / SUMMARY)
        status = summary.get("status", "KILLED")
        if self._cursor.get("running") and status != "RUNNING" and not has_news(self._folder):
            self._end({"status": status, "time": self._cursor["time"]})
        if summary.get("run_id") != self._run_id:
            update_summary(self._folder)

    def _start(self, event: Event) -> None:
        from mlflow.entities import Param

        client, tags = self._client, dict(event["tags"])
        with creation_lock(self._uri, self._output_dir):
            experiment = self._cursor.get("experiment_id") or self._experiment(event["experiment"])
            if file := store_file(self._uri):
                bypass_proxy(file, client.get_experiment(experiment).artifact_location)
            if event["parent"]:
                tags["mlflow.parentRunId"] = self._run(experiment, event["parent"], event["time"])
            run_id = self._cursor.get("run_id") or self._run(experiment, event, event["time"])
        self._cursor |= {"run_id": run_id, "experiment_id": experiment, "running": True}
        client.update_run(run_id, status="RUNNING")

        # MLflow keeps a parameter for good, so one that a resume changes becomes a tag.
        logged, params = client.get_run(run_id).data.params, []
        for key, value in event["params"].items():
            key, value = safe_key(key), str(value)[:_LONGEST_VALUE]
            if key not in logged:
                params.append(Param(key, value))
            elif logged[key] != value:
                tags[f"resume.{event['resumes']}.{key}"] = value
        for start in range(0, len(params), _MOST_PARAMS):
            client.log_batch(run_id, params=params[start : start + _MOST_PARAMS])
        self._tags({"tags": tags})

    def _experiment(self, name: str) -> str:
        found = self._client.get_experiment_by_name(name)
        if found is None:
            artifacts = artifact_root(self._uri, self._output_dir)
            kind = {"mlflow.experimentKind": "custom_model_development"}
            return self._client.create_experiment(name, artifacts, kind)
        if found.lifecycle_stage == "deleted":  # It would block both its name and new runs.
            self._client.restore_experiment(found.experiment_id)
        return str(found.experiment_id)

    def _run(self, experiment: str, identity: Event, time: int) -> str:
        """The run with this uid. It is made only if no earlier attempt made it."""
        from mlflow.entities import ViewType

        client, uid = self._client, identity["uid"]
        found = client.search_runs([experiment], f"tags.`{UID}` = '{uid}'", ViewType.ALL)
        run = (
            found[0] if found else client.create_run(experiment, time, {UID: uid}, identity["name"])
        )
        if run.info.lifecycle_stage == "deleted":
            self._restore(run)
        return str(run.info.run_id)

    def _restore(self, run: "Run") -> None:
        if self._client.get_experiment(run.info.experiment_id).lifecycle_stage == "deleted":
            self._client.restore_experiment(run.info.experiment_id)
        self._client.restore_run(run.info.run_id)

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
        from mlflow.entities import RunTag

        tags = [RunTag(safe_key(k), str(v)[:_LONGEST_VALUE]) for k, v in event["tags"].items()]
        for start in range(0, len(tags), _MOST_PARAMS):
            self._client.log_batch(self._run_id, tags=tags[start : start + _MOST_PARAMS])

    def _end(self, event: Event) -> None:
        self._client.set_terminated(self._run_id, event["status"], event["time"])
        self._cursor["running"] = False

    def _log_artifact(self, run_id: str, event: Event) -> None:
        name = Path(event["name"])
        with tempfile.TemporaryDirectory() as scratch:
            try:
                copy = shutil.copyfile(self._folder / event["path"], Path(scratch, name.name))
            except FileNotFoundError:  # A checkpoint that a later one has replaced.
                return
            into = name.parent.as_posix() if name.parent.name else None
            self._client.log_artifact(run_id, str(copy), into)
