"""`algo=auto`: what it chooses, and that the choice is a whole record of the run."""

import re

import onnx
import pytest

from helpers import command_of, settings, stage, train
from pipeline.envs.protocol import EnvContext
from pipeline.errors import PipelineError
from pipeline.mlagents.converting import convert
from pipeline.mlagents.resolving import resolve
from pipeline.runs.folder import saved_config
from pipeline.settings.load import defaults_of
from pipeline.stages.sources import Sources
from pipeline.training.auto import settle, with_choice

MATCH = "algo=auto env=gym env.id=ordinary.Match "


def chosen(line):
    given = settings(line)
    env = given.env.build(EnvContext(0))
    return settle(given, env, Sources.of(given))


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
    models = [onnx.load(next(run.folder.rglob("*.onnx"))).graph for run in (first, second)]
    assert models[0] == models[1]


def test_a_resume_with_a_larger_budget_keeps_the_choice():
    result = train(MATCH + "env.kwargs.act=open max_steps=1100")
    choice = saved_config(result.folder)["algo"]
    stage(f"resume={result.folder} max_steps=1200")
    again = command_of(f"resume={result.folder} algo=auto max_steps=1e6").settings
    assert again.algo.plain() == saved_config(result.folder)["algo"] == choice
    assert choice["name"] == "sac"


@pytest.mark.parametrize(
    ("given", "rollout"),
    [("", "overlap"), ("rollout=lockstep", "lockstep"), ("algo.overlap=false", "lockstep")],
)
def test_a_slow_game_in_another_process_is_overlapped_unless_told(given, rollout, monkeypatch):
    monkeypatch.setattr("pipeline.training.auto._WORTH_OVERLAP", 0)
    line = f"{MATCH} env.num_workers=1 "
    assert chosen(line + given).rollout == rollout


@pytest.mark.parametrize(("overlap", "rollout"), [(True, "overlap"), (False, "lockstep")])
def test_a_trainer_file_keeps_the_rollout_that_was_chosen_unless_it_forbids_it(overlap, rollout):
    stored = settings("algo=ppo env=unity rollout=overlap").plain()
    trainer = {"trainer_type": "auto", "hyperparameters": {"overlap": overlap}}
    assert convert(resolve({"default_settings": trainer}), [], stored).rollout == rollout


def test_a_signal_that_a_trainer_file_leaves_out_does_not_come_back():
    trainer = {"trainer_type": "auto", "reward_signals": {"rnd": {}}}
    shown = convert(resolve({"default_settings": trainer}), [])
    runs = with_choice(shown, defaults_of("algo", "ppo"))
    assert list(shown.algo.reward_signals) == list(runs.algo.reward_signals) == ["rnd"]
