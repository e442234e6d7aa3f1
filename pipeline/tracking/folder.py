"""A run's folder: its name, its lock, its saved settings and its summary."""

import contextlib
import itertools
import json
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from pipeline.errors import PipelineError
from pipeline.files import read_json, safe_name, write_json, write_yaml
from pipeline.tracking.journal import JOURNAL, Journal, checksum, read

log = logging.getLogger(__name__)
CONFIG, SUMMARY, LOG = "config.yaml", "summary.json", "run.log"
#: Which MLflow run this is, and how much of the journal has reached it.
CURSOR = "tracking.json"
_CHECKPOINTS = "checkpoints/step-*.safetensors"


def new_folder(output_dir: Path, name: str) -> Path:
    output_dir.mkdir(parents=True, exist_ok=True)
    stem = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{safe_name(name)}"
    for number in itertools.count(1):
        folder = output_dir / (stem if number == 1 else f"{stem}_{number}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def run_folders(output_dir: Path) -> list[Path]:
    """Single runs and sweeps, then the sweeps' jobs, then the jobs' repeats."""
    return [
        p.parent for depth in (1, 2, 3) for p in sorted(output_dir.glob("*/" * depth + JOURNAL))
    ]


def is_run(folder: Path) -> bool:
    return (folder / CONFIG).is_file() or any(folder.glob(_CHECKPOINTS))


def saved_config(folder: Path) -> dict[str, Any]:
    """A run's or a sweep's settings. A file that is lost or damaged is written again."""
    with contextlib.suppress(FileNotFoundError, yaml.YAMLError):
        if isinstance(config := yaml.safe_load((folder / CONFIG).read_bytes()), dict):
            return config
    for config in _config_copies(folder):
        log.warning("%s was lost or damaged, and has been written again.", folder / CONFIG)
        write_yaml(folder / CONFIG, config)
        return config
    raise PipelineError(
        f"{folder / CONFIG} is lost or damaged, and no checkpoint holds the settings. Copy it "
        "from the run's artifacts in MLflow, or start a new run."
    )


def _config_copies(folder: Path) -> Iterator[dict[str, Any]]:
    """Newest first. A checkpoint's header is JSON in which every dict is a list of pairs."""
    yield from reversed([event["config"] for event, _ in read(folder) if "config" in event])
    for path in sorted(folder.glob(_CHECKPOINTS), reverse=True):
        with contextlib.suppress(SafetensorError, ValueError), safe_open(path, "numpy") as file:
            tree = json.loads(file.metadata()["tree"], object_hook=lambda o: dict(o.get("dict", o)))
            yield tree["settings"]


def has_unsent_events(folder: Path) -> bool:
    """Whether the journal has changed since it was last sent."""
    cursor = read_json(folder / CURSOR)
    offset = cursor.get("offset", 0)
    now = checksum(folder, offset)
    return cursor.get("checksum", now) != now or any(read(folder, offset))


def _run_lock(folder: Path) -> FileLock:
    """Held for as long as a process trains the run. The system frees it if that process dies."""
    return FileLock(folder / "run.lock", thread_local=False)


def locked(folder: Path) -> contextlib.AbstractContextManager[Any]:
    """Take the folder for this process, or refuse if another is training in it."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        # The wait is for another run's uploader, which holds the lock for a moment to look.
        return _run_lock(folder).acquire(timeout=2)
    except Timeout:
        raise PipelineError(f"Another process is running {folder}. Stop it first.") from None


def update_summary(folder: Path, **fields: Any) -> dict[str, Any]:
    summary = fields
    with contextlib.suppress(PermissionError):  # Another program has locked it. The next one tells.
        summary = read_json(folder / SUMMARY) | fields
        summary["run_id"] = read_json(folder / CURSOR).get("run_id")
        write_json(folder / SUMMARY, summary)
    return summary


@contextlib.contextmanager
def if_idle(folder: Path, patience: float = 0) -> Iterator[bool]:
    """Whether nobody trains this run. If so, nobody can start to until the block ends."""
    lock = _run_lock(folder)
    with contextlib.suppress(Timeout):
        lock.acquire(timeout=patience)
    try:
        yield lock.is_locked
    finally:
        lock.release()


def mark_if_dead(folder: Path, patience: float = 0) -> bool:
    """Mark a run as KILLED if its process died without recording its end."""
    if read_json(folder / SUMMARY).get("status") != "RUNNING":
        return False
    with if_idle(folder, patience) as idle:
        if not idle or read_json(folder / SUMMARY).get("status") != "RUNNING":
            return False
        last_heard = int(1000 * (folder / JOURNAL).stat().st_mtime)
        with contextlib.closing(Journal(folder)) as journal:
            journal.write("end", status="KILLED", time=last_heard)
        update_summary(folder, status="KILLED")
    return True
