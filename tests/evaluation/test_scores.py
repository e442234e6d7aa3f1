"""A run's score is that of the file that it exports, and its best model is the best on its task."""

import importlib
import itertools
import json
import signal
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from scipy import stats

import pipeline
import toys
from helpers import QUIET, SMALL, SteerAt, StopAt, build, settings, stage, toy, train, values
from pipeline.envs.unity import builds, side_channels
from pipeline.errors import NotFiniteError, StoppedError
from pipeline.evaluation import final
from pipeline.evaluation.players import random_players
from pipeline.nets.export import stamp_of
from pipeline.runs import checkpoints, description
from pipeline.runs.code import game_build, users_code
from pipeline.runs.scores import Score, margin_of
from pipeline.runs.tasks import Task
from pipeline.stages.trained import eval_envs_of
from pipeline.sweeps.pruning import Pruner, TrialPrunedError
from pipeline.system.files import read_json

QUICK = f"{SMALL} algo=ppo algo.learning_rate=0.01 algo.learning_rate_schedule=constant "
BRIBED = f"{toy('Bribed')} {QUICK} algo.beta=0.1 evaluation.final_episodes=200 "
FROM_TRAINING = " env.separate_evaluation=false env.extra_copies=false "


def run(line, *callbacks):
    return pipeline.train(*(QUIET + line).split(), callbacks=callbacks).folder


def stopped(line, *callbacks, error=StoppedError):
    with pytest.raises(error):
        run(line, *callbacks)
    return max(Path("outputs").glob("2*")).absolute()


def summary_of(folder):
    return read_json(folder / "summary.json")


def right_answers(model):
    """The share that an exported model gets, judged with none of our code."""
    session = onnxruntime.InferenceSession(model)
    choices = session.get_inputs()[1].shape[1]
    feed = {"obs_0": np.eye(2, dtype="f4").repeat(2000, 0)}
    feed["action_masks"] = np.ones((4000, choices), "f4")
    return np.mean(session.run(["discrete_actions"], feed)[0][:, 0] == np.repeat([0, 1], 2000))


@pytest.mark.parametrize("source", ["", FROM_TRAINING])
def test_once_an_exploit_is_mended_the_exploiter_is_kept_but_is_not_the_best(source):
    line = f"{BRIBED} {source} curriculum.parameters.bribe=1.5 evaluation.interval=1000"
    folder = stopped(line, SteerAt(1100, "curriculum.parameters.bribe=0"), StopAt(5000))
    summary, (earlier,) = summary_of(folder), folder.glob("best-before-*/Toy.onnx")
    assert right_answers(earlier) < 0.4 and float(stamp_of(earlier)["score"]) > 1
    assert right_answers(folder / "best" / "Toy.onnx") > 0.7 and summary["best_return"] <= 1
    assert summary["eval_return"] == pytest.approx(right_answers(folder / "Toy.onnx"), abs=0.08)
    assert summary["status"] == "KILLED" and "bribe 0" in summary["task"]


def test_an_earlier_best_that_is_still_the_best_is_scored_again():
    folder = run(f"{BRIBED} max_steps=2000")
    stage(f"resume={folder} max_steps=3000 algo.beta=50 env.kwargs.bribe=-1")
    best = checkpoints.read_best(folder)
    assert best["steps"] == 2000 and "bribe -1" in Score.all_in(best)[0].task_name
    assert best["score"] > summary_of(folder)["eval_return"]
    assert len(list(folder.glob("best-before-2000/Toy.onnx"))) == 1


def test_a_score_whose_meaning_was_not_recorded_does_not_compete():
    folder = run(f"{BRIBED} max_steps=256")
    best = checkpoints.read_best(folder)
    checkpoints.write(
        checkpoints.best_path(folder),
        {**{k: best[k] for k in ("steps", "policies")}, "score": 99.0},
    )
    assert 0.7 < stage(f"resume={folder} max_steps=2000")["best_return"] <= 1


