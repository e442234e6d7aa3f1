"""Stages that use a trained run: evaluate, export and record."""

import contextlib
import logging
from pathlib import Path

from pipeline.data.arrays import Array
from pipeline.data.seeds import derived_seed
from pipeline.data.step import Actions, Step
from pipeline.demos.writing import DemoWriter
from pipeline.envs.teams import Teams
from pipeline.evaluation import evaluator
from pipeline.evaluation.environments import EvalEnvFactory
from pipeline.evaluation.evaluation import Evaluation, evaluate, player_factory, random_players
from pipeline.evaluation.matches import Match, PlayerFactory
from pipeline.nets.policy import Policy
from pipeline.runs.checkpoints import Checkpoint
from pipeline.stages.results import export_all, say_how_to_use
from pipeline.system.files import safe_name, write_json
from pipeline.training import machine
from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)


def eval_envs_of(settings: RunSettings, folder: Path | None = None) -> EvalEnvFactory:
    """For a stage that plays and does not train, so that nothing else has set up the machine."""
    machine.configure(settings)
    return evaluator.eval_envs_of(settings, folder)


def players_in(checkpoint: Checkpoint, seed: int, deterministic: bool) -> PlayerFactory:
    policies = {name: Policy.from_checkpoint(p) for name, p in checkpoint["policies"].items()}
    return player_factory(policies, seed, deterministic)


def evaluation_of(
    settings: RunSettings,
    checkpoint: Checkpoint,
    folder: Path,
    episodes: int,
    at_random: bool = False,
) -> Evaluation:
    seed = derived_seed(settings.seed, "final evaluation")
    ours = players_in(checkpoint, seed, settings.evaluation.deterministic)
    ours = random_players(seed + 1) if at_random else ours
    competitive = any(settings.algo_for(b).self_play_settings for b in checkpoint["policies"])
    envs = eval_envs_of(settings, folder)
    if checkpoint.get("endless_groups"):
        envs = envs.with_endless_groups()
    return evaluate(envs, ours, seed, episodes, competitive)


def evaluate_run(
    settings: RunSettings, checkpoint: Checkpoint, folder: Path, episodes: int
) -> float | None:
    evaluation = evaluation_of(settings, checkpoint, folder, episodes)
    log.info("Score at step %s: %s", f"{checkpoint['steps']:,}", evaluation)
    result = {"steps": checkpoint["steps"], "eval_return": evaluation.score}
    write_json(folder / "evaluation.json", result | {"evaluation": evaluation.metrics()})
    return evaluation.score


def export_run(checkpoint: Checkpoint, folder: Path) -> None:
    for path in export_all(checkpoint, folder / "exports", f"-{checkpoint['steps']}").values():
        log.info("Model: %s", path)
    say_how_to_use(checkpoint)


def record(
    envs: EvalEnvFactory, players: PlayerFactory, seed: int, episodes: int, folder: Path
) -> list[Path]:
    """Write one `.demo` file for each behaviour. An earlier recording is never overwritten."""
    writers: dict[str, DemoWriter] = {}
    with contextlib.ExitStack() as stack:
        env = stack.enter_context(envs.open(seed, episodes))

        def watch(name: str, step: Step, age: Array, actions: Actions, scored: Array) -> None:
            if name not in writers:
                path = _unused(folder, safe_name(name))
                writer = DemoWriter(path, name, env.specs[name].for_policy)
                writers[name] = stack.enter_context(writer)
            writers[name].add(step, age, actions, scored)

        match = Match(Teams(env), episodes, players, None, envs.settings.endless_groups, watch)
        scores = match.play(envs.max_ticks)
    for name, writer in writers.items():
        returns = scores[name].score
        mean = sum(returns) / max(len(returns), 1)
        log.info("%s: %d episodes, mean return %.4g", writer.path, len(returns), mean)
    return [writer.path for writer in writers.values()]


def _unused(folder: Path, stem: str) -> Path:
    path, number = folder / f"{stem}.demo", 0
    while path.exists():
        number += 1
        path = folder / f"{stem}_{number}.demo"
    return path
