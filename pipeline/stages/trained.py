"""Stages that use a trained run: evaluate, export and record."""

import contextlib
import logging
from pathlib import Path

from pipeline.algos.threads import choose_threads
from pipeline.data.arrays import Array
from pipeline.data.step import Actions, Step
from pipeline.demos.writing import DemoWriter
from pipeline.errors import PipelineError
from pipeline.files import safe_name, write_json
from pipeline.nets.policy import Policy
from pipeline.stages.results import export_all
from pipeline.training.checkpoints import Checkpoint
from pipeline.training.curriculum import Curriculum
from pipeline.training.evaluation import casting, evaluate
from pipeline.training.play import Casting, Match, Venue
from pipeline.training.settings import RunSettings
from pipeline.training.trainer import derived_seed

log = logging.getLogger(__name__)


def venue_of(settings: RunSettings, folder: Path | None = None) -> Venue:
    """The run's environment, at its target difficulty."""
    if settings.env is None:
        raise PipelineError("The run had no environment. Give one, such as env=gym env.id=NAME.")
    choose_threads(settings.threads)
    target = Curriculum(settings.curriculum, 0).target()
    logs = folder and folder / "run_logs" / "evaluation"
    return Venue(settings.env, target, settings.evaluation.max_ticks, logs)


def players_in(checkpoint: Checkpoint, seed: int, deterministic: bool) -> Casting:
    policies = {name: Policy.from_description(p) for name, p in checkpoint["policies"].items()}
    return casting(policies, seed, deterministic)


def evaluate_run(
    settings: RunSettings, checkpoint: Checkpoint, folder: Path, episodes: int
) -> float | None:
    seed = derived_seed(settings.seed, "final evaluation")
    ours = players_in(checkpoint, seed, settings.evaluation.deterministic)
    contested = any(
        getattr(settings.algo_for(b), "self_play", None) for b in checkpoint["policies"]
    )
    venue = venue_of(settings, folder)
    if checkpoint.get("endless_groups"):
        venue = venue.with_endless_groups()
    evaluation = evaluate(venue, ours, seed, episodes, contested)
    log.info("Score at step %s: %s", f"{checkpoint['steps']:,}", evaluation)
    result = {"steps": checkpoint["steps"], "eval_return": evaluation.score}
    write_json(folder / "evaluation.json", result | {"evaluation": evaluation.metrics()})
    return evaluation.score


def export_run(checkpoint: Checkpoint, folder: Path) -> None:
    for path in export_all(checkpoint, folder / "exports", f"-{checkpoint['steps']}").values():
        log.info("Model: %s", path)


def record(venue: Venue, players: Casting, seed: int, episodes: int, folder: Path) -> list[Path]:
    """Write one `.demo` file for each behaviour. An earlier recording is never overwritten."""
    writers: dict[str, DemoWriter] = {}
    with contextlib.ExitStack() as stack:
        env = stack.enter_context(venue.open(seed, episodes))

        def watch(name: str, step: Step, actions: Actions | None, scored: Array) -> None:
            if name not in writers:
                path = _unused(folder, safe_name(name))
                writers[name] = stack.enter_context(DemoWriter(path, name, env.specs[name]))
            writers[name].add(step, actions, scored)

        scores = Match(env, episodes, players, None, venue.settings.endless_groups, watch).play(
            venue.max_ticks
        )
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
