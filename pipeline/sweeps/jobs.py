"""A sweep's job: the settings that were planned for it, and the training that it still needs."""

import contextlib
import logging
import statistics
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from filelock import FileLock

from pipeline.errors import PipelineError, StoppedError
from pipeline.runs import checkpoints, journal
from pipeline.runs.folder import SUMMARY, read_summary, saved_config, update_summary
from pipeline.runs.run import Identity
from pipeline.runs.tasks import Task
from pipeline.settings.amend import amend
from pipeline.settings.changes import Change, differences
from pipeline.settings.groups import Groups
from pipeline.settings.migrate import migrate
from pipeline.settings.nested import Block, value_at
from pipeline.settings.overrides import Override
from pipeline.stages.command import changes_to_a_run
from pipeline.stages.train import train, try_resuming
from pipeline.sweeps.pruning import Pruner, TrialPrunedError
from pipeline.system.files import read_json, remove, write_json
from pipeline.system.secrets import hidden
from pipeline.tracking.live import tracked_run
from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)

#: In a sweep's folder: a file for each job, and the YAML files that the jobs are composed from.
JOBS = "jobs"
#: The limits that end a run, as the ends of their keys.
_ENDS = (("max_steps",), ("max_ticks",), ("evaluation", "target"))


@dataclass
class PlannedRun:
    """One seed of a job."""

    folder: str  # within the sweep's
    name: str
    command: str  # that repeats it alone
    settings: Block
    #: How often the run had started or been steered when `settings` were planned. After one more
    #: time, the run's own settings are the newer.
    starts: int = 0

    def is_pending(self, sweep: Path) -> bool:
        return _starts(sweep / self.folder) <= self.starts

    def is_finished(self, sweep: Path) -> bool:
        finished = read_summary(sweep / self.folder).get("status") == "FINISHED"
        return finished and not self.is_pending(sweep)

    def present_settings(self, sweep: Path) -> Block:
        if self.is_pending(sweep):
            return migrate(self.settings)
        return saved_config(sweep / self.folder)


@dataclass
class Job:
    """One point of a grid, one trial of a search, or the winner on fresh seeds."""

    key: str  # its folder's name: a number, or `best`
    values: dict[str, Any]  # by the keys that the sweep varies
    runs: list[PlannedRun]
    lessons: dict[str, int | str]  # that its runs start from
    tags: dict[str, str] = field(default_factory=dict)
    parent: dict[str, str] = field(default_factory=dict)  # the uid and the name of the sweep's run
    offline: bool = False  # whether it leaves its journals for the sweep to send
    thresholds: list[tuple[int, float]] = field(default_factory=list)  # the score needed by a step

    @classmethod
    def read(cls, sweep: Path, key: str) -> Self:
        saved = read_json(sweep / JOBS / f"{key}.json")
        return cls(**saved | {"runs": [PlannedRun(**run) for run in saved["runs"]]})

    @classmethod
    def all_in(cls, sweep: Path) -> dict[str, Self]:
        return {path.stem: cls.read(sweep, path.stem) for path in (sweep / JOBS).glob("*.json")}

    def write(self, sweep: Path) -> None:
        write_json(sweep / JOBS / f"{self.key}.json", asdict(self))

    @property
    def label(self) -> str:
        return " ".join(Override(key, str(value)).label for key, value in self.values.items())

    def running_mark(self, sweep: Path) -> Path:
        """A file that is left only if the job's process dies."""
        return sweep / JOBS / f"{self.key}.running"

    def pruned_at(self, sweep: Path) -> int | None:
        return read_summary(sweep / self.key).get("pruned_at")

    def is_done(self, sweep: Path) -> bool:
        return bool(self.pruned_at(sweep)) or all(run.is_finished(sweep) for run in self.runs)

    def score(self, sweep: Path) -> float | None:
        """Its seeds' mean, or its best so far if it was stopped early."""
        if self.pruned_at(sweep):
            return float(read_summary(sweep / self.key)["best_return"])
        summaries = [read_summary(sweep / run.folder) for run in self.runs]
        # Formats 1 and 2 scored nothing but the return.
        scores = [summary.get("score", summary.get("eval_return")) for summary in summaries]
        known = [score for score in scores if score is not None]
        return statistics.fmean(known) if self.is_done(sweep) and known == scores else None

    def amend(self, sweep: Path, groups: Groups, overrides: Sequence[Override], home: Path) -> bool:
        """Plan a resume's changes, without writing them. Returns whether any run is left without.

        That is one that has finished, and is given no more to do.
        """
        left = False
        for run in self.runs:
            stored = run.present_settings(sweep) | {"output_dir": str(home)}
            settings = amend(RunSettings, stored, changes_to_a_run(groups, overrides, stored))
            changes = list(differences(RunSettings.parse(stored).plain(), settings.plain()))
            more_to_do = any(_moves_the_end(change, stored) for change in changes)
            if checkpoints.listed(sweep / run.folder):
                settings.refuse_conflicts(stored)
            if run.is_finished(sweep) and not more_to_do:
                left |= any(not RunSettings.is_incidental(change.key) for change in changes)
            else:
                run.settings, run.starts = settings.plain(), _starts(sweep / run.folder)
        return left


