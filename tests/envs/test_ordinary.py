"""The forms in which people give masks, images, bounds, lists, text, wrappers and names."""

from contextlib import closing

import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image
from test_environments import collect

from helpers import SMALL, advance, environment, learner_of, recent_score, settings, train, trainer
from pipeline.envs.gym.masks import flat_mask
from pipeline.envs.protocol import EnvContext
from pipeline.errors import PipelineError
from pipeline.evaluation.players import random_players
from pipeline.settings.migrate import migrate
from pipeline.stages.trained import eval_envs_of
from pipeline.training.settings import RunSettings

GYM = "algo=ppo env=gym env.id="
MATCH = GYM + "ordinary.Match "
QUICK = SMALL + "algo.learning_rate=0.01 max_steps=4000 "


def sensors(line):
    (spec,) = environment(line).specs.values()
    return [(sensor.kind, sensor.shape, sensor.dtype) for sensor in spec.sensors]


@pytest.mark.parametrize(
    ("act", "mask"),
    [
        ("choice", "method"),
        ("choice", "plural"),
        ("branches", "list"),
        ("branches", "flat"),
        ("named", "dict"),
    ],
)
def test_no_form_of_mask_lets_a_forbidden_action_through(act, mask):
    (table,) = collect(environment(f"{MATCH} env.kwargs={{act:{act},mask:{mask}}}"), 12).values()
    assert (
        table["mask"].sum(1) == table.spec.actions.choices - len(table.spec.actions.branches)
    ).all()


def test_gymnasiums_mask_for_switches_is_read_as_it_samples_it():
    assert flat_mask(np.int8([0, 1, 2]), spaces.MultiBinary(3)).tolist() == [1, 0, 0, 1, 1, 1]


def test_truth_values_for_switches_say_which_may_be_on():
    assert flat_mask([True, False], spaces.MultiBinary(2)).tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize(
    "wrapper",
    [
        "gymnasium.wrappers.FlattenObservation",
        "{_target_:gymnasium.wrappers.FrameStackObservation,stack_size:2}",
    ],
)
def test_a_mask_in_the_observation_outlasts_wrappers(wrapper):
    line = f"{MATCH} env.kwargs.show=masked env.wrappers=[{wrapper}]"
    (table,) = collect(environment(line), 12).values()
    assert (table["mask"].sum(1) == 2).all()


@pytest.mark.parametrize("masks", ["dict", "list", "name"])
def test_pettingzoos_method_gives_masks_in_any_form(masks):
    line = f"env=pettingzoo env.id=ordinary.Pair env.kwargs.masks={masks}"
    (table,) = collect(environment(line), 8).values()  # The game asserts that they are kept to.
    assert (table["mask"].sum(1) == 2).all()


def test_a_function_that_wraps_a_stock_game_is_not_replaced_by_its_vector_form():
    (table,) = collect(environment(GYM + "ordinary.doubled_cartpole"), 4).values()
    assert set(table["reward"]) == {0, 2}


def test_a_step_that_a_wrapper_answers_itself_scores_nothing():
    made = advance(trainer(MATCH + "env.kwargs.pay=always env.wrappers=[ordinary.Pausing]"), 700)
    assert set(made.behaviors["Match"].recent) == {10}


def test_a_wrapper_does_not_multiply_a_turn_based_groups_reward():
    line = "algo=coma env=pettingzoo env.id=ordinary.pair_in_turns env.num_envs=1 env.groups=kind env.shared_reward=sum "
    plain, wrapped = (
        learner_of(advance(trainer(line + more), 200)).table["group_reward"].sum()
        for more in ("", "env.wrappers=[pettingzoo.utils.BaseWrapper]")
    )
    assert plain == wrapped > 0


@pytest.mark.parametrize(
    ("line", "sensor"),
    [
        ("floats", ("image", (3, 20, 24), "float32")),
        ("floats255", ("image", (3, 20, 24), "uint8")),
        ("dim", ("image", (3, 40, 40), "float32")),
        ("stack", ("image", (6, 20, 24), "uint8")),
        ("tiny", ("image", (3, 4, 4), "uint8")),
        ("codes", ("vector", (48,), "float32")),
        ("codes env.images=[observation]", ("image", (3, 4, 4), "uint8")),
        ("board", ("vector", (126,), "float32")),
        ("floats env.vectors=[observation]", ("vector", (1440,), "float32")),
        ("essay", ("vector", (3,), "float32")),
    ],
)
def test_how_an_observation_is_read(line, sensor):
    line = f"{MATCH} env.kwargs.show={line}"
    assert sensors(line) == [sensor]
    if sensor[0] == "image":  # Each channel of each frame is still all one value.
        (image,) = environment(line).reset().steps["Match"].obs
        assert (image == image[:, :, :1, :1]).all() and (image[:, :3].any((2, 3)).sum(1) == 1).all()


