"""The units of a game do not matter, and one outlier does no lasting harm."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from helpers import advance, learner_of, train, trainer
from pipeline.data.outliers import Outliers, RewardGuard, SensorGuard
from pipeline.data.specs import ActionSpec, BehaviorSpec, Sensor
from pipeline.data.step import Step
from pipeline.data.teams import TeamSpec
from pipeline.nets.preprocessing import Normalizer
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


def stored_rewards(*ticks, usual=1.0):
    """What is stored of each tick's rewards, one for each of two arenas, after an ordinary tick."""
    guard, stored = RewardGuard(), []
    for rewards in ([usual, usual], *ticks):
        both = np.float32([rewards, [0, 0]])
        stored.append(guard.limit(both, np.arange(2))[0].tolist())
        assert both[0].tolist() == rewards
        guard, state = RewardGuard(), guard.state_dict()
        guard.load_state_dict(state)
    return stored[1:]


def test_a_huge_reward_is_cut_until_another_event_bears_it_out():
    assert stored_rewards([-1e6, 1], [1e6, 1], [1, 2e5]) == [[-10, 1], [10, 1], [1, 2e5]]
    assert stored_rewards([1e6, 5e5]) == [[1e6, 5e5]]
    assert stored_rewards([1e6, 1], *[[1, 1]] * 16, [1e6, 1])[-1] == [1e6, 1]


def test_a_blow_up_that_grows_does_not_bear_itself_out():
    assert stored_rewards([50, 1], [2500, 1], [1e5, 1]) == [[50, 1], [10, 1], [10, 1]]


def test_the_first_prize_of_a_game_of_small_costs_counts_in_full():
    cost = -(2**-10)
    assert stored_rewards([2, cost], usual=cost) == [[2, cost]]
    assert stored_rewards([1e6, cost], usual=cost) == [[-10 * cost, cost]]


def ceilings(readings):
    """Of one sensor in one arena."""
    guard = SensorGuard(1)
    found = [guard.watch(np.float32([[value]]), np.zeros(1, int)) for value in readings]
    return [None if each is None else each.item() for each in found]


def test_rare_huge_readings_are_cut_however_they_grow_and_however_often_they_recur():
    blow_up = [1] * 500 + [40, 2500, 1e5, 1e6]
    assert ceilings(blow_up * 20) == ([None] * 501 + [50] * 3) * 20


def test_large_readings_count_in_full_once_they_are_common():
    assert not any(ceilings([1000, 3000, 0] * 50))
    assert not any(ceilings([0] * 100 + [1000, 0, 0, 0] * 100)[300:])


@pytest.mark.parametrize("share", [0.001, 0.01, 0.02])
def test_a_network_sees_the_same_whether_a_reading_was_cut_or_not(share):
    rng, normalizer = np.random.default_rng(0), Normalizer(1)
    readings = np.where(np.arange(5000) % round(1 / share) == 20, 700, rng.random(5000))
    cut = [min(x, top or x) for x, top in zip(readings, ceilings(readings), strict=True)]
    raw, stored = torch.tensor(np.float32([readings, cut])[:, :, None])
    normalizer.update(stored.numpy())
    assert stored.max() == 50 and torch.equal(normalizer(raw), normalizer(stored))


@pytest.mark.parametrize("keeps_statistics", [True, False])
def test_only_what_the_learner_keeps_statistics_of_is_cut(keeps_statistics):
    spec = BehaviorSpec((Sensor("speed", (1,)),), ActionSpec(1, ()))
    outliers = Outliers(spec, keeps_statistics, keeps_statistics)
    for values in ([1, 1], [1e6, 1]):
        step = Step.of(np.arange(2), [np.float32(values)[:, None]], reward=np.float32(values))
        stored = outliers.limit(replace(step, arena=np.arange(2)))
    reward = stored.reward[0] if stored.shaped is None else stored.shaped[0, 0]
    assert (stored.obs[0][0, 0], reward) == ((50, 10) if keeps_statistics else (1e6, 1e6))


def test_a_rare_member_of_a_team_is_no_outlier():
    members = {name: BehaviorSpec((Sensor(name, (1,)),), ActionSpec(1, ())) for name in "ab"}
    outliers, is_b = Outliers(TeamSpec.of(members), True, True), np.arange(100)[:, None] == 0
    step = Step.of(np.arange(100), [np.float32(x) for x in (is_b, ~is_b, 1000 * is_b)])
    assert outliers.limit(step).obs[2].max() == 1000


def test_a_replay_learner_that_starts_from_a_run_in_other_units_takes_the_new_ones():
    line = f"{MARKS} {LEARNERS['sac']} evaluation.interval=0"
    source = train(f"{line} max_steps=500 env.kwargs.unit=1000").folder
    made = trainer(f"{line} init_from={source}")
    advance(made, 500)
    assert 0.1 < learner_of(made).scale.std < 10


def test_a_critic_that_was_trained_with_no_scale_keeps_its_values_under_one():
    line = f"{MARKS} {LEARNERS['ppo']} evaluation.interval=0 env.kwargs.unit=1000"
    source = train(f"{line} max_steps=300 algo.normalize_values=false").folder
    made = trainer(f"{line} init_from={source} algo.learning_rate=0")
    head, features = learner_of(made).critic.head, torch.randn(8, 16)
    before = head.in_game_units(head.layer(features))
    advance(made, 200)
    assert head.std > 100
    assert_close(head.in_game_units(head.layer(features)), before, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("glitch", "finding", "words"),
    [
        ("sensor", "observation_outlier", "Value 0 of observation reached a size of 1e+06"),
        ("reward", "reward_outlier", "One reward was -1e+06, where no other was larger than 1."),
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
