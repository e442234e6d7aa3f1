"""What a finished run leaves: its score, its models and its pictures."""

import itertools
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from pipeline.data.seeds import derived_seed
from pipeline.data.specs import BehaviorSpec
from pipeline.envs.protocol import Animated, Renderable
from pipeline.envs.teams import Teams
from pipeline.envs.wrappers import find
from pipeline.errors import StoppedError
from pipeline.evaluation.environments import EvalEnvFactory
from pipeline.evaluation.evaluator import Evaluator
from pipeline.evaluation.matches import Match, PlayerFactory, Scores
from pipeline.nets.export import columns_of, export
from pipeline.nets.policy import Policy
from pipeline.report import pictures
from pipeline.runs import checkpoints
from pipeline.runs.run import Run
from pipeline.system.files import safe_name
from pipeline.training.runner import Runner

log = logging.getLogger(__name__)
_GIF_EPISODES, _GIF_FRAMES = 6, 200


def publish(runner: Runner, evaluator: Evaluator, close_game: Callable[[], None]) -> None:
    run, trainer, settings = runner.run, runner.trainer, runner.settings
    summary: dict[str, object] = {}
    animated = find(runner.rollout.env, Animated)
    if episodes := settings.evaluation.final_episodes:
        evaluation = evaluator.evaluate(episodes, "final evaluation")
        evaluator.record(evaluation, trainer.steps)
        if evaluation.score is not None:
            run.metrics({"eval_return": evaluation.score}, trainer.steps)
            run.score_models(evaluation.score)
        if settings.env is not None:
            kind = "" if evaluator.envs else " (the latest from training)"
            log.info("Score: %s%s", evaluation, kind)
        explain_long_episodes(run, evaluation.scores)
        summary = {"eval_return": evaluation.score, "evaluation": evaluation.metrics()}
    close_game()
    for behavior in trainer.behaviors.values():
        summary |= (results := behavior.learner.results())
        for name, value in results.items():
            log.info("%s: %.4g", name, value)
    lessons = trainer.curriculum.metrics()
    run.summarise(
        **summary, best_return=evaluator.best, curriculum=lessons, seconds=trainer.seconds
    )
    publish_models(run, final=False)

    pictures.draw_learning_curve(run.folder, settings.name, curve := run.folder / "curve.png")
    run.artifact(curve)
    envs = evaluator.envs
    may_render = animated is None or animated.frames_per_second > 0
    if envs and settings.evaluation.gif and may_render and not envs.settings.copies_are_processes:
        seed, gif = derived_seed(settings.seed, "gif"), run.folder / "agents.gif"
        if record_gif(replace(envs, borrow=None), evaluator.players(seed), seed, gif):
            run.artifact(gif)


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


def publish_models(run: Run, final: bool = True, best: bool = True) -> None:
    """Export from the checkpoints on disk, which are sound whatever has gone wrong since."""
    best_path = checkpoints.best_path(run.folder)
    latest = checkpoints.read_latest(run.folder) if final else None
    if latest is not None:
        weights = run.folder / "model.safetensors"
        checkpoints.write(weights, {key: latest[key] for key in ("steps", "policies")})
        _publish(run, "model", weights, run.folder)
    if best and best_path.exists():
        _publish(run, "best", best_path, run.folder / "best")
        run.artifact(best_path)


def _publish(run: Run, kind: str, weights: Path, folder: Path) -> None:
    checkpoint = checkpoints.read(weights)
    files = export_all(checkpoint, folder)
    for name, path in files.items():
        run.artifact(path)
        title = kind if len(files) == 1 else f"{kind}-{name}"
        run.model(title, path, weights, checkpoint["steps"], checkpoint.get("score"))
        log.info("%s: %s", "Model" if kind == "model" else "Best model", path)
    if kind == "model":
        say_how_to_use(checkpoint)


def export_all(
    checkpoint: checkpoints.Checkpoint, folder: Path, suffix: str = ""
) -> dict[str, Path]:
    files = {name: folder / f"{safe_name(name)}{suffix}.onnx" for name in checkpoint["policies"]}
    for name, path in files.items():
        saved = checkpoint["policies"][name]
        export(Policy.from_checkpoint(saved), path, saved.get("examples"))
    return files


def say_how_to_use(checkpoint: checkpoints.Checkpoint) -> None:
    """What a game must know of these models, where that is not plain."""
    for name, saved in checkpoint["policies"].items():
        spec = BehaviorSpec.from_plain(saved["spec"])
        if any(column.startswith("action.") for column in spec.actions.names):
            for output, columns in columns_of(spec.actions).items():
                log.info("%s: the columns of %s are %s.", name, output, ", ".join(columns))
        if spec.wrappers:
            log.warning(
                "%s was trained behind wrappers that are not in its model. Wherever it plays, add "
                "them in this order: %s.",
                *(name, ", ".join(spec.wrappers)),
            )


def record_gif(envs: EvalEnvFactory, players: PlayerFactory, seed: int, path: Path) -> bool:
    """Returns whether the environment renders."""
    frames = []
    try:
        with envs.open(seed, 1, render=True) as env:
            if (game := find(env, Renderable)) is None:
                return False
            match = Match(Teams(env), _GIF_EPISODES, players)
            for _ in itertools.islice(match.ticks(), _GIF_FRAMES):
                if (frame := game.render()) is None:
                    return False
                frames.append(pictures.small(frame))
            rate = game.frames_per_second if isinstance(game, Animated) else 20
            pictures.save_gif(frames, path, rate)
    except StoppedError:
        raise
    except Exception as error:  # Rendering has needs of its own, and the run is complete without.
        log.warning("No GIF, since the environment cannot render here: %s", error)
        return False
    return True
