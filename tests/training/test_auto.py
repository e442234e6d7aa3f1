"""`algo=auto`: what it chooses, and that the choice is a whole record of the run."""

import itertools
import re
import time
from dataclasses import replace

import onnx
import pytest
from gymnasium.envs.classic_control import PendulumEnv

import ordinary
from helpers import command_of, settings, stage, toy, train
from pipeline.envs.protocol import EnvContext
from pipeline.errors import PipelineError
from pipeline.mlagents.converting import convert
from pipeline.mlagents.resolving import resolve
from pipeline.runs.folder import saved_config
from pipeline.settings.load import defaults_of
from pipeline.stages.sources import Sources
from pipeline.training.auto import settle, with_choice
from pipeline.training.auto_rule import Wishes, choose
from pipeline.training.probe import Probe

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
        ("algo=auto max_steps=1e5 algo.reward_signals.curiosity=true", "masac"),
        ("algo=auto max_steps=1e6 env.share_policy=false", "coma"),
        ("algo=auto max_steps=1e6 algo.optimize=steps", "masac"),
        (MATCH + "max_steps=1e7 algo.optimize=steps", "sac"),
        (MATCH + "max_steps=1e7 algo.tau=0.5", "sac"),
        (MATCH + "max_steps=5e4 env.kwargs.act=open algo.num_epoch=2", "ppo"),
    ],
)
def test_the_rule(line, name):
    assert chosen(line).algo.name == name


def choice_for(steps, update=4e-3, optimize="time", **measured):
    game = Probe(1, False, False, 4, 1, 1e-5, None, True, False, None, 100)
    wishes = Wishes(steps, optimize, None, False, False, False, True, True)
    return choose(wishes, replace(game, **measured), update).algo


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("steps", [10**6, 10**8])
def test_a_slow_game_gets_replay_and_as_many_updates_as_it_leaves_time_for(steps, continuous):
    chosen = [choice_for(steps, seconds=ms / 1000, continuous=continuous) for ms in (0.05, 1, 4)]
    assert [each["name"] for each in chosen] == ["ppo", "sac", "sac"]
    assert [each["steps_per_update"] for each in chosen[1:]] == [4, 1]
    assert choice_for(steps, update=0.1, seconds=1e-3)["name"] == "ppo"  # As with large images.


def test_the_games_speed_is_measured(monkeypatch):
    def slowly(self, action, step=ordinary.Match.step):
        time.sleep(0.002)
        return step(self, action)

    monkeypatch.setattr(ordinary.Match, "step", slowly)
    assert chosen(MATCH + "max_steps=1e7").algo.name == "sac"


def test_the_discount_follows_the_time_limit():
    def gamma(steps, limit, **more):
        algo = choice_for(steps, continuous=True, time_limit=limit, **more)
        return algo.get("reward_signals", {}).get("extrinsic", {}).get("gamma")

    assert [gamma(10**4, limit) for limit in (None, 20, 200, 5000)] == [None, 0.95, 0.975, 0.99]
    assert [gamma(10**6, 1000, can_end_early=ends) for ends in (True, False)] == [None, 0.999]


def test_a_screen_that_comes_as_one_vector_gets_a_wide_network():
    assert choice_for(10**6, values=700)["network"] == {"hidden_units": 256}
    assert "network" not in choice_for(10**6)


def test_a_large_ring_is_no_larger_than_the_budget_and_the_user_can_size_it():
    assert choice_for(5000, continuous=True, row_bytes=28_000)["buffer_size"] == 5000
    algo = chosen(MATCH + "max_steps=5e4 env.kwargs.act=open algo.buffer_size=100").algo
    assert (algo.name, algo.buffer_size, algo.batch_size) == ("sac", 100, 100)


def test_keys_that_no_one_learner_has_are_refused():
    with pytest.raises(PipelineError, match="no one learner has all of num_epoch, tau"):
        settings(MATCH + "algo.tau=0.5 algo.num_epoch=2")
    with pytest.raises(PipelineError, match="algo.tua: there is no such setting"):
        settings(MATCH + "algo.tua=0.5")


def test_a_trainer_file_can_give_a_key_of_the_chosen_learner():
    trainer = {"trainer_type": "auto", "hyperparameters": {"tau": 0.5}}
    shown = convert(resolve({"default_settings": trainer}), [])
    assert shown.algo.family == "replay"
    assert with_choice(shown, defaults_of("algo", "sac")).algo.tau == 0.5


