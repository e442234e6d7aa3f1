"""Results that are moved, damaged, deleted or refused, and still arrive whole."""

import contextlib
import http.client
import http.server
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import mlflow
import pytest
import yaml
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache

import pipeline
from helpers import QUIET, ROOT, SMALL, settings, stage, start, toy, train, wait_until, weights
from pipeline.errors import PipelineError
from pipeline.runs import checkpoints
from pipeline.runs.folder import run_folders
from pipeline.runs.journal import curves
from pipeline.runs.run import Identity
from pipeline.settings.groups import Groups
from pipeline.settings.overrides import Override
from pipeline.stages.sync import sync
from pipeline.stages.train import train as train_with
from pipeline.system.files import read_json
from pipeline.tracking.store import connect, store_uri
from pipeline.tracking.uploader import follow
from stores import assert_every_point_arrived_once, client_of, free_port, mlflow_server, runs_in

TINY = f"{toy('Echo')} algo=ppo {SMALL} max_steps=640 summary_freq=64"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A store with one run, whose best model is registered."""
    outputs = tmp_path_factory.mktemp("original") / "Zoë's runs, 100%"
    pipeline.train(*(QUIET + TINY).split(), output_dir=outputs)
    sync(run_folders(outputs), outputs)
    (run,) = runs_in(client := client_of(outputs))
    client.create_registered_model("echo")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", store_uri(outputs))
        client.create_model_version("echo", run.data.tags["model.best"])
    return outputs


@pytest.fixture
def folder(original):
    """That run, in a copy of its store at `outputs`."""
    shutil.copytree(original, "outputs")
    _artifact_repos_cache.clear()  # MLflow keeps each run's address for as long as a process lives.
    return next(Path("outputs").absolute().glob("*/journal.jsonl")).parent


def resume(folder, steps=1280):
    stage(f"resume={folder} max_steps={steps}")
    stage("stage=sync")


def train_into(folder, callback, line=""):
    train_with(settings(f"{TINY} {line}"), Identity(folder.name, "pipeline"), folder, [callback])


def assert_whole(client, folder):
    """The folder's run is finished in MLflow, with its curves, files and models."""
    run = client.get_run(read_json(folder / "summary.json")["run_id"])
    assert (run.info.status, run.info.lifecycle_stage) == ("FINISHED", "active")
    assert_every_point_arrived_once(client, run.info.run_id, folder)
    fetched = Path(client.download_artifacts(run.info.run_id, "", "."))
    (model,) = folder.glob("*.onnx")
    assert (fetched / model.name).read_bytes() == model.read_bytes()
    assert read_json(fetched / "summary.json")["status"] == "FINISHED"
    logged = run.data.tags["model.model"].removeprefix("models:/")
    assert "model.onnx" in [each.path for each in client.list_logged_model_artifacts(logged)]
    return run


@pytest.mark.slow
def test_a_copied_store_is_whole_and_leaves_the_original_alone(original, folder):
    before = {path: path.stat().st_mtime_ns for path in original.rglob("*")}
    resume(folder)
    here = Path("outputs").absolute().as_uri()
    assert assert_whole(client := client_of(), folder).info.artifact_uri.startswith(here)
    assert client.get_model_version_download_uri("echo", "1").startswith(here)
    assert {path: path.stat().st_mtime_ns for path in original.rglob("*")} == before


@pytest.mark.slow
def test_a_copy_of_a_runs_folder_that_goes_on_is_a_run_of_its_own(folder):
    run_id = read_json(folder / "summary.json")["run_id"]
    copy = shutil.copytree(folder, folder.with_name("copy"))
    resume(f"{copy} algo.beta=50")
    ours, theirs = (assert_whole(client_of(), each) for each in (folder, copy))
    assert ours.info.run_id == run_id == theirs.data.tags["copied_from"] != theirs.info.run_id
    assert ours.data.tags["model.model"] != theirs.data.tags["model.model"]

    resume(shutil.move(folder, folder.with_name("renamed")))
    assert assert_whole(client_of(), folder.with_name("renamed")).info.run_id == run_id


