"""The best model on a run's present task. That of an earlier task is set aside, and kept."""

import copy
import itertools
import logging
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace

from pipeline.runs import checkpoints
from pipeline.runs.checkpoints import Checkpoint
from pipeline.runs.folder import BEST, SET_ASIDE
from pipeline.runs.run import Run
from pipeline.runs.scores import Conditions, Score, stored
from pipeline.system.files import patiently, remove

log = logging.getLogger(__name__)


def reaches(best: Checkpoint, target: float | None, wanted: Conditions) -> bool:
    """Whether a model has scored `target` in the last lesson, with whichever source or opponent."""
    if target is None or best.get("score") is None:
        return False
    if "scores" not in best:  # Formats 1 and 2 kept only the number.
        return bool(best["score"] >= target)
    return any(
        score.level == 1
        and score.value >= target
        and replace(score.conditions, source=wanted.source, opponent=wanted.opponent) == wanted
        for score in Score.all_in(best)
    )


class BestModel:
    """`checkpoints/best.safetensors`, with each score that those weights have had on the task."""

    def __init__(self, run: Run) -> None:
        self._run, self._path = run, checkpoints.best_path(run.folder)
        self.saved = checkpoints.read_best(run.folder)
        self._earlier: Checkpoint = {}  # that was set aside, and has not been scored again

    @property
    def scores(self) -> list[Score]:
        return Score.all_in(self.saved)

    def follow(self, task: str, steps: int) -> None:
        """Call it when the task may have changed."""
        if self.scores and self.scores[0].conditions.task != task:
            self._earlier = self.saved
            self._set_aside(steps)

    def challenge(
        self,
        policies: Checkpoint,
        scores: Sequence[Score],
        score_again: Callable[[Checkpoint], Score | None],
    ) -> None:
        """Keep `policies` if their first score is the best.

        `score_again` gives other weights' score under the same conditions, if it can be had.
        """
        score = scores[0]
        holder, self._earlier = self.saved or self._earlier, {}
        alike = (each for each in Score.all_in(holder) if each.conditions == score.conditions)
        rival = next(alike, None)
        if holder and rival is None:
            same_weights = holder["steps"] == score.steps
            rival = score if same_weights else score_again(holder)
            known = self.scores
            if self.saved and not same_weights and not (rival and known):
                self._set_aside(score.steps)
            if rival and not score.beats(rival):
                self._keep(holder, [rival, *known])
        if rival is None or score.beats(rival):
            self._keep(policies, scores)

    def _keep(self, policies: Checkpoint, scores: Sequence[Score]) -> None:
        self.saved = copy.deepcopy(policies) | stored(scores)  # Live weights go on changing.
        checkpoints.write(self._path, self.saved)
        self._run.artifact(self._path)  # Now, in case the run is resumed from MLflow.

    def _set_aside(self, steps: int) -> None:
        names = (f"{SET_ASIDE}{steps}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
        paths = (self._path.with_stem(name) for name in names)
        path = next(path for path in paths if not path.exists())
        checkpoints.write(path, self.saved)
        self._run.artifact(path)
        remove(self._path)
        if (exported := self._run.folder / BEST).exists():
            patiently(lambda: shutil.move(exported, exported.with_name(path.stem)))
        self.saved = {}
        log.info("The best model's score no longer compares. That model is kept as %s.", path)
