"""The default stage: train, evaluate and export."""

import contextlib
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.data.seeds import derived_seed
from pipeline.data.specs import BehaviorSpec
from pipeline.demos.reading import behavior_of, demo_files
from pipeline.envs.building import global_generators_restored
from pipeline.envs.offline import NoEnvironment
from pipeline.envs.protocol import EnvContext, Environment, Reseedable
from pipeline.envs.workers import make_environment
from pipeline.envs.wrappers import find
from pipeline.errors import ClosedError, PipelineError, StoppedError
from pipeline.evaluation import final
from pipeline.evaluation.best import reaches
from pipeline.evaluation.evaluator import Evaluator
from pipeline.evaluation.scoring import conditions_of
from pipeline.runs import checkpoints, forks, replays
from pipeline.runs.checkpoints import Checkpoint
from pipeline.runs.folder import GAME_LOGS, new_folder, read_summary, unchanged_on_failure
from pipeline.runs.run import Identity, held_log
from pipeline.stages.results import FinalModel, publish_curve, publish_score, publish_the_rest
from pipeline.stages.sources import Sources
from pipeline.system import shell
from pipeline.system.interrupts import Interrupts
from pipeline.tracking.live import tracked_run
from pipeline.training import auto
from pipeline.training.callbacks import Callback, Checkpoints, classes_of
from pipeline.training.findings import Findings
from pipeline.training.history import History
from pipeline.training.overlap import Overlap
from pipeline.training.progress import Progress
from pipeline.training.reporter import Reporter
from pipeline.training.rollout import Lockstep, Rollout
from pipeline.training.runner import Runner
from pipeline.training.schedules import Schedules
from pipeline.training.settings import RunSettings
from pipeline.training.steering import Lessons
from pipeline.training.steering_requests import SteeringRequests
from pipeline.training.trainer import Trainer

log = logging.getLogger(__name__)


def train(
    settings: RunSettings,
    identity: Identity,
    folder: Path | None = None,
    callbacks: Sequence[Callback] = (),
    how_to_resume: str | None = None,
    lessons: Lessons | None = None,
    offline: bool = False,
) -> dict[str, Any]:
    """Returns the run's summary. A `folder` that holds a checkpoint is resumed.

    With `offline`, the caller sends the journal to MLflow, whatever `tracking.mode` is.
    """
    sources, evaluator = Sources.of(settings), Evaluator()
    callbacks = [
        *(Schedules(), Reporter(), History(), Findings(), evaluator),
        *callbacks,
        *(kind() for kind in classes_of(settings)),
        *(Checkpoints(), Progress(), SteeringRequests()),
    ]
    folder = folder or new_folder(settings.output_dir, settings.name)

    with Interrupts() as interrupts, contextlib.ExitStack() as game:
        # All that can be refused comes before the run opens, so that a refusal changes nothing.
        with unchanged_on_failure(folder, game), held_log() as said:
            checkpoint, parent = checkpoints.read_latest(folder), None
            if checkpoint is None and settings.fork:
                checkpoint, parent = sources.read(settings.fork), sources.folder(settings.fork)
                identity = replace(identity, origin=forks.origin_of(parent, checkpoint["steps"]))
            if checkpoint:
                replays.attach(checkpoint, parent or folder)
                rollout = _restored(settings, checkpoint, folder, lessons or {}, game)
            else:
                rollout = _fresh(settings, folder, lessons or {}, game)
        settings = rollout.trainer.settings
        identity = replace(identity, step=rollout.trainer.steps, lessons=dict(lessons or {}))
        tracking = settings.tracking.offline_if(offline)

        with (
            interrupts.deferred(),  # So that nothing cuts short the saving and the final status.
            tracked_run(folder, identity, settings.plain(), settings.output_dir, tracking) as run,
        ):
            run.add_to_log(said)
            log.info("Run folder: %s", folder)
            runner = Runner(rollout, run, interrupts, callbacks)
            if checkpoint:
                runner.restore(checkpoint)
            if checkpoint and parent:
                task = rollout.trainer.task
                same_task = task.under(settings.plain()) == task.under(checkpoint["settings"])
                same_task &= checkpoint.get("build", task.build) == task.build
                forks.inherit(run, parent, checkpoint["steps"], same_task)
            try:
                _train_and_publish(runner, evaluator, game.close, is_a_fork=parent is not None)
            except BaseException:
                if checkpoints.listed(folder):
                    how = how_to_resume or shell.command(resume=folder)
                    log.info("To go on from the last checkpoint: %s", how)
                raise
    return read_summary(folder) | {"folder": str(folder)}


def _train_and_publish(
    runner: Runner, evaluator: Evaluator, close_game: Callable[[], None], is_a_fork: bool
) -> None:
    run, interrupts, model = runner.run, runner.interrupts, None
    try:
        with interrupts.at_once():
            runner.train(save_first=is_a_fork)
        runner.game_is_ready = False  # From here on, a stop asks for no more play.
        if not evaluator.borrows:
            close_game()
        model = FinalModel(run)
        if runner.settings.evaluation.final_episodes:
            with interrupts.at_once():
                result = final.play_final(runner, evaluator, stopped=False)
            publish_score(runner, model, result)
    except BaseException as error:
        try:
            if checkpoints.listed(run.folder):
                with contextlib.suppress(PipelineError, OSError):  # The first fault matters.
                    model = model or FinalModel(run)
                    try:
                        _score_after(error, runner, evaluator, model)
                    finally:
                        model.publish()
        finally:
            close_game()
        raise
    close_game()
    model.publish()
    with interrupts.at_once():
        publish_the_rest(runner, evaluator)


