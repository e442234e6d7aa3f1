"""The best model on a run's present task. That of an earlier task is set aside, and kept."""

import copy
import logging
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace

from pipeline.runs import checkpoints
from pipeline.runs.checkpoints import Checkpoint
from pipeline.runs.folder import BEST, SET_ASIDE
from pipeline.runs.run import Run
from pipeline.runs.scores import RETURN, Conditions, Score, stored
from pipeline.system.files import patiently, remove

log = logging.getLogger(__name__)
_FEWEST_EPISODES = 8


def reaches(best: Checkpoint, target: float | None, wanted: Conditions, same_task: bool) -> bool:
    """Whether a model has scored `target` in the last lesson, in evaluation or in training.

    Formats 1 and 2 kept only the number, which stands if the run is on the `same_task` as then.
    """
    if target is None or best.get("score") is None:
        return False
    if "scores" not in best:
        return bool(same_task and wanted.metric == RETURN and best["score"] >= target)
    alike = (wanted, wanted.in_training())
    return any(
        score.level == 1
        and score.value >= target
        and replace(score.conditions, opponent=None) in alike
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
        score, known = scores[0], self.scores
        holder, self._earlier = self.saved or self._earlier, {}
        if not holder or holder["steps"] == score.steps:  # Their latest score stands for them.
            self._keep(policies, [*scores, *(each for each in known if each not in scores)])
            return
        again = None if _alike(score, known) else score_again(holder)
        # If it could not be played, the two may share another score, as that of training.
        pairs = [(score, again), *((each, _alike(each, known)) for each in scores)]
        wins = next((_wins(ours, theirs) for ours, theirs in pairs if theirs), None)
        if self.saved and (wins is None or not known):
            self._set_aside(score.steps)
        if wins in (None, True):
            self._keep(policies, scores)
        elif again:
            self._keep(holder, [again, *known])

    def _keep(self, policies: Checkpoint, scores: Sequence[Score]) -> None:
        self.saved = copy.deepcopy(policies) | stored(scores)  # Live weights go on changing.
        checkpoints.write(self._path, self.saved)
        self._run.artifact(self._path)  # Now, in case the run is resumed from MLflow.

    def _set_aside(self, steps: int) -> None:
        path, number = self._path.with_stem(f"{SET_ASIDE}{steps}"), 1
        while path.exists():
            number += 1
            path = self._path.with_stem(f"{SET_ASIDE}{steps}-{number}")
        checkpoints.write(path, self.saved)
        self._run.artifact(path)
        remove(self._path)
        if (exported := self._run.folder / BEST).exists():
            patiently(lambda: shutil.move(exported, exported.with_name(path.stem)))
        self.saved = {}
        log.info("The best model's score no longer compares. That model is kept as %s.", path)


def _alike(score: Score, others: Sequence[Score]) -> Score | None:
    return next((each for each in others if each.conditions == score.conditions), None)


def _wins(ours: Score, theirs: Score) -> bool:
    """A quick stop may have had time for only a few episodes, which may have been lucky."""
    return ours.beats(theirs) and ours.episodes >= min(theirs.episodes, _FEWEST_EPISODES)
