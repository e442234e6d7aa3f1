"""Learning from recordings with their rewards, in the game and without one, and smooth motion."""

import logging
import os
import sys
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
import yaml
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import pipeline
import toys
from helpers import (
    PLAYER,
    QUIET,
    SMALL,
    StopAt,
    advance,
    command,
    config_of,
    learner_of,
    recent_score,
    slow_but,
    stage,
    toy,
    train,
    trainer,
    values,
    weights,
)
from pipeline.data.action_change import action_changes
from pipeline.demos.reading import read
from pipeline.demos.rewards import reward_mismatch
from pipeline.errors import PipelineError, StoppedError
from pipeline.mlagents.converting import convert
from pipeline.mlagents.resolving import resolve
from pipeline.system.files import read_json

QUICK = " algo.batch_size=32 algo.network.hidden_units=32 algo.steps_per_update=4 algo.learning_rate=0.003 "


def own(name):
    return toy(name).replace(f"toys.{name}", f"{__name__}.{name}")


def recorded(game, script, episodes=32, folder="demos"):
    pipeline.record(script, folder, *game.split(), episodes=episodes)
    return f" demos={folder} "


def right(obs, mask):
    return np.ones(len(obs[0]))


def anything(game):
    rng, spec = np.random.default_rng(123), game.spec.actions

    def act(obs, mask):
        continuous = spec.middle + spec.reach * rng.uniform(-1, 1, (len(obs[0]), spec.continuous))
        return np.hstack([continuous, rng.integers(2, size=(len(obs[0]), len(spec.branches)))])

    return act


@pytest.mark.parametrize("algo", slow_but(["sac", "masac"], "sac"))
def test_recordings_show_a_reward_that_chance_would_not_find(algo):
    line = f"{toy('Corridor')} algo={algo} {QUICK} algo.buffer_init_steps=128 algo.init_entcoef=0.01 max_steps=1000"
    assert recent_score(line) < 0.1
    assert recent_score(line + recorded(toy("Corridor"), right)) > 0.3


def test_poor_recordings_are_outgrown():
    demos = recorded(toy("Echo"), lambda obs, mask: obs[0].argmin(axis=1), 200)
    assert recent_score(f"{toy('Echo')} algo=sac {QUICK} max_steps=2500 {demos}") > 0.9


def test_a_share_of_each_batch_is_recorded_and_the_ring_never_overwrites_those():
    demos = recorded(toy("Corridor"), right)
    made = trainer(
        f"{toy('Corridor')} algo=sac {QUICK} algo.buffer_size=128 algo.steps_per_update=64 {demos}"
    )
    table = learner_of(made).table
    before = {name: table[name].copy() for name in ("obs_0", "reward", "next", "discrete")}
    advance(made, 600)
    assert (
        table.pinned == 32 * 13
        and np.count_nonzero(learner_of(made).sample().rows < table.pinned) == 8
    )
    for name, column in before.items():
        assert_array_equal(table[name][: table.pinned], column)


@pytest.mark.parametrize("algo", slow_but(["sac", "masac", "offline"], "sac"))
def test_a_run_with_recordings_and_a_bound_resumes_exactly(algo):
    demos = recorded(toy("Hybrid"), anything(toys.Hybrid))
    line = f"{QUIET} {toy('Hybrid')} algo={algo} {QUICK} algo.max_action_change=0.2 max_steps=640 {demos}".split()
    with pytest.raises(StoppedError):
        pipeline.train(*line, output_dir="halves", callbacks=[StopAt(384)])
    whole = pipeline.train(*line).folder
    Path("demos").rename("moved" if algo != "offline" else "demos")
    (folder,) = (each.parent for each in Path("halves").glob("*/config.yaml"))
    stage(f"resume={folder}")
    assert torch.equal(weights(folder), weights(whole))


def test_auto_replays_recordings():
    run = train(f"{toy('Corridor')} algo=auto max_steps=64 {recorded(toy('Corridor'), right)}")
    assert config_of(run.folder)["algo"]["name"] == "sac"
    assert values(run, "Recordings/Return") == [1]


class Dearer(toys.Echo):
    def pay(self, actions):
        return 100.0 * super().pay(actions) - 5


def test_rewards_of_another_game_are_named_and_no_longer_replayed():
    demos = recorded(own("Dearer"), toys.echo)
    run = train(f"{toy('Echo')} algo=sac {QUICK} algo.steps_per_update=32 max_steps=2100 {demos}")
    assert [each["kind"] for each in read_json(run.folder / "summary.json")["findings"]] == [
        "recorded_rewards_differ"
    ]


