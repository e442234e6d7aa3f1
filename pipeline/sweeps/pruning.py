"""Stopping a search's hopeless trials early, by the rule of Optuna's `PercentilePruner`.

The search works out a threshold for each evaluation from the trials that have finished. A trial
is given those thresholds when it starts, so its fate does not depend on what runs beside it.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from pipeline.errors import StoppedError
from pipeline.runs.folder import saved_config
from pipeline.runs.journal import curves, safe_key
from pipeline.settings.base import Count, Settings, Share
from pipeline.tracking.history import PRUNING
from pipeline.training.callbacks import Callback, Training
from pipeline.training.settings import EvaluationSettings

Curve = Sequence[tuple[int, float]]


class PrunerSettings(Settings):
    """The block `hydra.sweeper.pruner`."""

    percentile: Annotated[float, Field(gt=0, lt=100)]
    n_startup_trials: Count
    warmup: Share

    def thresholds(self, finished: Sequence[Curve]) -> dict[int, float]:
        """The score that a trial must have reached by each step, given finished runs' curves."""
        scores = defaultdict(list)
        for curve in finished:
            for step, score in curve[:-1]:  # By the last evaluation there is no time to save.
                if step >= self.warmup * curve[-1][0]:
                    scores[step].append(score)
        return {
            step: float(np.percentile(values, self.percentile))
            for step, values in scores.items()
            if len(values) >= self.n_startup_trials
        }


class TrialPrunedError(StoppedError):
    """Ends a trial as Ctrl-C would, so it is saved and can still be resumed by itself."""

    def __init__(self, step: int, score: float, threshold: float) -> None:
        super().__init__(
            f"{PRUNING} at step {step:,}: its best score was {score:.4g}, "
            f"where {threshold:.4g} was needed to go on."
        )
        self.step, self.score = step, score


class Pruner(Callback):
    """Stops the run if its best score is below the threshold for a step."""

    def __init__(self, thresholds: dict[int, float]) -> None:
        self._thresholds = thresholds

    def on_end(self, training: Training, error: BaseException | None) -> None:
        self._thresholds = {}

    def on_metrics(
        self, training: Training, behavior: str | None, values: dict[str, float], step: int
    ) -> None:
        if training.settings.evaluation.curve not in values or step not in self._thresholds:
            return
        # The journal has the mean over behaviours, and the evaluations from before a resume.
        scores = dict(evaluations(training.folder))
        if step in scores and (best := max(scores.values())) < self._thresholds[step]:
            raise TrialPrunedError(step, best, self._thresholds[step])


def evaluations(folder: Path) -> Curve:
    """The run's scores, which are of `evaluation.metric` if it has one."""
    evaluation = EvaluationSettings.parse(saved_config(folder)["evaluation"])
    return curves(folder).get(safe_key(evaluation.curve), [])
