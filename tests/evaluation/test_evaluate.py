"""Evaluation as an experiment of its own, and the way from a shipped file back to its run."""

import csv
import shutil
from pathlib import Path

import pytest
import torch

import pipeline
from helpers import QUIET, SMALL, SteerAt, StopAt, build, config_of, stage, toy, train, weights
from pipeline.cli import learn, main
from pipeline.errors import BelowMarkError, PipelineError, StoppedError
from pipeline.nets.export import stamp_of
from pipeline.system.console import exit_code
from pipeline.system.files import read_json
from stores import client_of, runs_in

QUICK = f"{SMALL} algo=ppo algo.learning_rate=0.01 "
LESSONS = "curriculum.lessons.l=[{name:a,parameters:{bribe:0.5},completion_criteria:{threshold:0}},{name:b,parameters:{bribe:0}}]"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run that has learnt, and one that has not."""
    line = f"{toy('Bribed')} {QUICK} {LESSONS} output_dir={tmp_path_factory.mktemp('outputs')}"
    return [train(f"{line} max_steps={steps}").folder for steps in (2000, 16)]


@pytest.fixture
def runs(trained):
    """Copies, in `outputs`."""
    made = [Path("outputs", name).absolute() for name in ("good", "poor")]
    for source, copy in zip(trained, made, strict=True):
        shutil.copytree(source, copy)
        text = (copy / "config.yaml").read_text("utf-8")
        (copy / "config.yaml").write_text(
            text.replace(str(source.parent), str(copy.parent)), "utf-8"
        )
    return made


@pytest.mark.parametrize(
    "override", ["env.kwargs.bribe=30", "curriculum.parameters.bribe=30", "env.kwargs={bribe:30}"]
)
def test_a_typed_parameter_beats_the_last_lessons(runs, override):
    assert pipeline.evaluate(runs[1]).score < 1
    harder = pipeline.evaluate(runs[1], override)
    assert harder.score > 5 and "bribe 30" in harder.task and harder.statistics["Game/Right"] < 0.6
    latest, earlier = (
        read_json(runs[1] / name) for name in ("evaluation.json", "evaluations/1.json")
    )
    assert latest["eval_return"] == harder.score and earlier["eval_return"] < 1
    assert override in latest["command"] and latest["build"]


def test_a_shipped_file_meets_a_mark_or_fails_with_its_own_exit_code(runs):
    for folder in runs:
        shutil.copy(folder / "Toy.onnx", f"{folder.name}.onnx")
    shutil.rmtree("outputs")

    def check(file, more=""):
        line = f"stage=evaluate run={file} {toy('Bribed')} tracking.mode=offline {more}"
        return exit_code(lambda: main.run([*line.split(), "evaluation.pass_mark=0.8"]))

    assert [check("good.onnx"), check("poor.onnx"), check("absent.onnx")] == [0, 3, 1]
    assert check("poor.onnx", "env.kwargs.bribe=9") == 0
    assert check("poor.onnx", "env.kwargs.bribe=9 evaluation.metric=Game/Right") == 3
    with pytest.raises(PipelineError, match="say which game it plays"):
        stage("stage=evaluate run=good.onnx")
    with pytest.raises(PipelineError, match=r"takes evaluation.pass_mark instead"):
        stage(f"stage=evaluate run=good.onnx {toy('Bribed')} evaluation.target=5")


def test_an_onnx_file_samples_as_unity_would(runs):
    file = runs[1] / "Toy.onnx"
    scores = [pipeline.evaluate(file, episodes=600).score for _ in range(2)]
    assert scores[0] == scores[1] == pytest.approx(1 / 3, abs=0.08)
    with pytest.raises(PipelineError, match="Did you mean 'Game/Right'"):
        pipeline.evaluate(file, "evaluation.metric=Game/Rite")


def test_a_sweep_of_evaluations_gives_a_table(runs, said):
    line = ["-m", "stage=evaluate", f"run={runs[0]},{runs[1]}", "env.kwargs.bribe=0,-9"]
    with pytest.raises(BelowMarkError):
        main.run([*line, "evaluation.pass_mark=0"])
    with next(Path("outputs/reports").glob("*.csv")).open(encoding="utf-8-sig") as file:
        table = {
            (Path(r["model"]).name, r["settings"]): float(r["score"]) for r in csv.DictReader(file)
        }
    assert table["poor", "env.kwargs.bribe=-9"] < 0 < table["poor", "env.kwargs.bribe=0"] < 0.6
    assert table["good", "env.kwargs.bribe=0"] > 0.8 and len(table) == 4
    assert "env.kwargs.bribe=-9" in said.text.partition("Model ")[2].splitlines()[0]


def test_teammates_come_from_another_run(runs):
    game = "env=pettingzoo env.id=ordinary:Pair env.num_envs=8"
    good, poor = (train(f"{game} {QUICK} max_steps={n}").folder for n in (6000, 16))
    scores = [
        pipeline.evaluate(ours, teammates=str(theirs), episodes=400).score
        for ours, theirs in ((good, good), (good, poor), (poor, poor))
    ]
    assert scores[1] == pytest.approx((scores[0] + scores[2]) / 2, abs=(scores[0] - scores[2]) / 4)
    with pytest.raises(PipelineError, match="plays alone"):
        pipeline.evaluate(runs[0], teammates=str(runs[1]))


@pytest.mark.slow
def test_it_is_tracked_under_its_model_and_a_model_is_found_by_its_address(runs):
    stage(f"stage=sync run={runs[0]}")
    (run,) = runs_in(client := client_of())
    address = run.data.tags["model.model"]
    client.create_registered_model("bot")
    model = client.get_logged_model(address.removeprefix("models:/"))
    client.create_model_version("bot", model.artifact_location)
    client.set_registered_model_alias("bot", "live", "1")
    for each in (address, "models:/bot/1", "models:/bot/latest", f"runs:/{run.info.run_id}/best"):
        assert pipeline.load_policy(each).act([[1, 0], [0, 1]]).discrete.tolist() == [[0], [1]]
    with pytest.raises(PipelineError, match="cannot be fetched"):
        pipeline.load_policy("models:/bot/2")

    result = pipeline.evaluate("models:/bot@live", "env.kwargs.bribe=1")
    stage("stage=sync")
    (tested,) = (each for each in runs_in(client) if each.data.tags.get("stage") == "evaluate")
    assert tested.data.tags["mlflow.parentRunId"] == run.info.run_id
    assert tested.data.metrics["Evaluation/Game/Right"] == result.statistics["Game/Right"]
    model = client.get_logged_model(address.removeprefix("models:/"))
    assert [m.value for m in model.metrics if m.key.startswith("Tested/")] == [result.score]
    assert tested.inputs.dataset_inputs[0].dataset.name == result.task

    shipped = shutil.copy(runs[0] / "Toy.onnx", "Toy.onnx")
    shutil.rmtree(runs[0])
    assert stage(f"stage=evaluate run={stamp_of(shipped)['run']}")["eval_return"] > 0.8


def test_a_shipped_file_leads_to_a_command_that_repeats_its_run(said):
    line = f"{QUIET} {toy('Bribed')} {QUICK} {LESSONS} seed=7 max_steps=600"
    steering = SteerAt(300, "algo.learning_rate=0.001", "lesson.l=0")
    folder = pipeline.train(*line.split(), callbacks=[steering]).folder
    with pytest.raises(StoppedError):
        pipeline.train(
            "max_steps=9000", "algo.num_epoch=1", resume=folder, callbacks=[StopAt(1300)]
        )
    shutil.copy(folder / "Toy.onnx", "Shipped.onnx")
    assert str(Path().absolute()) not in str(stamp_of("Shipped.onnx"))
    said.clear()
    stage("stage=inspect run=Shipped.onnx")
    assert "Step: 1312" in said.text and "episodes of Bribed" in said.text and "Build:" in said.text
    again = stage(said.text.partition("python -m pipeline ")[2].strip())["folder"]
    assert again != str(folder) and torch.equal(weights(Path(again)), weights(folder))


@pytest.mark.slow
def test_pipeline_learn_reaches_the_check_and_every_other_stage():
    Path("a.yaml").write_text("behaviors:\n  Reach:\n    trainer_type: ppo\n    max_steps: 500")
    flags = ["a.yaml", "--env", build(), "--run-id=a", "--offline"]
    learn.run([*flags, "evaluation.final_episodes=4"])
    check = [*flags, "stage=evaluate", "episodes=8"]
    shipped = f"run={shutil.copy('results/a/Reach.onnx', 'Reach.onnx')}"
    assert exit_code(lambda: learn.run([*check, "evaluation.pass_mark=-99"])) == 0
    assert exit_code(lambda: learn.run([*check, shipped, "evaluation.pass_mark=99"])) == 3
    learn.run(["repeat=results/a"])
    seeds = {config_of(path.parent)["seed"] for path in Path("results").glob("*/Reach.onnx")}
    assert len(seeds) == 1 and len(list(Path("results").glob("*/Reach.onnx"))) == 2


@pytest.mark.slow
def test_a_job_that_cannot_start_has_a_run_with_the_cause():
    line = f"{QUIET} -m algo=ppo env=gym env.id=ordinary:Match max_steps=16 env.kwargs.nonsense=1"
    with pytest.raises(PipelineError, match="1 of 1 jobs failed"):
        main.run(line.split())
    stage("stage=sync")
    (job,) = (each for each in runs_in(client_of()) if "stage" not in each.data.tags)
    assert job.info.status == "FAILED" and "nonsense" in job.data.tags["mlflow.note.content"]


def test_an_exported_file_is_played_as_its_run_was():
    folder = train(f"{toy('Duel')} {QUICK} algo.self_play=true max_steps=64").folder
    stage(f"stage=export run={folder}")
    alone = shutil.copy(next(folder.glob("exports/*")), "Alone.onnx")
    result = pipeline.evaluate(alone, *toy("Duel").split(), "tracking.mode=offline", episodes=4)
    (score,) = read_json(result.folder / "evaluation.json")["scores"]
    assert score["conditions"]["opponent"] == "a random player"

    folder = train(f"env=baton env.share_policy=false env.num_envs=2 {QUICK} max_steps=8").folder
    first = min(folder.glob("*.onnx"))
    assert pipeline.evaluate(first, teammates=str(first), episodes=2).episodes >= 2
    with pytest.raises(PipelineError, match="plays only 'Baton_0'"):
        pipeline.evaluate(shutil.copy(first, "."), episodes=2)


def test_a_repeat_refuses_a_lesson_that_it_would_not_go_to(runs):
    with pytest.raises(PipelineError, match="a repeat goes to its run's own lessons"):
        stage(f"repeat={runs[0]} lesson.l=1")


@pytest.mark.slow
def test_a_later_report_on_a_sweep_goes_by_its_jobs_metric():
    line = f"{QUIET} {toy('Bribed')} {QUICK} -m env.kwargs.bribe=30 max_steps=16"
    main.run([*line.split(), "evaluation.metric=Game/Right"])
    (sweep,) = Path("outputs").glob("*_sweep")
    stage(f"stage=report run={sweep}")
    with (sweep / "report" / "runs.csv").open(encoding="utf-8-sig") as file:
        (row,) = csv.DictReader(file)
    summary = read_json(sweep / "0" / "summary.json")
    assert float(row["score"]) == summary["score"] < summary["eval_return"]