def test_a_run_that_was_stored_without_the_new_keys_reads_its_game_as_it_did():
    chosen = settings(MATCH + "env.kwargs={show:floats,act:open}")
    stored = chosen.plain()
    del stored["env"]["detect"], stored["env"]["action_limit"]
    (spec,) = RunSettings.parse(migrate(stored)).env.build(EnvContext(0)).specs.values()
    assert (spec.sensors[0].shape, spec.actions.low, spec.actions.high) == ((1440,), (-1,), (1,))


@pytest.mark.parametrize("show", ["tiny", "list", "records", "graph", "word"])
@pytest.mark.slow
def test_small_pictures_lists_and_text_are_learnt_from(show):
    assert (
        recent_score(
            f"{MATCH} {QUICK} env.kwargs.show={show} env.most_entities=2 algo.learning_rate=0.005"
        )
        > 8
    )


def test_the_opening_lines_say_what_was_assumed_and_left_out(said):
    for kwargs in ("show:essay,act:widest", "show:tiny,act:positive"):
        trainer(f"{MATCH} env.kwargs={{{kwargs}}}")
    environment(MATCH + "env.kwargs.show=records env.most_entities=1").reset()
    for words in (
        "text is left out, being a Text. If it matters, turn it into numbers with env.wrappers.",
        "action lacks a bound, so it is kept from -5 to 5. env.action_limit sets that.",
        "kept from 2 to 7",
        "observation is read as an image of [height, width, channels]. env.vectors makes it",
        "observation is too small for the encoder simple, and gets fully_connected.",
        "has over 1 entities, and the rest are left out. Raise env.most_entities.",
    ):
        assert words in said.text


@pytest.mark.parametrize("act", ["open", "widest"])
@pytest.mark.slow
def test_an_action_with_no_bounds_reaches_beyond_one(act):
    assert (
        recent_score(f"{MATCH} {QUICK} env.kwargs.act={act} max_steps=8000") > 7
    )  # Within -1..1 the best is 5.6.


@pytest.mark.parametrize(
    "name",
    [
        "ordinary:Match-v0",
        "ordinary:Match",
        "ordinary.Match",
        "ordinary.make_match",
        "ordinary:make_match",
    ],
)
@pytest.mark.filterwarnings("ignore:.*latest versioned")
def test_an_id_a_class_and_a_function_give_the_same_game(name):
    assert sensors(f"{GYM}{name} env.kwargs.show=board") == [("vector", (126,), "float32")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (GYM + "ordinary.FourValues", "returns four values.*GymV21"),
        (
            GYM
            + "ordinary:LimitedFourValues-v0 env.wrappers=gymnasium.wrappers.TimeAwareObservation",
            "four values",
        ),
        (GYM + "ordinary.NoSeed", r"must be declared as reset\(self"),
        (GYM + "ordinary.NoInfo", "not the observation alone"),
        (GYM + "ordinary.Pair", "set env=pettingzoo"),
        (GYM + "ordinary.Mtach", "env.id: cannot import"),
        ("env=pettingzoo env.id=ordinary.Match", "Set env=gym"),
        (MATCH + "max_lag=2", "lockstep has no lag"),
        (MATCH + "env.kwargs.pay=none", "the reward None. Return one number"),
        (MATCH + "env.kwargs.mask=logits", "Give 1 for each choice"),
        (MATCH + "env.ignore=[observation]", "Nothing is left to observe"),
        (MATCH + "env.images=[observation]", "not 2 to 4 axes"),
        (MATCH + "env.vectors=[obsrvation]", "env.vectors: .*Did you mean 'observation'"),
        (MATCH + "env.wrappers=[{size:4}]", "env.wrappers: each should be"),
        (MATCH + "env.wrappers=[gymnasium.wrappers.Nope]", "env.wrappers.0: cannot import"),
        (MATCH + "env.wrappers=[gymnasium.wrappers.TimeLimit]", "refused.*max_episode_steps"),
    ],
)
def test_mistakes_get_advice(line, message):
    with pytest.raises(PipelineError, match=message):
        collect(environment(line), 2)


