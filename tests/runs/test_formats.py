"""Runs that earlier releases stored. Their folders are never made again."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import pipeline
from helpers import ROOT, stage
from pipeline.runs import checkpoints, migrations
from pipeline.runs.journal import curves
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
        patch.setattr(migrations, "from_format_1", lambda checkpoint: checkpoint)
        before = checkpoints.read_latest(folder)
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
def test_a_stored_model_plays(stored):
    for behavior in checkpoints.read(stored / "model.safetensors")["policies"]:
        policy = pipeline.load_policy(stored / "model.safetensors", behavior)
        actions = policy.act([np.ones((3, *sensor.shape)) for sensor in policy.spec.sensors])
        assert len(actions.discrete) == 3 and np.isfinite(actions.continuous).all()
