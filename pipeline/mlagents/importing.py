"""Reading the whole of a results folder that ML-Agents wrote."""

import importlib.util
import logging
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pipeline.errors import PipelineError
from pipeline.mlagents import pt_files
from pipeline.mlagents.converting import convert
from pipeline.mlagents.legacy import modernised
from pipeline.mlagents.resolving import resolve, trainers_in
from pipeline.runs.checkpoints import Checkpoint
from pipeline.settings.changes import Change
from pipeline.settings.documents import read_document
from pipeline.settings.nested import Block
from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)

Points = dict[int, dict[str, float]]  # by step
#: Their sum is the nearest that it has to our curve of the return in training.
_REWARDS = ("Environment/Group Cumulative Reward", "Environment/Cumulative Reward")


@dataclass(frozen=True)
class ImportedRun:
    settings: RunSettings
    checkpoint: Checkpoint
    curves: dict[str, Points]  # by behaviour

    @classmethod
    def read(cls, source: Path, ours: Block) -> Self:
        """`ours` are the settings that say where the run goes."""
        if not pt_files.is_from_mlagents(source):
            raise PipelineError(
                f"run: {source} is not a run of ML-Agents. Name results/RUN_ID, which has a "
                "folder of .pt files for each behaviour, or one of those files."
            )
        results = source.parent.parent if source.is_file() else source
        settings, checkpoint = _settings(results, source, ours), pt_files.read(source)
        trained = checkpoint["trainer"]["behaviors"].items()
        curves = {name: _curves(results / name, each["learner"]["steps"]) for name, each in trained}
        return cls(settings, checkpoint, curves)


def _settings(results: Path, source: Path, ours: Block) -> RunSettings:
    path = results / "configuration.yaml"
    if path.is_file():
        resolved = resolve(modernised(path, read_document(path)))
    else:
        log.warning("%s is missing, so the run has ML-Agents' default settings.", path)
        resolved = resolve({})
    for trainer in trainers_in(resolved).values():
        trainer["init_path"] = None
    more = ours | {"continue_from": str(source), "run_name": ours["run_name"] or results.name}
    more["env"] = {"float_image_order": "chw"}  # As ML-Agents reads them.
    return convert(resolved, [Change((key,), value) for key, value in more.items()])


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
    for values in points.values():
        if rewards := [values[key] for key in _REWARDS if key in values]:
            values["Environment/Return"] = sum(rewards)
    return points
