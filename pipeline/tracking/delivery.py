"""Sending a journal to MLflow at least once, with a cursor that records how much has arrived."""

import itertools
import platform
import zlib
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from pipeline.errors import PipelineError
from pipeline.runs import journal
from pipeline.runs.folder import (
    CURSOR,
    has_unsent_events,
    if_idle,
    read_cursor,
    read_summary,
    run_folders,
    update_summary,
)
from pipeline.runs.journal import Event
from pipeline.system.files import write_json
from pipeline.tracking.relocation import bypass_proxy
from pipeline.tracking.store import (
    DELIVERED,
    artifact_root,
    connect,
    creation_lock,
    store_file,
    without_password,
)

if TYPE_CHECKING:
    from mlflow.entities import Run

#: The folder that last wrote to a run, after a digest of its machine and of the store's address.
_WRITER = "pipeline.folder"
_BATCH_EVENTS = 1000


class UploadError(PipelineError):
    """MLflow has a run's metrics and status, but not all of its files."""


class DamagedJournalError(PipelineError):
    """A journal has lost the line that says which run it belongs to."""


class Delivery:
    """Sends one folder's journal to one store.

    Records (settings, metrics, tags and status) go in order. Files are only queued, in the cursor,
    and are sent apart, so that one that is large or refused holds nothing up.
    """

    def __init__(self, folder: Path, uri: str, output_dir: Path) -> None:
        self._folder, self._uri, self._output_dir = folder, uri, output_dir
        self._client = connect(uri, output_dir)
        from pipeline.tracking.writer import Writer  # It imports MLflow, so after `connect`.

        self._writer, self._lock = Writer(self._client), FileLock(folder / "upload.lock")
        self._cursor: dict[str, Any] = {}
        where = f"{platform.node()} {uri if store_file(uri) else without_password(uri)}"
        self._name = f"{zlib.crc32(where.encode()):08x} {folder.resolve()}"

    def catch_up(self) -> bool:
        """Send all that is in the journal now. After an error, call it again.

        Returns False for a run that was deleted in MLflow and has not been resumed since.
        """
        if wanted := self.send_records():
            self.send_files()
        return wanted

    def is_wanted(self) -> bool:
        """Whether it may be sent unasked. A server gets no run that it does not have already."""
        if store_file(self._uri):
            return True
        return bool(self._writer.find_run(read_cursor(self._folder).get("run_id")))

    def is_behind(self) -> bool:
        """Whether the store lacks the run, or the journal has changed since it was last sent."""
        run_id = read_cursor(self._folder).get("run_id")
        return has_unsent_events(self._folder) or not self._writer.find_run(run_id)

    def send_records(self) -> bool:
        with self._lock:
            saved = read_cursor(self._folder)
            run = self._writer.find_run(saved.get("run_id"))
            if run and run.info.lifecycle_stage == "deleted":
                if not has_unsent_events(self._folder):
                    return False
                self._writer.restore_run(run)
            self._cursor = self._validated(saved, run) if run else {}
            events = list(journal.read(self._folder, self._cursor.get("offset", 0)))
            if events and run and self._is_anothers(run):
                self._cursor, events = {}, list(journal.read(self._folder))
            if events:
                self._send(events)
        with if_idle(self._folder) as idle:
            if idle and self._cursor:
                self._reconcile_summary()
        return True

    def send_files(self) -> None:
        """Try every queued file. Those that fail stay in the queue."""
        failures = []
        with FileLock(self._folder / "upload-files.lock"):
            cursor = read_cursor(self._folder)
            for key, event in cursor.get("queue", {}).items():
                try:
                    if event["event"] == "model":
                        from pipeline.tracking.models import log_model  # It imports ONNX.

                        log_model(self._client, cursor["run_id"], self._folder, event)
                    elif event["event"] == "tested":
                        from pipeline.tracking.models import link_evaluation

                        link_evaluation(self._client, cursor["run_id"], event)
                    else:
                        self._writer.log_artifact(cursor["run_id"], self._folder, event)
                except Exception as error:  # MLflow passes on the errors of many libraries.
                    failures.append(f"{key}: {error}")
                    continue
                with self._lock:
                    now = read_cursor(self._folder)
                    if now.get("queue", {}).get(key) == event:  # Or a newer one is waiting.
                        del now["queue"][key]
                        write_json(self._folder / CURSOR, now)
        if failures:
            raise UploadError(
                f"MLflow has the metrics of {self._folder}, but not these files. Check the "
                "server's size limit and your access to it, and sync again.\n" + "\n".join(failures)
            )

    def _validated(self, cursor: dict[str, Any], run: "Run") -> dict[str, Any]:
        """The cursor, or one at the journal's start if the journal or the store has lost events."""
        checksum = journal.checksum(self._folder, cursor.get("offset", 0))
        arrived = int(run.data.tags.get(DELIVERED, 0))
        if cursor.get("checksum") == checksum and arrived >= cursor.get("time", 0):
            return cursor
        return {"run_id": run.info.run_id, "experiment_id": run.info.experiment_id}

    def _is_anothers(self, run: "Run") -> bool:
        """Whether this folder is a copy: the original is still there, or has gone on elsewhere."""
        writer, arrived = run.data.tags.get(_WRITER), int(run.data.tags.get(DELIVERED, 0))
        if writer == self._name or not arrived:
            return False
        for other in self._possible_originals(writer):
            same_run = read_cursor(other).get("run_id") == run.info.run_id
            if same_run and not other.samefile(self._folder):
                return True
        if writer is None or arrived <= read_cursor(self._folder).get("time", 0):
            return False
        return all(event["time"] != arrived for event, _ in journal.read(self._folder))

    def _possible_originals(self, writer: str | None) -> list[Path]:
        """Where the folder that last wrote to the run may be by now."""
        if writer is None:  # An earlier release wrote it.
            return run_folders(self._output_dir)
        where, _, path = writer.partition(" ")
        if self._name.startswith(where):
            return [Path(path)]
        name = PureWindowsPath(path).name  # The store has moved, perhaps from another system.
        return [folder for folder in run_folders(self._output_dir) if folder.name == name]

    def _send(self, events: list[tuple[Event, int]]) -> None:
        cursor = self._cursor
        if not cursor and events[0][0]["event"] != "start":  # The journal's beginning is lost.
            if not (starts := [event for event, _ in events if event["event"] == "start"]):
                raise DamagedJournalError(
                    f"The journal of {self._folder} has lost its first line, so the run cannot be "
                    "sent to MLflow. Resuming the run mends that."
                )
            self._start(starts[0])
        for first in range(0, len(events), _BATCH_EVENTS):
            batch, offsets = zip(*events[first : first + _BATCH_EVENTS], strict=True)
            for kind, alike in itertools.groupby(batch, lambda event: event["event"]):
                if kind == "metrics":
                    self._writer.log_metrics(cursor["run_id"], list(alike))
                else:
                    for event in alike:
                        self._send_one(event)
            tags = {DELIVERED: batch[-1]["time"], _WRITER: self._name}
            self._writer.log_tags(cursor["run_id"], tags)
            cursor |= {"offset": offsets[-1], "time": batch[-1]["time"]}
            cursor["checksum"] = journal.checksum(self._folder, offsets[-1])
            write_json(self._folder / CURSOR, cursor)

    def _send_one(self, event: Event) -> None:
        match event["event"]:
            case "start":
                self._start(event)
            case "tags":
                self._writer.log_tags(self._cursor["run_id"], event["tags"])
            case "task":
                self._writer.log_task(self._cursor["run_id"], event)
            case "artifact" | "model" | "tested" as kind:
                self._cursor.setdefault("queue", {})[f"{kind} {event['name']}"] = event
            case "end":
                self._client.set_terminated(self._cursor["run_id"], event["status"], event["time"])
                self._cursor["running"] = False

    def _start(self, event: Event) -> None:
        writer, cursor, time = self._writer, self._cursor, event["time"]
        with creation_lock(self._uri, self._output_dir):
            experiment = cursor.get("experiment_id") or writer.find_or_create_experiment(
                event["experiment"], artifact_root(self._uri, self._output_dir)
            )
            parent = event["parent"] and writer.find_or_create_run(
                experiment, event["parent"], time
            )
            run_id = cursor.get("run_id") or self._own_run(experiment, event)
            writer.log_start(run_id, event, parent)
            if (file := store_file(self._uri)) and "run_id" not in cursor:
                bypass_proxy(file, self._client.get_run(run_id).info.artifact_uri)
        cursor |= {"run_id": run_id, "experiment_id": experiment, "running": True}

    def _own_run(self, experiment: str, event: Event) -> str:
        """Two folders never write to one run, so a copy gets its own, with the history so far."""
        run_id = self._writer.find_or_create_run(experiment, event, event["time"])
        if not self._is_anothers(self._client.get_run(run_id)):
            return run_id
        uid = f"{event['uid']}-{zlib.crc32(self._name.encode()):08x}"
        own = self._writer.find_or_create_run(experiment, event | {"uid": uid}, event["time"])
        self._writer.log_tags(own, {"copied_from": run_id})
        return own

    def _reconcile_summary(self) -> None:
        """For a run that is not training. Its journal may have lost the line that ended it."""
        summary, cursor = read_summary(self._folder), self._cursor
        status = summary.get("status", "KILLED")
        if cursor.get("running") and status != "RUNNING" and not has_unsent_events(self._folder):
            self._send_one({"event": "end", "status": status, "time": cursor["time"]})
        if summary.get("run_id") != cursor["run_id"]:
            update_summary(self._folder)
