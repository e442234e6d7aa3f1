"""Searches: their spaces, stopping trials early, resuming, and the winner."""

import contextlib
import json
import re
import sys
from pathlib import Path

import numpy as np
import optuna
import pytest
import yaml

import toys
from helpers import PLAYER, QUIET, SMALL, command, composed, start, toy, wait_until
from pipeline.cli import learn
from pipeline.cli.main import run
from pipeline.errors import PipelineError
from pipeline.runs import journal
from pipeline.stages import results as training
from pipeline.sweeps import jobs
from pipeline.sweeps.pruning import PrunerSettings
from pipeline.sweeps.spaces import ready_space
from pipeline.system.files import read_json

ECHO = f"{QUIET} {SMALL} {toy('Echo')} algo=ppo confirmations=1 "


def search_folder(output_dir="outputs"):
    (folder,) = Path(output_dir).glob("*_search")
    return folder.absolute()


def trials_of(folder):
    return read_json(folder / "search.json")["trials"]


def starts(folder):
    return sum(event["event"] == "start" for event, _ in journal.read(folder))


@pytest.fixture
def scored_by_rate(monkeypatch):
    """In place of training, a run scores its learning rate. Returns the folders that ran."""
    folders = []

    def train(settings, identity, folder, callbacks, lessons, offline):
        folders.append(folder)
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(journal.Journal(folder)) as events:
            events.write("start")
        summary = {"status": "FINISHED", "eval_return": settings.algo.learning_rate}
        (folder / "summary.json").write_text(json.dumps(summary))
        (folder / "config.yaml").write_text(yaml.safe_dump(settings.plain()))
        return summary

    monkeypatch.setattr(jobs, "train", train)
    return folders


@pytest.mark.slow
def test_a_search_survives_divergence_stops_hopeless_trials_and_confirms_its_winner(monkeypatch):
    monkeypatch.setattr(training, "export_all", lambda *_, **__: {})  # For speed.
    line = f"{ECHO} max_steps=1600 search=optuna hydra.sweeper.n_trials=4 confirmations=2"
    line += " hydra.sweeper.pruner.n_startup_trials=1 algo.learning_rate=choice(1e-6,1e-2,1e30)"
    run([*line.split(), "hydra.sweeper.sampler.seed=2"])
    folder = search_folder()
    trials = trials_of(folder)
    outcomes = {(trial["values"]["algo.learning_rate"], trial["outcome"]) for trial in trials}
    assert outcomes == {(1e-2, "finished"), (1e30, "failed"), (1e-6, "stopped early")}
    stopped = next(trial for trial in trials if trial["outcome"] == "stopped early")
    assert read_json(folder / str(stopped["number"]) / "summary.json")["steps"] == 640

    summary = read_json(folder / "summary.json")
    assert summary["status"] == "FINISHED" and summary["eval_return"] > 0.8
    assert "algo.learning_rate=0.01" in summary["best_command"]
    assert sorted(run.name for run in folder.glob("best/seed-*")) == ["seed-100000", "seed-100001"]
    winner = read_json(folder / "search.json")["winner"]
    assert trials[winner]["values"] == {"algo.learning_rate": 0.01}

    run(["stage=report", f"run={folder}"])
    page = (folder / "report" / "report.html").read_text(encoding="utf-8")
    assert re.search(r"<h1>Trial \d wins, with algo.learning_rate=0.01\. .* on fresh seeds", page)
    assert ">1e-06<" in page and "stopped early" in page and "KILLED" not in page
    assert (folder / "report" / "search.png").exists()


