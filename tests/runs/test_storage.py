"""What runs keep on the disk, and listing and pruning it."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from helpers import SMALL, contents, stage, toy, train, weights
from pipeline.runs import checkpoints, replays
from pipeline.runs.code import users_code
from pipeline.runs.folder import locked, read_summary
from stores import client_of

OFF_POLICY = f"{toy('Echo')} {SMALL} algo.buffer_init_steps=128 algo.steps_per_update=32 max_steps=640 checkpoint_interval=160 algo="


@pytest.fixture
def every_replay_is_large(monkeypatch):
    monkeypatch.setattr(replays, "_LARGE_BYTES", 0)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes")
def test_every_file_has_the_mode_that_the_umask_gives():
    before = os.umask(0o027)
    try:
        folder = train(OFF_POLICY + "sac").folder
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in folder.rglob("*.safetensors")} == {0o640}


@pytest.mark.parametrize("algo", ["sac", "qmix"])
def test_a_large_replay_is_kept_once_and_a_resume_is_still_exact(every_replay_is_large, said, algo):
    line = f"{OFF_POLICY}{algo} algo.learning_rate_schedule=constant "
    folder = train(line).folder
    assert len(checkpoints.listed(folder)) == 4 and list(replays.listed(folder)) == [640]
    assert (
        checkpoints.read_latest(folder)["trainer"]["behaviors"]["Toy"]["learner"]["table"] is None
    )

    every = train(line + "keep_checkpoints=0").folder
    assert weights(Path(stage(f"fork={every}@320")["folder"])).equal(weights(every))
    assert "fills its buffer again" not in said.text
    fork = Path(stage(f"fork={folder}@320")["folder"])
    assert "fills its buffer again" in said.text and not weights(fork).equal(weights(folder))


def test_runs_are_listed_and_pruned_only_after_a_look(every_replay_is_large, said):
    kept, removed, busy = (train(f"{OFF_POLICY}sac seed={seed}").folder for seed in range(3))
    stage("stage=sync")
    assert not list(Path("outputs/mlartifacts").rglob("replay-*"))
    removed_id = read_summary(removed)["run_id"]
    shutil.rmtree(removed)
    stage("stage=runs")
    (line,) = [
        each for each in said.messages if each.startswith("FINISHED") and each.endswith(kept.name)
    ]
    assert line.split()[1:3] == ["640", f"{read_summary(kept)['eval_return']:.4g}"]

    with locked(busy):
        before = contents("outputs")
        stage("stage=prune")
        assert contents("outputs") == before and "Nothing was deleted" in said.text
        stage("stage=prune delete=true")
    gone = sorted(path.name for path in before.keys() - contents("outputs").keys())
    assert [name for name in gone if name != "run.lock"] == [  # On Windows, a release deletes that.
        "latest.safetensors",
        "replay-000000000640.safetensors",
        *(f"step-000000000{n}.safetensors" for n in (160, 320, 480)),
    ]
    assert len(checkpoints.listed(busy)) == 4
    assert stage(f"resume={kept} max_steps=800")["steps"] == 800

    client_of().delete_run(removed_id)
    stage("stage=prune delete=true")
    assert not list(Path("outputs/mlartifacts").rglob(removed_id))
    assert len(list(Path("outputs/mlartifacts").rglob("model.onnx"))) == 4


def test_the_list_of_runs_gives_the_score_by_the_runs_own_metric(said):
    line = f"{toy('Bribed')} {SMALL} algo=ppo max_steps=100 env.kwargs.bribe=3"
    summary = read_summary(train(f"{line} evaluation.metric=Game/Right").folder)
    stage("stage=runs")
    (row,) = [each for each in said.messages if each.startswith("FINISHED")]
    assert row.split()[2] == f"{summary['score']:.4g}" != f"{summary['eval_return']:.4g}"


def test_a_checkpoint_that_another_run_plays_against_is_not_pruned():
    line = f"algo=ppo {SMALL} env=pettingzoo env.id=third_party.Turns max_steps=300 "
    old = train(line + "checkpoint_interval=100").folder.rename("outputs/old")
    first, *_, last = checkpoints.listed(old)
    new = train(f"{line} algo.self_play.anchors=[{old}@{first}]").folder
    stage(f"stage=prune run={old} delete=true")
    assert list(checkpoints.listed(old)) == [first, last]
    assert stage(f"resume={new} max_steps=400")["steps"] >= 400


def test_a_package_that_pip_put_elsewhere_is_not_the_users_code(monkeypatch):
    Path("target/library").mkdir(parents=True)
    Path("target/library/__init__.py").write_text("class Loss: pass")
    monkeypatch.syspath_prepend("target")
    assert list(users_code({"algo": {"loss": "library.Loss"}})) == ["library"]
    (record := Path("target/library-1.0.dist-info/RECORD")).parent.mkdir()
    record.write_text("another/__init__.py,,\n")
    assert list(users_code({"algo": {"loss": "library.Loss"}})) == ["library"]
    record.write_text("library/__init__.py,,\n")
    assert not users_code({"algo": {"loss": "library.Loss"}})
