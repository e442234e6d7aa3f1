"""What a run tells its user as it trains: its curves, and warnings about its behaviours."""

import logging

from pipeline.errors import choices
from pipeline.training.callbacks import Callback, Training
from pipeline.training.trainer import Trainer

log = logging.getLogger(__name__)


class Reporter(Callback):
    def on_start(self, training: Training) -> None:
        trainer = training.trainer
        self._is_new = not training.steps
        self._phase = trainer.curriculum.phase if trainer.ticks else None  # that was last logged
        self._reported = (training.steps - trainer.inherited_steps, training.train_seconds)
        self._checked_names = trainer.finished  # Then the game will not be asked for them.

    def on_tick(self, training: Training) -> None:
        curriculum, period = training.trainer.curriculum, training.settings.summary_freq
        if curriculum.phase != self._phase:
            self._phase = curriculum.phase
            training.log(curriculum.metrics())
        if training.due(1):
            self._report_behaviors(training, final=False)
        if training.due(period):
            self._report_run(training, training.steps - training.steps % period)

    def on_end(self, training: Training, error: BaseException | None) -> None:
        if error:
            return
        self._report_behaviors(training, final=True)
        self._report_run(training, training.steps)
        for name, behavior in training.trainer.behaviors.items():
            if self._is_new and behavior.learner.finished and not behavior.updated:
                log.warning(
                    "'%s' ended before its first update, so it has learnt nothing. Raise "
                    "max_steps, or lower what an update waits for, such as buffer_size.",
                    name,
                )

    def _report_behaviors(self, training: Training, final: bool) -> None:
        for behavior in training.trainer.behaviors.values():
            if report := behavior.report(final):
                values, own, step = report
                for member in behavior.members:
                    training.log(values, step, member, own[member])

    def _report_run(self, training: Training, step: int) -> None:
        trainer, (steps, seconds) = training.trainer, self._reported
        played = training.steps - trainer.inherited_steps
        self._reported = (played, training.train_seconds)
        values = trainer.metrics.report() | trainer.curriculum.metrics()
        values |= {f"Time/{phase} Seconds": spent for phase, spent in trainer.seconds.items()}
        values |= {"Time/Train Seconds": training.train_seconds, "Environment/Ticks": trainer.ticks}
        if played > steps and (elapsed := training.train_seconds - seconds) > 0:
            values["Time/Steps per Second"] = (played - steps) / elapsed
        training.log(values, step)
        if not self._checked_names:
            self._checked_names = True
            _warn_about_absent_behaviors(trainer)


def _warn_about_absent_behaviors(trainer: Trainer) -> None:
    """A Unity behaviour may yet appear, so a name that matches none is only a warning."""
    settings = trainer.settings
    found, named = trainer.team_of, trainer.curriculum.named_behaviors()
    if settings.algo and found.keys() - settings.behaviors.keys():
        named |= {f"behaviors.{name}": name for name in settings.behaviors}
    for name in found.keys() - trainer.seen:
        log.warning("'%s' is in the checkpoint but has not appeared. The run waits.", name)
    specs = [spec for each in trainer.behaviors.values() for spec in each.members.values()]
    sensors = {sensor.name for spec in specs for sensor in spec.sensors}
    if settings.env:
        for name in set(settings.env.critic_sensor_names) - sensors:
            hint = choices(name, sensors)
            log.warning("env.critic_sensors: no sensor '%s' has appeared. %s", name, hint)
    for name in settings.init_changes.keys() - sensors:
        log.warning("init_changes: no sensor '%s' has appeared. %s", name, choices(name, sensors))
    for key, name in named.items():
        if name not in found:
            log.warning("%s: no behaviour '%s' has appeared. %s", key, name, choices(name, found))
