"""What a finished run leaves: its score, its models and its pictures."""

import itertools
import logging
from pathlib import Path

from pipeline.data.seeds import derived_seed
from pipeline.envs.protocol import Animated, Renderable
from pipeline.errors import StoppedError
from pipeline.evaluation.environments import EvalEnvFactory
from pipeline.evaluation.evaluator import Evaluator
from pipeline.evaluation.matches import Match, PlayerFactory
from pipeline.nets.export import export
from pipeline.nets.policy import Policy
from pipeline.report import pictures
from pipeline.runs import checkpoints
from pipeline.runs.run import Run
from pipeline.system.files import safe_name
from pipeline.training.runner import Runner

log = logging.getLogger(__name__)
_GIF_EPISODES, _GIF_FRAMES = 6, 200


def publish(runner: Runner, evaluator: Evaluator) -> None:
    run, trainer, settings = runner.run, runner.trainer, runner.settings
    summary: dict[str, object] = {}
    if episodes := settings.evaluation.final_episodes:
        evaluation = evaluator.evaluate(episodes, "final evaluation")
        evaluator.record(evaluation, trainer.steps)
        if evaluation.score is not None:
            run.metrics({"eval_return": evaluation.score}, trainer.steps)
            run.score_models(evaluation.score)
        if settings.env is not None:
            kind = "" if evaluator.envs else " (the latest from training)"
            log.info("Score: %s%s", evaluation, kind)
        summary = {"eval_return": evaluation.score, "evaluation": evaluation.metrics()}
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
    if envs and settings.evaluation.gif and not envs.settings.copies_are_processes:
        seed, gif = derived_seed(settings.seed, "gif"), run.folder / "agents.gif"
        if record_gif(envs, evaluator.players(seed), seed, gif):
            run.artifact(gif)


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


def export_all(
    checkpoint: checkpoints.Checkpoint, folder: Path, suffix: str = ""
) -> dict[str, Path]:
    files = {name: folder / f"{safe_name(name)}{suffix}.onnx" for name in checkpoint["policies"]}
    for name, path in files.items():
        export(Policy.from_checkpoint(checkpoint["policies"][name]), path)
    return files


def record_gif(envs: EvalEnvFactory, players: PlayerFactory, seed: int, path: Path) -> bool:
    """Returns whether the environment renders."""
    frames = []
    try:
        with envs.open(seed, 1, render=True) as env:
            if not isinstance(env, Renderable):
                return False
            for _ in itertools.islice(Match(env, _GIF_EPISODES, players).ticks(), _GIF_FRAMES):
                if (frame := env.render()) is None:
                    return False
                frames.append(pictures.small(frame))
            rate = env.frames_per_second if isinstance(env, Animated) else 20
            pictures.save_gif(frames, path, rate)
    except StoppedError:
        raise
    except Exception as error:  # Rendering has needs of its own, and the run is complete without.
        log.warning("No GIF, since the environment cannot render here: %s", error)
        return False
    return True
