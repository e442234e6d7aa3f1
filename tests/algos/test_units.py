"""The units of a game do not matter, and one outlier does no lasting harm."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from helpers import advance, learner_of, train, trainer
from pipeline.data.outliers import PATIENCE, Guard
from pipeline.nets.value_scale import ValueScale

ON_POLICY = " algo.buffer_size=128 algo.batch_size=64 "
REPLAY = " algo.buffer_init_steps=320 algo.steps_per_update=16 algo.batch_size=32 "
REPLAY += "algo.buffer_size=2000 fast_paths=false "  # bfloat16 would round the two apart.
LEARNERS = {
    **{name: f"algo={name}{ON_POLICY}" for name in ("ppo", "mappo", "coma", "coma_2018")},
    **{name: f"algo={name}{REPLAY}" for name in ("sac", "masac", "qmix", "vdn")},
}
MARKS = "env=pettingzoo env.id=unit_games.Marks env.num_envs=4 algo.network.hidden_units=16 "
LAMPS = "env=gym env.id=unit_games.Lamps algo.network.hidden_units=16 evaluation.interval=0 "


def change_in_weights(line):
    made = trainer(f"{MARKS} {line}")
    policy = learner_of(made).policy
    before = torch.cat([each.detach().flatten() for each in policy.parameters()])
    advance(made, 500)
    change = torch.cat([each.detach().flatten() for each in policy.parameters()]) - before
    return change / change.norm()


@pytest.mark.parametrize("name", LEARNERS)
def test_a_learner_takes_the_same_steps_in_any_units(name):
    usual = change_in_weights(LEARNERS[name])
    for change in ("unit=1e-5", "unit=1e5", "level=-10"):
        assert usual @ change_in_weights(f"{LEARNERS[name]} env.kwargs.{change}") > 0.99, change


def test_without_the_scale_it_does_not():
    line = f"{LEARNERS['qmix']} algo.scale_rewards=false "
    assert change_in_weights(line) @ change_in_weights(f"{line} env.kwargs.level=-10") < 0.9


@pytest.mark.parametrize("seed", range(5))
def test_the_standard_bellman_equation_has_the_games_values_as_its_solution(seed):
    """On a chain that ends, where subtracting the mean reward would give other values."""
    rng, scale = np.random.default_rng(seed), ValueScale(1)
    reward = torch.tensor(rng.normal(5, 2, (12, 1)), dtype=torch.float32)
    discount = torch.full((12, 1), 0.9)
    discount[-1] = 0
    scale.observe(reward, discount)
    standard, value, wanted = scale.standard_reward(reward, discount), 0, 0
    for step in reversed(range(12)):
        value = standard[step] + discount[step] * value
        wanted = reward[step] + discount[step] * wanted
        assert_close(scale.in_game_units(value), wanted)


def test_a_rare_reward_is_not_blown_up_and_none_at_all_changes_nothing():
    scale, reward, discount = ValueScale(1), torch.zeros(10_000, 1), torch.full((10_000, 1), 0.9)
    scale.observe(reward, discount)
    assert (scale.unit, scale.mean, scale.std) == (0, 0, 1)
    reward[0] = 1e-7
    scale.observe(reward, discount)
    assert scale.standard_reward(reward, discount).max() == pytest.approx(5)


def test_streams_keep_their_relative_strengths():
    scale, reward = ValueScale(2), torch.randn(100, 1) * torch.tensor([1, 0.01])
    scale.observe(reward, torch.full((100, 2), 0.9))
    assert scale.std[0] == scale.std[1] > 1


def guard(patience=PATIENCE):
    made = Guard(2, least=0.0, patience=patience)
    made.limit(np.ones((100, 2), np.float32), np.arange(100))
    return made


def limited(made, values, arenas):
    rows = np.stack([np.float32(values), np.ones(len(values), np.float32)], 1)
    before = rows.copy()
    result = made.limit(rows, np.array(arenas))
    assert np.array_equal(rows, before) and (result[:, 1] == 1).all()
    return result[:, 0].tolist()


def test_an_outlier_is_limited_until_another_event_bears_it_out():
    made = guard()
    assert limited(made, [-1e6, 1], [0, 1]) == [-10, 1]
    assert limited(made, [1e6, 1], [0, 1]) == [10, 1]  # The same blow-up goes on.
    restored = guard()
    restored.load_state_dict(made.state_dict())
    assert restored.waiting[0].value == -1e6
    assert limited(restored, [1, 2e5], [0, 1]) == [1, 2e5] and not restored.waiting


def test_what_two_arenas_see_at_once_is_real_and_so_is_steady_growth():
    assert limited(guard(), [1e6, 5e5], [0, 1]) == [1e6, 5e5]
    assert limited(guard(), [1e6, 1e6], [0, 0]) == [10, 10]
    made = guard()
    assert [limited(made, [size], [0]) for size in (50, 2500)] == [[50], [2500]]


def test_two_glitches_of_a_sensor_that_are_far_apart_are_both_limited():
    made = guard(patience=50)
    limited(made, [1e6], [0])
    limited(made, [1] * 60, range(60))
    assert limited(made, [1e6], [3]) == [10]


@pytest.mark.parametrize(
    ("glitch", "finding", "words"),
    [
        ("sensor", "observation_outlier", "Value 0 of observation once read 1e+06"),
        ("reward", "reward_outlier", "One reward was -1e+06, where none had been larger than 1."),
    ],
)
@pytest.mark.parametrize(
    "learner",
    [
        f"algo=ppo {ON_POLICY} algo.learning_rate=0.01",
        "algo=sac algo.buffer_init_steps=320 algo.steps_per_update=8 algo.learning_rate=0.01",
    ],
    ids=["ppo", "sac"],
)
@pytest.mark.slow
def test_one_glitch_does_no_lasting_harm_and_is_named(learner, glitch, finding, words, said):
    result = train(f"{LAMPS} {learner} max_steps=4000 env.kwargs.glitch={glitch}")
    assert result.eval_return > 9 and f", {finding}. " in said.text and words in said.text
