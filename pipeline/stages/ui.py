"""`stage=ui`: serving MLflow's UI for the store, and telling the user how to open it."""

import logging
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

from pipeline import processes, shell
from pipeline.errors import PipelineError
from pipeline.files import read_json
from pipeline.interrupts import Interrupts
from pipeline.stages.sync import sync
from pipeline.tracking.delivery import Delivery
from pipeline.tracking.folder import CURSOR, mark_if_dead, run_folders
from pipeline.tracking.store import (
    ENVIRONMENT,
    artifact_root,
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
        return f"MLflow: {_address(uri, runs_page(cursor['experiment_id']))}"
    return f"To see it in MLflow: {shell.command('stage=ui', *where, experiment=experiment)}"


def _address(uri: str, page: str) -> str:
    """With no password in it. A service such as Databricks has pages of its own."""
    server = re.sub(r"(?<=://).*@", "", uri).rstrip("/")
    return server + page if uri.startswith(("http://", "https://")) else server


def serve(output_dir: Path, experiment: str, port: int) -> None:
    """Run the MLflow UI on loopback until Ctrl-C."""
    uri = store_uri(output_dir)
    file, folders = store_file(uri), run_folders(output_dir)
    if file and not file.exists() and not folders:
        raise PipelineError(f"There is no store at {file}. Train first, or check output_dir.")
    # Runs may have been made offline or copied here. Only `stage=sync` sends those to a server.
    folders = [
        folder
        for folder in folders
        if mark_if_dead(folder) or (file and Delivery(folder, uri, output_dir).is_behind())
    ]
    if folders:
        log.info("Bringing the store up to date.")
        sync(folders, output_dir, quietly=True)
    found = connect(uri, output_dir).get_experiment_by_name(experiment)
    page = runs_page(found.experiment_id) if found else ""
    if is_server(uri):
        log.info("The store has a UI of its own: %s", _address(uri, page))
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
        # So that an experiment that is made in the UI keeps its files where ours do.
        f"--default-artifact-root={artifact_root(uri, output_dir)}",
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
