"""The adapters, the workers and the built-in games."""

import os
import sys
from contextlib import closing

import gymnasium
import numpy as np
import psutil
import pytest

import third_party
from helpers import SMALL, advance, environment, learner_of, recent_score, settings, toy, trainer
from pipeline.data.episodes import EpisodeTracker
from pipeline.data.step import TERMINATED, TRUNCATED, Actions
from pipeline.data.table import Table
from pipeline.envs.gym.vector import GymVector
from pipeline.errors import PipelineError
from pipeline.nets.players import RandomPlayer

GYM, ZOO = "algo=ppo env=gym env.id=", "algo=coma env=pettingzoo env.id="


def collect(env, ticks):
    """Random play, as a table for each behaviour."""
    tick, seats = env.reset(), {}
    for _ in range(ticks):
        actions = {}
        for name, step in tick.steps.items():
            spec = env.specs[name]
            step.check(spec, name)
            table, tracker, player = seats.setdefault(
                name, (Table(spec), EpisodeTracker(), RandomPlayer(spec, 0))
            )
            table.add(step, entry := tracker.record(step))
            actions[name] = player.act(step.deciding, entry.age[step.ended :])
        tick = env.step(actions)
    return {name: seat[0] for name, seat in seats.items()}


def transitions(table):
    """(observation, next observation, reward, status) for each."""
    rows = table.transitions()
    after, seen = table["next"][rows], table.obs[0]
    columns = (seen[rows], seen[after], table["reward"][after], table["status"][after])
    return [(*a, *b, r, s) for a, b, r, s in zip(*(c.tolist() for c in columns), strict=True)]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled", "one by one"])
def test_every_autoreset_mode_stores_the_same_transitions(mode):
    if mode == "one by one":
        env = environment(GYM + "third_party:Counting-v0 env.num_envs=3")
    else:
        vector = gymnasium.vector.SyncVectorEnv([third_party.Counting] * 3, autoreset_mode=mode)
        env = GymVector(vector, settings(GYM + "Counting-v0").env, "Counting", 0)
    wanted = []
    for episode in range(6):
        length, ending = 2 + episode % 3, TERMINATED if episode % 2 else TRUNCATED
        wanted += [
            (episode, t, episode, t + 1, t + 1, ending * (t + 1 == length)) for t in range(length)
        ]
    stored = transitions(collect(env, 40)["Counting"])
    assert sorted(each for each in stored if each[0] < 6) == sorted(3 * wanted)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_final_observation_keeps_its_own_mask(mode):
    class Masked(third_party.Counting):
        def reset(self, **options):
            return super().reset(**options)[0], {"action_mask": np.array([1, 0])}

        def step(self, action):
            return *super().step(action)[:4], {"action_mask": np.array([0, 1])}

    vector = gymnasium.vector.SyncVectorEnv([Masked] * 3, autoreset_mode=mode)
    table = collect(GymVector(vector, settings(GYM + "Counting-v0").env, "Counting", 0), 20)[
        "Counting"
    ]
    assert np.count_nonzero(table["status"]) > 3
    assert (table["mask"] == np.eye(2, dtype=bool)[table["age"].clip(max=1)]).all()


def test_the_native_vector_form_is_used_unless_parameters_vary():
    assert isinstance(environment(GYM + "CartPole-v1"), GymVector)
    assert not isinstance(environment(GYM + "CartPole-v1 curriculum=cartpole"), GymVector)


@pytest.mark.parametrize("algo", ["ppo", "coma", "sac"])
@pytest.mark.slow
def test_every_kind_of_space_trains(algo):
    line = f"{GYM}third_party:Everything-v0 algo={algo} env.entities=[others] env.goals=[goal] "
    line += SMALL + "algo.buffer_init_steps=250 algo.steps_per_update=16" * (algo == "sac")
    made = advance(trainer(line), 300)
    sensors = learner_of(made).policy.spec.sensors
    assert [(s.kind, s.shape) for s in sensors] == [
        *[("categories", (1,)), ("categories", (2,)), ("image", (3, 20, 24))],
        *[("vector", (2,)), ("entities", (3, 2)), ("vector", (1,)), ("vector", (4,))],
    ]
    assert learner_of(made).table.obs[2].dtype == np.uint8
    assert np.isfinite(made.behaviors["Everything"].metrics.report()["Losses/Policy Loss"])


def test_an_environment_that_drops_its_dead_and_has_masks_trains():
    line = f"{ZOO}third_party.Dropping {SMALL} algo.learning_rate=0.01 max_steps=3500"
    assert recent_score(line) > 6.5  # Of 7 decisions, each worth 0 or 1.


def test_the_loser_gets_the_loss_that_arrives_on_the_winners_turn():
    table = collect(environment(ZOO + "third_party.Turns env.num_envs=1"), 4)["player"]
    assert sorted(transitions(table)) == [
        (0, 0, 0, 3, -1, TERMINATED),
        (1, 1, 1, 2, 0.25, 0),
        (1, 2, 1, 3, 1, TERMINATED),
    ]