@pytest.mark.parametrize("seed", range(20))
def test_skill_alone_is_no_mismatch_and_other_units_are(seed):
    rng = np.random.default_rng(seed)
    skilled, new = (
        0.5 * (rng.random(1000) < chance) - 0.001 for chance in (0.05, 0.004 * (seed % 2))
    )
    assert reward_mismatch(skilled, new) is None
    assert reward_mismatch(100 * skilled, new) and reward_mismatch(0 * skilled, new)


@pytest.mark.parametrize("game", slow_but(["Echo", "Aim", "Hybrid"], "Hybrid"))
def test_offline_beats_players_who_act_at_random_where_cloning_cannot(game):
    demos = recorded(toy(game), anything(getattr(toys, game)), 400)
    line = f"{toy(game)} {demos} evaluation.final_episodes=200 evaluation.interval=0 "
    assert train(f"{line} algo=bc").eval_return < 0.7
    assert train(f"{line} algo=offline {QUICK} max_steps=2500").eval_return > 0.8


def test_offline_has_no_score_without_a_game_and_goes_on_in_one(said):
    demos = recorded(toy("Echo"), anything(toys.Echo), 200)
    run = train(f"algo=offline {QUICK} {demos} max_steps=2000")
    assert run.eval_return is None and "no game" in said.text
    assert (
        recent_score(f"{toy('Echo')} algo=sac {QUICK} {demos} init_from={run.folder} max_steps=200")
        > 0.85
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("algo=offline", "offline needs demos=PATH"),
        ("algo=offline demos=demos algo.buffer_size=5000", "plays no game"),
        ("algo=offline demos=demos", "every recorded reward is 0"),
        (f"{toy('Corridor')} algo=ppo demos=demos", "only auto, sac, masac, offline and bc"),
        (f"{toy('Echo')} algo=sac demos=demos", "expected shape"),
        (f"{toy('Echo')} algo=ppo algo.max_action_change=0.1", "bounds continuous actions"),
    ],
)
def test_a_mistake_is_named(line, message):
    recorded(toy("Corridor"), lambda obs, mask: 0 * right(obs, mask), 2)
    with pytest.raises(PipelineError, match=message):
        train(line)


class Flicker(toys.Solo):
    """Pays for following a mark that jumps about, so the best unbounded policy moves by 0.67."""

    length, spec = 20, toys.vector_spec(1, continuous=1)

    def observe(self):
        self.secret = self.rng.uniform(-1, 1, self.count)
        return [self.secret[:, None].astype(np.float32)]

    def pay(self, actions):
        return 1 - abs(actions.continuous[:, 0] - self.secret)


@pytest.mark.parametrize(
    "algo",
    slow_but(
        [
            f"ppo {SMALL} algo.learning_rate=0.003 max_steps=8000",
            f"sac {QUICK} max_steps=8000",
            f"masac {QUICK} max_steps=8000",
        ]
    ),
)
def test_the_exported_model_keeps_to_the_bound_and_uses_it(algo):
    run = train(f"{own('Flicker')} algo={algo} algo.max_action_change=0.2")
    marks = np.random.default_rng(0).uniform(-1, 1, (2000, 1)).astype(np.float32)
    # The sampled output, which is what Unity plays unless it is told otherwise.
    (actions,) = onnxruntime.InferenceSession(run.folder / "Toy.onnx").run(
        ["continuous_actions"], {"obs_0": marks}
    )
    assert 0.12 < abs(np.diff(actions[:, 0])).mean() < 0.25
    assert values(run, "Evaluation/Action Change")[-1] == pytest.approx(
        abs(np.diff(actions[:, 0])).mean(), abs=0.04
    )


def test_the_action_change_is_that_of_one_agent_at_a_time():
    table = learner_of(advance(trainer(f"{own('Flicker')} algo=ppo"), 700)).table
    rows = table.transitions()
    rows = rows[table["status"][table["next"][rows]] == 0]
    by_hand = [
        abs(table["continuous"][table["next"][row], 0] - table["continuous"][row, 0])
        for row in rows
    ]
    assert np.mean(action_changes(table, table["next"][rows])) == pytest.approx(
        np.mean(by_hand), rel=1e-4
    )


