"""What a fork takes from its parent's folder, besides the checkpoint itself."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipeline.data.seeds import derived_seed
from pipeline.runs import checkpoints, journal
from pipeline.runs.checkpoints import Checkpoint
from pipeline.runs.folder import HISTORY, read_cursor
from pipeline.runs.run import Run


def origin_of(parent: Path, step: int) -> dict[str, Any]:
    """What leads from a fork to its parent in MLflow, even if that has not been sent there yet."""
    uid = journal.first_start(parent).get("uid")
    return {"uid": uid, "run_id": read_cursor(parent).get("run_id"), "step": step}


def inherit(run: Run, parent: Path, step: int, same_task: bool) -> None:
    """The curves and policies up to `step`. On the same task, also the scores and best model."""
    for event in journal.events(parent, "metrics"):
        if event["step"] <= step:
            values = {key: v for key, v in event["values"].items() if key != "eval_return"}
            if not same_task:
                values = {key: v for key, v in values.items() if "Evaluation/" not in key}
            run.metrics(values, event["step"])
    for at, path in checkpoints.listed(parent, HISTORY).items():
        if at <= step:
            (run.folder / HISTORY).mkdir(exist_ok=True)
            shutil.copyfile(path, run.folder / HISTORY / path.name)
    best = checkpoints.read_best(parent)
    if same_task and best and best["steps"] <= step:
        checkpoints.write(checkpoints.best_path(run.folder), best)


def reseeded(checkpoint: Checkpoint, seed: int) -> Checkpoint:
    """With new random states, or another seed would go on exactly as the old one does."""
    generator = torch.Generator().manual_seed(derived_seed(seed, checkpoint["steps"]))
    result: Checkpoint = _reseeded(checkpoint, seed, str(checkpoint["steps"]))
    return result | {"random": {"cpu": generator.get_state()}}


def _reseeded(state: Any, seed: int, place: str) -> Any:
    if not isinstance(state, dict):
        return state
    if state.get("bit_generator") == "PCG64":
        return np.random.default_rng(derived_seed(seed, place)).bit_generator.state
    return {key: _reseeded(inner, seed, f"{place}/{key}") for key, inner in state.items()}
