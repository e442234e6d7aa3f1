"""The one way to do work between a run's ticks. Reports, evaluation and checkpoints use it too."""

import difflib
import inspect
import time
from pathlib import Path
from typing import Protocol

from pipeline.data.state import Stateful
from pipeline.errors import PipelineError
from pipeline.runs.run import Run
from pipeline.settings.names import locate
from pipeline.system.interrupts import Interrupts
from pipeline.training.rollout import Rollout
from pipeline.training.settings import RunSettings
from pipeline.training.trainer import Trainer


class Training(Protocol):
    """A run in progress, as its callbacks see it."""

    steps: int  # of all behaviours together
    train_seconds: float
    # These four are for the built-in callbacks, and may change in any release.
    trainer: Trainer
    rollout: Rollout
    run: Run
    interrupts: Interrupts

    @property
    def settings(self) -> RunSettings: ...

    @property
    def folder(self) -> Path: ...

    def due(self, period: int) -> bool:
        """Whether the latest tick took the steps past a multiple of `period`. Never, for 0."""

    def log(
        self,
        values: dict[str, float],
        step: int | None = None,
        behavior: str | None = None,
        own: dict[str, float] | None = None,
    ) -> None:
        """Add points to curves, by default the run's at this step.

        A member of a team has its `own` values in place of the team's.
        """

    def steer(self, *overrides: str) -> None:
        """Make the changes that `stage=steer` would: all of them, or none."""

    def save(self) -> None:
        """Write a checkpoint."""

    def stop(self) -> None:
        """End training after this tick. The run is scored and exported as one that has finished."""


class Callback(Stateful):
    """Override any of these. Attributes that are named in `saved` go into checkpoints."""

    def __init_subclass__(cls) -> None:
        hooks = [name for name in vars(Callback) if name.startswith("on_")]
        for name in vars(cls).keys() - hooks:
            if near := difflib.get_close_matches(name, hooks, 1, 0.85):
                raise PipelineError(f"Nothing calls {cls.__name__}.{name}. Did you mean {near[0]}?")

    def on_start(self, training: Training) -> None:
        """Before the first tick, of a new run or of one that resumes."""

    def on_tick(self, training: Training) -> None:
        """After every tick, so keep it cheap. `training.due` says when a period has passed."""

    def on_metrics(
        self, training: Training, behavior: str | None, values: dict[str, float], step: int
    ) -> None:
        """Points have been logged: a behaviour's, or with None the run's."""

    def on_checkpoint(self, training: Training) -> None:
        """One has just been written."""

    def on_end(self, training: Training, error: BaseException | None) -> None:
        """Training is over, however it ended. The last checkpoint and evaluation follow."""


class Checkpoints(Callback):
    """Saves the run every so many steps, and every so many minutes."""

    def on_start(self, training: Training) -> None:
        self._saved_at = time.perf_counter()

    def on_tick(self, training: Training) -> None:
        settings = training.settings
        overdue = time.perf_counter() - self._saved_at > 60 * settings.checkpoint_minutes
        has_stepped = training.due(1)
        due = training.due(settings.checkpoint_interval) or (overdue and has_stepped)
        if due and not training.trainer.finished:  # The end of a run is saved anyway.
            training.save()

    def on_checkpoint(self, training: Training) -> None:
        self._saved_at = time.perf_counter()


def classes_of(settings: RunSettings) -> list[type[Callback]]:
    """Those that the setting `callbacks` names."""
    classes = []
    for name in settings.callbacks or ():
        try:
            found = locate(name)
        except PipelineError as error:
            raise PipelineError(f"callbacks: {error}") from None
        if not (isinstance(found, type) and issubclass(found, Callback)):
            raise PipelineError(f"callbacks: '{name}' should be a subclass of pipeline.Callback.")
        try:
            inspect.signature(found).bind()
        except TypeError as error:
            raise PipelineError(
                f"callbacks: '{name}' is built with no arguments ({error}). Give them defaults, "
                "or pass an object to train(callbacks=[...])."
            ) from None
        classes.append(found)
    return classes
