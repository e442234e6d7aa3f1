"""Checkpoint files: arrays as safetensors, and the rest as JSON in the same file's header."""

import contextlib
import json
import logging
import math
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save, save_file

from pipeline.data.arrays import Array
from pipeline.errors import NotFiniteError, PipelineError
from pipeline.runs import migrations
from pipeline.runs.folder import CHECKPOINTS
from pipeline.settings.migrate import FORMAT
from pipeline.system.files import remove, replacing

log = logging.getLogger(__name__)

Checkpoint = dict[str, Any]
#: In the name of an array that can be as large as memory: a table's observations.
_LEFT_ON_DISK = "/columns/obs_"
_BLOCK_VALUES = 2**22


class DamagedError(PipelineError):
    """A checkpoint is cut short or changed."""


@dataclass(frozen=True)
class StoredArray:
    """An array that stays in its checkpoint until rows of it are asked for.

    The file is open only during a read. So the pages that were read do not add up, and Windows,
    which cannot replace or delete a mapped file, can still prune it.
    """

    path: Path
    key: str
    shape: tuple[int, ...]
    checksum: str  # the file's, which tells whether another has taken its place

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(len(self))
        try:
            with safe_open(self.path, "numpy") as file:
                if file.metadata()["crc32"] != self.checksum:
                    raise ValueError("it was written again")
                return np.asarray(file.get_slice(self.key)[start:stop])
        except (SafetensorError, OSError, ValueError) as error:
            raise PipelineError(
                f"{self.path} changed while it was being read ({error}). If another process is "
                "training this run, wait for it to end. Then try again."
            ) from None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)


def write(path: Path, checkpoint: Checkpoint) -> None:
    arrays: dict[str, Array] = {}
    tree = json.dumps(_split(checkpoint, arrays, ""))
    header = {"format": str(FORMAT), "tree": tree, "crc32": _checksum(tree, arrays)}
    try:
        with replacing(path) as partial:
            try:
                partial.touch()
                mode = partial.stat().st_mode  # The umask's. The library's is for its owner alone.
                save_file(arrays, partial, header)
                with contextlib.suppress(OSError):  # Some disks have no modes.
                    partial.chmod(mode)
            except SafetensorError as error:
                # It renames a file of its own, which Windows refuses while another reads that.
                if os.name != "nt" or not re.search(r"os error (5|32)\b", str(error)):
                    raise
                partial.write_bytes(save(arrays, header))
    except (OSError, SafetensorError) as error:
        raise PipelineError(
            f"Cannot write {path}: {error}. If the disk is full, make room and resume. "
            "Earlier checkpoints are whole."
        ) from None


def check_storable(state: Any) -> None:
    """Raises `TypeError` for a value that a checkpoint cannot hold."""
    json.dumps(_split(state, {}, ""))


def read(path: Path) -> Checkpoint:
    """All of the file is checked, but a table's observations come as `StoredArray`s."""
    try:
        with safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            if int(header["format"]) > FORMAT:
                raise PipelineError(
                    f"{path} has format {header['format']}, and this release reads up to {FORMAT}. "
                    "Upgrade pipeline."
                )
            arrays: dict[str, Array | StoredArray] = {}
            for key in file.keys():  # noqa: SIM118
                shape = tuple(file.get_slice(key).get_shape())
                if _LEFT_ON_DISK in key and all(shape):
                    arrays[key] = StoredArray(path.absolute(), key, shape, header["crc32"])
                else:
                    arrays[key] = file.get_tensor(key)
        if header["crc32"] != _checksum(header["tree"], arrays):
            raise ValueError("its checksum is wrong")
    except OSError as error:  # The file may be sound, so no earlier one is taken in its place.
        raise PipelineError(f"Cannot read {path}: {error}. Check it, and try again.") from None
    except (SafetensorError, KeyError, ValueError) as error:
        raise DamagedError(f"{path} is damaged, or not a checkpoint ({error}).") from None
    return migrations.migrate(_join(json.loads(header["tree"]), arrays), int(header["format"]))