def test_going_back_to_an_easier_lesson_does_not_replace_the_best():
    first = "{name:a,parameters:{bribe:9},completion_criteria:{threshold:99}}"
    line = (
        f"{BRIBED} {FROM_TRAINING} curriculum.lessons.l=[{first},{{name:b,parameters:{{bribe:0}}}}]"
    )
    folder = run(f"{line} lesson.l=1 max_steps=2000 evaluation.interval=500")
    before = summary_of(folder)["best_return"]
    summary = stage(f"resume={folder} lesson.l=0 max_steps=5000 algo.beta=50")
    assert max(values(folder, "Evaluation/Return")) > 2
    assert summary["eval_return"] < 0.6 < before == summary["best_return"]


def test_only_the_last_lesson_can_reach_the_target():
    first = "{name:a,parameters:{bribe:9},completion_criteria:{measure:progress,threshold:0.5}}"
    line = (
        f"{BRIBED} {FROM_TRAINING} curriculum.lessons.l=[{first},{{name:b,parameters:{{bribe:0}}}}]"
    )
    folder = run(f"{line} max_steps=1000 evaluation.interval=100 evaluation.target=1.5")
    assert summary_of(folder)["steps"] >= 1000 and values(folder, "Evaluation/Return")[0] > 1.5


def test_with_one_game_the_score_is_that_of_frozen_weights_or_is_called_what_it_is(said):
    line = f"{toy('Echo')} {QUICK} {FROM_TRAINING} max_steps=800 evaluation.final_episodes=800"
    folder = run(line)
    true = right_answers(folder / "Toy.onnx")
    assert summary_of(folder)["eval_return"] == pytest.approx(true, abs=0.05)
    lagging = summary_of(run(f"{line} evaluation.stop_seconds=0"))
    assert lagging["eval_return"] < true - 0.1
    assert "training episodes of Echo" in said.text and "training ep" in description.result(lagging)


def test_a_stopped_run_is_scored_with_an_interval_and_a_resume_forgets_that_score(said):
    folder = stopped(f"{toy('Echo')} {QUICK} evaluation.final_episodes=200", StopAt(300))
    summary = summary_of(folder)
    sampled, greedy = Score.all_in(summary)
    assert (sampled.steps, sampled.episodes, greedy.conditions.acting) == (304, 200, "greedy")
    assert f"Score: {sampled.interval} over 200 episodes" in said.text and sampled.margin > 0
    assert json.loads(stamp_of(folder / "Toy.onnx")["scores"])[0]["value"] == summary["eval_return"]
    assert values(folder, "Evaluation/Return") == [summary["eval_return"]]
    assert stage(f"resume={folder} max_steps=400 evaluation.final_episodes=0")["score"] is None


def test_a_second_ctrl_c_skips_the_scoring(monkeypatch, said):
    class Impatient(StopAt):
        def on_end(self, training, error):
            monkeypatch.setattr(toys.Echo, "pay", lambda *_: signal.raise_signal(signal.SIGINT))

    folder = stopped(f"{toy('Echo')} {QUICK}", Impatient(300))
    assert "training episodes" in said.text and (folder / "Toy.onnx").exists()


def test_an_evaluation_that_runs_out_of_time_does_not_favour_short_episodes():
    envs, ticks = eval_envs_of(settings(toy("Ragged", 4))), itertools.count()
    assert not envs.play(random_players(0), 0, 99, lambda _: next(ticks) > 5).scores
    envs, ticks = (
        eval_envs_of(settings(toy("Endless", 4) + "env.extra_copies=false")),
        itertools.count(),
    )
    cut = envs.play(random_players(0), 0, 99, lambda _: next(ticks) > 12)
    assert cut.scores["Toy"].score == [5] * 8


def test_statistics_come_only_from_the_episodes_that_are_scored():
    line = toy("Ragged", 4) + "env.extra_copies=false evaluation.max_ticks=20"
    assert eval_envs_of(settings(line)).play(random_players(0), 0, 4).statistics == {
        "Arena": [1, 2, 3]
    }


