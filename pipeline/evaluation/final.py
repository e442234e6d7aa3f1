"""The score of the weights that a run ends with, however it ends."""

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import replace

from pipeline.errors import PipelineError, StoppedError
from pipeline.evaluation.environments import Stop, after
from pipeline.evaluation.evaluator import Evaluator
from pipeline.evaluation.outcomes import Evaluation
from pipeline.evaluation.scoring import FINAL, Scorer, score_of, why_no_score
from pipeline.runs.checkpoints import Checkpoint
from pipeline.runs.scores import RETURN, Score
from pipeline.training.callbacks import Training
from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)
#: A game that training does not pause for may be slow. This share of the run's time is spent on it.
_SHARE_OF_THE_RUN = 0.05
#: Of the time that there is, the share for the final weights. Two other scores share the rest.
_FIRST = 0.6
#: Sampled and greedy play differ by much once they are this share of the scores' range apart.
_LARGE_GAP = 0.25

Result = tuple[Evaluation, list[Score]]


def play_final(training: Training, evaluator: Evaluator, stopped: bool) -> Result:
    """Play the frozen weights. If there is not the time, training's episodes stand in."""
    settings = training.settings
    seconds = settings.evaluation.stop_seconds
    if not stopped and evaluator.plays:
        seconds = math.inf
    elif not stopped and seconds:
        seconds = max(seconds, _SHARE_OF_THE_RUN * training.train_seconds)
    has_a_game = settings.env is not None and (evaluator.plays or not settings.is_offline)
    if not (seconds and has_a_game):
        return known_score(training, evaluator)
    if seconds < math.inf:
        log.info("The model is saved. Scoring it takes at most %.0f s; Ctrl-C skips that.", seconds)
    training.rollout.wait()
    scorer = evaluator.scorer(FINAL)
    try:
        with scorer.envs.kept_open(scorer.seed, settings.evaluation.final_episodes) as envs:
            result = _play(training, evaluator, replace(scorer, envs=envs), seconds)
    except PipelineError as error:
        if seconds == math.inf or isinstance(error, StoppedError):
            raise
        log.warning("The model could not be played. %s", error)
        return known_score(training, evaluator)
    if result is None:
        log.info("No episode ended in that time (evaluation.stop_seconds).")
    return result or known_score(training, evaluator)


def known_score(training: Training, evaluator: Evaluator) -> Result:
    """With no more play: an evaluation of these very weights, or else training's episodes."""
    if evaluator.latest and evaluator.latest[1].steps == training.trainer.steps:
        evaluation, score = evaluator.latest
        if score.conditions.source == "evaluation":
            return evaluation, [score]
    evaluation, recent = evaluator.from_training(training.settings.evaluation.final_episodes)
    scores = [recent] if recent else []
    if not evaluator.plays:  # Or its curve would mix two kinds of score.
        is_alike = all(each.conditions.source == "training" for each in evaluator.best.scores)
        evaluator.record(evaluation, scores, training.trainer.steps, may_be_best=is_alike)
    return evaluation, scores


def _play(
    training: Training, evaluator: Evaluator, scorer: Scorer, seconds: float
) -> Result | None:
    settings, steps, began = training.settings.evaluation, training.trainer.steps, time.monotonic()
    evaluation = scorer.play(evaluator.model, settings.final_episodes, after(_FIRST * seconds))
    if not evaluation.scores and seconds < math.inf:
        return None
    score = scorer.score(evaluation, steps)
    if score is None:
        evaluator.record(evaluation, [], steps)
        return evaluation, []

    def share_of_the_rest(share: float) -> Stop:
        return after(share * (seconds - (time.monotonic() - began)))

    scores, few = [score], min(settings.episodes, score.episodes)
    if not all(policy.greedy for policy in training.trainer.live_policies.values()):
        # Greedy play can get stuck for good, so it is not waited for as long.
        patience = min(scorer.envs.max_ticks, max(10 * evaluation.ticks, 1000))
        other = replace(scorer, envs=replace(scorer.envs, max_ticks=patience)).acting_otherwise()
        played = other.play(evaluator.model, few, share_of_the_rest(0.5))
        if other_score := other.score(played, steps):
            scores.append(other_score)
    if not evaluator.plays:  # The best model is compared by this where it cannot be played.
        _, training_score = evaluator.from_training(settings.episodes)
        if training_score:
            scores.append(training_score)

    def score_again(saved: Checkpoint) -> Score | None:
        episodes = score.episodes if seconds == math.inf else few
        return score_of(scorer, episodes, share_of_the_rest(1), saved)

    evaluator.record(evaluation, scores, steps, score_again)
    return evaluation, scores


def say(result: Result, metric: str | None) -> None:
    evaluation, scores = result
    if not scores:
        log.info("Score: none, since %s", why_no_score(evaluation, metric or RETURN))
        return
    lines = [f"Score: {scores[0]}.", *evaluation.details()]
    if other := acted_otherwise(scores):
        acting = other.conditions.acting
        lines.insert(1, f"  With {acting} actions: {other.interval} over {other.episodes} episodes")
    log.info("%s", "\n".join(lines))


def acted_otherwise(scores: list[Score]) -> Score | None:
    played = [each for each in scores if each.conditions.source == "evaluation"]
    return next((s for s in played if s.conditions.acting != played[0].conditions.acting), None)


def gap_between_ways_of_acting(scores: list[Score], worst_return: float) -> str | None:
    """The message of a finding, if the intervals are apart and the gap is large.

    `worst_return` is that of any episode of training. It gives a scale where scores are near 0.
    """
    if not (other := acted_otherwise(scores)) or other.margin is None or scores[0].margin is None:
        return None
    worse, better = sorted([scores[0], other], key=lambda score: score.value)
    lowest = worst_return if other.conditions.metric == RETURN else 0
    size = max(abs(worse.value), abs(better.value), better.value - lowest)
    if better.value - worse.value <= max(other.margin + scores[0].margin, _LARGE_GAP * size):
        return None
    remedy = (
        "Turn on Deterministic Inference in Unity, or use the model's deterministic outputs."
        if better.conditions.acting == "greedy"
        else "Leave Deterministic Inference off in Unity, and give load_policy deterministic=False."
    )
    return (
        f"The model scores {better.value:.4g} with {better.conditions.acting} actions, and "
        f"{worse.value:.4g} with {worse.conditions.acting} ones. {remedy}"
    )


def broken_bounds(evaluation: Evaluation, settings: RunSettings) -> Iterator[str]:
    """The message of a finding, for each model that moves a tenth more than `max_action_change`."""
    for name, metrics in evaluation.metrics().items():
        algo = settings.behaviors.get(name, settings.algo)
        bound = algo and algo.bound_on_action_change
        change = metrics.get("Evaluation/Action Change", 0)
        if bound and change > 1.1 * bound:
            yield (
                f"{name}: The model's continuous actions move by {change:.3f} a decision, which is "
                f"above max_action_change ({bound:g}). Train for longer, or raise the bound."
            )
