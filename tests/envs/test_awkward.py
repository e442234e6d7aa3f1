"""Games as they are written: one copy only, their own seeds, late rewards, wrong spaces."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from test_environments import collect, transitions

import awkward
import pipeline
from helpers import (
    SMALL,
    advance,
    config_of,
    environment,
    learner_of,
    settings,
    stage,
    train,
    trainer,
    values,
    weights,
)
from pipeline.data.step import TERMINATED, Actions
from pipeline.envs.parameters import Constant, Uniform
from pipeline.errors import PipelineError
from pipeline.evaluation.players import random_players
from pipeline.runs import checkpoints
from pipeline.runs.folder import read_summary
from pipeline.settings.migrate import migrate
from pipeline.stages.trained import eval_envs_of
from pipeline.training.settings import RunSettings

GYM, ZOO = "algo=ppo env=gym env.id=awkward.", "algo=ppo env=pettingzoo env.id=awkward."
SHORT = SMALL + "max_steps=600 "


@pytest.fixture(autouse=True)
def seen():
    awkward.seen.clear()
    return awkward.seen


def random_play(line, episodes=8, competitive=False):
    envs, ours = eval_envs_of(settings(line)), random_players(0)
    theirs = [random_players(0)] if competitive else []
    result = (envs.play_against if competitive else envs.play)(ours, *theirs, 0, episodes)
    (scores,) = result.scores.values()
    return scores


@pytest.mark.parametrize("more", ["", "rollout=overlap", "algo=auto"])
@pytest.mark.parametrize("copies", [1, 3])
def test_training_and_evaluation_share_the_copies_that_were_asked_for(seen, copies, more):
    line = f"{GYM}Counted env.num_envs={copies} max_steps=300 {more} "
    result = train(line + "evaluation={interval:100,episodes:4,gif:true}")
    assert seen == {"made": copies, "most open": copies, "open": 0}
    assert len(values(result, "Evaluation/Return")) >= 3
    assert set(values(result, "Evaluation/Episode Length")) == {10}
    assert set(values(result, "Environment/Episode Length")) == {10}


def test_later_stages_open_one_copy_too(seen):
    folder = train(f"{GYM}Counted env.num_envs=1 {SHORT}").folder
    stage(f"stage=evaluate run={folder} episodes=5")
    stage(f"stage=record run={folder} episodes=5")
    pipeline.record(
        lambda obs, mask: obs[0].argmax(1), "demos", *f"{GYM}Counted env.num_envs=1".split()
    )
    assert (seen["most open"], seen["open"]) == (1, 0)


def test_a_borrowed_copy_goes_back_to_its_lesson():
    lessons = "curriculum.lessons.a=[{name:a,parameters:{length:2},completion_criteria:{threshold:99}},{name:b,parameters:{length:7}}]"
    line = "algo=ppo env=gym env.id=ordinary.Match env.num_envs=2 max_steps=400 summary_freq=100 evaluation.interval=100"
    for rollout in ("lockstep", "overlap"):
        command = [*line.split(), f"rollout={rollout}", "tracking.mode=offline"]
        result = pipeline.train(*command, lessons)
        assert set(values(result, "Environment/Episode Length")) == {2}
        assert set(values(result, "Evaluation/Episode Length")) == {7}


def test_evaluation_does_not_keep_long_episodes_from_ending():
    line = f"{GYM}Counted env.kwargs.length=100 env.num_envs=2 max_steps=1000 summary_freq=1000"
    result = train(line + " evaluation={interval:50,episodes:1,final_episodes:1}")
    assert values(result, "Environment/Episodes") == [10]


def test_a_game_with_no_end_is_still_evaluated():
    line = f"{GYM}Counted env.kwargs.length=-1 env.num_envs=2 max_steps=600"
    result = train(line + " evaluation={interval:200,max_ticks:50}")
    assert len(values(result, "Evaluation/Return")) == 3


def test_a_fork_is_exact_though_evaluation_borrows():
    line = (
        f"env.num_envs=4 env.extra_copies=false algo=ppo {SMALL} max_steps=3000 keep_checkpoints=0"
    )
    parent = train(line + " checkpoint_interval=500 evaluation={interval:500,episodes:2}").folder
    for step in list(checkpoints.listed(parent))[:3]:
        assert weights(Path(stage(f"fork={parent}@{step}")["folder"])).equal(weights(parent))


def test_each_copy_gets_its_own_arguments():
    result = train(f"{GYM}Popping env.kwargs.extras.shift=1 {SHORT}")
    assert config_of(result.folder)["env"]["kwargs"] == {"extras": {"shift": 1}}
    env = environment(f"{GYM}Popping env.kwargs.extras.shift=1")
    assert {arena.copy.game.env.shift for arena in env._arenas} == {1}


def test_a_game_is_seeded_once():
    (table,) = collect(environment(f"{GYM}Levels env.num_envs=1"), 30).values()
    assert table.obs[0][table["age"] == 0].argmax(1).tolist() == [0, 1, 2]


def test_a_game_that_needs_a_seed_each_time_is_told_the_setting_for_that():
    with pytest.raises(PipelineError, match="env.seed_every_episode=true"):
        collect(environment(f"{GYM}NeedsSeeds"), 12)
    (table,) = collect(environment(f"{GYM}NeedsSeeds env.seed_every_episode=true"), 12).values()
    assert np.count_nonzero(table["status"]) == 16


def test_a_game_with_few_seeds_is_told_the_setting_for_that():
    with pytest.raises(PipelineError, match="no such map.*env.seed_limit=N"):
        environment(f"{GYM}FewSeeds").reset()
    assert len(environment(f"{GYM}FewSeeds env.seed_limit=50").reset().steps["FewSeeds"]) == 16


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_the_seed_reaches_the_global_generators(workers):
    line = f"{GYM}GlobalDraws env.num_workers={workers} {SHORT}"
    assert weights(train(line).folder).equal(weights(train(line).folder))


def test_an_evaluation_in_extra_copies_leaves_the_global_generators_alone():
    line = f"{GYM}GlobalDraws env.extra_copies=true {SHORT} evaluation.interval="
    assert weights(train(line + "0").folder).equal(weights(train(line + "200").folder))


@pytest.mark.parametrize(
    ("line", "scores", "lengths"),
    [
        ("respawns env.groups=none", [2, 2, 4], [2, 2, 4]),
        ("respawns", [8], [4]),
        ("lingers env.groups=none", [2, 4], [2, 4]),
        ("lingers", [6], [4]),
        ("paid", [11], [4]),
    ],
)
def test_what_follows_an_agents_end(line, scores, lengths):
    played = random_play(f"{ZOO}Crowd env.num_envs=1 env.kwargs.then={line}", 2 * len(scores))
    assert sorted(played.score) == sorted(2 * scores) and sorted(played.length) == sorted(
        2 * lengths
    )


def test_a_dead_agent_that_is_listed_and_paid_is_not_a_run_of_short_lives(said):
    played = random_play(f"{ZOO}Crowd env.num_envs=1 env.kwargs.then=pensioner env.groups=none", 6)
    assert sorted(played.score) == [2, 4, 4, 4, 4, 4] and "are dropped" in said.text


@pytest.mark.parametrize("episodes", [1, 4, 7])
def test_an_evaluation_scores_every_player_of_the_games_that_it_takes(episodes):
    played = random_play("algo=ppo env=pettingzoo env.id=classic/tictactoe-v3", episodes)
    assert sum(played.score) == 0 and len(played.score) == 2 * episodes


def test_a_player_who_never_moves_is_scored():
    assert sum(random_play(f"{ZOO}Forfeit env.num_envs=1").score) == 0
    against = random_play(f"{ZOO}Forfeit env.num_envs=1", competitive=True)
    assert (sum(against.score), np.mean(against.result)) == (0, 0.5)


def test_self_play_rates_the_games_in_which_a_player_never_moves():
    result = train(f"{ZOO}Forfeit env.num_envs=1 algo.self_play=true {SHORT} summary_freq=600")
    assert 0.45 < values(result, "Self-play/Win Rate")[-1] < 0.55


def test_a_game_that_keeps_no_totals_for_last_is_read_by_its_rewards():
    assert random_play(f"{ZOO}NoTotals env.num_envs=1", 2).score == [1.25, -1]


def test_a_statistic_is_read_before_the_reset_and_a_word_is_no_outcome():
    made = advance(trainer(f"{GYM}SameInfo env.statistics=[steps]"), 400)
    assert made.metrics.report()["steps"] == 10
    with pytest.raises(PipelineError, match="'outcome' is 'timeout'. Name only keys that hold"):
        advance(trainer(f"{GYM}SameInfo env.statistics=[outcome]"), 400)


def test_a_statistic_of_several_agents_is_their_mean():
    assert (
        advance(trainer(f"{ZOO}Crowd env.statistics=[number]"), 200).metrics.report()["number"]
        == 0.5
    )


@pytest.mark.parametrize("name", ["awkward.batch", "awkward:OnlyBatch-v0"])
def test_a_game_that_is_only_a_vector_env_trains(name):
    wrapper = "{_target_:gymnasium.wrappers.vector.ClipReward,max_reward:1}"
    line = f"algo=ppo env=gym env.id={name} env.num_envs=5 env.statistics=[bonus] env.wrappers=[{wrapper}]"
    made = advance(trainer(line), 200)
    assert len(made.env._slots) == 5 and made.metrics.report()["bonus"] == 0
    assert learner_of(made).table["reward"].max() == 1
    assert set(next(iter(made.behaviors.values())).recent) == {3, 6, 10}


def test_a_batch_that_takes_its_seed_when_it_is_made_gets_the_runs():
    line = f"{GYM}seeded_batch env.seed_limit=1000"
    seeds = [environment(line, seed)._vector.made_with for seed in (0, 0, 1)]
    assert seeds[0] == seeds[1] != seeds[2] < 1000


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "Codes env.kwargs.first=3",
            "'observation' has the value [45], where its space goes from 0 to 3",
        ),
        (
            "Declared env.kwargs={dtype:uint8,value:0.8}",
            "'observation' has the value 0.8, .* from 0 to 255",
        ),
        ("Declared env.kwargs={dtype:uint8,value:300}", "has the value 300"),
    ],
)
def test_an_observation_that_would_be_misread_is_refused(line, message):
    with pytest.raises(PipelineError, match=message):
        collect(environment(GYM + line), 5)


@pytest.mark.parametrize(
    "line", ["Codes env.kwargs.first=2", "Declared env.kwargs={dtype:float32,value:300}"]
)
def test_one_that_is_only_outside_its_space_is_named_once(said, line):
    collect(environment(GYM + line), 5)
    assert said.text.count("where its space goes from 0 to") == 1


def shown_under(line, **samplers):
    env = environment(f"{GYM}Tunable env.num_envs=32 {line}")
    env.set_parameters(samplers)
    first = env.reset().steps["Tunable"]
    second = env.step({"Tunable": Actions.zeros(32, env.specs["Tunable"])}).steps["Tunable"]
    return np.concatenate([first.obs[0], second.deciding.obs[0]])


def test_an_integer_stays_one_and_a_rate_is_not_rounded():
    need, slip = Uniform.parse({"min_value": 0, "max_value": 5}), Constant.parse({"value": 0.25})
    shown = shown_under("curriculum.parameters={need:1,slip:0}", need=need, slip=slip)
    assert set(shown[:, 1]) == {0, 1, 2, 3, 4, 5} and set(shown[:, 2]) == {0.25}


@pytest.mark.parametrize(
    ("line", "name", "got"), [(f"{GYM}Tunable", "need", 2), ("curriculum=none", "size", 4)]
)
def test_the_log_has_what_the_game_got(line, name, got):
    result = train(f"{line} curriculum.parameters.{name}={got - 0.4} {SHORT}")
    assert set(values(result, f"Environment/Parameter/{name}")) == {got}


def test_a_lesson_reaches_the_constructor_and_the_options_of_reset(seen):
    three = Constant.parse({"value": 3})
    shown = shown_under(
        "env.options.map=0 curriculum.parameters={rooms:3,map:3}", rooms=three, map=three
    )
    assert set(shown[:, 0]) == {6} and set(shown[:, 3]) == {3}
    assert seen["made"] == 2 * 32  # Again for the new value, and not for each episode.


def test_a_stored_runs_lesson_still_sets_the_attribute():
    stored = settings(f"{GYM}Tunable curriculum.parameters.rooms=3").plain()
    del stored["env"]["lessons_remake"]
    chosen = RunSettings.parse(migrate(stored))
    with eval_envs_of(chosen).open(0, 1) as env:
        assert env.reset().steps["Tunable"].obs[0][0, 0] == 2


def test_a_lesson_can_add_agents_but_not_change_their_spaces():
    lessons = "curriculum.lessons.a=[{name:a,parameters:{size:2},completion_criteria:{min_lesson_length:2}},{name:b,parameters:{size:4}}]"
    made = advance(trainer(f"{ZOO}Crowd env.num_envs=1 {lessons}"), 200)
    recent = made.behaviors["unit"].recent
    assert (recent[0], recent[-1]) == (8, 16)
    with pytest.raises(PipelineError, match=r"lessons.a.1.parameters: .* spaces of 'unit' change"):
        trainer(f"{ZOO}Crowd env.kwargs.padded=false {lessons}")


@pytest.mark.slow
def test_atari_without_sticky_actions_starts_with_no_ops():
    def first_frames(seed):
        line = "algo=ppo env=gym env.id=ale_py:PongNoFrameskip-v4 env.num_envs=1"
        with closing(environment(line, seed)) as env:
            env.reset()
            for _ in range(20):
                (step,) = env.step(
                    {n: Actions.zeros(1, s) for n, s in env.specs.items()}
                ).steps.values()
        return step.obs[0].tobytes()

    assert len({first_frames(seed) for seed in range(3)}) > 1


def test_a_true_end_on_the_last_allowed_step_is_a_termination():
    (table,) = collect(environment(f"{GYM}Race env.num_envs=1"), 5).values()
    assert {each[-1] for each in transitions(table)} == {0, TERMINATED}


@pytest.mark.slow
def test_a_vmas_reward_that_all_share_counts_once():
    line = "env=vmas env.num_envs=4 env.kwargs.max_steps=20 env.id="
    once, each = (
        random_play(f"{line}balance env.shared_reward={how}", 4).score for how in ("auto", "none")
    )
    np.testing.assert_allclose(np.multiply(once, 3), each, rtol=1e-4)
    assert "are added up" in environment(line + "navigation").specs["agent"].notes[0]


@pytest.mark.slow
def test_a_long_episode_is_scored_whole():
    result = train(f"{GYM}Slow env.num_envs=2 max_steps=2000 evaluation.final_episodes=2")
    assert result.eval_return == 1
    kinds = [finding["kind"] for finding in read_summary(result.folder)["findings"]]
    assert "long_episodes" in kinds and "no_episode_end" not in kinds
