"""`stage=bots`: a run's policies at several levels of skill."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from pipeline.envs.unity.settings import UnitySettings
from pipeline.errors import PipelineError
from pipeline.evaluation.environments import never
from pipeline.evaluation.players import random_players
from pipeline.evaluation.scoring import conditions_of, score_of, why_no_score
from pipeline.runs.checkpoints import Checkpoint
from pipeline.runs.exports import export_all
from pipeline.runs.scores import Score, stored
from pipeline.runs.tasks import Task
from pipeline.settings.defaults import conf_file
from pipeline.stages.sources import Sources
from pipeline.stages.trained import scorer_of
from pipeline.system.files import safe_name, write_json
from pipeline.training.history import kept_policies
from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)
_NEAR = 0.15


def export_bots(
    settings: RunSettings, folder: Path, levels: Mapping[str, float], episodes: int
) -> None:
    """A level is a share of the way from the worst score, or random play's, to the best."""
    earlier = Sources.of(settings).earlier_policies(settings)
    by_step = {each["steps"]: each for each in (*earlier, *kept_policies(folder))}
    history = dict(sorted(by_step.items()))
    task = Task.of(settings.plain())
    if not history:
        raise PipelineError(f"{folder} has no checkpoint yet. Resume it first.")
    if isinstance(settings.env, UnitySettings) and settings.env.path is None:
        scores, chance = _from_training(settings, task, history), None
    else:
        scores, chance = _played(settings, task, history, folder, episodes)
    values = [score.value for score in scores.values()]
    low, high = min(values, default=0), max(values, default=0)
    if chance:  # A run that began from trained weights has no weak policy.
        low = min(low, chance.value)
    if low >= high:
        raise PipelineError(
            f"{folder} has {len(scores)} scored policies, and none is better than another. Train "
            "for longer, or raise episodes."
        )
    reached = {steps: (score.value - low) / (high - low) for steps, score in scores.items()}
    bots = {}
    for name, level in (levels or conf_file("blocks")["levels"]).items():
        _, steps = min((abs(share - level), steps) for steps, share in reached.items())
        scored = history[steps] | stored([scores[steps]])
        files = export_all(scored, folder, folder / "bots", f"-{safe_name(name, 30)}")
        score, share = scores[steps].value, reached[steps]
        paths = ", ".join(map(str, files.values()))
        bots[name] = {"asked": level, "level": share, "score": score, "steps": steps}
        log.info(
            "%s", f"{name}: score {score:.4g}, level {share:.2f}, from step {steps:,}: {paths}"
        )
        if abs(share - level) > _NEAR:
            log.warning("No policy in the history is near level %g.", level)
    listed = [{"steps": steps, "score": score.value} for steps, score in scores.items()]
    write_json(folder / "bots" / "bots.json", {"task": task.name, "bots": bots, "history": listed})


def _played(
    settings: RunSettings, task: Task, history: dict[int, Checkpoint], folder: Path, episodes: int
) -> tuple[dict[int, Score], Score | None]:
    """By step, and random play's."""
    log.info("Scoring %d policies on %s, over %d episodes each.", len(history), task.name, episodes)
    scorer = scorer_of(settings, task, history[max(history)], folder)
    with scorer.envs.kept_open(scorer.seed, episodes) as envs:
        scorer = replace(scorer, envs=envs)
        scores = {steps: score_of(scorer, episodes, never, each) for steps, each in history.items()}
        at_random = scorer.play(lambda seed, _: random_players(seed + 1), episodes)
    if not any(scores.values()):
        reason = why_no_score(at_random, scorer.conditions.metric)
        raise PipelineError(f"No policy has a score, since {reason}")
    return {steps: score for steps, score in scores.items() if score}, scorer.score(at_random, 0)


def _from_training(
    settings: RunSettings, task: Task, history: dict[int, Checkpoint]
) -> dict[int, Score]:
    """The Editor is not at hand, so the scores that training recorded on its last task stand."""
    if any(algo.self_play_settings for algo in settings.algos) or settings.evaluation.metric:
        what = "evaluation.metric" if settings.evaluation.metric else "skill in self-play"
        raise PipelineError(f"Training kept no scores of {what}. Give a build, with env.path=PATH.")
    log.info("The run has no build, so scores are from training. env.path=PATH plays afresh.")
    latest = history[max(history)].get("task")
    alike = {n: each for n, each in history.items() if each.get("task", latest) == latest}
    if len(alike) < len(history):
        log.info(
            "%d policies were scored on another task, and are left out.", len(history) - len(alike)
        )
    if len({each.get("phase") for each in alike.values()}) > 1:
        log.warning("Those scores come from several lessons, so early policies look too good.")
    conditions = conditions_of(settings, task).in_training()
    return {
        steps: Score(value, None, each.get("training_episodes", 0), steps, task.name, conditions)
        for steps, each in alike.items()
        if (value := each.get("training_score")) is not None
    }
