"""`stage=import`: one of ML-Agents' runs as one of ours, with its curves, settings and models."""

import logging
from pathlib import Path

from pipeline.mlagents.importing import ImportedRun
from pipeline.runs import checkpoints
from pipeline.runs.folder import new_folder
from pipeline.runs.run import Identity
from pipeline.runs.tasks import Task
from pipeline.settings.nested import Block
from pipeline.stages.results import publish_best
from pipeline.system import shell
from pipeline.tracking.live import tracked_run

log = logging.getLogger(__name__)


def import_run(source: str, ours: Block, command: str) -> dict[str, str]:
    """`ours` are the settings that say where the run goes. Nothing in `source` is changed."""
    imported = ImportedRun.read(Path(source).expanduser().absolute(), ours)
    settings, checkpoint = imported.settings, imported.checkpoint
    folder = new_folder(settings.output_dir, settings.name)
    identity = Identity(settings.name, settings.experiment, command, tags={"trainer": "ML-Agents"})
    config = settings.plain()
    with tracked_run(folder, identity, config, settings.output_dir, settings.tracking) as run:
        log.info("Run folder: %s", folder)
        for name, points in imported.curves.items():
            prefix = f"{name}/" if len(imported.curves) > 1 else ""
            for step, values in sorted(points.items()):
                run.metrics({prefix + key: value for key, value in values.items()}, step)
        policies = {key: checkpoint[key] for key in ("steps", "policies")}
        checkpoints.write(checkpoints.best_path(folder), policies)
        publish_best(run)
        run.summarise(steps=checkpoint["steps"])
        run.task(Task.of(config))
    for name, behavior in checkpoint["trainer"]["behaviors"].items():
        for note in behavior["learner"]["inexact"]:
            log.warning("%s is not exact: %s.", name, note)
    log.info("It has only its training rewards. stage=evaluate gives it a score.")
    log.info("To train it further: %s", shell.command(resume=folder))
    return {"folder": str(folder)}
