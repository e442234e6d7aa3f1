"""The default stage: train, evaluate and export."""

import contextlib
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline import shell
from pipeline.demos.reading import behavior_of
from pipeline.envs.protocol import Environment, Launch
from pipeline.envs.workers import make_environment
from pipeline.errors import PipelineError
from pipeline.files import read_json
from pipeline.interrupts import Interrupts
from pipeline.stages.results import publish, publish_models
from pipeline.tracking.folder import SUMMARY, new_folder
from pipeline.tracking.run import Identity, flattened, holding, open_run
from pipeline.training import checkpoints
from pipeline.training.offline import Idle
from pipeline.training.session import Listener, Session
from pipeline.training.settings import RunSettings
from pipeline.training.trainer import Trainer, derived_seed

log = logging.getLogger(__name__)

#: Settings of a learner that a checkpoint's arrays depend on.
_STRUCTURE = re.compile(
    r"_target_|critic|shared_critic|teacher|self_play\.(opponents|anchors)|self_play|behavioral_cloning"
    r"|network\.(?!deterministic|memory\.sequence_length).*"
    r"|reward_signals\.[^.]+\.(_target_|use_actions|use_vail|network\..*)"
)


def train(
    settings: RunSettings,
    identity: Identity,
    folder: Path | None = None,
    listeners: Sequence[Listener] = (),
    how_to_resume: str | None = None,
) -> dict[str, Any]:
    """Returns the run's summary. A `folder` that holds a checkpoint is resumed."""
    checkpoint = None
    if folder is not None:
        with holding(folder):
            checkpoint = checkpoints.read_latest(folder)
    if checkpoint:
        _refuse_new_shapes(checkpoint, settings)
    is_new, config = folder is None, settings.plain()
    folder = folder or new_folder(settings.output_dir, identity.name)
    with contextlib.ExitStack() as stack:
        # Before the run opens, so that a mistake leaves nothing in the store.
        try:
            env = _environment(settings, folder, checkpoint["steps"] if checkpoint else 0)
            stack.callback(env.close)
            trainer = Trainer(settings, env)
            trainer.meet_behaviors(checkpoint)
            if checkpoint:
                trainer.restore(checkpoint, checkpoint["settings"]["env"] == config["env"])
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
            session = Session(trainer, run, interrupts, listeners)
            if checkpoint:
                session.restore(checkpoint)
            published = False
            try:
                with interrupts.at_once():
                    session.train()
                stack.close()
                publish_models(run, best=False)  # First, so that evaluation cannot cost the model.
                published = True
                with interrupts.at_once():
                    publish(session)
            except BaseException:
                stack.close()
                if checkpoints.listed(folder):
                    with contextlib.suppress(PipelineError, OSError):  # The first fault matters.
                        publish_models(run, final=not published)
                    how = how_to_resume or shell.command(resume=folder)
                    log.info("To go on from the last checkpoint: %s", how)
                raise
    return read_json(folder / SUMMARY) | {"folder": str(folder)}


def _environment(settings: RunSettings, folder: Path, steps: int) -> Environment:
    if settings.env is None or (settings.demos and not settings.env.separate_evaluation):
        assert settings.demos is not None
        return Idle(dict([behavior_of(settings.demos)]))
    # A resumed environment that starts its episodes again must not replay the first ones.
    seed = derived_seed(settings.seed, steps) if steps else settings.seed
    launch = Launch(seed, settings.curriculum.names, folder / "run_logs")
    env = make_environment(settings.env, launch)
    if not settings.demos:
        return env
    with contextlib.closing(env):
        env.set_parameters({})
        env.reset()
        return Idle(dict(env.specs))


def _refuse_new_shapes(checkpoint: checkpoints.Checkpoint, settings: RunSettings) -> None:
    earlier = checkpoint["settings"]
    for name in checkpoint["policies"]:
        old = flattened(earlier["behaviors"].get(name, earlier["algo"]))
        new = flattened(settings.algo_for(name).plain())
        for key in sorted(old.keys() | new.keys()):
            before, after = _value(old, key), _value(new, key)
            if before != after and _STRUCTURE.fullmatch(key):
                where = f"behaviors.{name}" if name in settings.behaviors else "algo"
                raise PipelineError(
                    f"{where}.{key} was {before} and is now {after}. That changes the networks or "
                    "who plays, so the run cannot resume. Start a new one with init_from=RUN."
                )


def _value(flat: dict[str, Any], key: str) -> Any:
    """A block that is on has no value of its own, only keys inside it."""
    return "on" if any(other.startswith(f"{key}.") for other in flat) else flat.get(key)
