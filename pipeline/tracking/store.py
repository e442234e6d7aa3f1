"""Where the MLflow store is, and opening it safely. MLflow is imported only when it is needed."""

import importlib
import logging
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from pipeline.tracking.relocation import ARTIFACTS, follow_move
from pipeline.tracking.upgrades import known_revisions, upgrade

if TYPE_CHECKING:
    from mlflow import MlflowClient

STORE = "mlflow.db"
#: The tag that names a run before any store has given it an id.
UID = "pipeline.uid"
#: The time of the last event that the store has. One restored from a backup is behind the cursor.
DELIVERED = "pipeline.delivered"
#: MLflow's limit on a parameter's value, in characters.
LONGEST_VALUE = 6000
_SQLITE = "sqlite:///"
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql", "file:")
_STORE_VARIABLES = ("MLFLOW_", "DATABRICKS_")
#: MLflow reads these on import. It must call nobody but the store, and never wait long for it.
ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0",
}


def store_uri(output_dir: Path) -> str:
    uri = os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}{(output_dir / STORE).as_posix()}"
    file = store_file(uri)
    return f"{_SQLITE}{file.as_posix()}" if file else uri


def store_file(uri: str) -> Path | None:
    return Path(uri.removeprefix(_SQLITE)).absolute() if uri.startswith(_SQLITE) else None


def is_server(uri: str) -> bool:
    """Whether the store is a service, with a UI and a place for artifacts of its own."""
    return uri.startswith(("databricks", "arn:")) or (
        "://" in uri and not uri.startswith(_DATABASES)
    )


def without_password(uri: str) -> str:
    return re.sub(r"(?<=://).*@|\?.*", "", uri).rstrip("/")


def artifact_root(uri: str, output_dir: Path) -> str | None:
    """Where a new experiment's files go. A service chooses for itself."""
    return None if is_server(uri) else (_home(uri, output_dir) / ARTIFACTS).as_uri()


def worker_variables() -> dict[str, str]:
    """What a process on another machine needs to reach the same store."""
    return {name: value for name, value in os.environ.items() if name.startswith(_STORE_VARIABLES)}


def _home(uri: str, output_dir: Path) -> Path:
    return file.parent if (file := store_file(uri)) else output_dir


def creation_lock(uri: str, output_dir: Path) -> FileLock:
    """MLflow's creation of a store or an experiment fails when two processes do it at once."""
    folder = _home(uri, output_dir)
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / "mlflow.lock")


def _set_environment() -> None:
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)


def load_ahead() -> None:
    """What the first `connect` to the usual store would spend seconds on. It opens nothing."""
    _set_environment()
    importlib.import_module("mlflow.store.tracking.sqlalchemy_store")
    known_revisions()


def connect(uri: str, output_dir: Path) -> "MlflowClient":
    _set_environment()
    import mlflow

    for name in ("mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.ERROR)
    if is_server(uri):
        return mlflow.MlflowClient(uri)
    with creation_lock(uri, output_dir):
        if (file := store_file(uri)) and not file.exists():
            _create(file)
        elif file:
            upgrade(file, is_ours=file == (output_dir / STORE).absolute())
        client = mlflow.MlflowClient(uri)
        if file:
            follow_move(file)
        return client


def _create(file: Path) -> None:
    """Under another name first: a store whose creation was interrupted never opens again."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    for leftover in file.parent.glob(f"{file.name}.partial*"):
        leftover.unlink()
    partial = file.with_name(f"{file.name}.partial{os.getpid()}")
    artifacts = (file.parent / ARTIFACTS).as_uri()
    SqlAlchemyStore(f"{_SQLITE}{partial.as_posix()}", artifacts).engine.dispose()
    partial.replace(file)
