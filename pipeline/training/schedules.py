"""Keeping a run's scheduled numbers up to date."""

from pipeline.settings.schedules import CHANGES
from pipeline.training.callbacks import Callback, Training


class Schedules(Callback):
    def on_start(self, training: Training) -> None:
        self._followed: tuple[int, int] | None = None
        self.on_tick(training)

    def on_tick(self, training: Training) -> None:
        trainer, settings = training.trainer, training.settings
        if not settings.schedules:
            return
        progress = trainer.progress(None)
        if (now := (int(progress * CHANGES), len(trainer.behaviors))) != self._followed:
            self._followed, before = now, trainer.curriculum.settings
            trainer.follow_schedules()
            if trainer.curriculum.settings != before:
                training.rollout.go_to({})
        if training.due(settings.summary_freq):
            values = settings.scheduled_values(progress).items()
            step = training.steps - training.steps % settings.summary_freq
            training.log({f"Schedule/{each.key}": value for each, value in values}, step)
