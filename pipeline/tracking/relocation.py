"""Keeping a local store's artifacts within reach, wherever its folder goes.

MLflow stores the absolute address of every run's and model's files, and has no call that changes
one. So these functions edit the SQLite file themselves.
"""

import contextlib
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

ARTIFACTS = "mlartifacts"
_PROXY = "mlflow-artifacts:"
_ADDRESSES = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
_OURS = "SELECT run_uuid FROM tags WHERE key = 'pipeline.uid'"
#: The address of each of our runs and of their models, with its experiment's.
_OUR_ADDRESSES = f"""
    SELECT artifact_uri, experiment_id FROM runs WHERE run_uuid IN ({_OURS})
    UNION
    SELECT artifact_location, experiment_id FROM logged_models WHERE source_run_id IN ({_OURS})
"""


def follow_move(store: Path) -> None:
    """Point our runs and models at their files, if those have moved here with the store.

    A database that was moved alone keeps its addresses, and so do other programs' runs.
    """
    here = store.parent / ARTIFACTS
    with _opened(store) as database:
        moved = set()
        for address, experiment in database.execute(_OUR_ADDRESSES).fetchall():
            match = re.fullmatch(rf"(file://.*/{ARTIFACTS})/(.+)", address)
            if match and match[1] != here.as_uri() and (here / unquote(match[2])).exists():
                _readdress(database, address, f"{here.as_uri()}/{match[2]}")
                moved.add((experiment, match[1]))
        for experiment, root in moved:  # So that its next runs go here too.
            database.execute(
                "UPDATE experiments SET artifact_location = "
                ":new || substr(artifact_location, length(:old) + 1) WHERE experiment_id = :id "
                "AND substr(artifact_location || '/', 1, length(:old) + 1) = :old || '/'",
                {"old": root, "new": here.as_uri(), "id": experiment},
            )


def bypass_proxy(store: Path, address: str) -> None:
    """For a new run or model of ours. A server's experiment gives it an address on that server."""
    if address.startswith(f"{_PROXY}/"):
        root = (store.parent / ARTIFACTS).as_uri()
        with _opened(store) as database:
            _readdress(database, address, root + address.removeprefix(_PROXY))


@contextlib.contextmanager
def _opened(store: Path) -> Iterator[sqlite3.Connection]:
    """For one transaction."""
    with contextlib.closing(sqlite3.connect(store, timeout=60)) as database, database:
        yield database


def _readdress(database: sqlite3.Connection, old: str, new: str) -> None:
    """Move every address at or under `old`."""
    for table, column in _ADDRESSES:
        database.execute(
            f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
            f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
            {"old": old, "new": new},
        )