@pytest.mark.parametrize("seed", range(5))
def test_the_thresholds_stop_the_trials_that_optunas_pruner_would(seed):
    rng, steps = np.random.default_rng(seed), range(10, 110, 10)
    curves = [list(zip(steps, rng.normal(size=10).cumsum(), strict=True)) for _ in range(5)]
    thresholds = PrunerSettings(percentile=50, n_startup_trials=4, warmup=0.3).thresholds(curves)
    study = optuna.create_study(direction="maximize", pruner=optuna.pruners.MedianPruner(4, 30))
    for curve in curves:
        values = dict(curve)
        study.add_trial(optuna.trial.create_trial(value=values[100], intermediate_values=values))
    trial, best = study.ask(), -np.inf
    for step, score in zip(steps[:-1], rng.normal(size=9).cumsum() - 1, strict=True):
        trial.report(score, step)
        best = max(best, score)
        assert trial.should_prune() == (best < thresholds.get(step, -np.inf))
    assert list(thresholds) == [30, 40, 50, 60, 70, 80, 90]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.slow
def test_a_search_that_is_killed_halfway_resumes_and_repeats_no_finished_trial(said):
    line = f"{ECHO} {toy('Slow', 1)} search=optuna hydra.sweeper.n_trials=4 max_steps=40 evaluation.final_episodes=1 evaluation.interval=0 algo.beta=interval(0,1)"
    process = start(*line.split())
    wait_until(lambda: next(Path().glob("outputs/*/2/summary.json"), None))
    process.kill()
    process.communicate()
    folder = search_folder()
    before = trials_of(folder)
    cut = yaml.safe_load((folder / "2" / "config.yaml").read_text())["algo"]["beta"]

    with pytest.raises(PipelineError, match="max_steps: a search cannot change this"):
        run([f"resume={folder}", "max_steps=80"])
    run([f"resume={folder}"])
    after = trials_of(folder)
    assert len(before) == 2 and after[:2] == before and after[2]["values"] == {"algo.beta": cut}
    assert [starts(folder / str(number)) for number in range(4)] == [1, 1, 2, 1]
    assert len({trial["values"]["algo.beta"] for trial in after}) == 4
    assert read_json(folder / "summary.json")["status"] == "FINISHED"


@pytest.mark.slow
def test_more_trials_can_be_added_and_are_those_of_an_unbroken_search(scored_by_rate):
    line = f"{ECHO} search=optuna hydra.sweeper.n_jobs=2 hydra.sweeper.sampler.n_startup_trials=2"
    line = [*line.split(), "algo.learning_rate=interval(0.001,1)", "algo.num_epoch=range(2,8,2)"]
    run([*line, "hydra.sweeper.n_trials=4", "output_dir=whole"])
    run([*line, "hydra.sweeper.n_trials=2"])
    folder, first_score = (
        search_folder(),
        read_json(search_folder() / "summary.json")["eval_return"],
    )
    scored_by_rate.clear()
    run([f"resume={folder}", "hydra.sweeper.n_trials=4"])
    trials = trials_of(folder)
    assert trials == trials_of(search_folder("whole"))
    assert {trial["values"]["algo.num_epoch"] for trial in trials} <= {2, 4, 6}
    assert [each.name for each in scored_by_rate] == ["2", "3", "best"]
    best = max(trial["score"] for trial in trials)
    assert read_json(folder / "summary.json")["eval_return"] == best > first_score


def test_a_config_file_can_hold_the_space(scored_by_rate):
    Path("conf/search").mkdir(parents=True)
    Path("conf/search/mine.yaml").write_text(
        "# @package _global_\ndefaults: [override /hydra/sweeper: optuna]\n"
        "hydra: {sweeper: {params: {algo.learning_rate: '0.1,0.2', algo.beta: 'interval(0,1)'}}}"
    )
    line = f"-m {ECHO} --config-dir conf search=mine algo.beta=0.5 hydra/sweeper/sampler=random"
    run([*line.split(), "hydra.sweeper.n_trials=1"])
    (trial,) = trials_of(search_folder())
    assert trial["values"] in ({"algo.learning_rate": 0.1}, {"algo.learning_rate": 0.2})


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("algo=coma", "algo.buffer_size=choice(1024,2048,4096,8192,16384)"),
        ("algo=sac", "algo.buffer_size=choice(10000,50000,250000)"),
        ("algo=ppo algo.batch_size=4096", "algo.buffer_size=choice(4096,8192,16384)"),
        ("algo=ppo algo.buffer_size=512", "algo.batch_size=choice(128,256,512)"),
        ("algo@behaviors.Other=sac", "behaviors.Other.n_step=choice(1,3,5)"),
    ],
)
def test_a_ready_space_fits_around_what_is_fixed(line, wanted):
    given = [word.partition("=")[0] for word in line.split()]
    space = ready_space(composed(*line.split()), given, None)
    keys = [*given, *(each.key for each in space)]
    assert wanted in map(str, space) and len(set(keys)) == len(keys)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("+hydra.sweeper.direction=minimize", "direction: there is no such setting"),
        ("+hydra.sweeper.sampler.typo=1", "hydra.sweeper.sampler: .*typo"),
        ("algo.beta=tag(log,interval(0,1))", "algo.beta: a log interval must start above 0"),
        ("algo.beta=interval(1,0)", "lower end first"),
        ("algo.lambd=interval(0,2)", "No job was started"),
    ],
)
def test_a_mistake_in_a_search_is_named_before_anything_is_made(line, message):
    with pytest.raises(PipelineError, match=message):
        run(["search=optuna", *line.split()])
    assert not list(Path().iterdir())


