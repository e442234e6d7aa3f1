"""A large replay buffer is kept in a file beside its checkpoint, so that a run needs only one."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.runs import checkpoints
from pipeline.runs.checkpoints import Checkpoint, DamagedError
from pipeline.runs.folder import CHECKPOINTS
from pipeline.system.files import remove

log = logging.getLogger(__name__)
#: A smaller one stays in each checkpoint, where it costs little and lets any of them be forked.
_LARGE_BYTES = 2**22


def detach(checkpoint: Checkpoint, folder: Path, sizes: Mapping[str, int]) -> None:
    """Move the large ones to their file. `sizes` has each replay's bytes, by its behaviour."""
    tables: dict[str, Any] = {}
    for name, size in sizes.items():
        learner = checkpoint["trainer"]["behaviors"][name]["learner"]
        if size > _LARGE_BYTES and learner.get("table"):
            tables[name], learner["table"] = learner["table"], None
    if tables:
        checkpoints.write(_path(folder, checkpoint["steps"]), {"tables": tables})
        checkpoint["has_replay_file"] = True


def attach(checkpoint: Checkpoint, folder: Path) -> None:
    """The inverse of `detach`, as far as the file is still there."""
    if not checkpoint.get("has_replay_file"):
        return
    path = _path(folder, checkpoint["steps"])
    try:
        if not path.exists():
            raise DamagedError(
                f"The replay buffer of step {checkpoint['steps']:,} is not in {path.parent}. Only "
                "a run's folder has a large one, and only the newest unless keep_checkpoints is 0."
            )
        for name, table in checkpoints.read(path)["tables"].items():
            checkpoint["trainer"]["behaviors"][name]["learner"]["table"] = table
    except DamagedError as error:
        log.warning("%s The learner fills its buffer again before it goes on learning.", error)


def listed(folder: Path) -> dict[int, Path]:
    """By step."""
    paths = sorted((folder / CHECKPOINTS).glob(f"replay-{'[0-9]' * 12}.safetensors"))
    return {int(path.stem.removeprefix("replay-")): path for path in paths}


def prune(folder: Path, newest: int, keep_all: bool) -> None:
    for step, path in listed(folder).items():
        if step != newest and not keep_all:
            remove(path)
    for leftover in (folder / CHECKPOINTS).glob("replay-*.partial"):
        remove(leftover)


def _path(folder: Path, steps: int) -> Path:
    return folder / CHECKPOINTS / f"replay-{steps:012d}.safetensors"