def try_changed_games(sweep: Path, jobs: Iterable[Job]) -> None:
    """Some changes only the game can refuse. It is asked before they are saved, once for each."""
    tried = []
    for run in (run for job in jobs for run in job.runs):
        folder = sweep / run.folder
        if not (run.is_pending(sweep) and checkpoints.listed(folder)):
            continue
        planned, saved = run.present_settings(sweep), saved_config(folder)
        game = (planned["env"], planned["curriculum"])
        if game != (saved["env"], saved["curriculum"]) and game not in tried:
            tried.append(game)
            try_resuming(RunSettings.parse(planned), folder)


def run_job(sweep: Path, key: str) -> None:
    """Train the seeds that have not finished, on whichever machine this is.

    The first seed is stopped if it falls below the job's thresholds. If not, all run to the end.
    """
    job = Job.read(sweep, key)
    mark = job.running_mark(sweep)
    with FileLock(mark.with_suffix(".lock")):  # A cluster may still be running it from before.
        mark.touch()
        try:
            log.info("Job %s (%s)", job.key, job.label)
            _train(job, sweep)
        except TrialPrunedError as stop:
            log.info("%s", stop)
            update_summary(
                sweep / key, status="KILLED", pruned_at=stop.step, best_return=stop.score
            )
        except StoppedError:
            raise KeyboardInterrupt from None  # Hydra would go on to the next job after any other.
        except Exception as error:
            problem = str(error) if isinstance(error, PipelineError) else traceback.format_exc()
            record_failure(job, sweep, problem)
        finally:
            remove(mark)


def record_failure(job: Job, sweep: Path, problem: str) -> None:
    log.error("Job %s (%s) failed: %s", job.key, job.label, problem)
    if read_summary(sweep / job.key).get("status") != "FINISHED":  # Or its resume was refused.
        update_summary(sweep / job.key, status="FAILED", error=hidden(problem))


def _train(job: Job, sweep: Path) -> None:
    for run in job.runs:
        folder = sweep / run.folder
        if job.is_done(sweep) or run.is_finished(sweep):
            continue
        settings = RunSettings.parse(run.present_settings(sweep))
        identity = Identity(run.name, settings.experiment, run.command, job.parent, job.tags)
        callbacks = [Pruner(dict(job.thresholds))] if job.thresholds and run is job.runs[0] else []
        lessons = {} if checkpoints.listed(folder) else job.lessons
        starts = _starts(folder)
        try:
            train(settings, identity, folder, callbacks, lessons=lessons, offline=job.offline)
        except Exception as error:
            has_a_run = checkpoints.listed(folder) or _starts(folder) > starts
            if not (has_a_run or isinstance(error, StoppedError)):
                _record_failed_start(folder, settings, identity, error, job.offline)
            raise
    if len(job.runs) > 1 and not job.pruned_at(sweep):
        summary = {"status": "FINISHED", "eval_return": job.score(sweep)}
        write_json(sweep / job.key / SUMMARY, summary)


def _record_failed_start(
    folder: Path, settings: RunSettings, identity: Identity, error: Exception, offline: bool
) -> None:
    """A single run that cannot start leaves nothing. A job leaves a run, which shows the cause."""
    tracking = settings.tracking.offline_if(offline)
    with (
        contextlib.suppress(Exception),
        tracked_run(folder, identity, settings.plain(), settings.output_dir, tracking) as failed,
    ):
        failed.task(Task.of(settings.plain()))
        raise error


def _moves_the_end(change: Change, stored: Block) -> bool:
    """Whether it raises or lifts one of the limits that end a run."""
    end = next((end for end in _ENDS if change.place[-len(end) :] == end), None)
    if end is None or "kwargs" in change.place:
        return False
    before = value_at(stored, change.place)
    if before is None:  # A learner's own limit takes the place of the run's.
        before = value_at(stored, end)
    return before is None or change.value is None or bool(change.value > before)


def _starts(folder: Path) -> int:
    return len(list(journal.events(folder, "start")))
