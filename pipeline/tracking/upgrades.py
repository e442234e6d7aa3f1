"""Bringing a SQLite store up to the installed MLflow. Its own upgrade keeps no backup."""

import contextlib
import logging
import sqlite3
from functools import cache
from pathlib import Path

from pipeline.errors import PipelineError
from pipeline.system import shell

log = logging.getLogger(__name__)


def upgrade(store: Path, is_ours: bool) -> None:
    """The work is done on a copy, so a failure or a kill leaves the store as it was."""
    found = _revision_of(store)
    if found is None or found == (revisions := known_revisions())[0]:
        return
    if found not in revisions:
        raise PipelineError(f"{store} was written by a newer MLflow. Upgrade mlflow to open it.")
    if not is_ours:
        how = shell.command("db", "upgrade", f"sqlite:///{store.as_posix()}", program="mlflow")
        raise PipelineError(
            f"{store} is from an older MLflow, and other programs may use it. Back it up, and "
            f"then run: {how}"
        )
    import sqlalchemy
    from mlflow.store.db.utils import _upgrade_db

    backup = store.with_name(f"{store.name}.{found}.backup")
    work = store.with_name(f"{store.name}.upgrading")
    try:
        _copy(store, backup)
        work.unlink(missing_ok=True)
        _copy(store, work)
        engine = sqlalchemy.create_engine(f"sqlite:///{work.as_posix()}")
        try:
            _upgrade_db(engine)
        finally:
            engine.dispose()
        _copy(work, store)
    except Exception as error:  # Alembic passes on the errors of MLflow's own scripts.
        raise PipelineError(
            f"Cannot upgrade {store} for this MLflow, so it is as it was: {error}\nInstall the "
            "earlier mlflow again, or move the store away and let stage=sync make a new one."
        ) from error
    finally:
        work.unlink(missing_ok=True)
    log.info("Upgraded %s for this MLflow. The old one is %s.", store, backup.name)


def _revision_of(store: Path) -> str | None:
    """None for a database that MLflow has yet to fill."""
    try:
        with contextlib.closing(sqlite3.connect(store, timeout=60)) as database:
            tables = database.execute("SELECT name FROM sqlite_master").fetchall()
            if ("alembic_version",) not in tables:
                return None
            row = database.execute("SELECT version_num FROM alembic_version").fetchone()
    except sqlite3.DatabaseError as error:
        raise PipelineError(
            f"Cannot read {store}: {error}. If it is damaged, move it away, and let stage=sync "
            "make a new one."
        ) from None
    return str(row[0]) if row else None


@cache
def known_revisions() -> list[str]:
    """Newest first."""
    from alembic.script import ScriptDirectory
    from mlflow.store.db.utils import _get_alembic_config

    scripts = ScriptDirectory.from_config(_get_alembic_config(db_url=""))
    return [script.revision for script in scripts.walk_revisions()]


def _copy(source: Path, target: Path) -> None:
    """In one transaction, so a process that has either open never sees half of it."""
    with (
        contextlib.closing(sqlite3.connect(source, timeout=60)) as old,
        contextlib.closing(sqlite3.connect(target, timeout=60)) as new,
    ):
        old.backup(new)
