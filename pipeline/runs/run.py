"""A run that is open for writing."""

import contextlib
import json
import logging
import logging.handlers
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError, PreemptedError, StoppedError
from pipeline.runs import description
from pipeline.runs.code import CODE, users_code
from pipeline.runs.folder import CONFIG, LOG, SUMMARY, locked, read_summary, update_summary
from pipeline.runs.journal import Journal, safe_key
from pipeline.runs.provenance import provenance
from pipeline.runs.scores import Score, stored
from pipeline.runs.tasks import Task, plain_name
from pipeline.settings.nested import flattened
from pipeline.system.files import safe_name, write_yaml
from pipeline.system.secrets import hidden

log = logging.getLogger(__name__)
#: The tag that lists the lessons that a run was sent to, and did not reach by itself.
SENT_TO = "sent_to_lessons"


@dataclass(frozen=True)
class Identity:
    """What a run is called, and where it belongs."""

    name: str
    experiment: str
    command: str = ""
    parent: dict[str, str] | None = None  # the uid and name of a sweep's run
    tags: dict[str, str] = field(default_factory=dict)
    origin: dict[str, Any] | None = None  # of a fork: its parent's uid, run id and step
    step: int = 0  # that it starts or resumes from
    lessons: dict[str, int | str] = field(default_factory=dict)  # that it is told to go to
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

    def metrics(self, values: Mapping[str, float], step: int, anew: bool = False) -> None:
        self.journal.metrics(values, step, anew)

    def tags(self, tags: Mapping[str, Any]) -> None:
        self.journal.write("tags", tags=dict(tags))

    def describe(self, markdown: str | None = None) -> None:
        """Write the description on the run's page in MLflow. `markdown` follows the result."""
        self._report = markdown or self._report
        parts = [
            description.result(self._summary),
            description.findings(self.findings),
            self._report,
            *description.commands(self.journal.starts, self.folder),
            *description.lessons(self.folder, self._config),
        ]
        text, brief = "\n\n".join(filter(None, parts)), description.in_brief(self._summary)
        self.tags({description.TAG: text, description.BRIEF: brief})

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

    def task(self, task: Task) -> None:
        """What its scores are of from now on."""
        self.journal.write("task", **vars(task))
        self.summarise(task=task.name)

    def scored(self, scores: Sequence[Score], **fields: Any) -> None:
        """Its result. `fields` go into the summary with it."""
        self.summarise(**stored(scores), **fields)
        if scores:
            facts = vars(scores[0]) | vars(scores[0].conditions)
            shown = ("value", "steps", "episodes", "metric", "acting", "source")
            self.tags({f"score.{key}": facts[key] for key in shown})

    def tested(self, score: Score, task: Task, uid: str | None, model_id: str | None) -> None:
        """An evaluation's score, for the logged models of the run `uid` and for `model_id`."""
        conditions, words = score.conditions, [plain_name(task.name)]
        if conditions.acting == "greedy":
            words.append("greedy")
        if conditions.teammates:
            words.append(f"beside {safe_name(Path(conditions.teammates).name, 50)}")
        name = safe_key(f"Tested/{' - '.join(words)}/{conditions.metric}")
        whose = {"uid": uid, "model_id": model_id, "step": score.steps}
        self.journal.write("tested", name=name, score=score.value, task=vars(task), **whose)

    def reconfigure(
        self, config: dict[str, Any], command: str, step: int, lessons: Mapping[str, int | str]
    ) -> None:
        """Record settings that changed in mid-run, just as those of a resume are."""
        self._config = config
        write_yaml(self.folder / CONFIG, config)
        _start(self.journal, Identity("", "", command, step=step, lessons=dict(lessons)), config)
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
        # A run that goes on has other weights than those that it last scored.
        run.summarise(status="RUNNING", error=None, ended_at=None, eval_return=None, **stored([]))
        run.describe()
        stack.enter_context(follower)
        status, problem = "FINISHED", None
        try:
            yield run
        except BaseException as error:
            stopped = isinstance(error, KeyboardInterrupt | StoppedError | PreemptedError)
            status = "KILLED" if stopped else "FAILED"
            has_a_message = (stopped or isinstance(error, PipelineError)) and str(error)
            problem = hidden(str(error) if has_a_message else repr(error))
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
    if identity.name and "algo" in config:  # Steering has no name, and loads no code.
        tags[f"resume.{resumes}.{CODE}" if resumes else CODE] = json.dumps(users_code(config))
    kept = {key: first[key] for key in ("uid", "name", "experiment", "parent")}
    if origin := first.get("origin"):
        kept["origin"] = origin
    params = flattened(config)
    moves = [(start["step"], start["lessons"]) for start in journal.starts if start.get("lessons")]
    if identity.lessons:
        moves.append((identity.step, identity.lessons))
        said = (f"{name}:{to} at {step}" for step, each in moves for name, to in each.items())
        tags[SENT_TO] = ", ".join(said).replace(" at 0", "")
    kept |= {"resumes": resumes, "step": identity.step, "lessons": identity.lessons}
    journal.write("start", **kept, config=config, params=params, tags=tags)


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
