"""However a run ends, what it learnt is saved, its status is true and no process is left."""

import os
import signal
import sys
import threading
from pathlib import Path

import psutil
import pytest

import toys
from helpers import QUIET, SMALL, stage, start, toy, train, values, wait_until
from pipeline.algos.ppo import PPO
from pipeline.errors import StoppedError
from pipeline.evaluation.scoring import Scorer
from pipeline.runs import checkpoints
from pipeline.system import interrupts
from pipeline.system.files import read_json
from pipeline.training.runner import Runner

posix = pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
LEARNT = (
    SMALL + toy("Echo") + "algo.learning_rate=0.01 max_steps=2000 evaluation.final_episodes=64 "
)


def best_of(folder):
    return checkpoints.read(folder / "checkpoints" / "best.safetensors")


def stopped_run():
    """The one run's last step, once it is known to be saved, exported and marked as stopped."""
    (folder,) = Path("outputs").iterdir()
    assert read_json(folder / "summary.json")["status"] == "KILLED"
    assert (folder / "Toy.onnx").exists()
    return checkpoints.read_latest(folder)["steps"]


@pytest.mark.parametrize("lost", [None, "step-*"])
@pytest.mark.slow
def test_a_resume_that_ruins_the_policy_leaves_the_best_model_alone(lost):
    folder = train(LEARNT + "evaluation.interval=0").folder
    before = best_of(folder)["score"]
    for path in (folder / "checkpoints").glob(lost) if lost else ():
        path.unlink()
    summary = stage(f"resume={folder} max_steps=4000 algo.beta=50 evaluation.deterministic=false")
    assert (
        summary["eval_return"] < 0.8 < before == best_of(folder)["score"] == summary["best_return"]
    )


def test_scores_from_an_easier_lesson_do_not_stand_as_the_best():
    first = "{name:a,parameters:{level:1},completion_criteria:{threshold:0.5,min_lesson_length:64}}"
    lessons = f"curriculum.lessons.l=[{first},{{name:b,parameters:{{level:9}}}}]"
    judging = "env.separate_evaluation=false evaluation={interval:16,episodes:40}"
    best = best_of(train(f"{toy('Graded')} {lessons} {judging} max_steps=600").folder)
    assert (best["phase"], best["score"]) == (1, 0.0)


@pytest.fixture
def heeding_hangups():
    """Under nohup, this process has inherited that SIGHUP is ignored."""
    earlier = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, earlier)


@posix
@pytest.mark.usefixtures("heeding_hangups")
@pytest.mark.parametrize("name", ["SIGHUP", "SIGTERM", "SIGINT"])
def test_a_signal_saves_the_run_and_its_repeat_does_not_cut_that_short(name, monkeypatch):
    def twice(runner, save=Runner._save):
        signal.raise_signal(signal.Signals[name])
        save(runner)

    def pay(env, actions):
        if len(played := env.__dict__.setdefault("played", [])) == 20:
            signal.raise_signal(signal.Signals[name])
        return played.append(1) or 0.0

    monkeypatch.setattr(Runner, "_save", twice)
    monkeypatch.setattr(toys.Echo, "pay", pay)
    with pytest.raises(StoppedError, match=name):
        train(LEARNT)
    assert stopped_run() == 21 * 16


@posix
def test_under_nohup_a_closed_terminal_does_not_stop_the_run(monkeypatch):
    monkeypatch.setattr(toys.Echo, "pay", lambda *_: signal.raise_signal(signal.SIGHUP) or 0.0)
    earlier = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert train(LEARNT + "max_steps=64").steps == 64
    finally:
        signal.signal(signal.SIGHUP, earlier)


@posix
def test_a_signal_breaks_into_a_game_that_hangs(monkeypatch):
    def terminate():
        wait_until(Path("hanging").exists)
        os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(interrupts, "GRACE_SECONDS", 0.05)
    threading.Thread(target=terminate, daemon=True).start()
    with pytest.raises(StoppedError, match="SIGTERM"):
        train(SMALL + toy("Faulty") + "env.kwargs={tick:20,fault:hang}")
    assert stopped_run() == 19 * 16


@posix
def test_a_signal_in_the_final_evaluation_keeps_the_model_and_says_how_to_go_on(monkeypatch, said):
    monkeypatch.setattr(Scorer, "play", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(StoppedError, match="SIGTERM"):
        train(LEARNT + "max_steps=64")
    assert stopped_run() == 64 and "To go on" in said.text


def test_an_exception_in_an_update_does_not_cost_the_earlier_ones(monkeypatch):
    def learn(learner, original=PPO.learn):
        if learner.steps > 600:
            raise MemoryError
        return original(learner)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(PPO, "learn", learn)
        train(LEARNT)
    (folder,) = Path("outputs").iterdir()
    assert checkpoints.read_latest(folder)["steps"] == 608
    assert stage(f"resume={folder}")["eval_return"] > 0.9


@posix
@pytest.mark.slow
def test_no_process_outlives_a_trainer_that_is_killed():
    hung = "env.num_workers=1 env.kwargs={tick:5,fault:hang}"
    process = start(*(QUIET + toy("Faulty") + hung).split())
    wait_until(Path("hanging").exists)
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.communicate(timeout=60)  # They hold its output open for as long as they live.
    wait_until(lambda: not any(c.is_running() and c.status() != "zombie" for c in children), 20)
    assert children


@posix
@pytest.mark.slow
def test_a_parallel_sweep_that_is_terminated_lets_its_jobs_save():
    line = f"-m launcher=joblib hydra.launcher.n_jobs=2 seed=1,2 {QUIET} {SMALL} {toy('Slow')} summary_freq=16"
    process = start(*line.split())

    def training():
        journals = Path().glob("outputs/*/*/journal.jsonl")
        return [path.parent for path in journals if "Environment/Return" in path.read_text()]

    wait_until(lambda: len(training()) == 2)
    process.terminate()
    output = process.communicate(timeout=100)[0]
    assert process.returncode == 130 and "To go on" in output
    for folder in training():
        assert (
            checkpoints.listed(folder) and read_json(folder / "summary.json")["status"] == "KILLED"
        )


def test_the_times_add_up_and_the_last_rate_is_a_real_one():
    result = train(LEARNT + "max_steps=512 summary_freq=256")
    spent = zip(*(values(result, f"Time/{x} Seconds") for x in ("Train", "Update")), strict=True)
    assert all(total > update > 0 for total, update in spent)
    assert min(values(result, "Time/Steps per Second")) > 0


def test_max_ticks_is_a_budget_in_environment_steps_and_drives_the_schedules():
    line = f"{SMALL} {toy('Doubles', 4)} env.kwargs={{scorer:0,grouped:true}} summary_freq=256"
    result = train(f"{line} max_ticks=256")
    summary = read_json(result.folder / "summary.json")
    assert (summary["ticks"], summary["steps"]) == (256, 1024)
    assert values(result, "Policy/Learning Rate") == pytest.approx(
        [15e-4, 10e-4, 5e-4, 0], abs=1e-9
    )
    assert stage(f"resume={result.folder} max_ticks=300")["ticks"] == 300
