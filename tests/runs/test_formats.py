"""Runs that earlier releases stored. Their folders are never made again."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import pipeline
from helpers import ROOT, contents, stage
from pipeline.cli.main import run
from pipeline.runs import checkpoints, migrations
from pipeline.runs.folder import saved_config
from pipeline.runs.journal import curves
from pipeline.settings.groups import Groups
from pipeline.settings.overrides import Override
from pipeline.stages.command import Command
from pipeline.system.files import read_json
from pipeline.training.rollout import Lockstep

RUNS = sorted(path.parent for path in ROOT.glob("tests/format_*/*/config.yaml"))


def arrays(state):
    """The bytes of every array of floats: weights, moments, rows and memories."""
    if isinstance(state, dict | list | tuple):
        return set().union(*map(arrays, state.values() if isinstance(state, dict) else state))
    if isinstance(state, torch.Tensor | np.ndarray | checkpoints.StoredArray):
        values = state.numpy() if isinstance(state, torch.Tensor) else np.asarray(state)
        return {values.tobytes()} if values.dtype.kind == "f" else set()
    return set()


@pytest.mark.parametrize("stored", RUNS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_stored_run_resumes_with_all_that_it_held(stored, monkeypatch):
    folder = Path(shutil.copytree(stored, "old"))
    shutil.copytree(ROOT / "tests" / "format_1" / "demos", "demos")
    with monkeypatch.context() as patch:
        patch.setattr(migrations, "migrate", lambda checkpoint, written_in: checkpoint)
        before = checkpoints.read_latest(folder)
    for behavior in before["trainer"]["behaviors"].values():  # Of this, the divisor is kept.
        behavior["learner"].pop("reward_scale", None)
    held, restored = arrays(before["trainer"]), []

    def restore(rollout, *arguments, original=Lockstep.restore):
        original(rollout, *arguments)
        restored.append(arrays(rollout.checkpoint()))

    monkeypatch.setattr(Lockstep, "restore", restore)
    summary = stage(f"resume={folder} max_steps=700 output_dir=outputs")
    assert len(held) > 10 and held <= restored[0]
    assert summary["status"] == "FINISHED" and summary["steps"] >= 700
    losses = [points for name, points in curves(folder).items() if "Losses/" in name]
    assert any(points[0][0] <= before["steps"] and points[-1][0] >= 600 for points in losses)


@pytest.mark.parametrize("stored", RUNS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_stored_model_plays_as_it_did(stored):
    """`actions.json` has what the release that stored the model did with the same inputs."""
    wanted = read_json(stored.parent / "actions.json")
    for behavior in checkpoints.read(stored / "model.safetensors")["policies"]:
        policy = pipeline.load_policy(stored / "model.safetensors", behavior)
        rng = np.random.default_rng(0)
        ticks = [
            policy.act([3 * rng.normal(size=(8, *sensor.shape)) for sensor in policy.spec.sensors])
            for _ in range(3)
        ]
        for kind, actions in wanted[f"{stored.name}/{behavior}"].items():
            found = np.ravel([getattr(tick, kind) for tick in ticks])
            np.testing.assert_allclose(found, actions, atol=1e-5)


def test_a_stored_learner_keeps_the_units_of_its_critics():
    stored = ROOT / "tests" / "format_2" / "sac-scaled"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(migrations, "migrate", lambda checkpoint, written_in: checkpoint)
        before = checkpoints.read_latest(stored)["trainer"]["behaviors"]
    folder = Path(shutil.copytree(stored, "old"))
    stage(f"resume={folder} max_steps=500 output_dir=outputs")
    for name, behavior in checkpoints.read_latest(folder)["trainer"]["behaviors"].items():
        scale, divisor = behavior["learner"]["scale"], before[name]["learner"]["reward_scale"]
        assert scale["mean"] == 0 and scale["std"] == pytest.approx(divisor["divisor"])
        assert divisor["divisor"] > 1


def stored_sweep(path):
    return Path(shutil.copytree(ROOT / "tests" / path, Path("outputs/old").absolute()))


@pytest.mark.parametrize(
    "stored", ["format_1/sweeps/grid", "format_2/sweeps/grid", "format_3/sweeps/grid"]
)
def test_the_later_jobs_of_a_stored_sweep_get_the_settings_of_its_first(stored):
    shutil.rmtree((folder := stored_sweep(stored)) / "1")
    first = saved_config(folder / "0") | {"output_dir": str(folder.parent), "max_steps": 100}
    run([f"resume={folder}", "max_steps=100", "seed=2"])
    for seed in range(3):
        assert saved_config(folder / str(seed)) == first | {"seed": seed}
        summary = read_json(folder / str(seed) / "summary.json")
        assert summary["status"] == "FINISHED" and summary["steps"] >= 100


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("algo=ppo", {"buffer_size": 4096, "batch_size": 512}),
        ("algo=ppo algo.batch_size=128", {"buffer_size": 4096, "batch_size": 128}),
        ("preset=mine", {"batch_size": 128, "n_step": 1, "tau": 0.01}),
        ("algo=vdn", {"target_update_interval": 100, "n_step": 1}),
        ("preset=push", {"buffer_size": 2048}),
        ("preset=hopper", {"num_epoch": 8, "beta": 0, "batch_size": 512}),
    ],
)
def test_a_stored_sweep_keeps_what_its_files_set_even_where_that_is_todays_default(line, wanted):
    Path("mine/preset").mkdir(parents=True)
    Path("mine/preset/mine.yaml").write_text(
        "# @package _global_\ndefaults: [{override /algo: sac}]\nalgo: {batch_size: 128, n_step: 1}"
    )
    algo = Command.of(Groups("mine"), list(map(Override.read, line.split())), 2).settings.algo
    assert {key: getattr(algo, key) for key in wanted} == wanted
    assert line != "algo=vdn" or algo.reward_signals["extrinsic"].gamma == 0.99


@pytest.mark.parametrize("torn", [b"", b'{"op_code": 4, "worker_id": "1'])
@pytest.mark.slow
def test_a_stored_search_goes_on_from_its_trials_even_if_its_last_line_is_torn(torn):
    folder = stored_sweep("format_2/sweeps/search")
    with (folder / "optuna.log").open("ab") as journal:
        journal.write(torn)
    before, files = read_json(folder / "search.json")["trials"], contents(folder / "0")
    run([f"resume={folder}", "hydra.sweeper.n_trials=3"])
    *earlier, new = read_json(folder / "search.json")["trials"]
    assert earlier == before and new["outcome"] == "finished" and contents(folder / "0") == files


def test_format_2s_actions_for_each_agents_own_policy_reach_the_same_agents():
    """The game got them by behaviour, each in the order of its living agents."""
    alive = np.array([[1, 0, 1, 1], [0, 1, 1, 0]], bool)  # Two teams of two, in two arenas.
    seats = np.arange(8).reshape(2, 4)
    actions = {}
    for number in (1, 0):
        own = seats[alive & (seats % 2 == number)]
        actions[f"My_Game_{number}"] = [np.zeros((len(own), 0)), own[:, None]]
    game = {"env": {"alive": alive}, "actions": actions}
    migrations._merge_own_actions(game, policies=2)
    assert game["actions"]["My_Game"][1].ravel().tolist() == seats[alive].tolist()
