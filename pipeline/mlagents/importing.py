"""`stage=import`: one of ML-Agents' runs as one of ours, with its curves, settings and models."""

import importlib.util
import logging
from collections import defaultdict
from pathlib import Path
from typing import Any

from pipeline import shell
from pipeline.documents import read_document
from pipeline.errors import PipelineError
from pipeline.mlagents.converting import Checkpointing, convert
from pipeline.mlagents.legacy import modernised
from pipeline.mlagents.resolving import resolve, trainers_in
from pipeline.persistence import checkpoints, mlagents_runs
from pipeline.persistence.sources import is_from_mlagents
from pipeline.stages.results import publish_models
from pipeline.tracking.folder import new_folder
from pipeline.tracking.run import Identity, open_run
from pipeline.tracking.views import SCORE
from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)
Points = dict[int, dict[str, float]]  # by step
_REWARDS = ("Environment/Group Cumulative Reward", "Environment/Cumulative Reward")


def import_run(source: Path, ours: dict[str, Any], command: str) -> dict[str, str]:
    """`ours` are the settings that say where the run goes. Nothing in `source` is changed."""
    source = source.expanduser().absolute()
    if not is_from_mlagents(source):
        raise PipelineError(
            f"run: {source} is not a run of ML-Agents. Name results/RUN_ID, which has a folder of "
            ".pt files for each behaviour, or one of those files."
        )
    results = source.parent.parent if source.is_file() else source
    settings = _settings(results, source, ours)
    checkpoint = mlagents_runs.read(source)
    names = list(checkpoint["policies"])
    steps = {
        name: each["learner"]["steps"] for name, each in checkpoint["trainer"]["behaviors"].items()
    }
    curves = {name: _curves(results / name, steps[name]) for name in names}
    scores = [_score(points[max(points)]) for points in curves.values() if points]
    score = sum(filter(None, scores)) / len(scores) if scores and None not in scores else None

    folder = new_folder(settings.output_dir, settings.name)
    identity = Identity(settings.name, settings.experiment, command, tags={"trainer": "ML-Agents"})
    with open_run(
        folder, identity, settings.plain(), settings.output_dir, settings.tracking
    ) as run:
        log.info("Run folder: %s", folder)
        for name, points in curves.items():
            prefix = f"{name}/" * (len(names) > 1)
            for step, values in sorted(points.items()):
                named = {prefix + key: value for key, value in values.items()}
                if (reward := _score(values)) is not None:
                    named |= {prefix + SCORE: reward}
                run.metrics(named, step)
        policies = {key: checkpoint[key] for key in ("steps", "policies")}
        checkpoints.write(checkpoints.best_path(folder), policies)
        publish_models(run, final=False)
        run.summarise(steps=checkpoint["steps"], eval_return=score)
    for name, behavior in checkpoint["trainer"]["behaviors"].items():
        for note in behavior["learner"]["inexact"]:
            log.warning("%s is not exact: %s.", name, note)
    log.info("To train it further: %s", shell.command(resume=folder))
    return {"folder": str(folder)}


def _settings(results: Path, source: Path, ours: dict[str, Any]) -> RunSettings:
    path = results / "configuration.yaml"
    if path.is_file():
        resolved = resolve(modernised(path, read_document(path)))
    else:
        log.warning("%s is missing, so the run has ML-Agents' default settings.", path)
        resolved = resolve({})
    for trainer in trainers_in(resolved).values():
        trainer["init_path"] = None
    where = Checkpointing.parse(resolved["checkpoint_settings"] | {"run_id": results.name})
    changes = ours | {"continue_from": str(source), "run_name": ours["run_name"] or results.name}
    changes["env"] = {"float_image_order": "chw"}  # As ML-Agents reads them.
    return convert(resolved, where, max(resolved["env_settings"]["seed"], 0), changes)


def _curves(folder: Path, last_step: int) -> Points:
    """Where a resumed run went over some steps again, the later points count."""
    files = sorted(folder.glob("events.out.tfevents*"))
    if not files:
        log.warning("%s has no TensorBoard files, so it has no curves.", folder)
        return {}
    if not importlib.util.find_spec("tensorboard"):
        raise PipelineError("Reading the run's curves needs: pip install tensorboard")
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    points: Points = defaultdict(dict)
    for file in files:
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                if value.HasField("simple_value") and event.step <= last_step:
                    points[event.step][value.tag] = value.simple_value
    return points


def _score(values: dict[str, float]) -> float | None:
    """An agent's mean reward in training plus its group's, the nearest that it has to a score."""
    rewards = [values[key] for key in _REWARDS if key in values]
    return sum(rewards) if rewards else None
