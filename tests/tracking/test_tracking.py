"""What reaches a real MLflow store."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import mlflow
import numpy as np
import psutil
import pytest
from PIL import Image

from helpers import QUIET, SMALL, command, stage, start, toy, train, wait_until
from pipeline.runs.journal import Journal, curves, safe_key
from pipeline.runs.run import Identity, open_run
from pipeline.system.files import read_json, safe_name
from pipeline.tracking.delivery import Delivery
from pipeline.tracking.store import store_uri
from pipeline.tracking.uploading import Uploader, one_uploader
from stores import (
    assert_every_point_arrived_once,
    client_of,
    free_port,
    mlflow_server,
    runs_in,
)

LIVE = " tracking.mode=live "


@pytest.mark.draws
@pytest.mark.slow
def test_a_run_is_recorded_whole(monkeypatch):
    if git := shutil.which("git"):
        subprocess.run([git, "init", "-q"], check=True)
        author = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
        subprocess.run([git, *author, "commit", "-qm", "a", "--allow-empty"], check=True)
    result = train(
        f"{LIVE} {SMALL} max_steps=4000 summary_freq=1000 evaluation.interval=2000 evaluation.gif=true"
    )
    client = client_of()
    (run,) = runs_in(client)
    assert (run.info.run_id, run.info.status) == (result.run_id, "FINISHED")
    assert run.data.params["algo.learning_rate"] == "0.002"
    assert run.data.params["curriculum.lessons.dungeon.0.completion_criteria.threshold"] == "0.8"
    assert {"command", "version.torch"} <= run.data.tags.keys()
    assert ("mlflow.source.git.commit" in run.data.tags) == bool(git)
    rewards = [
        f"Environment/{kind}Cumulative Reward{part}"
        for kind in ("", "Group ")
        for part in ("", " Std", " Min", " Max")
    ]
    times = [f"Time/{phase} Seconds" for phase in ("Environment", "Inference", "Update")]
    assert run.data.metrics.keys() >= {
        *(*rewards, *times, "Time/Steps per Second", "Environment/Ticks", "Evaluation/Return"),
        *("Environment/Episode Length", "Environment/Lesson Number/dungeon", "Policy/Entropy"),
        *("Policy/KL", "Losses/Policy Loss", "Losses/Value Loss", "Losses/Baseline Loss"),
    }
    assert run.data.metrics["eval_return"] == result.eval_return
    assert_every_point_arrived_once(client, result.run_id, result.folder)

    artifacts = Path(client.download_artifacts(result.run_id, "", "."))
    for name in ("config.yaml", "Dungeon.onnx", "best/Dungeon.onnx", "curve.png", "run.log"):
        assert (artifacts / name).stat().st_size
    assert Image.open(artifacts / "agents.gif").n_frames > 5
    assert read_json(artifacts / "summary.json")["status"] == "FINISHED"
    assert not [p for p in Path("outputs").rglob("*") if p.suffix in (".pkl", ".pt", ".pth")]

    monkeypatch.setenv("MLFLOW_TRACKING_URI", store_uri(Path("outputs").absolute()))
    feed = {
        "obs_0": np.zeros((2, 16), np.float32),
        "action_masks": np.eye(5, dtype=np.float32)[[3, 1]],
    }
    for uri in (f"runs:/{result.run_id}/model", run.data.tags["model.best"]):
        assert mlflow.pyfunc.load_model(uri).predict(feed)["discrete_actions"].tolist() == [
            [3],
            [1],
        ]


@pytest.mark.slow
def test_odd_names_and_long_values_log_without_error_or_collision():
    result = train(f"{toy('Uneven')} {SMALL} max_steps=300 env.kwargs.note={'x' * 10_000}")
    assert result.run_id is None
    stage("stage=sync")
    stage("stage=sync")
    (run,) = runs_in(client := client_of())
    assert read_json(result.folder / "summary.json")["run_id"] == run.info.run_id
    assert run.data.params["env.kwargs.note"] == "x" * 6000
    striker = safe_name("Striker?team=0")
    assert {f"{name}/Environment/Return" for name in (striker, "Keeper")} <= run.data.metrics.keys()
    assert (result.folder / f"{striker}.onnx").exists() and len(run.outputs.model_outputs) == 4

    # Delivering it all again, as after a lost cursor, doubles nothing.
    (result.folder / "tracking.json").unlink()
    stage("stage=sync")
    (run,) = runs_in(client)
    assert len(client.search_logged_models([run.info.experiment_id])) == 4
    assert_every_point_arrived_once(client, run.info.run_id, result.folder)


def test_names_cannot_escape_or_collide():
    names = [
        "../up",
        "..",
        "",
        "a/b",
        "a\\b",
        "a_b",
        "CON",
        "nul.txt",
        "a?b",
        "a=b",
        "x" * 999,
        " a",
        "a\n",
    ]
    safe = list(map(safe_name, names))
    assert len(set(safe)) == len(names) and safe_name("3DBall Hard") == "3DBall Hard"
    assert all(Path("in", name).parent == Path("in") and len(name) < 100 for name in safe)
    for name in [*names, "/a//b/", "a/../b", "?/" * 70]:
        mlflow.utils.validation._validate_metric_name(safe_key(name))


def test_a_resume_that_goes_back_to_the_first_value_is_recorded():
    folder, output_dir = Path("outputs/run").absolute(), Path("outputs").absolute()
    for rate in (0.1, 0.2, 0.1):
        with open_run(
            folder, Identity("run", "pipeline"), {"rate": rate}, contextlib.nullcontext()
        ):
            pass
    for _ in range(2):  # The second time, the whole journal is sent again.
        (folder / "tracking.json").unlink(missing_ok=True)
        Delivery(folder, store_uri(output_dir), output_dir).send_records()
        (run,) = runs_in(client_of())
        changes = {tag: value for tag, value in run.data.tags.items() if tag.endswith(".rate")}
        assert changes == {"resume.1.rate": "0.2", "resume.2.rate": "0.1"}


def test_a_torn_journal_line_costs_only_itself():
    with contextlib.closing(Journal(Path())) as journal:
        journal.metrics({"a": 1}, np.int64(1))
    with Path("journal.jsonl").open("a") as file:
        file.write('{"event": "metr')
    with contextlib.closing(Journal(Path())) as journal:
        journal.metrics({"a": 5, "b": 5}, 1)
        journal.metrics({"a": 2}, 2)
    assert curves(Path()) == {"a": [(1, 1), (2, 2)], "b": [(1, 5)]}


@pytest.mark.slow
def test_the_runs_of_one_command_take_turns_at_one_uploader():
    def children():
        return {each.pid for each in psutil.Process().children()} - others

    others = {each.pid for each in psutil.Process().children()}
    with one_uploader(start_now=True):
        started = children()
        for seed in range(2):
            train(f"{toy('Echo')} algo=ppo max_steps=32 seed={seed} tracking.mode=live")
            assert children() == started and len(runs_in(client_of())) == seed + 1
    assert len(started) == 1 and not children()
    assert [run.info.status for run in runs_in(client_of())] == ["FINISHED"] * 2


@pytest.mark.slow
def test_eight_uploaders_at_once_make_one_store_and_one_experiment():
    folders = [
        train(f"{toy('Echo')} algo=ppo max_steps=32 seed={seed}").folder for seed in range(8)
    ]
    for folder in folders:  # The race is in creating the store, and models only make it slow.
        for model in folder.rglob("*.onnx"):
            model.unlink()
    uri = store_uri(Path("outputs").absolute())
    uploaders = [Uploader.following(folder, uri, folder.parent) for folder in folders]
    assert all([each.finish(600) for each in uploaders])  # noqa: C419
    assert not any((folder / "uploader.log").read_bytes() for folder in folders)
    client = client_of()
    assert sorted(each.name for each in client.search_experiments()) == ["Default", "pipeline"]
    assert [run.info.status for run in runs_in(client)] == ["FINISHED"] * 8


def points(folder):
    return len(curves(folder).get("Environment/Return", ()))


def keeps_training(folder):
    seen = points(folder)
    return wait_until(lambda: points(folder) > seen + 2)


def start_endless(*more, **options):
    line = f"{QUIET} {LIVE} {toy('Slow', 1)} algo=ppo {SMALL} max_steps=1e9 summary_freq=50"
    before = set(Path().glob("outputs/*/journal.jsonl"))
    process = start(*line.split(), *more, **options)
    (journal,) = wait_until(lambda: set(Path().glob("outputs/*/journal.jsonl")) - before)
    keeps_training(journal.parent)
    return process, journal.parent.absolute()


posix_only = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")


@posix_only
@pytest.mark.slow
def test_a_server_that_is_absent_frozen_or_restarted_loses_nothing():
    port = free_port()
    uri = f"http://127.0.0.1:{port}"
    process, folder = start_endless(env=os.environ | {"MLFLOW_TRACKING_URI": uri})
    try:
        with mlflow_server(port) as server:
            wait_until(
                lambda: read_json(folder / "tracking.json", absent={}).get("offset", 0) > 10_000
            )
            os.killpg(server.pid, signal.SIGSTOP)
            keeps_training(folder)
        keeps_training(folder)
        with mlflow_server(port):
            process.send_signal(signal.SIGINT)
            output = process.communicate(timeout=200)[0]
            assert process.returncode == 130 and "Not all of this run" not in output
            (run,) = runs_in(client := mlflow.MlflowClient(uri))
            assert run.info.status == "KILLED"
            assert_every_point_arrived_once(client, run.info.run_id, folder)
            assert "Toy.onnx" in [each.path for each in client.list_artifacts(run.info.run_id)]
    finally:
        process.kill()


@pytest.mark.slow
def test_with_no_server_at_all_the_run_finishes_and_says_how_to_sync(monkeypatch, said):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    result = train(f"{LIVE} {toy('Echo')} algo=ppo max_steps=32")
    assert result.eval_return is not None and "stage=sync" in said.text


@posix_only
@pytest.mark.slow
def test_the_status_is_true_after_sigterm_sigkill_and_an_exception():
    (living, alive), (doomed, dead) = (start_endless("tracking.mode=offline") for _ in range(2))
    try:
        for folder in (alive, dead):
            Delivery(folder, store_uri(folder.parent), folder.parent).catch_up()
        doomed.kill()
        doomed.communicate()
        with pytest.raises(RuntimeError, match="the game broke"):
            train(f"{LIVE} {toy('Faulty')} algo=ppo env.kwargs={{tick:5,fault:raise}}")
        client = client_of()
        assert [run.info.status for run in runs_in(client)] == ["FAILED", "KILLED", "RUNNING"]
        assert read_json(dead / "summary.json")["status"] == "KILLED"

        code, output = command(f"resume={alive}")
        assert code == 1 and "Another process is running" in output
        living.terminate()
        assert "resume=" in living.communicate()[0]
        summary = json.loads((alive / "summary.json").read_text())
        assert summary["status"] == "KILLED" and summary["steps"] >= 50 * points(alive)
    finally:
        living.kill()
