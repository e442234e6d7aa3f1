import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

import pipeline
from helpers import QUIET, ROOT, command, train, weights
from pipeline.cli.main import run
from pipeline.errors import PipelineError

EXAMPLES = ROOT / "examples" / "conf"


def test_training_many_times_in_one_process_and_playing_the_result():
    quiet = [*QUIET.split(), "env.id=CartPole-v1", "algo.buffer_size=512", "algo.batch_size=128"]
    arguments = sys.argv[:]
    first, again, other = (
        pipeline.train(*quiet, algo="ppo", env="gym", max_steps=4e3, seed=seed)
        for seed in (1, 1, 2)
    )
    assert first.eval_return == again.eval_return != other.eval_return
    assert first.folder != again.folder and first.steps >= 4000 and sys.argv == arguments

    policy = pipeline.load_policy(first.folder)
    falling = np.array([[0, 0, 0.1, 1.0], [0, 0, -0.1, -1.0]])
    assert (
        policy.act(falling).discrete.tolist()
        == policy.act([falling]).discrete.tolist()
        == [[1], [0]]
    )
    assert policy.act(falling[0], mask=[True, False]).discrete.tolist() == [[0]]
    with pytest.raises(PipelineError, match="has shape \\[4\\], but \\[3\\] came"):
        policy.act(np.zeros((2, 3)))


def test_a_users_own_environment_encoder_and_algorithm():
    result = pipeline.train(
        *QUIET.split(), algo="reinforce", env="line", config_dir=EXAMPLES, max_steps=1e4
    )
    assert result.eval_return > 0.9
    assert pipeline.load_policy(result.folder).act([[3.0]]).discrete.tolist() == [[1]]
    resumed = pipeline.train(resume=result.folder, max_steps=10_500)
    assert resumed.steps >= 10_500 and resumed.eval_return > 0.9  # Too short to learn afresh.
    with pytest.raises(PipelineError, match="env.length: should be greater than or equal to 1"):
        pipeline.train("env=line", "env.length=0", config_dir=EXAMPLES)


@pytest.mark.slow
def test_the_examples_from_the_command_line_in_worker_processes():
    line = f"algo=reinforce env=line env.num_workers=2 max_steps=600 {QUIET}"
    code, output = command("--config-dir", EXAMPLES, *line.split())
    assert code == 0 and "Score: " in output


def test_training_leaves_the_callers_threads_as_they_were():
    def counts():
        return torch.get_num_threads(), [pool["num_threads"] for pool in threadpool_info()]

    pipeline.train(*f"{QUIET} max_steps=100 evaluation.final_episodes=0".split())  # Loads all.
    torch.set_num_threads(2)
    with threadpool_limits(2):
        before = counts()
        pipeline.train(*f"{QUIET} max_steps=100 evaluation.final_episodes=0".split())
        assert counts() == before


def test_a_run_too_short_for_one_update_says_so(said):
    line = "algo=ppo env=gym env.id=CartPole-v1 algo.buffer_size=512 algo.batch_size=128 "
    trained = train(line + "max_steps=700")
    pipeline.train(resume=trained.folder, max_steps=900)
    assert "learnt nothing" not in said.text
    train(line + "max_steps=300")
    assert "ended before its first update" in said.text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("repeats=3", "only a sweep's jobs"),
        ("search=optuna", "as a command"),
        ("launcher=joblib", "Add -m"),
        ("report.x=ticks", "Add -m"),
    ],
)
def test_what_only_a_sweep_reads_is_refused(line, message):
    with pytest.raises(PipelineError, match=message):
        train(f"{line} max_steps=100")


def test_a_path_may_begin_with_a_tilde_and_a_resume_names_a_mistyped_key(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    name = train("output_dir=~/runs max_steps=100 evaluation.final_episodes=0").folder.name
    assert pipeline.load_policy(name, output_dir="~/runs").spec.actions.branches == (5,)
    model, onnx = (f"~/runs/{name}/{file}" for file in ("model.safetensors", "Dungeon.onnx"))
    run(["stage=export", f"run={model}"])
    assert list(tmp_path.glob("runs/*/exports/*.onnx"))
    pupils = [
        train(f"algo=bc env=dungeon algo.teacher={path} max_steps=100 evaluation.final_episodes=0")
        for path in (onnx, Path(onnx).expanduser())
    ]
    assert torch.equal(*(weights(pupil.folder) for pupil in pupils))
    for key, message in [
        ("algo.learning_rate.x", "algo.learning_rate: should be a valid number"),
        ("algo.self_play.save_steps.x", "save_steps: should be a valid integer"),
    ]:
        with pytest.raises(PipelineError, match=message):
            run([f"resume={name}", "output_dir=~/runs", f"{key}=1"])
