"""A callback of your own: `callbacks=[my_project.callback.HalveOnPlateau]`."""

import math

from pipeline import Callback, Training


class HalveOnPlateau(Callback):
    """Halves the learning rate after three summaries with no better return."""

    saved = ("best", "waited")  # So that a resume or a fork goes on counting.

    def __init__(self) -> None:
        self.best, self.waited = -math.inf, 0

    def on_metrics(
        self, training: Training, behavior: str | None, values: dict[str, float], step: int
    ) -> None:
        score = values.get("Environment/Return")
        if behavior is None or score is None:
            return
        self.waited = 0 if score > self.best else self.waited + 1
        self.best = max(self.best, score)
        if self.waited == 3:
            self.waited = 0
            rate = training.settings.algo_for(behavior).learning_rate
            training.steer(f"algo.learning_rate={rate / 2}")
