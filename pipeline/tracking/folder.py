"""A run's folder: who holds it, and how it stands."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pipeline.files import read_json, safe_name, write_json
from pipeline.tracking.journal import JOURNAL, Journal

CONFIG, SUMMARY, LOG = "config.yaml", "summary.json", "run.log"
#: Which MLflow run this is, and how much of the journal has reached it.
CURSOR = "tracking.json"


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


def run_lock(folder: Path) -> FileLock:
    """Held for as long as a process trains the run. The system frees it if that process dies."""
    return FileLock(folder / "run.lock", thread_local=False)


def update_summary(folder: Path, **fields: Any) -> dict[str, Any]:
    summary = read_json(folder / SUMMARY) | fields
    summary["run_id"] = read_json(folder / CURSOR).get("run_id")
    write_json(folder / SUMMARY, summary)
    return summary


@contextlib.contextmanager
def if_idle(folder: Path) -> Iterator[bool]:
    """Whether nobody trains this run. If so, nobody can start to until the block ends."""
    lock = run_lock(folder)
    with contextlib.suppress(Timeout):
        lock.acquire(timeout=0)
    try:
        yield lock.is_locked
    finally:
        lock.release()


def mark_if_dead(folder: Path) -> bool:
    """End the record of a run whose process died without a word."""
    if read_json(folder / SUMMARY).get("status") != "RUNNING":
        return False
    with if_idle(folder) as idle:
        if not idle or read_json(folder / SUMMARY).get("status") != "RUNNING":
            return False
        last_heard = int(1000 * (folder / JOURNAL).stat().st_mtime)
        with contextlib.closing(Journal(folder)) as journal:
            journal.write("end", status="KILLED", time=last_heard)
        update_summary(folder, status="KILLED")
    return True
