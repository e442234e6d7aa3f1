"""Changing a run while it trains, and bots from its history."""

import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import yaml

import pipeline
from helpers import QUIET, SMALL, build, config_of, stage, start, toy, train, values, wait_until
from pipeline.cli.learn import run
from pipeline.errors import PipelineError
from pipeline.runs.journal import curves
from pipeline.system.files import read_json
from pipeline.tracking.store import connect, store_uri
from pipeline.training.history import read_history

NEVER = "completion_criteria:{measure:reward,threshold:9}"
LESSONS = f" curriculum.lessons.l=[{{name:a,parameters:{{level:1}},{NEVER}}},{{name:b,parameters:{{level:7}}}}] "


def running(*arguments, pattern, module="pipeline"):
    process = start(*arguments, module=module, stdout=subprocess.DEVNULL)
    return process, wait_until(lambda: [*Path().glob(f"{pattern}/journal.jsonl")])[0].parent


@pytest.mark.slow
def test_changes_reach_the_run_are_recorded_and_are_kept_by_a_resume(said):
    line = (
        QUIET + SMALL + toy("Graded") + LESSONS + "algo=ppo algo.learning_rate_schedule=constant "
    )
    line += "algo.beta_schedule=constant curriculum.parameters.wind=1 max_steps=1e9 summary_freq=512 evaluation.interval=0"
    process, folder = running(*line.split(), pattern="outputs/*")
    try:
        for change, message in [
            ("algo.batch_size=32", "algo.batch_size: stage=steer changes only"),
            ("algo.learning_rate=-1", "algo.learning_rate: should be greater"),
            ("algo.beta=0.5 lesson.l=c", "there is no lesson 'c'.*\nThe run goes on as it was"),
            ("curriculum.parameters.wnid=2", "Did you mean 'wind'"),
            ("curriculum.parameters.level=2", "or change the lesson"),
            ("behaviors.Tyo.beta=0.5", "Did you mean 'Toy'"),
        ]:
            with pytest.raises(PipelineError, match=message):
                stage(f"stage=steer run={folder} {change}")
        stage(f"stage=steer run={folder} algo.learning_rate=0.02 behaviors.Toy.beta=0.1")
        stage(f"stage=steer run={folder} curriculum.parameters.wind=3 lesson.l=b")
        assert "algo.learning_rate is 0.02" in said.text and "lesson 1 of 0-1 (b)" in said.text
        wait_until(lambda: values(folder, "Played")[-1] == 7)
        stage(f"stage=steer run={folder}")
        assert len(list(folder.glob("exports/Toy-*.onnx"))) == 3
    finally:
        process.kill()
        process.wait()
    with pytest.raises(PipelineError, match="is not training. Give the same changes to: .*resume="):
        stage(f"stage=steer run={folder} algo.beta=0")
    assert 0.5 not in values(folder, "Policy/Beta") and not list(folder.glob("steering/*"))

    steps = curves(folder)["Played"][-1][0] + 4000
    result = stage(f"resume={folder} max_steps={steps} lesson.l=0 tracking.mode=live")
    keys = ("Policy/Learning Rate", "Policy/Beta", "Environment/Parameter/wind", "Played")
    assert [values(folder, key)[-1] for key in keys] == pytest.approx([0.02, 0.1, 3, 1])
    home = Path("outputs").absolute()
    tags = connect(store_uri(home), home).get_run(result["run_id"]).data.tags
    assert tags["resume.1.algo.learning_rate"] == "0.02"


