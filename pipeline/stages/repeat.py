"""`repeat=RUN`: a new run that does what an earlier one did, at the same steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError
from pipeline.runs import journal
from pipeline.runs.folder import read_summary, saved_config
from pipeline.runs.run import Identity
from pipeline.settings.amend import amend
from pipeline.settings.changes import Change, differences
from pipeline.settings.migrate import migrate
from pipeline.stages.train import train
from pipeline.system import shell
from pipeline.training.callbacks import Callback, Training
from pipeline.training.settings import RunSettings
from pipeline.training.steering import Lessons, SteeringRequest, steer


@dataclass(frozen=True)
class _Stretch:
    """From a start, a resume or a steering until the next."""

    step: int
    settings: RunSettings
    lessons: Lessons


def repeat(
    source: Path, changes: Sequence[Change], identity: Identity, callbacks: Sequence[Callback]
) -> dict[str, Any]:
    """`changes` hold throughout. Returns the new run's summary."""
    stretches, summary = _stretches(source, changes), read_summary(source)
    end = None if summary.get("status") == "FINISHED" else summary.get("steps")
    folder = None
    while stretches:
        first = stretches.pop(0)
        replay = _Replay(stretches, end)
        summary = train(first.settings, identity, folder, [*callbacks, replay], None, first.lessons)
        folder = Path(summary["folder"])
    return summary


class _Replay(Callback):
    """Steers where it can. Any other change ends this stretch, and is made by a resume."""

    def __init__(self, stretches: list[_Stretch], end: int | None) -> None:
        self._stretches, self._end = stretches, end

    def on_tick(self, training: Training) -> None:
        while self._stretches and training.steps >= (coming := self._stretches[0]).step:
            changes = list(differences(training.settings.plain(), coming.settings.plain()))
            if not all(coming.settings.can_steer(change.place) for change in changes):
                training.stop()
                return
            record = shell.command("stage=steer", program="a repeat:")
            steer(training.rollout, training.run, SteeringRequest(changes, coming.lessons, record))
            training.log(training.trainer.curriculum.metrics())
            self._stretches.pop(0)
        if self._end and training.steps >= self._end:
            training.stop()


def _stretches(source: Path, changes: Sequence[Change]) -> list[_Stretch]:
    starts = list(journal.events(source, "start"))
    if not starts or (len(starts) == 1 and not starts[0]["resumes"]):  # It may have been fetched.
        starts = [{"config": saved_config(source)} | (starts[0] if starts else {})]
    stretches: list[_Stretch] = []
    for start in starts:
        if "config" not in start:
            raise _unknown(source)
        settings = amend(RunSettings, migrate(start["config"]), changes)
        lessons = start.get("lessons", {})
        if stretches and settings == stretches[-1].settings and not lessons:
            continue
        if stretches and "step" not in start:
            raise _unknown(source)
        if not start.get("step"):  # It had no checkpoint, and began again.
            stretches.clear()
        stretches.append(_Stretch(start.get("step", 0), settings, lessons))
    return stretches


def _unknown(source: Path) -> PipelineError:
    return PipelineError(
        f"{source} was changed as it went, and this folder does not say at which steps. Repeat it "
        "from the folder that it was trained in, or by the commands in its description."
    )