@pytest.mark.parametrize("old", ["file:///gone/a%20b", "file:///C:/Users/Zo%C3%AB/outputs"])
def test_a_store_from_another_machine_opens_whole(original, folder, monkeypatch, old):
    with contextlib.closing(sqlite3.connect("outputs/mlflow.db")) as database:
        dump = "\n".join(database.iterdump())
    assert original.as_uri() in dump
    Path("outputs/mlflow.db").unlink()
    with contextlib.closing(sqlite3.connect("outputs/mlflow.db")) as database:
        database.executescript(dump.replace(original.as_uri(), old))
    run = assert_whole(client_of(), folder)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store_uri(folder.parent))
    for uri in (f"runs:/{run.info.run_id}/model", "models:/echo/1"):
        assert mlflow.onnx.load_model(uri).graph.output


def test_a_database_that_moves_alone_keeps_its_artifacts(original):
    shutil.copy(original / "mlflow.db", "mlflow.db")
    Path("mlartifacts").mkdir()  # As it would be after one new run.
    _artifact_repos_cache.clear()
    (run,) = runs_in(client := client_of("."))
    assert "Toy.onnx" in [each.path for each in client.list_artifacts(run.info.run_id)]


def test_another_programs_artifacts_keep_their_address_while_their_drive_is_away(folder):
    away = Path("/mnt/away/mlartifacts/7").absolute().as_uri()
    theirs = client_of().create_experiment("theirs", away)
    client_of().create_run(theirs)
    assert client_of().get_experiment(theirs).artifact_location == away


def test_the_ui_takes_in_a_run_that_was_copied_from_another_store(folder, said):
    client_of("laptop")
    copy = shutil.copytree(folder, Path("laptop", folder.name).absolute())
    Path("laptop/damaged").mkdir()
    Path("laptop/damaged/journal.jsonl").write_text('{"event": "end", "time": 1}\n')
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(PipelineError, match="use"):
        stage(f"stage=ui output_dir=laptop port={taken.getsockname()[1]}")
    assert_whole(client_of("laptop"), copy)
    assert "damaged has lost its first line" in said.text


def test_a_released_run_with_a_released_cursor_arrives_whole(folder):
    old = shutil.copytree(ROOT / "tests" / "format_1" / "coma", folder.parent / "old")
    stage("stage=sync")
    cursor = read_json(old / "tracking.json")
    kept = {key: cursor[key] for key in ("run_id", "experiment_id", "offset")}
    (old / "tracking.json").write_text(str(kept).replace("'", '"'))
    stage("stage=sync")
    assert assert_whole(client_of(), old).info.run_id == cursor["run_id"]


def test_an_experiment_that_was_made_in_the_ui_takes_files(folder):
    (client := client_of()).create_experiment("mine", "mlflow-artifacts:/2")
    result = train(f"{TINY} experiment=mine")
    stage("stage=sync")
    assert assert_whole(client, result.folder).info.experiment_id == "2"


