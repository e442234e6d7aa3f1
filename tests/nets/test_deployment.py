"""An exported model acts in the game as it was scored, or the run says what it needs."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import pipeline
from helpers import SMALL, stage, train, weights
from pipeline.errors import PipelineError
from pipeline.runs import checkpoints

GYM = f"algo=ppo {SMALL} max_steps=600 env=gym env.id="
CUES = np.eye(3, dtype=np.float32)


def described(path):
    props = {each.key: each.value for each in onnx.load(path).metadata_props}
    return {key: json.loads(props[key]) for key in ("inputs", "columns", "wrappers")}


def test_a_model_names_its_columns_and_gives_the_games_own_actions(said):
    folder = train(GYM + "awkward.Named").folder
    columns = described(folder / "Named.onnx")["columns"]
    assert columns == {
        "continuous_actions": ["action.aim[0]", "action.aim[1]", "action.gear"],
        "discrete_actions": ["action.fire", "action.turn"],
    }
    assert "the columns of discrete_actions are action.fire, action.turn" in said.text

    session = onnxruntime.InferenceSession(folder / "Named.onnx")
    feed = {"obs_0": CUES.repeat(20, 0), "action_masks": np.ones((60, 5), np.float32)}
    for prefix in ("", "deterministic_"):
        continuous, discrete = session.run([prefix + name for name in columns], feed)
        assert set(continuous[:, 2]) <= {0, 1, 2, 3, 4} and set(discrete[:, 1]) <= {-1, 0, 1}
    ours = pipeline.load_policy(folder).act(feed["obs_0"])
    np.testing.assert_allclose(ours.continuous, continuous, atol=1e-5)
    np.testing.assert_array_equal(ours.discrete, discrete)


def test_the_model_does_the_work_of_a_normalising_wrapper(said):
    line = GYM + "ordinary.Match env.kwargs.show=huge algo.network.normalize="
    wrapped = train(line + "false env.wrappers=[gymnasium.wrappers.NormalizeObservation]").folder
    assert weights(wrapped).equal(weights(train(line + "true").folder))
    assert described(wrapped / "Match.onnx")["wrappers"] == []
    assert "The policy does the work of NormalizeObservation" in said.text


def test_a_run_says_which_wrappers_its_model_needs(said):
    stack = "{_target_:gymnasium.wrappers.FrameStackObservation,stack_size:2}"
    clip = "{_target_:gymnasium.wrappers.ClipReward,max_reward:1}"
    folder = train(f"{GYM}ordinary.Match env.wrappers=[{stack},{clip}]").folder
    needed = "gymnasium.wrappers.FrameStackObservation(stack_size=2)"
    assert described(folder / "best" / "Match.onnx")["wrappers"] == [needed]
    said.clear()
    stage(f"stage=export run={folder}")
    assert f"add them in this order: {needed}." in said.text


class Branching(torch.nn.Module):
    """A trace takes one side of its `if` for good. Only this game's large values take the other."""

    def __init__(self, sensor, hidden_units):
        super().__init__()
        self.width = sensor.shape[0]

    def forward(self, x):
        return x if x.max() < 100 else -x


def test_a_model_that_differs_on_real_observations_is_not_written(tmp_path):
    line = "ordinary.Match env.kwargs.show=huge algo.network.normalize=false "
    with pytest.raises(PipelineError, match="acts unlike its policy"):
        train(f"{GYM}{line} algo.network.encoders.observation={__name__}.Branching")
    (folder,) = (tmp_path / "outputs").iterdir()
    assert checkpoints.listed(folder) and not list(folder.rglob("*.onnx"))


def test_a_stored_run_learns_how_its_model_is_used_when_it_resumes():
    folder = train(GYM + "awkward.Named").folder
    path = list(checkpoints.listed(folder).values())[-1]
    stored = checkpoints.read(path)
    for spec in (stored["specs"]["Named"], stored["policies"]["Named"]["spec"]):
        del spec["wrappers"], spec["actions"]["whole"], spec["actions"]["names"]
    checkpoints.write(path, stored)
    stage(f"stage=export run={folder}")
    assert described(next(folder.glob("exports/*")))["wrappers"] is None
    stage(f"resume={folder} max_steps=700")
    assert described(folder / "Named.onnx")["columns"]["continuous_actions"][2] == "action.gear"
    assert not (pipeline.load_policy(folder).act(CUES).continuous[:, 2] % 1).any()
