"""Running MLflow's UI for a local store."""

import itertools
import logging
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from pipeline.errors import PipelineError
from pipeline.system import processes
from pipeline.system.interrupts import Interrupts
from pipeline.tracking.store import ENVIRONMENT, artifact_root

log = logging.getLogger(__name__)
#: The default, which macOS keeps for AirPlay.
_AIRPLAY_PORT = 5000


def serve_ui(uri: str, output_dir: Path, port: int | None, page: str) -> None:
    """Serve on loopback until a signal comes. The address of `page` is printed once it is up."""
    port = port or _AIRPLAY_PORT
    if port == _AIRPLAY_PORT and _is_listening(port):
        port = next(free for free in itertools.count(port) if not _is_listening(free))
        log.info("Port %d is in use, so the UI takes %d.", _AIRPLAY_PORT, port)
    if _is_listening(port):
        raise PipelineError(
            f"Port {port} is in use. Stop what is using it, or give another port=N."
        )
    log.info("Starting the MLflow UI.")
    variables = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_BACKEND_STORE_URI": uri}
    command = [sys.executable, "-m", "mlflow", "ui", "--workers=1", "--host=127.0.0.1"]
    # With this root, an experiment that is made in the UI keeps its files where ours do.
    command += [f"--port={port}", f"--default-artifact-root={artifact_root(uri, output_dir)}"]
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
            while server.poll() is None and not _is_listening(port):
                time.sleep(0.2)
            if server.poll() is None:
                log.info("Open http://127.0.0.1:%d%s (Ctrl-C stops it)", port, page)
            while server.poll() is None:
                time.sleep(0.2)
            raise PipelineError(f"The MLflow UI exited with code {server.returncode}. See {logs}.")
        finally:
            processes.stop(server, 0)


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
