"""How `stage=steer` reaches a run: it leaves a request in the folder, and the run leaves an answer.

Files work on every system, and between machines that share a disk.
"""

import logging
import time
import uuid
from dataclasses import asdict
from pathlib import Path

from filelock import FileLock

from pipeline.errors import PipelineError
from pipeline.runs.folder import if_idle
from pipeline.settings.changes import Change
from pipeline.system import shell
from pipeline.system.files import if_unlocked, read_json, remove, write_json
from pipeline.training.callbacks import Callback, Training
from pipeline.training.steering import SteeringRequest, steer

log = logging.getLogger(__name__)

_REQUESTS = "steering"
_POLL_SECONDS = 0.25


def ask(folder: Path, request: SteeringRequest) -> None:
    """Wait until the run has made the changes and a checkpoint, or has refused."""
    _require_training(folder)
    path = folder / _REQUESTS / f"{time.time_ns()}-{uuid.uuid4().hex[:6]}.request"
    answer, lock = path.with_suffix(".answer"), path.with_suffix(".lock")
    path.parent.mkdir(exist_ok=True)
    try:
        with FileLock(lock):  # The system frees it however this process ends.
            write_json(path, asdict(request))
            log.info("Waiting for the run to finish its step.")
            while not answer.exists():
                _require_training(folder, unless=answer)
                time.sleep(_POLL_SECONDS)
            said = read_json(answer)
    finally:
        for each in (path, answer, lock):
            remove(each)
    if said["refused"]:
        raise PipelineError(f"{said['text']}\nThe run goes on as it was.")
    log.info("%s", said["text"])


def _require_training(folder: Path, unless: Path | None = None) -> None:
    with if_idle(folder) as idle:
        if idle and not (unless and unless.exists()):
            again = shell.command(resume=folder)
            raise PipelineError(f"{folder} is not training. Give the same changes to: {again}")


class SteeringRequests(Callback):
    """The run's side. A request whose command has ended is dropped."""

    def on_start(self, training: Training) -> None:
        self._due = 0.0

    def on_tick(self, training: Training) -> None:
        if (now := time.monotonic()) < self._due or not training.due(1):
            return
        self._due = now + _POLL_SECONDS
        for path in sorted((training.folder / _REQUESTS).glob("*.request")):
            with if_unlocked(path.with_suffix(".lock")) as abandoned:
                asked = None if abandoned else read_json(path, absent=None)
            remove(path)
            if asked is None:
                remove(path.with_suffix(".lock"))
                continue
            changes = [Change(tuple(c["place"]), c["value"], c["how"]) for c in asked["changes"]]
            request = SteeringRequest(changes, asked["lessons"], asked["command"])
            write_json(path.with_suffix(".answer"), self._answer(training, request))

    def _answer(self, training: Training, request: SteeringRequest) -> dict[str, object]:
        try:
            text = steer(training.rollout, training.run, request)
        except PipelineError as error:
            return {"refused": True, "text": str(error)}
        training.log(training.trainer.curriculum.metrics())
        training.save()
        return {"refused": False, "text": text}
