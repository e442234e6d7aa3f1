"""Stores of another MLflow, stores that others use too, services, and servers that say no."""

import contextlib
import http.server
import shutil
import sqlite3
import threading
from pathlib import Path

import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import ENDPOINT_NOT_FOUND

from helpers import SMALL, stage, toy, train
from pipeline.cli import main
from pipeline.errors import PipelineError
from pipeline.runs.folder import read_cursor, read_summary, update_summary
from pipeline.tracking import upgrades
from pipeline.tracking.store import artifact_root, is_server
from pipeline.tracking.uploader import _close_dead_runs
from stores import client_of, runs_in

TINY = f"{toy('Echo')} algo=ppo {SMALL} max_steps=320"


@pytest.fixture(scope="module")
def older_store(tmp_path_factory):
    """As an MLflow of three revisions ago left it, with an experiment in it."""
    import sqlalchemy
    from alembic import command
    from mlflow.store.db.utils import InitialBase, _get_alembic_config

    file = tmp_path_factory.mktemp("older") / "mlflow.db"
    engine = sqlalchemy.create_engine(uri := f"sqlite:///{file.as_posix()}")
    InitialBase.metadata.create_all(engine)
    with engine.begin() as connection:
        config = _get_alembic_config(uri)
        config.attributes["connection"] = connection
        command.upgrade(config, upgrades.known_revisions()[3])
    engine.dispose()
    with contextlib.closing(sqlite3.connect(file)) as database, database:
        database.execute(
            "INSERT INTO experiments (experiment_id, name, lifecycle_stage) VALUES (7, 'earlier', 'active')"
        )
    return file


def dump(file):
    with contextlib.closing(sqlite3.connect(file)) as database:
        return list(database.iterdump())


@pytest.mark.slow
def test_our_store_is_upgraded_with_a_backup(older_store):
    Path("outputs").mkdir()
    shutil.copy(older_store, "outputs")
    train(TINY)
    stage("stage=sync")
    assert len(runs_in(client := client_of())) == 1 and client.get_experiment("7").name == "earlier"
    (backup,) = Path("outputs").glob("mlflow.db.*")
    assert backup.suffix == ".backup" and dump(backup) == dump(older_store)


@pytest.mark.slow
def test_an_upgrade_that_fails_and_one_that_is_not_ours_change_nothing(older_store, monkeypatch):
    def half_done(engine):
        with engine.begin() as connection:
            connection.exec_driver_sql("DROP TABLE tags")
        raise RuntimeError("a script failed")

    file = Path(shutil.copy(older_store, "mlflow.db")).absolute()
    monkeypatch.setattr("mlflow.store.db.utils._upgrade_db", half_done)
    with pytest.raises(PipelineError, match="as it was: a script failed"):
        client_of(".")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{file.as_posix()}")
    with pytest.raises(PipelineError, match="Back it up, and then run: mlflow db upgrade"):
        client_of("outputs")
    assert dump(file) == dump(older_store)
    with contextlib.closing(sqlite3.connect(file)) as database, database:
        database.execute("UPDATE alembic_version SET version_num = 'later'")
    with pytest.raises(PipelineError, match="a newer MLflow"):
        client_of(".")


@pytest.mark.parametrize("root", ["mlflow-artifacts:/1", "file:///away/mlartifacts/1"])
def test_only_our_runs_are_pointed_elsewhere(root):
    client = client_of()
    theirs = client.create_run(client.create_experiment("pipeline", root)).info
    root = client.get_experiment("1").artifact_location  # On Windows, MLflow adds the drive.
    folder = train(TINY).folder
    if root.startswith("mlflow"):
        stage("stage=sync")
        assert "Toy.onnx" in [
            each.path for each in client.list_artifacts(read_summary(folder)["run_id"])
        ]
    else:  # One of ours, whose files are on the drive that is away.
        ours = client.create_run("1", tags={"pipeline.uid": "a"}).info
        assert client_of().get_run(ours.run_id).info.artifact_uri == ours.artifact_uri
    assert client_of().get_run(theirs.run_id).info.artifact_uri == theirs.artifact_uri
    assert client.get_experiment("1").artifact_location == root


def test_an_arn_is_a_service():
    arn = "arn:aws:sagemaker:eu-west-1:123456789012:mlflow-tracking-server/mine"
    assert is_server(arn) and artifact_root(arn, Path()) is None


def test_a_service_with_no_logged_models_still_gets_the_whole_run(monkeypatch):
    def missing(*arguments, **keywords):
        raise MlflowException("failed with error code 404 != 200", error_code=ENDPOINT_NOT_FOUND)

    monkeypatch.setattr(MlflowClient, "search_logged_models", missing)
    folder = train(TINY).folder
    stage("stage=sync")
    assert not read_cursor(folder)["queue"]
    assert "Toy.onnx" in [
        each.path for each in client_of().list_artifacts(read_summary(folder)["run_id"])
    ]


def test_a_sweep_stands_though_the_server_refuses_its_report(monkeypatch, said):
    def too_many(*arguments):
        raise MlflowException("too many 429 error responses")

    monkeypatch.setattr(MlflowClient, "get_metric_history", too_many)
    monkeypatch.setattr("pipeline.tracking.live._uploader", lambda *_: contextlib.nullcontext())
    main.run(["-m", *TINY.split(), "evaluation.gif=false", "seed=0"])
    (sweep,) = Path("outputs").glob("*_sweep")
    assert read_summary(sweep)["status"] == "FINISHED" and "No report: Cannot read" in said.text


class EmptyServer(http.server.BaseHTTPRequestHandler):
    def answer(self):
        self.server.asked.append(self.path)
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.send_response(200)
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"{}")

    do_GET = do_POST = answer

    def log_message(self, *arguments): ...


def test_an_offline_run_that_died_is_not_sent_to_a_server_unasked(monkeypatch):
    folder = train(TINY).folder
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), EmptyServer) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"http://127.0.0.1:{server.server_port}")
        update_summary(folder, status="RUNNING")
        with pytest.raises(PipelineError, match="there is no 'pipeline'"):
            stage("stage=ui")
        update_summary(folder, status="RUNNING")
        _close_dead_runs(uri, folder.parent)
        server.shutdown()
    assert read_summary(folder)["status"] == "KILLED"
    assert [
        path
        for path in server.asked
        if "experiments/search" not in path and "server-info" not in path
    ] == []
