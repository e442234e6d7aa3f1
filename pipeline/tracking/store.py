"""Where the MLflow store is, and opening it safely. MLflow is imported only when it is needed."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

if TYPE_CHECKING:
    from mlflow import MlflowClient

STORE = "mlflow.db"
_SQLITE = "sqlite:///"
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
    return uri.startswith(("http://", "https://"))


def runs_page(experiment_id: str) -> str:
    """Without the query, a fresh browser opens the page for generative models."""
    return f"/#/experiments/{experiment_id}/runs?workflowType=machine_learning"


def creation_lock(uri: str, output_dir: Path) -> FileLock:
    """MLflow's creation of a store or an experiment fails when two processes do it at once."""
    folder = file.parent if (file := store_file(uri)) else output_dir
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / "mlflow.lock")


def connect(uri: str, output_dir: Path) -> "MlflowClient":
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    import mlflow

    for name in ("mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.ERROR)
    if is_server(uri):
        return mlflow.MlflowClient(uri)
    with creation_lock(uri, output_dir):
        if (file := store_file(uri)) and not file.exists():
            _create(file)
        return mlflow.MlflowClient(uri)


def _create(file: Path) -> None:
    """Under another name first: a store whose creation was interrupted never opens again."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    for leftover in file.parent.glob(f"{file.name}.partial*"):
        leftover.unlink()
    partial = file.with_name(f"{file.name}.partial{os.getpid()}")
    artifacts = (file.parent / "mlartifacts").as_uri()
    SqlAlchemyStore(f"{_SQLITE}{partial.as_posix()}", artifacts).engine.dispose()
    partial.replace(file)
