"""A run's ONNX files, each of which says where it came from."""

import json
import logging
from pathlib import Path

from pipeline.data.specs import BehaviorSpec
from pipeline.nets.export import columns_of, export, stamp
from pipeline.nets.policy import Policy
from pipeline.runs.checkpoints import Checkpoint
from pipeline.runs.folder import read_cursor
from pipeline.runs.journal import first_start
from pipeline.system.files import safe_name

log = logging.getLogger(__name__)


def export_all(
    checkpoint: Checkpoint, run: Path, folder: Path, suffix: str = ""
) -> dict[str, Path]:
    """One file for each behaviour, in `folder`. `run` is the folder of the run."""
    files = {name: folder / f"{safe_name(name)}{suffix}.onnx" for name in checkpoint["policies"]}
    for name, path in files.items():
        saved = checkpoint["policies"][name]
        export(Policy.from_checkpoint(saved), path, saved.get("examples"))
    stamp_all(files, checkpoint, run)
    return files


def stamp_all(files: dict[str, Path], checkpoint: Checkpoint, run: Path) -> None:
    """The file is shipped to players, so it gets no path, command or setting."""
    play = {"behaviors": list(checkpoint["policies"])}
    play |= {key: checkpoint[key] for key in ("competitive", "endless_groups") if key in checkpoint}
    about = {
        "run": first_start(run).get("uid"),  # MLflow may not have given it an id yet.
        "mlflow_run_id": read_cursor(run).get("run_id"),
        "step": checkpoint["steps"],
        "build": checkpoint.get("build"),
        "play": json.dumps(play),
    }
    if scores := checkpoint.get("scores"):
        nameless = [each | {"task_name": each["conditions"]["task"]} for each in scores]
        about |= {"score": checkpoint["score"], "scores": json.dumps(nameless)}
    known = {key: str(value) for key, value in about.items() if value is not None}
    for name, path in files.items():
        stamp(path, known | {"behavior": name})


def say_how_to_use(checkpoint: Checkpoint) -> None:
    """What a game must know of these models, where that is not plain."""
    for name, saved in checkpoint["policies"].items():
        spec = BehaviorSpec.from_plain(saved["spec"])
        if any(column.startswith("action.") for column in spec.actions.names):
            for output, columns in columns_of(spec.actions).items():
                log.info("%s: the columns of %s are %s.", name, output, ", ".join(columns))
        if spec.wrappers:
            log.warning(
                "%s was trained behind wrappers that are not in its model. Wherever it plays, add "
                "them in this order: %s.",
                name,
                ", ".join(spec.wrappers),
            )
