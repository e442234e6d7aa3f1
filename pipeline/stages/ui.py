"""`stage=ui` and `stage=sync`: looking at the store, and bringing it up to date."""

import logging
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from pipeline import processes, shell
from pipeline.errors import PipelineError
from pipeline.files import read_json
from pipeline.interrupts import Interrupts
from pipeline.tracking.delivery import Delivery
from pipeline.tracking.folder import CURSOR, mark_if_dead, run_folders
from pipeline.tracking.store import (
    ENVIRONMENT,
    connect,
    is_server,
    runs_page,
    store_file,
    store_uri,
)

log = logging.getLogger(__name__)


def how_to_open(folder: Path, output_dir: Path, experiment: str) -> str:
    """The line that ends a run."""
    uri, cursor = store_uri(output_dir), read_json(folder / CURSOR)
    where = [] if output_dir == Path("outputs").absolute() else [f"output_dir={output_dir}"]
    if not cursor:
        return f"To send it to MLflow: {shell.command('stage=sync', *where)}"
    if is_server(uri):
        return f"MLflow: {_without_password(uri)}{runs_page(cursor['experiment_id'])}"
    return f"To see it in MLflow: {shell.command('stage=ui', *where, experiment=experiment)}"


def _without_password(uri: str) -> str:
    scheme, _, rest = uri.partition("://")
    return f"{scheme}://{rest.rpartition('@')[2]}".rstrip("/")


def sync(folders: list[Path], output_dir: Path, quietly: bool = False) -> None:
    uri = store_uri(output_dir)
    if not folders:
        raise PipelineError(f"There is no run under {output_dir}. Check output_dir.")
    for folder in folders:
        mark_if_dead(folder)
        try:
            Delivery(folder, uri, output_dir).catch_up()
        except Exception as error:  # MLflow passes on the errors of many libraries.
            raise PipelineError(
                f"Cannot send {folder} to MLflow: {error}\nNothing is lost. Check "
                "MLFLOW_TRACKING_URI, and try again."
            ) from None
        if not quietly:
            log.info("%s is MLflow run %s.", folder, read_json(folder / CURSOR).get("run_id"))


def serve(output_dir: Path, experiment: str, port: int) -> None:
    """Run the MLflow UI on loopback until Ctrl-C."""
    uri = store_uri(output_dir)
    if (file := store_file(uri)) and not file.exists():
        raise PipelineError(f"There is no store at {file}. Train first, or check output_dir.")
    if dead := [folder for folder in run_folders(output_dir) if mark_if_dead(folder)]:
        sync(dead, output_dir)
    found = connect(uri, output_dir).get_experiment_by_name(experiment)
    page = runs_page(found.experiment_id) if found else ""
    if is_server(uri):
        log.info("The store has a UI of its own: %s%s", _without_password(uri), page)
        return
    if _answers(port):
        raise PipelineError(
            f"Port {port} is in use. Stop what is using it, or give another port=N."
        )
    log.info("Starting the MLflow UI.")
    variables = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_BACKEND_STORE_URI": uri}
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "ui",
        "--workers=1",
        "--host=127.0.0.1",
        f"--port={port}",
    ]
    logs = output_dir / "ui.log"
    with Interrupts(), logs.open("wb") as output:
        server = processes.start(
            command,
            env=ENVIRONMENT | os.environ | variables,
            cwd=output_dir,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
        try:
            while server.poll() is None and not _answers(port):
                time.sleep(0.2)
            if server.poll() is None:
                log.info("Open http://127.0.0.1:%d%s (Ctrl-C stops it)", port, page)
            while server.poll() is None:
                time.sleep(0.2)
            raise PipelineError(f"The MLflow UI exited with code {server.returncode}. See {logs}.")
        finally:
            processes.stop(server, 0)


def _answers(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
