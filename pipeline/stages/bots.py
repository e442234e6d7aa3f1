"""`stage=bots`: a run's policies at several levels of skill."""

import logging
from collections.abc import Mapping
from pathlib import Path

from pipeline.envs.unity.settings import UnitySettings
from pipeline.errors import PipelineError
from pipeline.runs import checkpoints
from pipeline.runs.checkpoints import Checkpoint
from pipeline.runs.sources import checkpoint_files
from pipeline.settings.defaults import conf_file
from pipeline.stages.results import export_all
from pipeline.stages.sources import Sources
from pipeline.stages.trained import evaluation_of
from pipeline.system.files import safe_name, write_json
from pipeline.training.history import read_history
from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)
_NEAR = 0.15


def export_bots(
    settings: RunSettings, folder: Path, levels: Mapping[str, float], episodes: int
) -> None:
    """A level is a share of the way from the worst score, or random play's, to the best."""
    kept = map(checkpoints.read, checkpoint_files(folder, None).values())
    earlier = Sources.of(settings).earlier_policies(settings)
    history = {each["steps"]: each for each in (*earlier, *read_history(folder), *kept)}
    scores = _scores(settings, folder, dict(sorted(history.items())), episodes)
    low, high = min(scores.values(), default=0), max(scores.values(), default=0)
    # A run that began from trained weights has no weak policy.
    if scores and _has_a_game(settings):
        chance = evaluation_of(settings, history[max(history)], folder, episodes, at_random=True)
        low = low if chance.score is None else min(low, chance.score)
    if low == high:
        raise PipelineError(
            f"{folder} has {len(scores)} scored policies, and none is better than another. Train "
            "for longer, or raise episodes."
        )
    reached = {steps: (score - low) / (high - low) for steps, score in scores.items()}
    bots = {}
    for name, level in (levels or conf_file("blocks")["levels"]).items():
        _, steps = min((abs(share - level), steps) for steps, share in reached.items())
        files = export_all(history[steps], folder / "bots", f"-{safe_name(name, 30)}")
        score, share, paths = scores[steps], reached[steps], ", ".join(map(str, files.values()))
        bots[name] = {"asked": level, "level": share, "score": score, "steps": steps}
        log.info(
            "%s", f"{name}: score {score:.4g}, level {share:.2f}, from step {steps:,}: {paths}"
        )
        if abs(share - level) > _NEAR:
            log.warning("No policy in the history is near level %g.", level)
    listed = [{"steps": steps, "score": score} for steps, score in scores.items()]
    write_json(folder / "bots" / "bots.json", {"bots": bots, "history": listed})


def _has_a_game(settings: RunSettings) -> bool:
    return not isinstance(settings.env, UnitySettings) or settings.env.path is not None


def _scores(
    settings: RunSettings, folder: Path, history: dict[int, Checkpoint], episodes: int
) -> dict[int, float]:
    """By step. The Editor would need a press of Play for each, so there training's scores stand."""
    if _has_a_game(settings):
        log.info("Scoring %d policies, over %d episodes each.", len(history), episodes)
        scores = {
            n: evaluation_of(settings, each, folder, episodes).score for n, each in history.items()
        }
    elif any(algo.self_play_settings for algo in settings.algos):
        raise PipelineError(
            "Scores from self-play do not show skill. Give a build, with env.path=PATH."
        )
    else:
        log.info("The run has no build, so scores are from training. env.path=PATH plays afresh.")
        if len({each.get("phase") for each in history.values()}) > 1:
            log.warning("Those scores come from several lessons, so early policies look too good.")
        scores = {steps: each.get("training_score") for steps, each in history.items()}
    return {steps: score for steps, score in scores.items() if score is not None}