def test_ticks_and_steps_are_counted_apart():
    made = trainer(ZOO + "mpe2.simple_spread_v4 env.num_envs=4")
    for _ in range(1 + 100):  # The first is the reset.
        made.tick()
    assert (made.ticks, made.steps) == (400, 1200)


@pytest.mark.parametrize(
    ("groups", "sizes"), [("auto", [3]), ("none", [1, 1, 1]), ("[[agent_0,agent_2]]", [1, 2])]
)
def test_who_forms_a_group(groups, sizes):
    env = environment(f"{ZOO}mpe2.simple_spread_v4 env.num_envs=1 env.groups={groups}")
    step = env.reset().steps["agent"]
    assert sorted(np.bincount(step.group)) == sorted(np.bincount(step.team)) == sizes


@pytest.mark.parametrize(("how", "combine"), [("sum", np.sum), ("mean", np.mean)])
def test_shared_rewards_become_the_groups(how, combine):
    def first_rewards(sharing):
        env = environment(f"{ZOO}mpe2.simple_spread_v4 env.num_envs=1 env.shared_reward={sharing}")
        env.reset()
        return env.step({"agent": Actions.zeros(3, env.specs["agent"])}).steps["agent"]

    own, shared = first_rewards("none"), first_rewards(how)
    assert not shared.reward.any()
    np.testing.assert_allclose(shared.group_reward, combine(own.reward), rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("lbforaging:Foraging-8x8-2p-2f-coop-v3", 50),
        ("rware:rware-tiny-2ag-v2 env.kwargs.max_steps=20", 20),
    ],
)
def test_tuple_spaces_are_agents_and_their_time_limit_is_a_truncation(name, limit):
    (table,) = collect(environment(f"{GYM}{name} env.num_envs=1"), limit + 2).values()
    ends = table["status"] != 0
    assert table["status"][ends].tolist() == [TRUNCATED] * 2
    assert table["age"][ends].tolist() == [limit] * 2


def test_several_kinds_of_agent_and_registry_ids():
    assert set(environment(ZOO + "mpe2.simple_speaker_listener_v4").specs) == {
        "speaker",
        "listener",
    }
    (table,) = collect(environment(ZOO + "classic/connect_four-v3 env.num_envs=2"), 60).values()
    assert table["reward"].sum() == 0 and table["reward"].any()  # An illegal move would pay -1.


@pytest.mark.parametrize("continuous", [True, False])
def test_vmas_gives_each_agent_its_own_transitions_whatever_another_instance_does(continuous):
    line = f"env=vmas env.id=simple_tag env.num_envs=2 env.kwargs={{max_steps:4,continuous_actions:{continuous}}}"
    env, twin, other = environment(line), environment(line), environment(line, seed=1)
    assert set(env.specs) == {"adversary", "agent"}
    table = collect(env, 10)["adversary"]
    other.reset()
    assert transitions(collect(twin, 10)["adversary"]) == transitions(table)
    ends = table["status"] != 0
    assert table["age"][ends].tolist() == [4] * 12 and set(table["status"][ends]) == {TRUNCATED}
    rows = table.transitions()  # Features 2 and 3 are an agent's place, which changes slowly.
    assert 0 < abs(table.obs[0][rows] - table.obs[0][table["next"][rows]])[:, 2:4].max() < 0.2


def test_vmas_restarts_only_the_copies_that_ended():
    env = environment("env=vmas env.num_envs=3 env.kwargs.n_agents=2")
    before = env.reset().steps["agent"]
    env._env.steps[1] = 99
    step = env.step({"agent": Actions.zeros(6, env.specs["agent"])}).steps["agent"]
    assert step.arena[: step.ended].tolist() == [1, 1]
    moved = (step.deciding.obs[0] != before.obs[0])[:, :2].any(axis=1)
    assert moved.tolist() == (before.arena == 1).tolist()


@pytest.mark.slow
def test_a_hundred_thousand_agents_pass_through_in_flat_memory(monkeypatch):
    monkeypatch.setattr("pipeline.nets.players._PATIENCE", 0)  # So graphs are built early, once.
    monkeypatch.setattr("pipeline.tracing.traced.PATIENCE", 0)
    line = "env.num_envs=200 algo=ppo algo.num_epoch=1 algo.batch_size=4096 algo.buffer_size=4096"
    made, blocks = trainer(f"{ZOO}third_party.Dropping {line}"), []
    behavior = made.behaviors["unit"]
    for tick in range(480):
        if tick % 7 == 6:
            made.collector.actions = None  # A forced reset.
        made.tick()
        behavior.metrics.report()
        blocks.append(sys.getallocatedblocks())
    assert sum(arena.copy.game.env.joined for arena in made.env._arenas) > 100_000
    assert (
        len(made.collector.trackers["unit"].slots["age"]) <= 800
        and len(behavior.learner.table) < 8000
    )
    assert min(blocks[-50:]) < max(blocks[50:100]) + 1000