def test_a_final_observation_is_not_overwritten_by_the_next_episode():
    (table,) = collect(environment(GYM + "ordinary.Reusing env.num_envs=1"), 12).values()
    assert table.obs[0][table["status"] != 0].tolist() == [[0, 0, 0]]


CLIPPED = "env.kwargs.pay=hundreds env.wrappers=[{_target_:gymnasium.wrappers.ClipReward,min_reward:0,max_reward:1},{_target_:gymnasium.wrappers.FrameStackObservation,stack_size:2}] "


@pytest.mark.parametrize("workers", [0, 1])
def test_wrappers_change_what_is_learnt_from_and_not_the_score(workers):
    made = trainer(f"{MATCH} {CLIPPED} env.num_workers={workers}")
    with closing(made.env):
        table = learner_of(advance(made, 400)).table
    assert set(table["reward"]) == {0, 1} and table.obs[0].shape[1] == 6
    assert 200 < np.mean(made.behaviors["Match"].recent) < 500
    (scores,) = (
        eval_envs_of(settings(MATCH + CLIPPED)).play(random_players(0), 0, 32).scores.values()
    )
    assert 200 < np.mean(scores.score) < 500


@pytest.mark.parametrize("sharing", ["none", "sum"])
@pytest.mark.parametrize("turns", ["", ",pettingzoo.utils.conversions.parallel_to_aec"])
def test_so_do_pettingzoos(sharing, turns):
    if turns and sharing == "sum":
        turns += ",pettingzoo.utils.conversions.aec_to_parallel"
    line = f"algo=coma env=pettingzoo env.id=ordinary:pair-v0 env.num_envs=1 env.groups=kind env.shared_reward={sharing} "
    plain, tripled = (
        advance(trainer(f"{line} env.wrappers=[{first}{turns}]"), 200)
        for first in ("pettingzoo.utils.BaseParallelWrapper", "ordinary.Tripled")
    )
    assert list(plain.behaviors["agent"].recent) == list(tripled.behaviors["agent"].recent) != []
    column = "reward" if sharing == "none" else "group_reward"
    assert learner_of(tripled).table[column].sum() == 3 * learner_of(plain).table[column].sum() > 0


@pytest.mark.parametrize("smac", [False, True])
@pytest.mark.slow
def test_a_tuple_environment_has_a_mask_for_each_agent_and_perhaps_one_reward(smac):
    line = f"algo=coma env=gym env.id=ordinary.Squad env.kwargs.smac={smac} env.global_state={smac}"
    assert (
        18
        < recent_score(f"{line} {QUICK} algo.reward_signals.extrinsic.gamma=0.5 max_steps=6000")
        <= 20
    )


@pytest.mark.parametrize("line", ["env.id=wheel", "env.kwargs.dict_spaces=true"])
def test_vmas_gives_one_reward_for_each_agent(line):
    (table,) = collect(environment(f"env=vmas env.num_envs=3 {line}"), 3).values()
    assert len(table.transitions()) == 2 * 3 * 4


def test_minigrid_is_read_as_its_grid_and_direction():
    assert [shape for _, shape, _ in sensors("preset=minigrid")] == [(1,), (147,)]


@pytest.mark.slow
def test_atari_is_scored_and_filmed_as_the_whole_game_with_its_own_points():
    line = "preset=atari env.num_envs=1 env.kwargs.episodic_life=true "
    (table,) = collect(environment(line), 400).values()
    assert table.obs[0].shape[1:] == (4, 84, 84) and set(table["reward"]) == {0, 1}
    lives = table["age"][table["status"] != 0]
    line += "algo.network.hidden_units=8 max_steps=1 evaluation={final_episodes:1,gif:true}"
    result = train(line)
    assert result.eval_return >= 25 and result.eval_return % 5 == 0  # An alien pays 5 to 30.
    assert Image.open(result.folder / "agents.gif").convert("RGB").getcolors(2**16)
    (scores,) = eval_envs_of(settings(line)).play(random_players(0), 0, 1).scores.values()
    assert scores.length[0] > lives.max()
