"""The training loop: a tick, and then each callback."""

import contextlib
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.algos.replay import ReplayBuffer
from pipeline.data.metrics import SCORE
from pipeline.data.state import Stateful
from pipeline.errors import NotFiniteError, PipelineError, StoppedError
from pipeline.runs import checkpoints, replays
from pipeline.runs.checkpoints import Checkpoint
from pipeline.runs.folder import LATEST
from pipeline.runs.run import Run
from pipeline.system.interrupts import Interrupts
from pipeline.training.callbacks import Callback
from pipeline.training.rollout import Rollout
from pipeline.training.settings import RunSettings
from pipeline.training.steering import SteeringRequest, steer

log = logging.getLogger(__name__)


class Runner(Stateful):
    """Ticks a rollout until the run ends. However it ends, what was learnt is saved if sound.

    It is the `Training` that callbacks are given.
    """

    saved = ("train_seconds", "first_behavior")

    def __init__(
        self, rollout: Rollout, run: Run, interrupts: Interrupts, callbacks: Sequence[Callback]
    ) -> None:
        self.rollout, self.trainer, self.run = rollout, rollout.trainer, run
        self.interrupts, self._callbacks = interrupts, callbacks
        self.steps = self._steps_before = self.trainer.steps
        self.train_seconds, self._clock = 0.0, 0.0
        self.first_behavior: str | None = None  # one that reported while it was the only one
        self._stopped = False
        self.has_started = False  # whether every callback has
        self.game_is_ready = False  # False once anything has broken into a tick

    @property
    def settings(self) -> RunSettings:
        return self.trainer.settings

    @property
    def folder(self) -> Path:
        return self.run.folder

    @property
    def finished(self) -> bool:
        return self._stopped or self.trainer.finished

    def restore(self, checkpoint: Checkpoint) -> None:
        """The rollout has been restored already."""
        self.load_state_dict(checkpoint["reporter"])
        for name, callback in self._stateful_callbacks().items():
            if name in checkpoint["callbacks"]:
                callback.load_state_dict(checkpoint["callbacks"][name])
        log.info("Resuming from step %s.", f"{self.steps:,}")
        if self.trainer.finished:
            key = self.settings.budget_key
            log.info("It has finished training. A larger %s makes it go on.", key)

    def train(self, save_first: bool = False) -> None:
        interrupts, first = self.interrupts, self.steps
        running: list[Callback] = []  # those that have started, and have not yet ended
        try:
            for callback in self._callbacks:
                callback.on_start(self)
                running.append(callback)
            self.has_started = True
            for callback in self._stateful_callbacks().values():
                _state_of(callback)  # Better to fail now than at the first checkpoint.
            if save_first:
                self.save()
            self._clock = time.perf_counter()
            while not (self.finished or self.steps > first):
                self._tick()  # With nothing to lose yet, a signal does not wait.
            with interrupts.deferred(lambda: self.rollout.consistent):
                while not self.finished:
                    self.game_is_ready = False
                    self._tick()
                    self.game_is_ready = True
                    interrupts.handle(self.save)
                while running:
                    running.pop(0).on_end(self, None)
                self.save()
        except BaseException as error:
            try:
                while running:
                    running.pop(0).on_end(self, error)
            finally:
                self._save_after(error, first)
                with contextlib.suppress(OSError):
                    self.run.summarise(ended_at=self.trainer.steps)
            raise

    def due(self, period: int) -> bool:
        return period > 0 and self.steps // period > self._steps_before // period

    def log(
        self,
        values: dict[str, float],
        step: int | None = None,
        behavior: str | None = None,
        own: dict[str, float] | None = None,
    ) -> None:
        step, its_values = self.steps if step is None else step, values | (own or {})
        if named := self._named(behavior, values, its_values):
            self.run.metrics(named, step)
        for callback in self._callbacks:
            callback.on_metrics(self, behavior, its_values, step)

    def steer(self, *overrides: str) -> None:
        steer(self.rollout, self.run, SteeringRequest.of(overrides, self.settings))
        self.log(self.trainer.curriculum.metrics())

    def save(self) -> None:
        with self.interrupts.deferred():
            self._save()

    def stop(self) -> None:
        if not self._stopped:
            log.info("Step %s: training was asked to stop.", f"{self.steps:,}")
        self._stopped = True

    def _tick(self) -> None:
        self.rollout.tick()
        self._steps_before, self.steps = self.steps, self.trainer.steps
        before, self._clock = self._clock, time.perf_counter()
        if self.steps:  # Waiting for a game to connect is not training.
            self.train_seconds += self._clock - before
        for callback in self._callbacks:
            callback.on_tick(self)

    def _named(
        self, behavior: str | None, values: dict[str, float], its_values: dict[str, float]
    ) -> dict[str, float]:
        """With several behaviours, names begin with the behaviour's. No curve changes its name.

        A run that is one team also has plain names, so that it overlays a run of one behaviour.
        """
        trainer = self.trainer
        if not behavior or len(trainer.team_of) == 1:
            self.first_behavior = behavior or self.first_behavior
            return values
        prefixed = {f"{behavior}/{key}": value for key, value in its_values.items()}
        plain = {key: value for key, value in values.items() if key != SCORE}  # That is the run's.
        if len(trainer.behaviors) == 1:
            one_each = trainer.settings.env and not trainer.settings.env.share_policy
            named = {} if one_each else prefixed
            return named | plain if behavior == min(trainer.team_of) else named
        if behavior == self.first_behavior:
            return plain | {f"{behavior}/{key}": values[key] for key in values.keys() & {SCORE}}
        return prefixed

    def _stateful_callbacks(self) -> dict[str, Callback]:
        """By the name of each one's class, and its number among those of that class."""
        named: dict[str, Callback] = {}
        for callback in self._callbacks:
            if callback.saved:
                earlier = sum(type(each) is type(callback) for each in named.values())
                named[f"{type(callback).__qualname__} {earlier}"] = callback
        return named

    def _callback_states(self) -> dict[str, Any]:
        states = {}
        for name, callback in self._stateful_callbacks().items():
            try:
                states[name] = _state_of(callback)
            except PipelineError as error:  # That must not cost the run.
                log.warning("%s The checkpoint goes without it.", error)
        return states

    def _save_after(self, error: BaseException, first: int) -> None:
        # In mid-tick, a NaN may be in the weights, and a forced stop may have broken anything.
        sound = self.rollout.consistent or not isinstance(error, NotFiniteError | StoppedError)
        if sound and self.trainer.steps > first:
            with contextlib.suppress(PipelineError, OSError):  # The first fault matters.
                self.save()

    def _save(self) -> None:
        trainer, folder = self.trainer, self.folder
        path = checkpoints.path_at(folder, trainer.steps)
        rest = {
            "reporter": self.state_dict(),
            "callbacks": self._callback_states(),
            "settings": self.settings.plain(),
        }
        checkpoint = self.rollout.checkpoint() | rest
        tables = {name: behavior.learner.table for name, behavior in trainer.behaviors.items()}
        sizes = {
            name: len(table) * table.row_bytes(table.spec)
            for name, table in tables.items()
            if isinstance(table, ReplayBuffer)
        }
        replays.detach(checkpoint, folder, sizes)
        checkpoints.write(path, checkpoint)
        replays.prune(folder, trainer.steps, keep_all=not self.settings.keep_checkpoints)
        checkpoints.prune(folder, trainer.steps, self.settings.keep_checkpoints)
        self.run.artifact(path, LATEST)
        self.run.summarise(
            steps=trainer.steps, ticks=trainer.ticks, train_seconds=self.train_seconds
        )
        for callback in self._callbacks:
            callback.on_checkpoint(self)


def _state_of(callback: Callback) -> dict[str, Any]:
    try:
        checkpoints.check_storable(state := callback.state_dict())
    except (AttributeError, TypeError, NotFiniteError) as error:
        raise PipelineError(
            f"{type(callback).__qualname__}.saved cannot be stored ({error}). Name attributes that "
            "hold numbers, text and arrays, in any nest of lists and dicts."
        ) from None
    return state