@pytest.mark.slow
def test_workers_share_out_the_copies_and_repeat_from_a_seed():
    def seen():
        with closing(environment(GYM + "Acrobot-v1 env.num_envs=5 env.num_workers=2")) as env:
            return collect(env, 10)["Acrobot"].obs[0]

    first = seen()
    assert len(np.unique(first, axis=0)) == 50
    np.testing.assert_array_equal(first, seen())
    assert not [
        c for c in psutil.Process(os.getpid()).children() if "envs.workers" in str(c.cmdline())
    ]


LEVELS = (
    " curriculum.lessons.levels=[{name:a,parameters:{level:1},completion_criteria:{min_lesson_length:4}},"
    "{name:b,parameters:{level:2}}] "
)


@pytest.mark.slow
def test_a_frozen_and_a_crashed_worker_restart_on_the_present_lesson(said):
    faults = "env.kwargs={tick:8,fault:crash+hang,once:true} env.restarts.timeout_wait=8"
    made = trainer(f"{toy('Faulty', 4)} algo=ppo env.num_workers=4 {LEVELS} {faults}")
    with closing(made.env):
        advance(made, 24).metrics.report()
        metrics = advance(made, 120).behaviors["Toy"].metrics.report()
    assert "exited with code 7" in said.text and "gave no answer for 8 s" in said.text
    assert made.metrics.report()["Played"] == 2
    assert metrics["Environment/Episode Length"] == 3
    assert metrics["Environment/Cumulative Reward Min"] == 1  # No broken episode was scored.


def test_a_worker_that_keeps_failing_ends_the_run_with_its_traceback():
    line = "env.kwargs={tick:3,fault:raise} env.restarts.max_lifetime_restarts=1 env.num_workers=1"
    made = trainer(f"{toy('Faulty')} algo=ppo {line}")
    with closing(made.env), pytest.raises(PipelineError, match="(?s)the game broke.*used up"):
        advance(made)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (GYM + "CartPoll-v1", "env.id: .*Did you mean: `CartPole`"),
        (GYM + "CartPole-v1 env.kwargs.gravity=1", "env.kwargs: .*gravity"),
        (GYM + "CartPole-v1 env.goals=[aim]", "no observation 'aim'"),
        (GYM + "CartPole-v1 curriculum.parameters.lenght=1", "Did you mean 'length'"),
        (ZOO + "mpe2.simple_spread_v9", "env.id: cannot import"),
        (ZOO + "classic/connect_five-v3", "env.id: "),
        (ZOO + "mpe2.simple_spread_v4 env.groups=[[agent_0,agent_7]]", "no agent is 'agent_7'"),
        ("env.kwargs.sise=3", "Did you mean 'size'"),
        ("env.kwargs.size=1", "should be from 3 to 40"),
    ],
)
def test_mistakes_are_named(line, message):
    with pytest.raises(PipelineError, match=message):
        environment(line)


def test_the_dungeons_rules():
    env = environment("env.num_envs=1 env.kwargs={size:5,dragon_speed:0}")
    env.reset()
    env.world["agents"][0], env.world["prize"][0], env.world["door"][0] = (
        [(1, 0), (0, 0), (3, 0)],
        (2, 0),
        (4, 0),
    )

    def move(*moves):
        return env.step(
            {"Dungeon": Actions(np.zeros((len(moves), 0)), np.array(moves)[:, None])}
        ).steps["Dungeon"]

    step = move(1, 0, 1)  # The first meets the dragon. The third is at the door, with no key.
    assert (step.slot[: step.ended].tolist(), step.group_reward.any()) == ([0], False)
    for moves in [(1, 0), (1, 0), (1, 0)]:
        assert not move(*moves).ended
    step = move(1, 0)
    assert step.group_reward[: step.ended].tolist() == [1, 1]
    assert len(step.deciding) == 3


@pytest.mark.parametrize("game", ["dungeon", "baton", "soccer"])
def test_built_in_games_play_and_render(game):
    env = environment(f"env={game} env.num_envs=32")
    (table,) = collect(env, 160).values()
    assert {TERMINATED, TRUNCATED} <= set(table["status"]) and table["group_reward"].any()
    picture = env.render()
    assert picture.dtype == np.uint8 and len(np.unique(picture.reshape(-1, 3), axis=0)) > 4


def test_soccer_is_the_same_from_either_side():
    env = environment("env=soccer env.num_envs=1")
    env.reset()
    seen = env.observe(np.arange(1))[0]
    for name, bodies in env.world.items():
        bodies[:] = -np.roll(bodies, 4 * (name in ("players", "speeds")), axis=1)
    np.testing.assert_allclose(env.observe(np.arange(1))[0], np.roll(seen, 2, axis=0))


def test_a_statistic_that_never_comes_is_called_out(said):
    advance(trainer("algo=ppo env=gym env.id=CartPole-v1 env.statistics=[sucess] max_steps=3500"))
    assert said.text.count("none of 100 episodes ended with 'sucess'") == 1