def test_a_clone_that_never_presses_a_rare_button_says_so_and_a_steady_model_presses_it(said):
    rng = np.random.default_rng(0)

    def rarely(obs, mask):
        count = len(obs[0])
        return np.stack([np.full(count, 15), rng.random(count) < 0.1, np.zeros(count)], 1)

    run = train(f"algo=bc {recorded(toy('Hybrid'), rarely, 600)}").folder
    assert [
        each
        for each in said.records
        if each.levelno == logging.WARNING and "steady_steering" in each.message
    ]
    stage(f"stage=export run={run} steady_steering=true")
    (model,) = run.glob("exports/*-steady.onnx")
    feed = {
        "obs_0": np.tile(np.float32([1, 0]), (2000, 1)),
        "action_masks": np.ones((2000, 5), "f"),
    }
    sticks, buttons = onnxruntime.InferenceSession(model).run(
        ["continuous_actions", "discrete_actions"], feed
    )
    assert np.ptp(sticks) < 1e-5 and 0.04 < buttons[:, 0].mean() < 0.2
    with pytest.raises(PipelineError, match="only stage=train and stage=export"):
        stage(f"stage=evaluate run={run} steady_steering=true env=gym env.id=CartPole-v1")


def test_arrays_become_a_file_and_inspect_gives_each_files_return(said):
    box, action = (
        spaces.Box(-1, 1, (2,)),
        spaces.Dict(jump=spaces.Discrete(2, start=3), turn=spaces.Box(0, 4, (1,))),
    )
    obs = np.random.default_rng(0).uniform(-1, 1, (4, 2))
    done = {"jump": [3, 4, 3], "turn": [[0], [1], [4]]}
    for name, rewards in (("good", [1, 2, 3]), ("poor", [0, 0, -1])):
        pipeline.save_demos(
            f"demos/{name}.demo", [pipeline.Episode(obs, done, rewards, True)], box, action
        )
    demo = read(Path("demos/good.demo"))
    assert_allclose(demo.obs[0], obs, rtol=1e-6)
    assert demo.actions.discrete[:3, 0].tolist() == [0, 1, 0] and demo.actions.continuous[
        :3, 0
    ].tolist() == [0, 1, 4]
    stage("stage=inspect demos=demos")
    lines = {line.split(":")[0].strip(): line for line in said.text.splitlines()}
    assert "return 6" in lines["good.demo"] and "return -1" in lines["poor.demo"]
    for episode, message in (
        (pipeline.Episode(obs[:3], done, [1, 2, 3]), "3 rewards need 4 observations"),
        (pipeline.Episode(obs, done | {"jump": [0, 1, 0]}, [1, 2, 3]), "an action is not in"),
        (pipeline.Episode(obs, done, [1, np.nan, 3]), "NaN"),
    ):
        with pytest.raises(PipelineError, match=f"episode 0: .*{message}"):
            pipeline.save_demos("bad.demo", [episode], box, action)
    assert not Path("bad.demo").exists()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset_is_read_whole_and_fits_its_game(monkeypatch):
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", os.getcwd())
    obs = np.random.default_rng(0).random((4, 4), np.float32)
    ends = [[False, False, True], [False] * 3]
    buffers = [
        EpisodeBuffer(
            id=n,
            observations=obs,
            actions=np.array([0, 1, 1]),
            rewards=[1.0, 2.0, 3.0],
            terminations=ends[n],
            truncations=ends[1 - n],
        )
        for n in (0, 1)
    ]
    minari.create_dataset_from_buffers("cart-v0", buffers, gymnasium.make("CartPole-v1"))
    table = learner_of(trainer("env=gym env.id=CartPole-v1 algo=offline demos=cart-v0")).table
    assert table["reward"].tolist() == [0, 1, 2, 3] * 2 and table["status"].tolist() == [
        0,
        0,
        0,
        1,
        0,
        0,
        0,
        2,
    ]
    assert_array_equal(table["obs_0"][4:], obs)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="The arena's build is a shell script")
def test_the_manuals_way_from_recordings_to_a_bot_through_pipeline_learn(monkeypatch):
    monkeypatch.syspath_prepend(PLAYER.parent)
    import playtest

    playtest.record(Path("demos"), 1)

    def learn(name, trainer, *more):
        Path("config.yaml").write_text(
            yaml.safe_dump({"behaviors": {"Arena": trainer | {"demo_path": "demos"}}})
        )
        return command(
            "config.yaml", f"--run-id={name}", "--offline", *more, module="pipeline.learn"
        )

    code, output = learn("wrong", {"trainer_type": "ppo"})
    assert code and "behaviors.Arena.demo_path" in output and "auto" in output, output
    code, output = learn("first", {"trainer_type": "offline", "max_steps": 2000})
    assert code == 0 and "no game" in output, output
    game = (f"--env={PLAYER}", "evaluation.final_episodes=0", "--env-args", "--scene", "arena")
    smooth = {
        "trainer_type": "auto",
        "max_steps": 400,
        "hyperparameters": {"max_action_change": 0.12},
    }
    code, output = learn("second", smooth, "--initialize-from=first", *game)
    assert code == 0 and "loaded: policy, critics" in output and "recorded decisions" in output, (
        output
    )
    assert playtest.judge(Path("results/second/Arena.onnx"), 2)["Jitter"] < 0.3