def test_both_ways_of_acting_are_scored_and_a_large_gap_is_a_finding():
    line = f"{toy('Echo')} {QUICK} algo.beta=3 algo.beta_schedule=constant max_steps=8000"
    folder = run(f"{line} evaluation.final_episodes=200")
    assert (
        values(folder, "Evaluation/Return")[-1]
        < 0.7
        < values(folder, "Evaluation/Greedy Return")[0]
    )
    assert "greedy_differs" in [each["kind"] for each in summary_of(folder)["findings"]]


@pytest.mark.parametrize("source", ["", FROM_TRAINING])
def test_the_games_own_statistic_can_choose_the_best_model(source):
    line = f"{BRIBED} {source} env.kwargs.bribe=3 max_steps=2000 evaluation.interval=100"
    folder = run(f"{line} evaluation.metric=Game/Right")
    summary = summary_of(folder)
    assert summary["score"] < 0.15 < right_answers(folder / "best" / "Toy.onnx")
    assert (
        summary["eval_return"] > 2
        and values(folder, "Evaluation/Game/Right")[-1] == summary["score"]
    )


def test_a_statistic_that_never_comes_is_named(said):
    assert summary_of(run(f"{BRIBED} max_steps=32 evaluation.metric=Game/Rigth"))["score"] is None
    assert "Did you mean 'Game/Right'" in said.text


def test_a_run_can_be_scored_on_a_test_split_as_it_trains():
    line = f"{BRIBED} env.extra_copies=false max_steps=200 summary_freq=100 evaluation.interval=100"
    folder = run(f"{line} evaluation.kwargs.bribe=30")
    assert min(values(folder, "Evaluation/Return")) > 2 > max(values(folder, "Environment/Return"))


def test_a_failure_is_dated_truly_and_a_pruned_trials_best_is_its_best():
    line = f"{toy('Faulty')} {SMALL} env.kwargs={{tick:9,fault:reward}}"
    summary = summary_of(stopped(line, error=NotFiniteError))
    assert "**Failed** at step 1" in description.result(summary) and summary["eval_return"] is None
    line = f"{toy('Echo')} {QUICK} evaluation.interval=400 evaluation.episodes=400 run_name=z"
    folder = stopped(line, Pruner({1200: 9}), error=TrialPrunedError)
    assert checkpoints.read_best(folder)["score"] == max(values(folder, "Evaluation/Return"))
    assert summary_of(folder)["eval_return"] == values(folder, "Evaluation/Return")[-1]


def test_bots_start_a_build_once_and_do_without_a_damaged_file(monkeypatch, said):
    line = f"algo=ppo env=unity env.path={build()} {SMALL} max_steps=2000 checkpoint_interval=700"
    folder, started, start = train(line).folder, [], builds.Build.__init__
    monkeypatch.setattr(builds.Build, "__init__", lambda *given: started.append(1) or start(*given))
    min(folder.glob("history/*")).write_bytes(b"damaged")
    stage(f"stage=bots run={folder} episodes=16")
    assert (
        len(started) == 1
        and "is damaged" in said.text
        and len(list(folder.glob("bots/*.onnx"))) == 3
    )


def test_a_histogram_from_unity_keeps_its_spread():
    payload = b"\x01\0\0\0x" + np.float32(2).tobytes() + np.int32(3).tobytes()
    assert side_channels.read_statistic(payload).aggregation == "distribution"


@pytest.mark.parametrize("count", [2, 3, 4, 6, 30, 200])
def test_the_interval_is_students(count):
    sample = np.random.default_rng(count).normal(size=count)
    wanted = stats.t.ppf(0.975, count - 1) * stats.sem(sample)
    assert margin_of(sample.tolist()) == pytest.approx(wanted, rel=0.02)