def cut(path, keep):
    content = path.read_bytes()
    path.write_bytes(content[keep(len(content) // 2)])


DAMAGE = {
    "run deleted": lambda client, run, folder: client.delete_run(run),
    "experiment deleted": lambda client, run, folder: client.delete_experiment("1"),
    "experiment renamed": lambda client, run, folder: client.rename_experiment("1", "other"),
    "tail lost": lambda client, run, folder: cut(folder / "journal.jsonl", slice),
    "head lost": lambda client, run, folder: cut(
        folder / "journal.jsonl", lambda n: slice(n, None)
    ),
    "cursor emptied": lambda client, run, folder: (folder / "tracking.json").write_text(""),
    "summary emptied": lambda client, run, folder: (folder / "summary.json").write_text(""),
    "config emptied": lambda client, run, folder: (folder / "config.yaml").write_text(""),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.slow
def test_after_damage_a_resume_goes_on_as_the_same_run(folder, damage):
    run_id = read_json(folder / "summary.json")["run_id"]
    DAMAGE[damage](client := client_of(), run_id, folder)
    resume(folder)
    steps = [point.step for point in client.get_metric_history(run_id, "Environment/Return")]
    assert sorted(steps) == list(range(64, 1281, 64))
    assert read_json(folder / "summary.json")["run_id"] == run_id
    assert [run.info.status for run in client.search_runs(["1"])] == ["FINISHED"]


def test_a_checkpoint_alone_is_enough_to_go_on(folder):
    saved = yaml.safe_load((folder / "config.yaml").read_bytes())
    shutil.copytree(folder / "checkpoints", "outputs/bare/checkpoints")
    for each in (folder, Path("outputs/bare")):
        stage(f"resume={each} max_steps=1280")
    assert weights(Path("outputs/bare")).equal(weights(folder))
    assert yaml.safe_load(Path("outputs/bare/config.yaml").read_bytes())["env"] == saved["env"]


@pytest.mark.slow
def test_a_killed_run_that_is_resumed_from_mlflow_alone_keeps_its_best_model(folder):
    class Snapshot(pipeline.Callback):
        """Copies the folder as a SIGKILL after a checkpoint would leave it."""

        def on_checkpoint(self, training):
            shutil.copytree("elsewhere", "outputs/killed", dirs_exist_ok=True)

    learnt = "algo.learning_rate=0.01 max_steps=2000 evaluation={interval:1500,episodes:64}"
    train_into(Path("elsewhere").absolute(), Snapshot(), learnt)
    best = checkpoints.read(Path("outputs/killed/checkpoints/best.safetensors"))["score"]
    stage("stage=sync")
    run_id = read_json(Path("outputs/killed/summary.json"))["run_id"]
    shutil.rmtree("outputs/killed")
    ruin = "max_steps=4000 algo.beta=50 evaluation={interval:0,deterministic:false}"
    stage(f"stage=export run={run_id}@2000")
    summary = stage(f"resume={run_id} {ruin}")
    stage("stage=sync")
    kept = client_of().download_artifacts(run_id, "checkpoints/best.safetensors", ".")
    assert summary["eval_return"] < 0.8 < best == checkpoints.read(Path(kept))["score"]


def test_a_run_that_was_deleted_on_purpose_stays_deleted(folder, said):
    (client := client_of()).delete_run(read_json(folder / "summary.json")["run_id"])
    stage("stage=sync")
    assert not runs_in(client) and "was deleted in MLflow" in said.text


def test_a_journal_that_lost_its_end_leaves_no_run_running(folder):
    cut(folder / "journal.jsonl", slice)
    stage("stage=sync")
    assert [run.info.status for run in runs_in(client_of())] == ["FINISHED"]


def test_a_store_from_a_backup_catches_up(original, folder):
    resume(folder)
    shutil.copyfile(original / "mlflow.db", "outputs/mlflow.db")
    stage("stage=sync")
    assert_whole(client_of(), folder)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot delete an open file")
def test_a_folder_that_is_deleted_in_mid_run_is_made_again(folder, said):
    class Vandal(pipeline.Callback):
        def on_metrics(self, training, behavior, values, step):
            if step == 320 and behavior:
                shutil.rmtree(doomed)

    train_into(doomed := folder.with_name("doomed"), Vandal())
    assert "was deleted" in said.text and (doomed / "config.yaml").exists()
    assert curves(doomed)["Environment/Return"] == curves(folder)["Environment/Return"]
    resume(doomed)
    assert_whole(client_of(), doomed)


@pytest.mark.parametrize("uri", ["databricks://profile", "azureml://region/mlflow/v1.0"])
@pytest.mark.slow
def test_a_service_chooses_where_artifacts_go_and_has_its_own_ui(folder, monkeypatch, said, uri):
    """A store of MLflow's own is registered for the scheme, as a service's plugin would be."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
    from mlflow.tracking._tracking_service.utils import _tracking_store_registry as stores

    theirs = Path("theirs").absolute()
    service = SqlAlchemyStore(store_uri(folder.parent), theirs.as_uri())
    monkeypatch.setitem(stores._registry, uri.partition(":")[0], lambda **_: service)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    result = train(f"{TINY} experiment=hosted")
    for model in result.folder.rglob("*.onnx"):
        model.unlink()
    stage(f"stage=sync run={result.folder}")
    assert list(theirs.rglob("config.yaml"))
    stage("stage=ui experiment=hosted")
    assert f"a UI of its own: {uri}" in said.text


class Gateway(http.server.BaseHTTPRequestHandler):
    """A reverse proxy in front of MLflow that stalls on checkpoints, and then refuses them."""

    def relay(self):
        body, status, reply = self.rfile.read(int(self.headers["Content-Length"] or 0)), 413, b""
        if self.command == "PUT" and "latest.safetensors" in self.path and self.server.strict:
            self.server.stalling.set()
            self.server.go_on.wait(60)
        else:
            with contextlib.closing(
                http.client.HTTPConnection("127.0.0.1", self.server.behind)
            ) as to:
                to.request(self.command, self.path, body, dict(self.headers))
                status, reply = (response := to.getresponse()).status, response.read()
        self.send_response(status)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = relay

    def log_message(self, *arguments): ...


@pytest.mark.slow
def test_a_server_that_stalls_on_a_file_and_refuses_it_holds_up_nothing_else(folder, monkeypatch):
    gateway = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Gateway)
    gateway.behind, gateway.strict = free_port(), True
    gateway.stalling, gateway.go_on, ended = (threading.Event() for _ in range(3))
    threading.Thread(target=gateway.serve_forever, daemon=True).start()
    uri = f"http://127.0.0.1:{gateway.server_port}"
    shutil.copytree(folder.parent, "server", ignore=shutil.ignore_patterns(folder.name))
    with contextlib.closing(sqlite3.connect("server/mlflow.db")) as database, database:
        database.execute("UPDATE experiments SET name = 'earlier' WHERE name = 'pipeline'")
    (folder / "tracking.json").unlink()
    with mlflow_server(gateway.behind), gateway:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        client = connect(uri, folder.parent)
        uploader = threading.Thread(target=follow, args=(folder, uri, folder.parent, ended))
        uploader.start()
        try:
            assert gateway.stalling.wait(60)
            stage(f"resume={folder} max_steps=1280")
            wait_until(lambda: runs_in(client)[0].data.metrics["Environment/Ticks"] >= 80, 30)
            wait_until(lambda: runs_in(client)[0].info.status == "FINISHED", 30)
        finally:
            gateway.go_on.set()
            ended.set()
            uploader.join()
        run = assert_whole(client, folder)
        assert run.info.artifact_uri.startswith("mlflow-artifacts:")
        with pytest.raises(PipelineError, match="1 of 1 runs did not reach MLflow whole"):
            stage("stage=sync")

        gateway.strict = False
        stage("stage=sync")
        fetched = stage(f"resume={run.info.run_id} output_dir=laptop max_steps=1344 trust=true")
        assert fetched["steps"] == 1344 and "laptop" in fetched["folder"]
        gateway.shutdown()


@pytest.mark.parametrize("uri", [None, "https://ann:secret@mlflow.example"])
def test_ray_workers_get_the_store_and_its_credentials_and_no_file_does(monkeypatch, uri):
    pytest.importorskip("hydra_plugins.hydra_ray_launcher")
    from omegaconf import OmegaConf

    import pipeline.sweeps.sweep  # noqa: F401

    given = {"MLFLOW_TRACKING_TOKEN": "secret"} | ({"MLFLOW_TRACKING_URI": uri} if uri else {})
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    config = Groups().compose([Override("launcher", "ray")])
    init = OmegaConf.to_container(config.hydra.launcher.ray.init, resolve=True)
    assert init["runtime_env"]["env_vars"].items() >= given.items()
    assert "secret" not in OmegaConf.to_yaml(config)


@pytest.mark.slow
def test_a_closed_stdout_costs_nothing_and_warnings_go_to_stderr():
    reader, writer = os.pipe()
    os.close(reader)
    line = f"{QUIET} {toy('Chatty')} algo=ppo max_steps=32"
    process = start(*line.split(), stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    # Under Wine, ONNX Runtime says that it finds no graphics card.
    (warning,) = (line for line in process.communicate()[1].splitlines() if "DXGI" not in line)
    assert warning.startswith("Warning: 'Toy' ended before") and process.returncode == 0
    assert read_json(next(Path().glob("outputs/*/summary.json")))["status"] == "FINISHED"
