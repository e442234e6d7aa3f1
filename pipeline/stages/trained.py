"""Stages that use a trained run: export and record, and what the others share."""

import contextlib
import logging
from pathlib import Path

from pipeline.data.arrays import Array
from pipeline.data.episodes import StepInfo
from pipeline.data.specs import BehaviorSpec
from pipeline.data.step import Actions, Step
from pipeline.demos.writing import DemoWriter
from pipeline.envs.teams import Teams
from pipeline.evaluation.environments import EvalEnvFactory
from pipeline.evaluation.matches import Match, PlayerFactory
from pipeline.evaluation.scoring import Scorer
from pipeline.nets.policy import check_steering
from pipeline.runs.checkpoints import Checkpoint
from pipeline.runs.exports import export_all, say_how_to_use
from pipeline.runs.tasks import Task
from pipeline.system.files import safe_name
from pipeline.training import machine
from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)


def eval_envs_of(settings: RunSettings, folder: Path | None = None) -> EvalEnvFactory:
    """For a stage that plays and does not train, so that nothing else has set up the machine."""
    machine.configure(settings)
    return EvalEnvFactory.of(settings, folder)


def scorer_of(settings: RunSettings, task: Task, model: Checkpoint, folder: Path) -> Scorer:
    """One that scores a `model` as its run did at its end."""
    # A file of an earlier format, or another trainer's, does not say.
    competitive = model.get("competitive", any(algo.self_play_settings for algo in settings.algos))
    envs = eval_envs_of(settings, folder)
    if model.get("endless_groups"):
        envs = envs.with_endless_groups()
    return Scorer.of(settings, envs, task, competitive)


def export_run(checkpoint: Checkpoint, folder: Path, steady: bool = False) -> None:
    suffix, policies = f"-{checkpoint['steps']}", checkpoint["policies"]
    if steady and not all(saved.get("steady") for saved in policies.values()):
        check_steering(BehaviorSpec.from_plain(saved["spec"]) for saved in policies.values())
        # It is another player, so the scores are not its own.
        policies = {name: saved | {"steady": True} for name, saved in policies.items()}
        checkpoint, suffix = checkpoint | {"policies": policies, "scores": []}, f"{suffix}-steady"
    for path in export_all(checkpoint, folder, folder / "exports", suffix).values():
        log.info("Model: %s", path)
    say_how_to_use(checkpoint)


def record(
    envs: EvalEnvFactory, players: PlayerFactory, seed: int, episodes: int, folder: Path
) -> list[Path]:
    """Write one `.demo` file for each behaviour. An earlier recording is never overwritten."""
    writers: dict[str, DemoWriter] = {}
    with contextlib.ExitStack() as stack:
        env = stack.enter_context(envs.open(seed, episodes))

        def watch(name: str, step: Step, info: StepInfo, actions: Actions, scored: Array) -> None:
            if name not in writers:
                path = _unused(folder, safe_name(name))
                writer = DemoWriter(path, name, env.specs[name].for_policy)
                writers[name] = stack.enter_context(writer)
            writers[name].add(step, info.age, actions, scored)

        match = Match(Teams(env), episodes, players, None, envs.settings.endless_groups, watch)
        scores = match.play(envs.max_ticks).scores
    for name, writer in writers.items():
        returns = scores[name].score if name in scores else []
        mean = sum(returns) / max(len(returns), 1)
        log.info("%s: %d episodes, mean return %.4g", writer.path, len(returns), mean)
    return [writer.path for writer in writers.values()]


def _unused(folder: Path, stem: str) -> Path:
    path, number = folder / f"{stem}.demo", 0
    while path.exists():
        number += 1
        path = folder / f"{stem}_{number}.demo"
    return path