def _score_after(
    error: BaseException, runner: Runner, evaluator: Evaluator, model: FinalModel
) -> None:
    """A run that was stopped is scored as any other. One that failed has no score."""
    has_its_weights = model.saved["steps"] == runner.trainer.steps and runner.has_started
    if not (isinstance(error, StoppedError) and has_its_weights):
        how = shell.command(stage="evaluate", run=runner.folder)
        log.info("The model is from step %s. For its score: %s", f"{model.saved['steps']:,}", how)
        return
    if runner.settings.evaluation.final_episodes:
        result = None
        if runner.game_is_ready and not isinstance(error, ClosedError):
            with contextlib.suppress(Exception), runner.interrupts.at_once():
                result = final.play_final(runner, evaluator, stopped=True)
        publish_score(runner, model, result or final.known_score(runner, evaluator))
    if not isinstance(error, ClosedError):
        publish_curve(runner.run, runner.settings.name)


def try_resuming(settings: RunSettings, folder: Path) -> None:
    """Raise whatever would refuse these settings for the run in `folder`, and train nothing."""
    in_lockstep = settings.model_copy(update={"rollout": "lockstep"})  # It needs no cluster.
    with contextlib.ExitStack() as game, unchanged_on_failure(folder, game):
        if checkpoint := checkpoints.read_latest(folder):
            _restored(in_lockstep, checkpoint, folder, {}, game)


def _fresh(
    settings: RunSettings, folder: Path, lessons: Lessons, game: contextlib.ExitStack
) -> Rollout:
    sources = Sources.of(settings)
    lessons = {**sources.lessons_reached(settings), **lessons}
    for source in settings.sources:
        sources.check(source)
    for path in filter(None, map(settings.demos_of, settings.algos)):
        demo_files(path)  # A wrong path is refused before the game starts.
    env = game.enter_context(contextlib.closing(_environment(settings, folder, 0)))
    if auto.is_pending(settings):
        given = settings.env
        with global_generators_restored():
            settings = auto.settle(settings, env, sources)
        # So that the chosen settings give the very same run. A build is too dear to start again.
        if settings.env == given and (reseedable := find(env, Reseedable)):
            reseedable.reseed()
        elif settings.env and not settings.env.copies_are_processes:
            game.close()
            env = game.enter_context(contextlib.closing(_environment(settings, folder, 0)))
    rollout = game.enter_context(contextlib.closing(_rollout(settings, env, folder)))
    rollout.add_new_behaviors()
    _go_to(lessons, rollout)
    return rollout


def _restored(
    settings: RunSettings,
    checkpoint: Checkpoint,
    folder: Path,
    lessons: Lessons,
    game: contextlib.ExitStack,
) -> Rollout:
    earlier = checkpoint["settings"]
    has_team = any("members" in spec for spec in checkpoint["specs"].values())
    settings.refuse_conflicts(earlier, list(checkpoint["policies"]), has_team)
    if settings.seed != earlier["seed"]:
        checkpoint = forks.reseeded(checkpoint, settings.seed)
    env = _environment(settings, folder, checkpoint["steps"])
    game.callback(env.close)
    rollout = game.enter_context(contextlib.closing(_rollout(settings, env, folder)))
    same_game = earlier["env"] == settings.plain()["env"]
    rollout.restore(checkpoint, same_game)
    _go_to(lessons, rollout)

    # Some games show their behaviours only as they play. A tick that is a reset adds no step.
    wanted = conditions_of(settings, rollout.trainer.task.under(settings.plain()))
    best, target = checkpoints.read_best(folder), settings.evaluation.target
    has_reached = reaches(best, target, wanted, rollout.trainer.same_task)
    finished = rollout.trainer.finished or has_reached
    if rollout.starts_afresh and not settings.is_offline and not (finished and same_game):
        rollout.tick()
        while not rollout.trainer.seen:
            rollout.tick()
    return rollout


def _go_to(lessons: Lessons, rollout: Rollout) -> None:
    if lessons:
        rollout.go_to(rollout.trainer.curriculum.levels_of(lessons))
        log.info("It starts from %s.", "; ".join(rollout.trainer.lessons()))


def _rollout(settings: RunSettings, env: Environment, folder: Path) -> Rollout:
    trainer = Trainer(settings, Sources.of(settings))
    if settings.rollout == "ray":
        if not (settings.ray.address or os.environ.get("RAY_ADDRESS")):
            # Ray reads this as it is imported. It keeps a cluster of one machine on loopback.
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        from pipeline.training.cluster import Cluster  # Ray is optional, and slow to import.

        return Cluster(trainer, env, folder / GAME_LOGS)
    return (Overlap if settings.rollout == "overlap" else Lockstep)(trainer, env)


def _environment(settings: RunSettings, folder: Path, steps: int) -> Environment:
    if settings.env is None or (settings.is_offline and not settings.env.separate_evaluation):
        return NoEnvironment(_recorded_behaviors(settings))
    # A resumed environment that starts its episodes again must not replay the first ones.
    seed = derived_seed(settings.seed, steps) if steps else settings.seed
    context = EnvContext(seed, settings.curriculum.names, folder / GAME_LOGS)
    env = make_environment(settings.env, context)
    if not settings.is_offline:
        return env
    with contextlib.closing(env):
        env.set_parameters({})
        env.reset()
        return NoEnvironment(dict(env.specs))


def _recorded_behaviors(settings: RunSettings) -> dict[str, BehaviorSpec]:
    order = settings.env.image_order if settings.env else "auto"
    own = {name: algo.own_demos for name, algo in settings.behaviors.items()}
    specs = {name: behavior_of(path, order)[1] for name, path in own.items() if path}
    if shared := (settings.algo and settings.algo.own_demos) or settings.demos:
        name, spec = behavior_of(shared, order)
        specs.setdefault(name, spec)
    return specs
