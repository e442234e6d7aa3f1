"""Going on from runs that ML-Agents 1.1.0 wrote. `mlagents_runs/make.py` says how it did."""

import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import yaml

from helpers import ROOT, build, config_of, contents, learner_of, stage, trainer, values
from pipeline.cli.learn import run
from pipeline.data.specs import ActionSpec, BehaviorSpec, Sensor
from pipeline.errors import PipelineError
from pipeline.mlagents import pt_files
from pipeline.mlagents.invocation import Invocation
from pipeline.nets.export import to_onnx
from pipeline.nets.policy import Policy
from pipeline.runs import checkpoints
from pipeline.system.files import read_json, write_json
from pipeline.tracking.store import connect, store_uri

RUNS = ROOT / "tests" / "mlagents_runs"
NAMES = sorted(path.parent.name for path in RUNS.glob("*/configuration.yaml"))
REWARD = "Environment/Cumulative Reward"


def copied(name):
    return Path(shutil.copytree(RUNS / name, f"results/{name}"))


def learn(name, *arguments, **changes):
    """With the run's own settings, as the user's file."""
    document = yaml.safe_load((RUNS / name / "configuration.yaml").read_text())
    next(iter(document["behaviors"].values())).update(summary_freq=500, **changes)
    Path("config.yaml").write_text(yaml.safe_dump(document))
    run(["config.yaml", f"--env={build()}", "--offline", *arguments])


@pytest.mark.parametrize("name", NAMES)
def test_an_imported_policy_acts_as_its_own_model_does(name):
    (saved,) = pt_files.read(RUNS / name)["policies"].values()
    ours = onnxruntime.InferenceSession(to_onnx(Policy.from_checkpoint(saved)).SerializeToString())
    theirs, rng = (
        onnxruntime.InferenceSession(next((RUNS / name).glob("*.onnx"))),
        np.random.default_rng(0),
    )
    feed = {
        each.name: rng.random((200, *each.shape[1:]), np.float32) for each in theirs.get_inputs()
    }
    if "action_masks" in feed:
        feed["action_masks"] = np.float32(feed["action_masks"] < 0.8)
        feed["action_masks"][:, 0] = 1
    if name == "sensors":  # Some entities are absent, and the goal is one-hot.
        feed["obs_0"][:100, 3:], feed["obs_2"] = (
            0,
            np.eye(2, dtype=np.float32)[rng.integers(2, size=200)],
        )
    outputs = [o.name for o in theirs.get_outputs() if o.name.startswith(("determ", "recurrent"))]
    for found, wanted in zip(ours.run(outputs, feed), theirs.run(outputs, feed), strict=True):
        # ML-Agents leaves out SAC's tanh here, though it trains with it.
        np.testing.assert_allclose(found, np.tanh(wanted) if name == "sac" else wanted, atol=1e-4)


@pytest.mark.parametrize("name", ["simple", "nature_cnn", "resnet", "match3", "fully_connected"])
def test_so_do_its_probabilities_for_each_image_encoder(name):
    """A likeliest choice can agree by luck, so this reads what their model samples from."""
    model = onnx.load(RUNS / name / "Recall.onnx")
    (sampler,) = (node for node in model.graph.node if node.op_type == "Multinomial")
    model.graph.output.add(name=sampler.input[0])
    session, rng = onnxruntime.InferenceSession(model.SerializeToString()), np.random.default_rng(0)
    obs = [rng.random((20, *each.shape[1:]), np.float32) for each in session.get_inputs()[:2]]
    feed = {"obs_0": obs[0], "obs_1": obs[1], "action_masks": np.ones((20, 4), np.float32)}
    policy = Policy.from_checkpoint(pt_files.read(RUNS / name)["policies"]["Recall"])
    found = policy.step(list(map(torch.from_numpy, obs)), None)[0].log_softmax(1).detach()
    np.testing.assert_allclose(found, session.run([sampler.input[0]], feed)[0], atol=1e-5)


@pytest.mark.slow
def test_resume_goes_on_with_no_dip_and_leaves_the_old_files_alone(said):
    before = contents(old := copied("reach"))
    learn("reach", "--run-id=reach", "--resume", max_steps=26000)
    assert "at step 24,012\n  loaded: policy, critic, the optimiser\n  fresh: nothing" in said.text
    new = Path("results/reach-continued")
    assert read_json(new / "summary.json")["steps"] == pytest.approx(26000, abs=20)
    assert set(values(new, "Environment/Lesson Number/goal_radius")) == {2}
    assert values(new, "Policy/Extrinsic Value Estimate")[0] > 0.7
    learn("reach", "--run-id=reach", "--resume", max_steps=26500)
    assert "Resuming from step 26," in said.text and contents(old) == before

    write_json(old / pt_files.STATUS, {})  # As after a crash, which writes none.
    shutil.rmtree(new)
    learn("reach", "--run-id=reach", "--resume", "--lesson=goal_radius=narrow", max_steps=26000)
    assert "did not record its lesson of 'goal_radius'" in said.text
    assert min(values(new, REWARD)) > 0.9  # It had 0.97 in that lesson.


