"""What a run tells its user as it trains: metrics, the progress line and warnings."""

import logging
from collections.abc import Sequence
from typing import Any, Protocol

from pipeline.errors import choices
from pipeline.state import Stateful
from pipeline.tracking.progress import TrainingStatus
from pipeline.tracking.run import Run
from pipeline.tracking.views import SCORE
from pipeline.training.trainer import Trainer

log = logging.getLogger(__name__)
_SHOWN = {
    "Environment/Return": "reward",
    "Self-play/ELO": "Elo",
    "Cloning/Held-out Loss": "held-out loss",
}


class Listener(Protocol):
    """Another place that a run's results go to."""

    def on_metrics(self, behavior: str | None, values: dict[str, float], step: int) -> None: ...

    def on_checkpoint(self, trainer: Trainer) -> None: ...


class Reporter(Stateful):
    saved = ("train_seconds", "first_behavior")

    def __init__(self, trainer: Trainer, run: Run, listeners: Sequence[Listener]) -> None:
        self.trainer, self.run, self.listeners = trainer, run, listeners
        self.train_seconds = 0.0
        self.first_behavior: str | None = None  # one that reported while it was the only one
        self.shown: dict[str, str] = {}  # the figures on the progress line
        self._reported = self._opened = (0, 0.0)  # steps and seconds
        self._checked_names = False

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._reported = self._opened = (self.trainer.steps, self.train_seconds)
        self._checked_names = self.trainer.finished  # Then the game will not be asked for them.

    def log(
        self,
        behavior: str | None,
        values: dict[str, float],
        step: int,
        own: dict[str, float] | None = None,
    ) -> None:
        """With several behaviours, names begin with the behaviour's. No curve changes its name.

        A run that is one team also has plain names, so that it overlays a run of one behaviour.
        Under the member's name, its `own` figures take the place of its team's.
        """
        trainer, its_values = self.trainer, values | (own or {})
        prefixed = {f"{behavior}/{key}": value for key, value in its_values.items()}
        plain = {key: value for key, value in values.items() if key != SCORE}  # That is the run's.
        if not behavior or len(trainer.team_of) == 1:
            named, self.first_behavior = values, behavior or self.first_behavior
        elif len(trainer.behaviors) == 1:
            one_each = trainer.settings.env and not trainer.settings.env.share_policy
            named = ({} if one_each else prefixed) | (
                plain if behavior == min(trainer.team_of) else {}
            )
        elif behavior == self.first_behavior:
            named = plain | {f"{behavior}/{key}": values[key] for key in values.keys() & {SCORE}}
        else:
            named = prefixed
        if named:
            self.run.metrics(named, step)
        for listener in self.listeners:
            listener.on_metrics(behavior, its_values, step)

    def report_behaviors(self, final: bool) -> None:
        for name, behavior in self.trainer.behaviors.items():
            if report := behavior.report(final):
                values, own, step = report
                for member in behavior.members:
                    self.log(member, values, step, own[member])
                for key, label in _SHOWN.items():
                    if key in values:
                        label = f"{name} {label}" if len(self.trainer.behaviors) > 1 else label
                        self.shown[label] = f"{label} {values[key]:.4g}"

    def report_run(self, step: int) -> None:
        trainer, (steps, seconds) = self.trainer, self._reported
        self._reported = (played := trainer.steps - trainer.inherited_steps, self.train_seconds)
        values = trainer.metrics.report() | trainer.curriculum.metrics()
        values |= {f"Time/{phase} Seconds": spent for phase, spent in trainer.seconds.items()}
        values |= {"Time/Train Seconds": self.train_seconds, "Environment/Ticks": trainer.ticks}
        if played > steps and (elapsed := self.train_seconds - seconds) > 0:
            values["Time/Steps per Second"] = (played - steps) / elapsed
        self.log(None, values, step)
        if not self._checked_names:
            self._checked_names = True
            self._warn_about_absent_behaviors()

    def status(self) -> TrainingStatus:
        trainer, (steps, seconds) = self.trainer, self._opened
        played = trainer.steps - trainer.inherited_steps - steps
        rate = played / max(self.train_seconds - seconds, 1e-9)
        figures = "  ".join(self.shown.values())
        return TrainingStatus(trainer.steps, trainer.budget, rate, figures, trainer.lessons())

    def warn_about_untrained_behaviors(self) -> None:
        for name, behavior in self.trainer.behaviors.items():
            if behavior.learner.finished and not behavior.updated:
                log.warning(
                    "'%s' ended before its first update, so it has learnt nothing. Raise "
                    "max_steps, or lower what an update waits for, such as buffer_size.",
                    name,
                )

    def _warn_about_absent_behaviors(self) -> None:
        """A Unity behaviour may yet appear, so a name that matches none is only a warning."""
        trainer, settings = self.trainer, self.trainer.settings
        found, named = trainer.team_of, trainer.curriculum.named_behaviors()
        if settings.algo and found.keys() - settings.behaviors.keys():
            named |= {f"behaviors.{name}": name for name in settings.behaviors}
        for name in found.keys() - trainer.seen:
            log.warning("'%s' is in the checkpoint but has not appeared. The run waits.", name)
        sensors = {
            s.name
            for b in trainer.behaviors.values()
            for spec in b.members.values()
            for s in spec.sensors
        }
        for name in set(settings.env.critic_sensor_names if settings.env else ()) - sensors:
            log.warning(
                "env.critic_sensors: no sensor '%s' has appeared. %s", name, choices(name, sensors)
            )
        for key, name in named.items():
            if name not in found:
                log.warning(
                    "%s: no behaviour '%s' has appeared. %s", key, name, choices(name, found)
                )
