"""The folders that `--run-id` and `--initialize-from` name."""

import contextlib
import logging
import shutil
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from pipeline.errors import PipelineError
from pipeline.runs.folder import is_run, is_unused, locked, saved_config
from pipeline.runs.journal import JOURNAL
from pipeline.system.files import patiently, safe_name

log = logging.getLogger(__name__)


def run_folder(results: Path, run_id: str) -> Path:
    """A run id may have folders in it, as in ML-Agents, but it cannot leave the results."""
    parts = PurePosixPath(run_id.replace("\\", "/")).parts
    if not parts or parts[0] == "/" or ".." in parts or parts[0] == "mlartifacts":
        raise PipelineError(f"run_id: '{run_id}' cannot name a folder of its own in {results}.")
    return results.expanduser().absolute().joinpath(*(safe_name(part, 248) for part in parts))


def source_folder(results: Path, run_id: str) -> Path:
    """The run that --initialize-from names: by its id, or by a path, perhaps from the results."""
    with contextlib.suppress(PipelineError):
        if (folder := run_folder(results, run_id)).exists():
            return folder
    within = results.expanduser() / run_id
    return (Path(run_id) if Path(run_id).exists() and not within.exists() else within).absolute()


def require_run(folder: Path, flag: str) -> None:
    if not (is_run(folder) or folder.is_file() or any(folder.glob("*/*.pt"))):
        raise PipelineError(
            f"{flag}: there is no run in {folder}. Check the run id and --results-dir."
        )


def continuation(folder: Path) -> Path:
    """Where one of ML-Agents' runs goes on, so that none of its own files is replaced."""
    return folder.with_name(f"{folder.name}-continued")


def require_continuation(folder: Path, source: Path) -> None:
    """Refuse a folder of that name which holds some other run."""
    began_from = saved_config(folder).get("continue_from") if (folder / JOURNAL).exists() else None
    if began_from and Path(began_from).name == source.name:  # The results may have been moved.
        return
    if not is_unused(folder):
        raise PipelineError(
            f"--resume: the run would go on in {folder}, which holds another. Rename that, "
            "or give another --run-id."
        )


@contextlib.contextmanager
def set_aside(folder: Path, force: bool) -> Iterator[Path | None]:
    """With `force`, move an earlier run out of the folder, and give the place that it has gone to.

    It comes back if the block fails before a new run has opened there.
    """
    if is_unused(folder):
        yield None
        return
    if not force:
        raise PipelineError(
            f"{folder} holds an earlier run. Add --resume to go on with it, add --force to start "
            "again, or give another --run-id."
        )
    with locked(folder):  # Refuses one that is still running.
        now = time.strftime("%Y-%m-%d_%H-%M-%S")
        aside = folder.with_name(f"{safe_name(folder.name)}.replaced-{now}")
    try:
        patiently(lambda: folder.rename(aside))
    except PermissionError:
        raise PipelineError(
            f"--force: {folder} cannot be renamed. Close any program that has a file open in it, "
            "such as TensorBoard, or give another --run-id."
        ) from None
    log.info("The earlier run is now in %s.", aside)
    try:
        yield aside
    except BaseException:
        if is_unused(folder):
            shutil.rmtree(folder, ignore_errors=True)
            patiently(lambda: aside.rename(folder))
            log.info("It is back in %s, since the new run did not start.", folder)
        raise