def test_a_task_is_what_is_played_however_that_is_set():
    def task(line):
        return Task.of(settings(line).plain())

    assert task("") == task("curriculum=none") == task("curriculum=auto") == task("algo=ppo seed=3")
    assert task("").name == "dungeon" and task("env.kwargs.size=12").name == "dungeon, size 12"
    assert task("env.kwargs.size=12") == task("evaluation.kwargs.size=12") != task("")


def test_an_edit_of_the_game_is_another_build_and_a_comment_is_not(monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("my_game.py").write_text("from my_prices import PRICE\nimport numpy")
    config, found = {"env": {"id": "my_game:Game"}}, []
    for text in ("PRICE = 1", "PRICE = (1)  # Cheap.", "PRICE = 2"):
        Path("my_prices.py").write_text(text)
        importlib.invalidate_caches()
        found.append(game_build(config))
    assert found[0] == found[1] != found[2] and "my_game" not in sys.modules
    assert list(users_code(config)) == ["my_game", "my_prices"]


def test_a_builds_fingerprint_follows_its_scripts_and_not_what_it_writes():
    config, found = {"env": {"engine": {}, "path": build()}}, []
    for name in ("Managed/Game.dll", "ML-Agents/Timers/a.json", "level0"):
        (path := Path("Game_Data", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
        found.append(game_build(config))
    assert found[0] == found[1] != found[2]


def test_a_description_has_room_for_its_command_however_many_the_lessons():
    listed = [{"name": f"lesson number {number}"} for number in range(200)]
    (text,) = description.lessons(Path(), {"curriculum": {"lessons": {"l": listed}}})
    assert len(text) < 500 and "0 to 9 of 200" in text


def test_a_best_model_that_there_is_no_time_to_play_is_compared_by_training(monkeypatch):
    monkeypatch.setattr(final, "score_of", lambda *_: None)
    line = f"{toy('Echo')} {QUICK} {FROM_TRAINING} evaluation.interval=500"
    folder = stopped(line, SteerAt(2000, "algo.beta=50"), StopAt(5000))
    summary = summary_of(folder)
    assert summary["score"] < 0.9 < summary["best_return"] and not [*folder.glob("best-before*")]


def test_training_episodes_are_never_said_to_be_of_the_test_split():
    line = f"{BRIBED} evaluation.kwargs.bribe=30 evaluation.stop_seconds=0"
    (score,) = Score.all_in(summary_of(stopped(line, StopAt(100))))
    assert score.conditions.source == "training" and "bribe" not in score.task_name


def test_a_finished_run_that_is_scored_on_another_task_logs_that_score():
    folder = run(f"{BRIBED} max_steps=32")
    summary = stage(f"resume={folder} env.kwargs.bribe=30")
    assert values(folder, "eval_return")[-1] == summary["eval_return"] > 2


def test_an_earlier_formats_target_is_not_met_on_another_task():
    folder = run(f"{BRIBED} max_steps=3000 evaluation.interval=500 evaluation.target=0.6")
    best, steps = checkpoints.read_best(folder), summary_of(folder)["steps"]
    bare = {key: best[key] for key in ("steps", "policies", "score")}
    checkpoints.write(checkpoints.best_path(folder), bare)
    assert stage(f"resume={folder} env.kwargs.bribe=-99")["steps"] > steps


def test_only_a_wrapper_that_can_change_an_episode_makes_another_task():
    def name(wrappers):
        return Task.of(settings(f"env=gym env.id=CartPole-v1 env.wrappers={wrappers}").plain()).name

    limit = "{_target_:gymnasium.wrappers.TimeLimit,max_episode_steps:20}"
    assert name("[gymnasium.wrappers.NormalizeObservation]") == name("null") == "CartPole-v1"
    assert (
        name(f"[gymnasium.wrappers.NormalizeReward,{limit}]")
        == "CartPole-v1, wrappers TimeLimit 20"
    )


def test_a_q_learners_score_does_not_claim_that_it_sampled(said):
    train(f"{toy('Echo')} algo=vdn max_steps=100 evaluation.final_episodes=2")
    assert "with greedy actions." in said.text and "sampled" not in said.text
