"""`algo=auto`: what it chooses, and that the choice is a whole record of the run."""

import re

import pytest

from helpers import settings, stage, train
from pipeline.envs.protocol import EnvContext
from pipeline.errors import PipelineError
from pipeline.tracking.folder import saved_config
from pipeline.training.auto import as_chosen, settle

MATCH = "algo=auto env=gym env.id=ordinary.Match "


def chosen(line):
    given = settings(line)
    env = given.env.build(EnvContext(0))
    return settle(given, env)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        (MATCH + "max_steps=5e4", "ppo"),
        (MATCH + "max_steps=5e4 env.kwargs.act=open", "sac"),
        (MATCH + "max_steps=1e6 env.kwargs.act=open", "ppo"),
        (MATCH + "max_steps=5e4 env.kwargs={act:open,show:floats}", "ppo"),
        (MATCH + "max_steps=5e4 env.kwargs.act=open algo.network.memory=true", "ppo"),
        (MATCH + "max_steps=5e4 env.kwargs.act=open algo.network.memory={}", "ppo"),
        ("algo=auto max_steps=1e5", "masac"),
        ("algo=auto max_steps=1e6", "coma"),
        ("algo=auto max_ticks=2e5", "coma"),  # Three agents take a step in each tick.
        ("algo=auto max_steps=1e5 algo.reward_signals.curiosity=true", "coma"),
    ],
)
def test_the_rule(line, name):
    assert chosen(line).algo.name == name


def test_what_the_user_gives_is_kept_and_checked():
    algo = chosen(MATCH + "max_steps=1e4 algo.batch_size=5000 algo.network.hidden_units=8").algo
    assert (algo.batch_size, algo.buffer_size, algo.network.hidden_units) == (5000, 5000, 8)
    with pytest.raises(PipelineError, match=r"algo\.network\.num_layers: "):
        settings(MATCH + "algo.network.num_layers=0")


def test_it_takes_the_width_of_the_run_that_it_starts_from():
    line = MATCH + "max_steps=100 env.kwargs.act=open"
    source = train(f"{line} algo.network.hidden_units=8").folder
    assert chosen(f"{line} init_from={source}").algo.network.hidden_units == 8


def test_the_printed_settings_repeat_the_run(said):
    first = train(MATCH + "max_steps=3000")
    (line,) = re.findall("a decision: (.*)", said.text)
    second = train(f"{MATCH.replace('algo=auto', line)} max_steps=3000")
    assert saved_config(first.folder)["algo"] == saved_config(second.folder)["algo"]
    models = [next(run.folder.rglob("*.onnx")).read_bytes() for run in (first, second)]
    assert models[0] == models[1]


def test_a_resume_with_a_larger_budget_keeps_the_choice():
    result = train(MATCH + "env.kwargs.act=open max_steps=1100")
    stage(f"resume={result.folder} max_steps=1200")
    stored = saved_config(result.folder)
    assert as_chosen(settings(MATCH + "max_steps=1e6"), stored).algo.plain() == stored["algo"]
    assert stored["algo"]["name"] == "sac"


@pytest.mark.parametrize(
    ("given", "rollout"),
    [("", "overlap"), ("rollout=lockstep", "lockstep"), ("algo.overlap=false", "lockstep")],
)
def test_a_slow_game_in_another_process_is_overlapped_unless_told(given, rollout, monkeypatch):
    monkeypatch.setattr("pipeline.training.auto._SLOW", 0)
    line = f"{MATCH} env.num_workers=1 "
    assert chosen(line + given).rollout == rollout
    assert as_chosen(settings(line + given), chosen(line).plain()).rollout == rollout
