"""`stage=runs` and `stage=prune`: what is on the disk, and freeing what is no longer needed."""

import contextlib
import logging
import re
import shutil
from collections.abc import Generator, Iterator
from pathlib import Path

from pipeline.errors import PipelineError
from pipeline.runs import checkpoints, replays
from pipeline.runs.folder import (
    if_idle,
    mark_if_dead,
    read_cursor,
    read_summary,
    run_folders,
    saved_config,
)
from pipeline.system.files import remove
from pipeline.tracking.orphans import orphans
from pipeline.tracking.relocation import ARTIFACTS
from pipeline.tracking.store import STORE, connect, store_file, store_uri

log = logging.getLogger(__name__)
_SOURCE = re.compile(r"([^'\",@]+?)(?:@|checkpoints[\\/]+step-)(\d+)")


def list_runs(output_dir: Path, run: Path | None) -> None:
    """A sweep's size is that of all its jobs."""
    rows = [("Status", "Steps", "Score", "Size", "Folder")]
    for folder in _folders(output_dir, run):
        mark_if_dead(folder)
        summary = read_summary(folder)
        # A search and a run of format 1 or 2 have their result only as `eval_return`.
        score = summary["score"] if summary.get("scores") else summary.get("eval_return")
        shown = "-" if score is None else f"{score:.4g}"
        steps, size = f"{summary.get('steps', 0):,}", _megabytes(_size(folder))
        rows.append(
            (str(summary.get("status", "-")), steps, shown, size, _short(folder, output_dir))
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for status, *figures, name in rows:
        aligned = (each.rjust(width) for each, width in zip(figures, widths[1:], strict=False))
        log.info("%s", "  ".join([status.ljust(widths[0]), *aligned, name]))
    if not run:
        store = _size(output_dir / STORE) + _size(output_dir / ARTIFACTS)
        log.info(
            "In all: %s, of which the store has %s.", *map(_megabytes, (_size(output_dir), store))
        )


def prune(output_dir: Path, run: Path | None, delete: bool) -> None:
    """Every run keeps its models, its best weights and its newest checkpoint."""
    freed = 0
    with contextlib.closing(_unneeded(output_dir, run)) as unneeded:
        for path, reason in unneeded:
            size = _size(path)
            log.info("%10s  %s: %s", _megabytes(size), _short(path, output_dir), reason)
            if delete and path.is_dir():
                shutil.rmtree(path)
            elif delete:
                remove(path)
            freed += size
    if not freed:
        log.info("There is nothing to prune.")
    elif delete:
        log.info("Freed %s.", _megabytes(freed))
    else:
        log.info(
            "That is %s. Nothing was deleted. To delete it, add delete=true.", _megabytes(freed)
        )


def _unneeded(output_dir: Path, run: Path | None) -> Generator[tuple[Path, str], None, None]:
    """A run's files are given while it is locked, so that it cannot resume meanwhile."""
    folders = _folders(output_dir, run)
    named = _sources_named_in([*run_folders(output_dir), *folders])
    for folder in folders:
        own = (folder.name, read_cursor(folder).get("run_id") or folder.name)
        in_use = {step for source, step in named if source.endswith(own)}
        with if_idle(folder) as idle:
            if idle:
                yield from _unneeded_in(folder, in_use)
    store = output_dir / STORE
    if not run and store.exists() and store_file(uri := store_uri(output_dir)) == store:
        connect(uri, output_dir)  # Which upgrades it, and follows a move.
        yield from orphans(store, {read_cursor(folder).get("run_id", "") for folder in folders})


def _sources_named_in(folders: list[Path]) -> set[tuple[str, int]]:
    """Each RUN and STEP that a run needs to resume, as an opponent, or a sweep's job to start."""
    texts = []
    for folder in folders:
        with contextlib.suppress(PipelineError):  # Such a run cannot resume anyway.
            settings = saved_config(folder)
            spent = ("fork", "init_from") if checkpoints.listed(folder) else ()
            texts.append(str({key: value for key, value in settings.items() if key not in spent}))
    found = (match for text in texts for match in _SOURCE.finditer(text))
    return {(match[1].rstrip("/\\"), int(match[2])) for match in found}


def _unneeded_in(folder: Path, in_use: set[int]) -> Iterator[tuple[Path, str]]:
    try:
        latest = checkpoints.read_latest(folder)
    except PipelineError as error:
        log.warning("%s Nothing of that run is pruned.", error)
        return
    if latest is None:
        return
    for step, path in checkpoints.listed(folder).items():
        if step < latest["steps"] and step not in in_use:
            yield path, "an earlier checkpoint"
    finished = read_summary(folder).get("status") == "FINISHED"
    for step, path in replays.listed(folder).items():
        if step in in_use:
            continue
        if step < latest["steps"]:
            yield path, "an earlier checkpoint's replay buffer"
        elif finished:
            yield path, "a finished run's replay buffer, which a resume would fill again"


def _folders(output_dir: Path, run: Path | None) -> list[Path]:
    folders = [run, *run_folders(run)] if run else run_folders(output_dir)
    if not folders and not (output_dir / STORE).exists():
        raise PipelineError(f"There is no run under {output_dir}. Check output_dir.")
    return sorted(folders)


def _size(path: Path) -> int:
    total = 0
    for each in (path, *path.rglob("*")):
        with contextlib.suppress(FileNotFoundError):  # A run that trains replaces its files.
            total += each.lstat().st_size if each.is_file() else 0
    return total


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


def _short(path: Path, output_dir: Path) -> str:
    return str(path.relative_to(output_dir) if path.is_relative_to(output_dir) else path)
