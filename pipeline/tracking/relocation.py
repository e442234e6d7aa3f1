"""Keeping a local store's artifacts within reach, wherever its folder goes.

MLflow stores the absolute address of every run's and model's files, and has no call that changes
one. So these functions edit the SQLite file themselves.
"""

import contextlib
import re
import sqlite3
from pathlib import Path
from urllib.request import url2pathname

ARTIFACTS = "mlartifacts"
_PROXY = "mlflow-artifacts:"
_ADDRESSES = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
_OUR_RUNS = "SELECT artifact_uri FROM runs JOIN tags USING (run_uuid) WHERE key = 'pipeline.uid'"


def follow_move(store: Path) -> None:
    """Point a store that was moved or copied at the artifacts beside it.

    A database that was moved alone keeps its addresses, and so do other programs' experiments.
    """
    here = store.parent / ARTIFACTS
    with contextlib.closing(sqlite3.connect(store, timeout=60)) as database:
        addresses = database.execute(_OUR_RUNS).fetchall()
    done = {here.as_uri()}
    for (address,) in addresses:
        if (match := re.fullmatch(rf"(file://(.*/{ARTIFACTS}))/(.+)", address)) is None:
            continue
        root, path, run = match.groups()
        if root not in done and ((here / run).exists() or not Path(url2pathname(path)).exists()):
            _readdress(store, root, here.as_uri())
            done.add(root)


def bypass_proxy(store: Path, location: str) -> None:
    """An experiment made in a UI has an address that only that UI's server can write to."""
    if location.startswith(f"{_PROXY}/"):
        root = (store.parent / ARTIFACTS).as_uri()
        _readdress(store, location, root + location.removeprefix(_PROXY))


def _readdress(store: Path, old: str, new: str) -> None:
    """Move every address at or under `old`, in one transaction."""
    with contextlib.closing(sqlite3.connect(store, timeout=60)) as database, database:
        for table, column in _ADDRESSES:
            database.execute(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                {"old": old, "new": new},
            )
