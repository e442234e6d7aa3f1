"""A run that is open for writing."""

import contextlib
import logging
import logging.handlers
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError, PreemptedError, StoppedError
from pipeline.runs import description
from pipeline.runs.folder import CONFIG, LOG, SUMMARY, locked, read_summary, update_summary
from pipeline.runs.journal import Event, Journal
from pipeline.runs.provenance import provenance
from pipeline.settings.nested import flattened
from pipeline.system.files import safe_name, write_yaml
from pipeline.system.secrets import hidden

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Identity:
    """What a run is called, and where it belongs."""

    name: str
    experiment: str
    command: str = ""
    parent: dict[str, str] | None = None  # the uid and name of a sweep's run
    tags: dict[str, str] = field(default_factory=dict)
    origin: dict[str, Any] | None = None  # of a fork: its parent's uid, run id and step
    uid: str = field(default_factory=lambda: uuid.uuid4().hex)


class Run:
    """Records a run's metrics, tags and files in its journal and its summary.

    Nothing here talks to MLflow. `stack` keeps the folder locked until the run ends.
    """

    def __init__(self, folder: Path, config: dict[str, Any], stack: contextlib.ExitStack) -> None:
        self.folder, self._config, self._stack = folder, config, stack
        self._lock_folder()
        self._open_journal = stack.enter_context(contextlib.closing(Journal(folder)))
        blank: dict[str, Any] = {"steps": 0, "train_seconds": 0.0, "eval_return": None}
        self._summary = blank | read_summary(folder)
        self._report = ""
        self._unscored_models: list[Event] = []

    def _lock_folder(self) -> None:
        self._stack.enter_context(locked(self.folder))
        self._log = self._stack.enter_context(_logging_to(self.folder / LOG))
        write_yaml(self.folder / CONFIG, self._config)

    @property
    def journal(self) -> Journal:
        """Everything is written through this, so it is where a deleted folder is noticed."""
        if not self._open_journal.path.exists():
            if not (self.folder / LOG).exists():
                self._lock_folder()
            self._open_journal.recreate()
            update_summary(self.folder, **self._summary)
            log.warning("%s was deleted. The run goes on in a new folder there.", self.folder)
        return self._open_journal

    @property
    def findings(self) -> list[dict[str, Any]]:
        return list(self._summary.get("findings", ()))

    def add_to_log(self, records: Iterable[logging.LogRecord]) -> None:
        for record in records:
            self._log.handle(record)

    def metrics(self, values: Mapping[str, float], step: int) -> None:
        self.journal.metrics(values, step)

    def tags(self, tags: Mapping[str, Any]) -> None:
        self.journal.write("tags", tags=dict(tags))

    def describe(self, markdown: str | None = None) -> None:
        """Write the description on the run's page in MLflow. `markdown` follows the result."""
        self._report = markdown or self._report
        parts = [description.result(self._summary), description.findings(self.findings)]
        parts += [self._report]
        parts += description.lessons(self.folder, self._config)
        parts += description.commands(self.journal.starts)
        self.tags({description.TAG: "\n\n".join(filter(None, parts))})

    def artifact(self, path: Path, name: str | None = None) -> None:
        """A file in the run's folder. In MLflow it has the same path, unless `name` gives one."""
        relative = path.relative_to(self.folder).as_posix()
        self.journal.write("artifact", path=relative, name=name or relative)

    def model(self, name: str, onnx: Path, weights: Path, step: int, score: float | None) -> None:
        """Log an MLflow model, which replaces the run's earlier one of that name."""
        paths = [path.relative_to(self.folder).as_posix() for path in (onnx, weights)]
        name = safe_name(name).replace(".", "_")  # MLflow allows no dot there.
        model = {"name": name, "path": paths[0], "weights": paths[1], "step": step}
        self.journal.write("model", **model, score=score)
        if score is None:
            self._unscored_models.append(model)

    def score_models(self, score: float) -> None:
        """Give the final models their score, since they are logged before they are evaluated."""
        while self._unscored_models:
            self.journal.write("model", **self._unscored_models.pop(), score=score)

    def reconfigure(self, config: dict[str, Any], command: str) -> None:
        """Record settings that changed in mid-run, just as those of a resume are."""
        self._config = config
        write_yaml(self.folder / CONFIG, config)
        _start(self.journal, Identity("", "", command), config)
        self.artifact(self.folder / CONFIG)
        self.describe()

    def summarise(self, **fields: Any) -> None:
        self._summary = update_summary(self.folder, **self._summary | fields)


@contextlib.contextmanager
def open_run(
    folder: Path,
    identity: Identity,
    config: dict[str, Any],
    follower: contextlib.AbstractContextManager[None],
) -> Iterator[Run]:
    """Lock the folder, and give the run its true status however the block ends.

    `follower` is entered once the journal has begun, and left once it has ended.
    """
    with contextlib.ExitStack() as stack:
        run = Run(folder, config, stack)
        _start(run.journal, identity, config)
        run.artifact(folder / CONFIG)
        run.summarise(status="RUNNING", error=None)
        run.describe()
        stack.enter_context(follower)
        status, problem = "FINISHED", None
        try:
            yield run
        except BaseException as error:
            stopped = isinstance(error, KeyboardInterrupt | StoppedError | PreemptedError)
            status = "KILLED" if stopped else "FAILED"
            problem = hidden(
                str(error) if stopped or isinstance(error, PipelineError) else repr(error)
            )
            problem = problem or repr(error)
            raise
        finally:
            # The disk may be what failed.
            with contextlib.suppress(OSError) if problem else contextlib.nullcontext():
                if problem:
                    run.tags({"error": problem})
                run.journal.write("end", status=status)
                run.summarise(status=status, error=problem)
                run.describe()
                run.artifact(folder / LOG)
                run.artifact(folder / SUMMARY)


def _start(journal: Journal, identity: Identity, config: dict[str, Any]) -> None:
    """A resumed run keeps the identity and the provenance that it began with."""
    first = journal.starts[0] if journal.starts else vars(identity)
    resumes = journal.starts[-1]["resumes"] + 1 if journal.starts else 0
    tags = provenance(identity.command) | identity.tags
    if resumes:
        tags = {f"resume.{resumes}.command": identity.command}
    kept = {key: first[key] for key in ("uid", "name", "experiment", "parent")}
    if origin := first.get("origin"):
        kept["origin"] = origin
    params = flattened(config)
    journal.write("start", **kept, resumes=resumes, config=config, params=params, tags=tags)


@contextlib.contextmanager
def held_log() -> Iterator[list[logging.LogRecord]]:
    """What is said before a run opens, for `Run.add_to_log`."""
    handler, logger = logging.handlers.BufferingHandler(sys.maxsize), logging.getLogger("pipeline")
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return hidden(super().format(record))


@contextlib.contextmanager
def _logging_to(path: Path) -> Iterator[logging.Handler]:
    handler, logger = logging.FileHandler(path, encoding="utf-8"), logging.getLogger("pipeline")
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger.addHandler(handler)
    try:
        yield handler
    finally:
        logger.removeHandler(handler)
        with contextlib.suppress(OSError):
            handler.close()
