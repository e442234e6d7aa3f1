"""Real MLflow stores and servers, and ways to look into them."""

import contextlib
import socket
import subprocess
import urllib.request
from pathlib import Path

from helpers import wait_until
from pipeline.runs.journal import curves
from pipeline.system import processes
from pipeline.tracking.store import connect, store_uri


def client_of(output_dir="outputs"):
    folder = Path(output_dir).absolute()
    return connect(store_uri(folder), folder)


def runs_in(client, experiment="pipeline"):
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def assert_every_point_arrived_once(client, run_id, folder):
    for key, points in curves(folder).items():
        history = sorted((m.step, m.value) for m in client.get_metric_history(run_id, key))
        assert history == sorted(points) and len({step for step, _ in history}) == len(history)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_up(port):
    with contextlib.suppress(OSError):
        return urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=2).status == 200


@contextlib.contextmanager
def mlflow_server(port, store="server"):
    store = Path(store).absolute()
    client_of(store)
    arguments = ["server", "--workers=1", "--host=127.0.0.1", f"--port={port}"]
    arguments += [
        f"--backend-store-uri={store_uri(store)}",
        f"--artifacts-destination={store.as_uri()}/files",
    ]
    variables = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    server = processes.start_module(
        "mlflow",
        *arguments,
        variables=variables,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        wait_until(lambda: is_up(port))
        yield server
    finally:
        processes.stop(server, 0)