def test_players_who_only_win_prizes_are_no_mismatch_for_a_policy_that_only_pays_penalties():
    chance = np.random.default_rng(0).random(1000)
    assert reward_mismatch(1.0 * (chance < 0.02), -0.01 * (chance < 0.2)) is None
    assert reward_mismatch(1.0 * (chance < 0.02), 0.01 * (chance < 0.2))


def test_a_schedule_does_not_put_offlines_recordings_into_its_checkpoints():
    demos = recorded(toy("Echo"), toys.echo)
    made = trainer(f"{toy('Echo')} algo=offline {demos} schedules.algo.learning_rate.linear=0")
    made.follow_schedules()
    assert learner_of(made).state_dict()["table"] is None


def test_players_who_avoid_every_penalty_are_no_mismatch():
    assert reward_mismatch(np.zeros(100), -np.eye(10).ravel()) is None


def test_auto_says_which_key_keeps_it_from_replaying():
    with pytest.raises(PipelineError, match="demos: .*beta.*on-policy"):
        train("algo=auto algo.beta=0.1 demos=demos")


@pytest.mark.parametrize(
    ("trainer", "message"),
    [
        ({"max_action_change": 0.1}, "A.max_action_change: put it under hyperparameters"),
        ({"hyperparameters": {"demo_path": "demos"}}, "demo_path: move it out"),
    ],
)
def test_a_key_at_the_wrong_depth_is_told_its_place(trainer, message):
    Path("config.yaml").write_text(
        yaml.safe_dump({"behaviors": {"A": trainer | {"trainer_type": "auto"}}})
    )
    code, output = command("config.yaml", "--dry-run", module="pipeline.learn")
    assert code and message in output


def test_going_on_without_the_bound_is_warned_of(said):
    run = train(f"{own('Flicker')} algo=ppo algo.max_action_change=0.2 max_steps=64").folder
    assert "an action change of 0." in said.text
    trainer(f"{own('Flicker')} algo=ppo init_from={run}")
    assert "give max_action_change again" in said.text


def test_sac_in_a_trainer_file_has_our_defaults_only_with_recordings():
    trainers = {
        "Ours": {"trainer_type": "sac", "demo_path": "demos"},
        "Theirs": {"trainer_type": "sac"},
    }
    ours, theirs = convert(resolve({"behaviors": trainers}), []).behaviors.values()
    assert (ours.init_entcoef, ours.scale_rewards, ours.network.normalize) == (0.05, True, True)
    assert (theirs.init_entcoef, theirs.scale_rewards) == (1, False)


@pytest.mark.parametrize(("bound", "kinds"), [(1e-4, ["still_twitches"]), (1.5, [])])
def test_a_model_that_ends_above_its_bound_is_reported_however_short_the_run(bound, kinds):
    run = train(f"{own('Flicker')} algo=ppo algo.max_action_change={bound} max_steps=64")
    found = [each["kind"] for each in read_json(run.folder / "summary.json")["findings"]]
    assert [kind for kind in found if kind == "still_twitches"] == kinds


def test_a_glitch_in_a_recording_spoils_neither_the_normaliser_nor_the_scale(said):
    rng, game = np.random.default_rng(0), "env=gym env.id=CartPole-v1"
    episodes = [
        pipeline.Episode(rng.normal(size=(51, 4)), rng.integers(2, size=50), np.ones(50))
        for _ in range(4)
    ]
    episodes[1].observations[7, 2] = episodes[2].rewards[9] = 1e6
    cartpole = gymnasium.make("CartPole-v1")
    pipeline.save_demos("glitch.demo", episodes, cartpole.observation_space, cartpole.action_space)
    learner = learner_of(trainer(f"{game} algo=sac {QUICK} demos=glitch.demo"))
    assert learner.policy.inputs.parts[0].std.max() < 10
    assert sorted(learner.table["reward"])[-2:] == [1, 10]
    assert said.text.count("The recordings have an outlier") == 2


def test_settings_of_recordings_and_steering_that_would_do_nothing_are_refused():
    with pytest.raises(PipelineError, match=r"algo.recorded_share: .*Add demos=PATH"):
        trainer("algo=sac algo.recorded_share=0.5")
    with pytest.raises(PipelineError, match=r"steady_steering: .*these agents have none"):
        trainer("steady_steering=true")
    run = train(f"{SMALL} max_steps=100").folder
    with pytest.raises(PipelineError, match=r"steady_steering: .*these agents have none"):
        stage(f"stage=export run={run} steady_steering=true")