def path_at(folder: Path, steps: int, within: str = CHECKPOINTS) -> Path:
    return folder / within / f"step-{steps:012d}.safetensors"


def best_path(folder: Path) -> Path:
    return folder / CHECKPOINTS / "best.safetensors"


def listed(folder: Path, within: str = CHECKPOINTS) -> dict[int, Path]:
    """A run's checkpoints by step, oldest first."""
    by_step = {}
    for path in (folder / within).glob("*"):
        if match := re.fullmatch(r"step-(\d+)\.safetensors", path.name):
            by_step[int(match[1])] = path
    return dict(sorted(by_step.items()))


def read_latest(folder: Path) -> Checkpoint | None:
    """The newest that is whole, or None if the run has written none."""
    paths = list(listed(folder).values())
    while paths:
        try:
            return read(paths.pop())
        except DamagedError as error:
            if not paths:
                raise
            log.warning("%s Falling back to %s.", error, paths[-1].name)
    return None


def read_best(folder: Path) -> Checkpoint:
    """Empty if the run has no best model that is whole."""
    if (path := best_path(folder)).exists():
        try:
            return read(path)
        except DamagedError as error:
            log.warning("%s The next evaluation takes its place.", error)
    return {}


def prune(folder: Path, newest: int, keep: int) -> None:
    """Keep the `keep` latest up to step `newest`; 0 keeps all.

    Any beyond it could not be read when the run resumed. Those are set aside, and never deleted.
    """
    paths = listed(folder)
    kept = [step for step in paths if step <= newest][-keep:]
    for step in paths.keys() - kept:
        if step > newest:
            with contextlib.suppress(PermissionError):  # Windows, while another program reads it.
                paths[step].replace(paths[step].with_suffix(".damaged"))
        else:
            remove(paths[step])
    for pattern in (".tmp*", "step-*.partial"):  # From a write that was killed.
        for leftover in (folder / CHECKPOINTS).glob(pattern):
            remove(leftover)


def _checksum(tree: str, arrays: Mapping[str, Array | StoredArray]) -> str:
    crc = zlib.crc32(tree.encode())
    for key in sorted(arrays):
        for block in _blocks(arrays[key]):
            crc = zlib.crc32(block.reshape(-1).view(np.uint8).data, crc)
    return str(crc)


def _blocks(array: Array | StoredArray) -> Iterator[Array]:
    if isinstance(array, StoredArray):
        rows = max(_BLOCK_VALUES // math.prod(array.shape[1:]), 1)
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
    else:
        yield array


def _split(value: Any, arrays: dict[str, Array], path: str) -> Any:
    """`value` as JSON, with each array moved to `arrays`. Every dict becomes a list of pairs."""
    if isinstance(value, torch.Tensor | np.ndarray | StoredArray):
        kind = "tensor" if isinstance(value, torch.Tensor) else "array"
        key = f"{len(arrays)}{path}"
        if isinstance(value, torch.Tensor):
            if not value.isfinite().all():
                raise NotFiniteError(f"{path[1:]} holds a NaN or an infinity, so it was not saved.")
            value = value.detach().cpu().numpy()
        arrays[key] = np.require(value, requirements="C")
        return {kind: key}
    if isinstance(value, dict):
        return {
            "dict": [[key, _split(item, arrays, f"{path}/{key}")] for key, item in value.items()]
        }
    if isinstance(value, list | tuple):
        return [_split(item, arrays, path) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _join(value: Any, arrays: Mapping[str, Array | StoredArray]) -> Any:
    match value:
        case {"array": key}:
            return arrays[key]
        case {"tensor": key}:
            return torch.from_numpy(arrays[key]).clone()  # Aligned, as the original was.
        case {"dict": pairs}:
            return {key: _join(item, arrays) for key, item in pairs}
        case list():
            return [_join(item, arrays) for item in value]
    return value
