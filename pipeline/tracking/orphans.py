"""The files beside our own store that no run's folder or model stands behind any more."""

import contextlib
import sqlite3
from collections.abc import Collection, Iterator
from pathlib import Path

from pipeline.runs.folder import LATEST
from pipeline.tracking.relocation import ARTIFACTS

_RUNS = """
    SELECT run_uuid, lifecycle_stage,
        (SELECT value FROM tags WHERE key = 'pipeline.uid' AND run_uuid = runs.run_uuid),
        (SELECT value FROM tags WHERE key = 'pipeline.folder' AND run_uuid = runs.run_uuid)
    FROM runs
"""
_MODELS = "SELECT model_id, lifecycle_stage, source_run_id FROM logged_models"
_REGISTERED = "SELECT source, storage_location, run_id FROM model_versions"


def orphans(store: Path, with_folders: Collection[str]) -> Iterator[tuple[Path, str]]:
    """Each with its reason. Other programs' runs, and what is registered, are never among them."""
    with contextlib.closing(sqlite3.connect(store, timeout=60)) as database:
        runs = {run: rest for run, *rest in database.execute(_RUNS)}
        models = {model: rest for model, *rest in database.execute(_MODELS)}
        registered = str(database.execute(_REGISTERED).fetchall())
    gone = set()  # our runs that were deleted both in MLflow and on the disk
    root = store.parent / ARTIFACTS
    for files in sorted([*root.glob("*/artifacts"), *root.glob("*/*/artifacts")]):
        run = files.parent.name
        if run in models or run in with_folders or run not in runs:
            continue
        stage, uid, writer = runs[run]
        if not uid or (writer and Path(writer.partition(" ")[2]).exists()):
            continue
        if stage == "deleted" and run not in registered:
            gone.add(run)
            yield files.parent, "its run was deleted in MLflow, and its folder is gone"
        elif (files / LATEST).exists():
            yield files / LATEST, "its run's folder is gone, so this is all that could resume it"
    for folder in sorted([*root.glob("models/m-*"), *root.glob("*/models/m-*")]):
        stage, run = models.get(folder.name, (None, None))
        is_ours = run in runs and runs[run][1]  # Only our runs have a uid.
        if is_ours and folder.name not in registered and (stage == "deleted" or run in gone):
            yield folder, "a model that was replaced or deleted, and is not registered"