def test_adams_moments_and_the_critic_are_theirs():
    saved = torch.load(RUNS / "reach" / "Reach" / "checkpoint.pt", weights_only=True)
    line = f"algo=ppo env=unity env.path={build()} algo.network.hidden_units=16"
    made = trainer(f"{line} continue_from={RUNS / 'reach'}")
    with closing(made.env):
        made.tick()
    learner, state = learner_of(made), saved["Optimizer:value_optimizer"]["state"]
    sizes = [parameter.numel() for parameter in learner.adam.parameters]
    ours = {tuple(each.tolist()) for each in learner.adam.moments[1].split(sizes)}
    assert ours == {tuple(each["exp_avg_sq"].flatten().tolist()) for each in state.values()}
    assert learner.adam.steps == state[max(state)]["step"] > 100
    head = saved["Optimizer:critic"]["value_heads.value_heads.extrinsic.weight"]
    assert learner.critic.head.layer.weight.equal(head)


@pytest.mark.parametrize(
    ("name", "fresh"),
    [
        ("sac", "the optimiser"),
        ("poca", "critic, the optimiser"),
        ("memory", "nothing"),
        ("sensors", "nothing"),
        ("resnet", "the optimiser"),
    ],
)
@pytest.mark.slow
def test_every_trainer_goes_on_and_says_what_is_fresh(name, fresh, said, monkeypatch):
    monkeypatch.setenv("ODD", "15")
    copied(name)
    learn(name, f"--run-id={name}", "--resume", max_steps=1000)
    assert f"fresh: {fresh}\n" in said.text and "Make them agree" not in said.text
    checkpoint = checkpoints.read_latest(Path(f"results/{name}-continued"))
    assert checkpoint["steps"] >= 1000
    (theirs,), (ours,) = (c["policies"].values() for c in (pt_files.read(RUNS / name), checkpoint))
    for key, old in theirs["weights"].items():
        if key.endswith(".weight"):  # A fresh layer would be about 1.4 times its norm away.
            assert (ours["weights"][key] - old).norm() < 0.7 * old.norm(), key


def test_sacs_twins_are_theirs():
    theirs = torch.load(RUNS / "sac" / "Reach" / "checkpoint.pt", weights_only=True)[
        "Optimizer:q_network"
    ]
    line = f"algo=sac env=unity env.path={build()} algo.network={{hidden_units:8,num_layers:3}}"
    made = trainer(
        f"{line} algo.scale_rewards=false algo.critic_batch_norm=false init_from={RUNS / 'sac'}"
    )
    with closing(made.env):
        made.tick()
    x = inputs = torch.randn(5, 10)
    layers = [
        value for key, value in theirs.items() if key.startswith("q2") and "normalizer" not in key
    ]
    for depth in range(4):
        x = (torch.nn.functional.silu(x) if depth else x) @ layers[2 * depth].T + layers[
            2 * depth + 1
        ]
    torch.testing.assert_close(learner_of(made).targets(inputs[:, :8], inputs[:, 8:])[1, :, 0], x)


@pytest.mark.slow
def test_a_lone_pt_file_and_a_changed_game(said):
    shutil.copy(RUNS / "reach" / "Reach" / "checkpoint.pt", "Reach-24012.pt")
    fixed = ["--lesson=goal_radius=narrow"]
    learn("reach", "--run-id=a", "--initialize-from=Reach-24012.pt", *fixed, max_steps=1000)
    learn(
        "reach",
        "--run-id=c",
        "--resume=Reach-24012.pt",
        *fixed,
        max_steps=24600,
        init_path="Reach-24012.pt",
    )
    assert "at step 24,012" in said.text and "goes on from its own weights" in said.text
    with pytest.raises(PipelineError, match="which holds another"):
        learn("reach", "--run-id=a", "--resume=Reach-24012.pt")
    copied("reach")
    learn(
        "reach",
        "--run-id=b",
        "--initialize-from=reach",
        *fixed,
        "--env-args",
        "--scene",
        "grown",
        max_steps=1000,
    )
    assert min(values(Path("results/a"), REWARD) + values(Path("results/b"), REWARD)) > 0.9
    assert "assumed: rays (vector [3]) is new, and starts with zero weight" in said.text
    assert "assumed: vector (vector [10]) is obs_0 (vector [8]), with values added" in said.text