@pytest.mark.parametrize("kind", ["poca", "sac"])
@pytest.mark.slow
def test_the_winner_comes_back_as_the_ml_agents_file(kind, scored_by_rate, said, capsys):
    mine = {"trainer_type": kind, "max_steps": 7000, "hyperparameters": {"learning_rate": 0.5}}
    Path("game.yaml").write_text(yaml.safe_dump({"behaviors": {"3DBall": mine}}))
    learn.run(["game.yaml", f"--env={PLAYER}", "--to-hydra", "groups"])
    (search,) = (line for line in said.messages if "search=optuna" in line)
    more = "max_steps=64 hydra.sweeper.n_trials=2 confirmations=1 algo.network.num_layers=3"
    run(f"{search.partition('pipeline ')[2]} {QUIET} {more}".split())

    path = search_folder() / "winner" / "game.yaml"
    winner = yaml.safe_load(path.read_text())["behaviors"]["3DBall"]
    best = max(trials_of(search_folder()), key=lambda trial: trial["score"])["values"]
    assert "algo.buffer_size" in best and f"pipeline-learn {path}" in said.text
    assert winner == mine | {
        "hyperparameters": {key.removeprefix("algo."): value for key, value in best.items()},
        "network_settings": {"num_layers": 3},
    }
    capsys.readouterr()
    learn.run([str(path), "--dry-run"])
    again = yaml.safe_load(capsys.readouterr().out)["behaviors"]["3DBall"]
    confirmed = yaml.safe_load((search_folder() / "best" / "config.yaml").read_text())["algo"]
    assert again | {"max_steps": None, "summary_freq": None} == confirmed


FAULTY = f"{ECHO} {toy('Faulty')} search=optuna max_steps=64 evaluation.interval=0 algo.beta=interval(0,1) "


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.slow
def test_a_trial_whose_process_is_killed_does_not_end_the_search():
    line = f"{FAULTY} env.kwargs={{fault:kill,tick:2,once:true}} hydra.sweeper.n_trials=2"
    line += " hydra.sweeper.n_jobs=2 launcher=joblib hydra.launcher.n_jobs=2"
    code, output = command(*line.split())
    assert code == 0 and "Traceback" not in output and Path("kill.happened").exists(), output
    assert [trial["outcome"] for trial in trials_of(search_folder())] == ["finished"] * 2


@pytest.mark.slow
def test_a_search_whose_trials_all_failed_tries_them_again_once_the_game_is_mended(monkeypatch):
    line = f"{FAULTY} env.kwargs={{fault:raise,tick:2}} hydra.sweeper.n_trials=2"
    with pytest.raises(PipelineError, match="Every trial of the search failed"):
        run(line.split())
    failed = trials_of(folder := search_folder())
    monkeypatch.setattr(toys.Faulty, "fail", lambda game, fault, tick: tick)
    run([f"resume={folder}"])
    assert [(trial["values"], trial["outcome"]) for trial in trials_of(folder)] == [
        (trial["values"], "finished") for trial in failed
    ]
