"""What a run leaves: its score, its models and its pictures."""

import itertools
import logging
from collections.abc import Mapping
from pathlib import Path

from pipeline.data.seeds import derived_seed
from pipeline.envs.protocol import Animated, Renderable
from pipeline.envs.teams import Teams
from pipeline.envs.wrappers import find
from pipeline.evaluation import final
from pipeline.evaluation.environments import EvalEnvFactory, if_it_renders
from pipeline.evaluation.evaluator import Evaluator
from pipeline.evaluation.matches import Match, PlayerFactory
from pipeline.evaluation.outcomes import Scores
from pipeline.report import pictures
from pipeline.runs import checkpoints
from pipeline.runs.checkpoints import Checkpoint
from pipeline.runs.exports import export_all, say_how_to_use, stamp_all
from pipeline.runs.folder import BEST, CHECKPOINTS, SET_ASIDE
from pipeline.runs.journal import curves
from pipeline.runs.run import Run
from pipeline.runs.scores import Score, stored
from pipeline.system import shell
from pipeline.training.runner import Runner

log = logging.getLogger(__name__)
_GIF_EPISODES, _GIF_FRAMES = 6, 200
_OF_THE_FINAL_MODEL = ("greedy_differs", "still_twitches")  # findings
_KEPT_WITH_A_MODEL = ("steps", "policies", "endless_groups", "competitive", "task", "build")


class FinalModel:
    """It is exported before it is scored, so that an evaluation cannot cost it.

    It comes from the checkpoint on disk, which is sound whatever has gone wrong since.
    """

    def __init__(self, run: Run) -> None:
        latest = checkpoints.read_latest(run.folder)
        assert latest is not None
        self._run, self._weights = run, run.folder / "model.safetensors"
        self.saved = {key: latest[key] for key in _KEPT_WITH_A_MODEL if key in latest}
        self.scores: list[Score] = []
        checkpoints.write(self._weights, self.saved)
        self._files = export_all(self.saved, run.folder, run.folder)

    def publish(self) -> None:
        """With its scores, if it has any by now."""
        saved = self.saved | stored(self.scores)
        checkpoints.write(self._weights, saved)
        stamp_all(self._files, saved, self._run.folder)
        _log_models(self._run, "model", self._files, self._weights, saved)
        say_how_to_use(saved)
        publish_best(self._run)


def publish_score(runner: Runner, model: FinalModel, result: final.Result) -> None:
    run, steps = runner.run, model.saved["steps"]
    evaluation, model.scores = result
    if runner.settings.is_offline and not evaluation.scores:
        how = shell.command(stage="evaluate", run=run.folder)
        log.info(
            "Score: none, since it played no game. To score it, add your game to this, as in "
            "env=unity env.path=BUILD: %s",
            how,
        )
    else:
        final.say(result, runner.settings.evaluation.metric)
    if evaluation.mean_return is not None:
        run.metrics({"eval_return": evaluation.mean_return}, steps, anew=True)
    if other := final.acted_otherwise(model.scores):
        its = other.conditions
        run.metrics({f"Evaluation/{its.acting.title()} {its.metric}": other.value}, steps)
    findings = [each for each in run.findings if each["kind"] not in _OF_THE_FINAL_MODEL]
    least = (points for key, points in curves(run.folder).items() if key.endswith("Reward Min"))
    worst = min((value for points in least for _, value in points), default=0.0)
    if message := final.gap_between_ways_of_acting(model.scores, worst):
        log.warning("Step %s, greedy_differs. %s", f"{steps:,}", message)
        findings.append({"kind": "greedy_differs", "message": message})
    for message in final.broken_bounds(evaluation, runner.settings):
        log.warning("Step %s, still_twitches. %s", f"{steps:,}", message)
        findings.append({"kind": "still_twitches", "message": message})
    run.summarise(findings=findings)
    explain_long_episodes(run, evaluation.scores)
    run.scored(model.scores, eval_return=evaluation.mean_return, evaluation=evaluation.metrics())


