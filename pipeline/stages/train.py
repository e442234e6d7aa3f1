"""The default stage: train, evaluate and export."""

import contextlib
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline import shell
from pipeline.demos.reading import behavior_of
from pipeline.envs.offline import NoEnvironment
from pipeline.envs.protocol import EnvContext, Environment
from pipeline.envs.workers import make_environment
from pipeline.errors import PipelineError
from pipeline.files import read_json
from pipeline.interrupts import Interrupts
from pipeline.persistence import checkpoints, mlagents_runs
from pipeline.persistence.sources import is_from_mlagents
from pipeline.seeds import derived_seed
from pipeline.stages.results import publish, publish_models
from pipeline.tracking.folder import SUMMARY, locked, new_folder
from pipeline.tracking.run import Identity, open_run
from pipeline.training import auto
from pipeline.training.overlap import Overlap
from pipeline.training.reporter import Listener
from pipeline.training.rollout import Lockstep, Rollout
from pipeline.training.runner import Runner
from pipeline.training.settings import RunSettings
from pipeline.training.steering import Lessons
from pipeline.training.trainer import Trainer

log = logging.getLogger(__name__)


def train(
    settings: RunSettings,
    identity: Identity,
    folder: Path | None = None,
    listeners: Sequence[Listener] = (),
    how_to_resume: str | None = None,
    lessons: Lessons | None = None,
) -> dict[str, Any]:
    """Returns the run's summary. A `folder` that holds a checkpoint is resumed."""
    checkpoint = None
    if folder is not None:
        with locked(folder):
            checkpoint = checkpoints.read_latest(folder)
    if checkpoint:
        settings = auto.as_chosen(settings, checkpoint["settings"])
        _refuse_fixed_changes(checkpoint, settings)
    else:
        for source in settings.sources:
            mlagents_runs.check(source)
    is_new = folder is None
    folder = folder or new_folder(settings.output_dir, settings.name)
    with contextlib.ExitStack() as stack:
        # Before the run opens, so that a mistake leaves nothing in the store.
        try:
            env = _environment(settings, folder, checkpoint["steps"] if checkpoint else 0)
            stack.callback(env.close)
            if auto.is_pending(settings):
                settings = _chosen(settings, env, folder)
            config = settings.plain()
            rollout = _rollout(Trainer(settings), env, folder)
            stack.callback(rollout.close)
            rollout.add_new_behaviors(checkpoint)
            if checkpoint:
                earlier, now = checkpoint["settings"]["env"] or {}, config["env"] or {}
                rollout.restore(checkpoint, earlier.items() <= now.items())  # Keys may be new.
            lessons = {**({} if checkpoint else _lessons_reached(settings)), **(lessons or {})}
            if lessons:
                rollout.go_to(rollout.trainer.curriculum.levels_of(lessons))
                log.info("It starts from %s.", "; ".join(rollout.trainer.lessons()))
        except BaseException:
            if is_new:
                folder.rmdir()
            raise
        with (
            Interrupts() as interrupts,
            interrupts.deferred(),  # So that nothing cuts short the saving and the final status.
            open_run(folder, identity, config, settings.output_dir, settings.tracking) as run,
        ):
            log.info("Run folder: %s", folder)
            runner = Runner(rollout, run, interrupts, listeners)
            if checkpoint:
                runner.restore(checkpoint)
            published = False
            try:
                with interrupts.at_once():
                    runner.train()
                stack.close()
                publish_models(run, best=False)  # First, so that evaluation cannot cost the model.
                published = True
                with interrupts.at_once():
                    publish(runner)
            except BaseException:
                stack.close()
                if checkpoints.listed(folder):
                    with contextlib.suppress(PipelineError, OSError):  # The first fault matters.
                        publish_models(run, final=not published)
                    how = how_to_resume or shell.command(resume=folder)
                    log.info("To go on from the last checkpoint: %s", how)
                raise
    return read_json(folder / SUMMARY) | {"folder": str(folder)}


def _chosen(settings: RunSettings, env: Environment, folder: Path) -> RunSettings:
    """A cheap game is tried in a copy, so that the chosen settings give the very same run."""
    if settings.env and (settings.env.copies_are_processes or settings.env.obstacle_to_copies):
        return auto.settle(settings, env)
    with contextlib.closing(_environment(settings, folder, 0)) as copy:
        return auto.settle(settings, copy)


def _rollout(trainer: Trainer, env: Environment, folder: Path) -> Rollout:
    if trainer.settings.rollout == "ray":
        if not (trainer.settings.ray.address or os.environ.get("RAY_ADDRESS")):
            # Ray reads this as it is imported. It keeps a cluster of one machine on loopback.
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        from pipeline.training.cluster import Cluster  # Ray is optional, and slow to import.

        return Cluster(trainer, env, folder / "run_logs")
    return (Overlap if trainer.settings.rollout == "overlap" else Lockstep)(trainer, env)


def _lessons_reached(settings: RunSettings) -> dict[str, int]:
    """By the run of ML-Agents that this one continues."""
    if not settings.continue_from:
        return {}
    if not is_from_mlagents(settings.continue_from):
        raise PipelineError(
            f"continue_from: {settings.continue_from} holds no .pt file of ML-Agents. For a run of "
            "this trainer, use resume or init_from."
        )
    status, reached = mlagents_runs.status_of(settings.continue_from), {}
    for name, listed in settings.curriculum.lessons.items():
        if isinstance(number := status.get(name, {}).get("lesson_num"), int):
            reached[name] = min(number, len(listed) - 1)
        else:
            log.warning(
                "The run did not record its lesson of '%s'. Unless you name one, with lesson.%s=N "
                "or --lesson %s=N, it starts from the first.",
                *(name, name, name),
            )
    return reached


def _environment(settings: RunSettings, folder: Path, steps: int) -> Environment:
    if settings.env is None or (settings.demos and not settings.env.separate_evaluation):
        assert settings.demos is not None
        order = settings.env.image_order if settings.env else "auto"
        return NoEnvironment(dict([behavior_of(settings.demos, order)]))
    # A resumed environment that starts its episodes again must not replay the first ones.
    seed = derived_seed(settings.seed, steps) if steps else settings.seed
    context = EnvContext(seed, settings.curriculum.names, folder / "run_logs")
    env = make_environment(settings.env, context)
    if not settings.demos:
        return env
    with contextlib.closing(env):
        env.set_parameters({})
        env.reset()
        return NoEnvironment(dict(env.specs))


def _refuse_fixed_changes(checkpoint: checkpoints.Checkpoint, settings: RunSettings) -> None:
    earlier, env = checkpoint["settings"], settings.plain()["env"]
    has_team = any("members" in spec for spec in checkpoint["specs"].values())
    for key in ("groups", "share_policy") if has_team else ():
        if earlier["env"].get(key) != env.get(key):
            raise PipelineError(
                f"env.{key} has changed, which would break up the run's team. Start a new run "
                "with init_from=RUN."
            )
    for name in checkpoint["policies"]:
        old = earlier["behaviors"].get(name, earlier["algo"])
        for key, before, now in sorted(settings.algo_for(name).fixed_changes(old)):
            where = f"behaviors.{name}" if name in settings.behaviors else "algo"
            raise PipelineError(
                f"{where}.{key} was {before} and is now {now}. That changes what the networks "
                "mean or who plays, so the run cannot resume. Start a new one with "
                "init_from=RUN."
            )
