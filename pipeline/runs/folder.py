"""A run's folder: its name, its lock, its saved settings and its summary."""

import contextlib
import itertools
import json
import logging
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from pipeline.errors import PipelineError
from pipeline.runs.journal import JOURNAL, Journal, checksum, read
from pipeline.settings.migrate import migrate
from pipeline.system.files import (
    DamagedFileError,
    if_unlocked,
    read_json,
    safe_name,
    write_json,
    yaml_text,
)

log = logging.getLogger(__name__)
CONFIG, SUMMARY, LOG = "config.yaml", "summary.json", "run.log"
#: Which MLflow run this is, and how much of the journal has reached it.
CURSOR = "tracking.json"
CHECKPOINTS, HISTORY, GAME_LOGS = "checkpoints", "history", "run_logs"
#: The folder of the best model's ONNX files, and how the name of an earlier task's begins.
BEST, SET_ASIDE = "best", "best-before-"
#: The artifact that a run's newest checkpoint is uploaded as.
LATEST = f"{CHECKPOINTS}/latest.safetensors"
_LOCK, _CHECKPOINTS = "run.lock", f"{CHECKPOINTS}/step-*.safetensors"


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
    patterns = (f"*/{JOURNAL}", f"*/*/{JOURNAL}", f"*/*/*/{JOURNAL}")
    return [path.parent for pattern in patterns for path in sorted(output_dir.glob(pattern))]


def is_run(folder: Path) -> bool:
    return (folder / CONFIG).is_file() or any(folder.glob(_CHECKPOINTS))


def is_unused(folder: Path) -> bool:
    """Whether it holds at most what a start that failed can leave."""
    return not folder.exists() or all(path.name in (_LOCK, GAME_LOGS) for path in folder.iterdir())


def saved_config(folder: Path) -> dict[str, Any]:
    """A run's or a sweep's settings, in the present format. If the file is damaged, a copy's."""
    copy, text, config = next(_config_copies(folder), None), "", None
    with contextlib.suppress(FileNotFoundError, UnicodeError, yaml.YAMLError):
        text = (folder / CONFIG).read_text("utf-8-sig")
        config = yaml.safe_load(text)
    is_cut_short = copy and config != copy and yaml_text(copy).startswith(text)
    if isinstance(config, dict) and not is_cut_short:
        return migrate(config)
    if copy is None:
        raise PipelineError(
            f"{folder / CONFIG} is lost or damaged, and no checkpoint holds the settings. Copy it "
            "from the run's artifacts in MLflow, or start a new run."
        )
    log.warning("%s is lost or damaged, so the run's own copy of it serves.", folder / CONFIG)
    return migrate(copy)


def read_summary(folder: Path) -> dict[str, Any]:
    return _read_rewritten(folder / SUMMARY)


def read_cursor(folder: Path) -> dict[str, Any]:
    return _read_rewritten(folder / CURSOR)


def _read_rewritten(path: Path) -> dict[str, Any]:
    """For the two files that hold nothing of their own, so that a resume or a sync mends them."""
    try:
        return dict(read_json(path, absent={}))
    except DamagedFileError:
        return {}


def _config_copies(folder: Path) -> Iterator[dict[str, Any]]:
    """Newest first."""
    yield from reversed([event["config"] for event, _ in read(folder) if "config" in event])
    for path in sorted(folder.glob(_CHECKPOINTS), reverse=True):
        if header := checkpoint_header(path):
            yield header["settings"]


def checkpoint_header(path: Path) -> dict[str, Any]:
    """All of a checkpoint but its arrays, unchecked and with no torch. Empty if it is damaged."""
    with (
        contextlib.suppress(SafetensorError, KeyError, ValueError),
        safe_open(path, "numpy") as file,
    ):
        tree = (file.metadata() or {})["tree"]  # JSON, in which every dict is a list of pairs.
        return dict(json.loads(tree, object_hook=lambda pairs: dict(pairs.get("dict", pairs))))
    return {}


def has_unsent_events(folder: Path) -> bool:
    """Whether the journal has changed since it was last sent."""
    cursor = read_cursor(folder)
    offset = cursor.get("offset", 0)
    now = checksum(folder, offset)
    return cursor.get("checksum", now) != now or any(read(folder, offset))


def locked(folder: Path) -> contextlib.AbstractContextManager[Any]:
    """Take the folder for this process, or refuse if another is training in it.

    The system frees the lock if the process dies.
    """
    folder.mkdir(parents=True, exist_ok=True)
    try:
        # The wait is for another run's uploader, which holds the lock for a moment to look.
        return FileLock(folder / _LOCK, thread_local=False).acquire(timeout=2)
    except Timeout:
        raise PipelineError(f"Another process is running {folder}. Stop it first.") from None


@contextlib.contextmanager
def unchanged_on_failure(folder: Path, game: contextlib.ExitStack) -> Iterator[None]:
    """Hold the folder while a run is made ready, which only the `game` writes in.

    On a failure the game is closed. A run gets its earlier logs back, and a new folder is removed
    unless the game has left its logs there.
    """
    logs, has_a_run = folder / GAME_LOGS, is_run(folder)
    had_lock = (folder / _LOCK).exists()
    with contextlib.ExitStack() as held:
        held.enter_context(locked(folder))
        kept = Path(held.enter_context(tempfile.TemporaryDirectory()), GAME_LOGS)
        if has_a_run and logs.exists():
            shutil.copytree(logs, kept)
        try:
            yield
        except BaseException:
            game.close()
            with contextlib.suppress(OSError):  # The first fault matters.
                if has_a_run:
                    _put_back(kept, logs)
                held.close()
                if not had_lock:
                    (folder / _LOCK).unlink(missing_ok=True)
                folder.rmdir()
            raise


def _put_back(kept: Path, folder: Path) -> None:
    for path in sorted(folder.rglob("*"), reverse=True):
        if (kept / path.relative_to(folder)).exists():
            continue
        if path.is_dir():
            path.rmdir()
        else:
            path.unlink()
    if kept.exists():
        shutil.copytree(kept, folder, dirs_exist_ok=True)
    elif folder.exists():
        folder.rmdir()


def update_summary(folder: Path, **fields: Any) -> dict[str, Any]:
    summary = fields
    with contextlib.suppress(PermissionError):  # Another program has locked it. The next one tells.
        summary = read_summary(folder) | fields
        summary["run_id"] = read_cursor(folder).get("run_id")
        write_json(folder / SUMMARY, summary)
    return summary


def if_idle(folder: Path, patience: float = 0) -> contextlib.AbstractContextManager[bool]:
    """Whether nobody trains this run. If so, nobody can start to until the block ends."""
    return if_unlocked(folder / _LOCK, patience)


def mark_if_dead(folder: Path, patience: float = 0) -> bool:
    """Mark a run as KILLED if its process died without recording its end."""
    if read_summary(folder).get("status") != "RUNNING":
        return False
    with if_idle(folder, patience) as idle:
        if not idle or read_summary(folder).get("status") != "RUNNING":
            return False
        last_heard = int(1000 * (folder / JOURNAL).stat().st_mtime)
        with contextlib.closing(Journal(folder)) as journal:
            journal.write("end", status="KILLED", time=last_heard)
        update_summary(folder, status="KILLED")
    return True