def publish_the_rest(runner: Runner, evaluator: Evaluator) -> None:
    """For a run that has finished."""
    run, trainer, settings = runner.run, runner.trainer, runner.settings
    for behavior in trainer.behaviors.values():
        results = behavior.learner.results()
        run.summarise(**results)
        for name, value in results.items():
            log.info("%s: %.4g", name, value)
    run.summarise(curriculum=trainer.curriculum.metrics(), seconds=trainer.seconds)
    publish_curve(run, settings.name)
    if evaluator.plays and settings.evaluation.gif:
        envs, seed = EvalEnvFactory.of(settings, run.folder), derived_seed(settings.seed, "gif")
        animated, gif = find(runner.rollout.env, Animated), run.folder / "agents.gif"
        may_render = animated is None or animated.frames_per_second > 0
        if may_render and not envs.settings.copies_are_processes:
            players = evaluator.model(seed, settings.evaluation.deterministic)
            if record_gif(envs, players, seed, gif):
                run.artifact(gif)


def publish_curve(run: Run, title: str) -> None:
    curve = run.folder / "curve.png"
    pictures.draw_learning_curve(run.folder, title, curve)
    run.artifact(curve)


def explain_long_episodes(run: Run, scores: Mapping[str, Scores]) -> None:
    """Training cannot tell an episode that has no end from a long one, but an evaluation can."""
    findings = run.findings
    for finding in findings:
        name = finding["message"].partition(": ")[0]
        own = scores.get(name)
        if finding["kind"] == "no_episode_end" and own and own.length and not own.cut_short:
            finding["kind"] = "long_episodes"
            finding["message"] = (
                f"{name}: Episodes take up to {max(own.length):,} decisions, and training went on "
                "for long before one ended. Raise max_steps, or lower env.num_envs."
            )
            log.warning("long_episodes, in place of no_episode_end. %s", finding["message"])
            run.summarise(findings=findings)


def publish_best(run: Run) -> None:
    """And those of earlier tasks, each in a folder of its own name."""
    for weights in sorted((run.folder / CHECKPOINTS).glob(f"{SET_ASIDE}*.safetensors")):
        if not (folder := run.folder / weights.stem).exists():
            for path in export_all(checkpoints.read(weights), run.folder, folder).values():
                run.artifact(path)
    best, weights = checkpoints.read_best(run.folder), checkpoints.best_path(run.folder)
    run.summarise(best_return=best.get("score"))
    if best:
        _log_models(run, BEST, export_all(best, run.folder, run.folder / BEST), weights, best)
        run.artifact(weights)
    if scores := Score.all_in(best):
        log.info("  It is from step %s, and scored %s.", f"{best['steps']:,}", scores[0])


def _log_models(
    run: Run, kind: str, files: dict[str, Path], weights: Path, saved: Checkpoint
) -> None:
    for name, path in files.items():
        run.artifact(path)
        title = kind if len(files) == 1 else f"{kind}-{name}"
        run.model(title, path, weights, saved["steps"], saved.get("score"))
        log.info("%s: %s", "Best model" if kind == BEST else "Model", path)


def record_gif(envs: EvalEnvFactory, players: PlayerFactory, seed: int, path: Path) -> bool:
    """Returns whether the environment renders."""
    frames = []
    with if_it_renders("GIF"), envs.open(seed, 1, render=True) as env:
        if (game := find(env, Renderable)) is None:
            return False
        match = Match(Teams(env), _GIF_EPISODES, players)
        for _ in itertools.islice(match.ticks(), _GIF_FRAMES):
            if (frame := game.render()) is None:
                return False
            frames.append(pictures.small(frame))
        rate = game.frames_per_second if isinstance(game, Animated) else 20
        pictures.save_gif(frames, path, rate)
        return True
    return False
