"""Files that are whole or absent, and names that are safe as a file's."""

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import yaml
from filelock import FileLock, Timeout

from pipeline.errors import PipelineError

_WINDOWS_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_MOST_CHARACTERS = 80
#: File systems take 255 bytes. The rest is for a digest, and a time or a step and a suffix.
_MOST_BYTES = 210
_SECONDS_TO_WAIT = 1.0 if os.name == "nt" else 0.0
_REQUIRED = object()

T = TypeVar("T")


class DamagedFileError(PipelineError):
    """A file is there, but cannot be understood."""


def safe_name(text: str, most_bytes: int = _MOST_BYTES) -> str:
    """`text` as one part of a path or a metric key, on any system.

    Ordinary names stay as they are. Any other gets a digest, so that two never collide.
    """
    name = re.sub(r"[^\w\-. ]|^[. ]|[. ]$", "_", text)[:_MOST_CHARACTERS]
    name = name.encode()[:most_bytes].decode(errors="ignore")
    if name == text and name and not _WINDOWS_DEVICES.fullmatch(name):
        return name
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]
    return f"{name.replace('.', '_')}-{digest}"


def patiently(action: Callable[[], T]) -> T:
    """Windows refuses to rename or delete what another process has open, as a virus scanner may."""
    deadline = time.monotonic() + _SECONDS_TO_WAIT
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            return action()
        time.sleep(0.005)
    return action()


def remove(path: Path) -> None:
    """Delete a file that is of no more use. If another process keeps it open, it stays."""
    with suppress(PermissionError):
        patiently(lambda: path.unlink(missing_ok=True))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write. Once it is written and on the disk, it takes the place of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        try:
            patiently(lambda: partial.replace(path))
        except PermissionError:  # A program that keeps a file open still lets it be written.
            patiently(lambda: shutil.copyfile(partial, path))
    finally:
        remove(partial)
    if os.name == "posix":  # The new name is only durable once its folder is synced.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path, absent: Any = _REQUIRED) -> Any:
    """`absent` stands for a file that is not there. One that is damaged is an error."""
    try:
        return json.loads(patiently(path.read_bytes))
    except FileNotFoundError:
        if absent is _REQUIRED:
            raise
        return absent
    except ValueError as error:
        raise DamagedFileError(
            f"{path} is not valid JSON ({error}). Mend it or delete it."
        ) from None


@contextmanager
def if_unlocked(path: Path, patience: float = 0) -> Iterator[bool]:
    """Whether nobody holds this lock. If so, nobody can take it until the block ends."""
    lock = FileLock(path, thread_local=False)
    with suppress(Timeout):
        lock.acquire(timeout=patience)
    try:
        yield lock.is_locked
    finally:
        lock.release()


def yaml_text(value: Any) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True)


def write_yaml(path: Path, value: Any) -> None:
    write_text(path, yaml_text(value))