@pytest.mark.slow
def test_import_brings_curves_settings_and_the_model_into_mlflow_and_can_be_resumed():
    before = contents(old := copied("reach"))
    with pytest.raises(PipelineError, match="First import it: .*stage=import"):
        stage(f"stage=evaluate run={old}")
    with pytest.raises(
        PipelineError, match="(?s)ML-Agents.*stage=import.*pipeline-learn .*--resume"
    ):
        stage(f"resume={old}")
    with pytest.raises(PipelineError, match="max_steps: stage=import keeps the old run's"):
        stage(f"stage=import run={old} max_steps=5")
    folder = Path(stage(f"stage=import run={old}")["folder"])
    client = connect(store_uri(Path("outputs").absolute()), Path("outputs").absolute())
    logged = client.get_run(read_json(folder / "summary.json")["run_id"])
    assert logged.data.params["behaviors.Reach.learning_rate"] == "0.003"
    assert not any("Evaluation/" in key for key in logged.data.metrics)
    for key in (REWARD, "Environment/Return"):
        points = client.get_metric_history(logged.info.run_id, key)
        assert [point.step for point in points] == [6000, 12000, 18000, 24000]
        assert points[0].value == pytest.approx(0.387, abs=0.001)
    assert (folder / "best" / "Reach.onnx").exists() and logged.info.status == "FINISHED"
    build()
    assert stage(f"stage=evaluate run={folder} episodes=50")["eval_return"] > 0
    resumed = stage(f"resume={folder} max_steps=24400 tracking.mode=offline")
    assert resumed["steps"] >= 24400 and resumed["eval_return"] > 0
    assert contents(old) == before


def test_an_edited_lesson_is_honoured_once(said):
    learn("reach", max_steps=300)
    status = Path("results/reach") / pt_files.STATUS
    edited = read_json(status)
    edited["goal_radius"]["lesson_num"] = 0
    write_json(status, edited)
    learn("reach", "--resume", max_steps=400)
    assert (
        "It starts from goal_radius: lesson 0" in said.text and "no effect while" not in said.text
    )
    with pytest.raises(PipelineError, match="there is no lesson 'tihgt'. Did you mean 'tight'"):
        learn("reach", "--resume", "--lesson=goal_radius=tihgt", max_steps=500)


def test_another_run_is_never_taken_for_the_continuation():
    (copied("reach") / "config.yaml").write_text("behaviors: {}")  # A copy of the user's own file.
    before = contents(other := Path(shutil.copytree(RUNS / "sac", "results/reach-continued")))
    with pytest.raises(PipelineError, match="reach-continued, which holds another. Rename that"):
        learn("reach", "--run-id=reach", "--resume")
    assert contents(other) == before


def test_an_image_that_ml_agents_scrambled_is_not_silently_unscrambled():
    spec = BehaviorSpec((Sensor("grid", (3, 5, 5), "image", channels_last=True),), ActionSpec(1))
    with pytest.raises(PipelineError, match="'grid' with its channels scrambled.*order: chw"):
        pt_files.check_images(spec, "auto")
    pt_files.check_images(spec, "hwc")


def test_the_command_that_resumes_does_not_repeat_the_lesson(said):
    with pytest.raises(PipelineError, match="NaN"):
        learn("reach", "--lesson", "goal_radius=1", "--env-args", "--nan-after", "100")
    command = said.text.rpartition("To go on")[2]
    assert "--resume" in command and "goal_radius" not in command and "--lesson" not in command


@pytest.mark.slow
def test_bots_of_a_continued_run_are_not_passed_off_as_easy(said):
    copied("reach")
    learn("reach", "--run-id=reach", "--resume", "--lesson=goal_radius=1", max_steps=24100)
    stage("stage=bots run=results/reach-continued episodes=30")
    assert "No policy in the history is near level 0.4" in said.text


def test_a_released_status_with_a_parameter_that_is_gone_still_resumes():
    learn("reach", max_steps=100)
    status = Path("results/reach") / pt_files.STATUS
    write_json(status, read_json(status) | {"gone": {"lesson_num": 1}})
    learn("reach", "--resume", max_steps=200)
    assert read_json(Path("results/reach/summary.json"))["steps"] >= 200
    assert list(config_of(Path("results/reach"))["curriculum"]["lessons"]) == ["goal_radius"]


def test_the_command_that_resumes_keeps_the_builds_own_arguments():
    invocation = Invocation(["--lesson=size=1", "--env-args", "--lesson", "3"])
    assert invocation.to_resume(resuming=False) == "pipeline-learn --resume --env-args --lesson 3"