@pytest.mark.slow
def test_pipeline_learn_keeps_a_change_until_its_file_is_edited(said):
    def write(steps, **numbers):
        numbers |= {"learning_rate_schedule": "constant", "batch_size": 64, "buffer_size": 256}
        trainer = {"max_steps": steps, "summary_freq": 512, "hyperparameters": numbers}
        Path("a.yaml").write_text(yaml.safe_dump({"behaviors": {"Reach": trainer}}))

    def rate_after_a_resume(**numbers):
        write(curves(folder)["Policy/Beta"][-1][0] + 1500, **numbers)
        run([*arguments, "--resume"])
        return values(folder, "Policy/Learning Rate")[-1]

    write(10**9)
    arguments = ["a.yaml", f"--env={build()}", "--offline", "algo.beta=0.02"]
    process, folder = running(*arguments, pattern="results/*", module="pipeline.learn")
    try:
        stage(
            f"stage=steer run={folder} algo.learning_rate=0.002 algo.beta=0.03 curriculum.parameters.goal_radius=3"
        )
        wait_until(lambda: curves(folder).get("Environment/Episode Length", [(0, 0)])[-1][1] == 1)
    finally:
        process.kill()
        process.wait()
    assert rate_after_a_resume() == pytest.approx(0.002)
    assert "behaviors.Reach.beta stays 0.03, as it was steered" in said.text
    assert "curriculum.parameters.goal_radius stays 3.0, as it was steered" in said.text
    assert rate_after_a_resume(learning_rate=0.001) == pytest.approx(0.001)
    assert values(folder, "Environment/Episode Length")[-1] == 1


@pytest.mark.skipif(sys.platform == "win32", reason="kills with a signal")
@pytest.mark.slow
def test_a_request_dies_with_its_command():
    line = f"{QUIET} {toy('Faulty')} algo=ppo env.kwargs={{fault:hang,tick:3,once:true}}"
    process, folder = running(*line.split(), pattern="outputs/*")
    wait_until(Path("hanging").exists)
    asking = start("stage=steer", f"run={folder}", "algo.beta=0.5", stdout=subprocess.DEVNULL)
    try:
        wait_until(lambda: list(folder.glob("steering/*.request")))
    finally:
        for each in (asking, process):
            each.kill()
            each.wait()
    stage(f"resume={folder} max_steps=2000")
    assert config_of(folder)["algo"]["beta"] == 0.005 and not list(folder.glob("steering/*"))


@pytest.mark.parametrize("game", ["env=unity env.path=Game", "env=dungeon curriculum=none"])
def test_a_misspelt_parameter_is_refused_whatever_the_game(game):
    name = "goal_radius" if "unity" in game else "size"

    class Typist(pipeline.Callback):
        def on_tick(self, training):
            training.steer(f"curriculum.parameters.{name}s=3")

    build()
    line = f"{QUIET} {game} algo=ppo curriculum.parameters.{name}=5"
    with pytest.raises(PipelineError, match=f"did not begin with this .*Did you mean '{name}'"):
        pipeline.train(*line.split(), callbacks=[Typist()])


@pytest.mark.slow
def test_bots_come_from_a_thinned_history_at_the_levels_asked_for():
    folder = train(f"{toy('Echo')} {SMALL} algo=ppo algo.learning_rate=0.002 max_steps=8000").folder
    steps = [each["steps"] for each in read_history(folder)]
    assert 10 < len(steps) < 22 and all(b > 1.15 * a for a, b in itertools.pairwise(steps))
    stage(f"stage=bots run={folder} episodes=400")
    bots = read_json(folder / "bots" / "bots.json")["bots"]
    assert [bot["level"] for bot in bots.values()] == pytest.approx([0.4, 0.7, 1], abs=0.15)
    for name, bot in bots.items():
        session = onnxruntime.InferenceSession(folder / "bots" / f"Toy-{name}.onnx")
        feed = {
            "obs_0": np.eye(2, dtype="f4").repeat(1000, 0),
            "action_masks": np.ones((2000, 2), "f4"),
        }
        right = session.run(["discrete_actions"], feed)[0][:, 0] == np.repeat([0, 1], 1000)
        assert right.mean() == pytest.approx(bot["score"], abs=0.08)


def test_with_no_build_bots_go_by_the_scores_of_training(said):
    folder = train(f"algo=ppo env=unity env.path={build()} {SMALL} max_steps=3000").folder
    stage(f"stage=bots run={folder} env.path=null levels.rookie=0")
    written = read_json(folder / "bots" / "bots.json")
    assert written["bots"]["rookie"]["score"] == min(each["score"] for each in written["history"])
    assert "scores are from training" in said.text and (folder / "bots/Reach-rookie.onnx").exists()