@pytest.mark.parametrize(("typed", "copies"), [("", 4), ("env.num_envs=16", 16)])
def test_replay_gets_fewer_copies_unless_their_number_was_given(typed, copies):
    assert chosen(f"{MATCH} max_steps=5e4 env.kwargs.act=open {typed}").env.num_envs == copies


def test_it_prints_the_copies_that_it_keeps_and_no_reason_for_a_discount_that_was_given(said):
    line = "algo=auto env=gym env.id=Pendulum-v1 max_steps=5e4 algo.choose_copies=false "
    chosen(line + "algo.reward_signals.extrinsic.gamma=0.9")
    assert "algo=sac " in said.text and "env.num_envs=16" in said.text
    assert "discount" not in said.text


def test_a_key_that_the_teams_learner_lacks_is_refused_with_the_reason():
    with pytest.raises(PipelineError, match="algo.burn_in: only sac has this"):
        chosen("algo=auto algo.burn_in=2")


def test_a_slow_game_is_played_for_long_enough_to_show_a_need_of_memory(monkeypatch):
    monkeypatch.setattr("pipeline.training.probe._RandomPlay.seconds_a_decision", 0.01)
    assert chosen(f"algo=auto {toy('Recall')} env.num_envs=4").algo.network.memory


@pytest.mark.parametrize(
    ("game", "needs_it"),
    [
        (toy("Recall"), True),
        (toy("Recall") + "algo.detect_memory=false", False),
        (toy("Corridor"), False),
        *((f"env=gym env.id={name}", False) for name in ("CartPole-v1", "Pendulum-v1")),
        ("env=pettingzoo env.id=mpe2.simple_spread_v4", False),
        ("", False),
    ],
)
def test_it_finds_out_whether_the_game_needs_memory(game, needs_it, said):
    assert bool(chosen(f"algo=auto {game}").algo.network.memory) == needs_it
    assert ("It has memory, since" in said.text) == needs_it


@pytest.mark.parametrize(("game", "hold"), [("MountainCarContinuous-v0", 64), ("Pendulum-v1", 1)])
def test_it_holds_its_noise_only_where_random_play_finds_nothing(game, hold):
    assert chosen(f"algo=auto env=gym env.id={game} max_steps=5e4").algo.noise_hold == hold


@pytest.mark.parametrize(("every", "hold"), [(500, 64), (5, 1)])
def test_a_reward_that_comes_by_rare_luck_is_nothing_to_aim_for(every, hold, monkeypatch):
    count = itertools.count()

    def step(self, action, step=PendulumEnv.step):
        seen, _, *rest = step(self, action)
        return seen, float(next(count) % every == 0), *rest

    monkeypatch.setattr(PendulumEnv, "step", step)
    assert chosen("algo=auto env=gym env.id=Pendulum-v1 max_steps=5e4").algo.noise_hold == hold


def test_what_the_user_gives_is_kept_and_checked():
    algo = chosen(MATCH + "max_steps=1e4 algo.batch_size=5000 algo.network.hidden_units=8").algo
    assert (algo.batch_size, algo.buffer_size, algo.network.hidden_units) == (5000, 5000, 8)
    with pytest.raises(PipelineError, match=r"algo\.network\.num_layers: "):
        settings(MATCH + "algo.network.num_layers=0")


def test_it_takes_the_width_of_the_run_that_it_starts_from():
    line = MATCH + "max_steps=100 env.kwargs.act=open"
    source = train(f"{line} algo.network.hidden_units=8").folder
    assert chosen(f"{line} init_from={source}").algo.network.hidden_units == 8


@pytest.mark.parametrize("more", ["max_steps=3000", "max_steps=1100 env.kwargs.act=open"])
def test_the_printed_settings_repeat_the_run(more, said):
    first = train(MATCH + more)
    (line,) = re.findall("a decision: (.*)", said.text)
    second = train(f"{MATCH.replace('algo=auto', line)} {more}")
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


def test_a_teams_updates_follow_the_size_of_a_group_and_not_the_number_of_groups():
    chosen = choice_for(10**5, members=3, agents=48, seconds=0.01)
    assert (chosen["name"], chosen["steps_per_update"]) == ("masac", 4)
