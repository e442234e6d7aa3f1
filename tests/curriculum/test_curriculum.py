import copy

import numpy as np
import pytest

from helpers import SMALL, advance, settings, toy, train, trainer, values
from pipeline.curriculum.schedules import AdaptiveSchedule
from pipeline.envs.parameters import Gaussian, MultiRange, Uniform
from pipeline.errors import PipelineError


def lessons(*criteria, levels=(1, 2, 3)):
    parts = [
        f"{{name:n{level},parameters:{{level:{level}}},completion_criteria:{{{each}}}}}"
        for level, each in zip(levels, criteria, strict=False)
    ]
    last = f"{{name:last,parameters:{{level:{levels[len(criteria)]}}}}}"
    return f" curriculum.lessons.levels=[{','.join([*parts, last])}] "


def level(made):
    return made.curriculum.metrics()["Environment/Lesson Number/levels"]


def steps_to(made, wanted):
    while level(made) < wanted and made.steps < 3000:
        made.tick()
    return made.steps


@pytest.mark.parametrize("measure", ["reward", "group_reward", "return"])
def test_with_only_a_group_reward_a_lesson_ends_after_exactly_its_episodes(measure):
    criteria = f"measure:{measure},threshold:0.01,min_lesson_length:20"
    made = trainer(toy("Sacrifice", 1) + lessons(criteria))
    steps_to(made, 1)
    assert len(made.behaviors["Toy"].recent) == 20


def test_episodes_from_an_earlier_lesson_do_not_count():
    made = trainer(
        toy("Graded", 1) + lessons(*["threshold:0.5,min_lesson_length:1"] * 2, levels=(1, 9, 3))
    )
    assert steps_to(made, 1) == 3
    advance(made, 30)  # The episode that was running pays 1, and none at level 9 does.
    assert list(made.behaviors["Toy"].recent)[:3] == [1, 1, 0]
    assert level(made) == 1
    assert "waits for reward > 0.5 (now 0)" in made.lessons()[0]


def test_a_reset_drops_the_running_episodes():
    made = trainer(
        toy("Graded", 1) + lessons("min_lesson_length:1,require_reset:true", levels=(1, 9))
    )
    assert list(advance(made, 9).behaviors["Toy"].recent) == [1, 0, 0]


def test_a_lesson_ends_on_progress_or_on_a_statistic():
    line = lessons(
        "measure:progress,threshold:0.25,min_lesson_length:0",
        "measure:Played,threshold:1.5,min_lesson_length:4",
    )
    made = trainer(toy("Graded", 1) + "max_steps=100" + line)
    assert steps_to(made, 1) == 26
    assert steps_to(made, 2) == 27 + 4 * 3


def test_smoothing_keeps_a_quarter_of_the_past():
    def schedule(smoothing):
        criteria = f"threshold:0.8,min_lesson_length:1,signal_smoothing:{smoothing}"
        (made,) = trainer(toy("Graded") + lessons(criteria)).curriculum.schedules.values()
        made.record(np.array([0.0]))
        made.record(np.array([1.0]))
        return made.smoothed, made.advance(None)

    assert (schedule(True), schedule(False)) == ((0.75, False), (1.0, True))


def test_a_criterion_must_name_one_of_several_behaviours():
    with pytest.raises(PipelineError, match="several behaviours.*Keeper"):
        trainer(toy("Uneven") + lessons("threshold:1"))
    with pytest.raises(PipelineError, match="no behaviour 'Kepper'. Did you mean 'Keeper'"):
        trainer(toy("Uneven") + lessons("behavior:Kepper"))


def test_a_statistic_that_never_comes_is_called_out(said):
    advance(trainer(toy("Graded") + lessons("measure:Playd")), 400)
    assert "waits for the statistic 'Playd'" in said.text and "Did you mean 'Played'" in said.text


@pytest.mark.slow
def test_the_logged_value_is_the_one_that_workers_play():
    line = toy("Graded", 4) + "algo=ppo env.num_workers=2 summary_freq=12 max_steps=96"
    result = train(line + lessons("min_lesson_length:8,require_reset:true"))
    assert values(result, "Played") == [1, 1, 2, 2, 2, 2, 2, 2]
    assert values(result, "Environment/Parameter/level") == [1, 1, 2, 2, 2, 2, 2, 2, 2]


def test_evaluation_is_at_the_target_difficulty():
    result = train(toy("Graded") + "max_steps=96" + lessons("threshold:5", levels=(1, 9)))
    assert (values(result, "Environment/Return"), result.eval_return) == ([1], 0)


def test_parameters_reach_third_party_environments():
    made = advance(trainer("algo=ppo env=gym env.id=CartPole-v1 curriculum=cartpole"), 32)
    assert {arena.copy.game.env.unwrapped.length for arena in made.env._arenas} == {1.0}
    line = "curriculum.parameters.bonus={sampler_type:uniform,min_value:3,max_value:4}"
    made = trainer(f"env=gym env.id=third_party:Counting-v0 env.statistics=[bonus] {line}")
    assert advance(made, 600).metrics.report()["bonus"] == pytest.approx(3.5, abs=0.1)
    assert len({arena.copy.game.env.unwrapped.bonus for arena in made.env._arenas}) == 16
    line = "env=pettingzoo env.id=mpe2.simple_spread_v4 curriculum.parameters.max_cycles=4"
    assert (
        advance(trainer(line), 400)
        .behaviors["agent"]
        .metrics.report()["Environment/Episode Length"]
        == 4
    )


def test_samplers():
    rng = np.random.default_rng(0)
    assert Gaussian(mean=5, st_dev=2).draw(rng, 9000).std() == pytest.approx(2, abs=0.1)
    ranges = MultiRange(intervals=[(0, 1), (10, 13)])
    drawn = ranges.draw(rng, 9000)
    assert not ((drawn > 1) & (drawn < 10)).any()
    assert drawn.mean() == pytest.approx(ranges.mean_value(), abs=0.2) == 0.25 * 0.5 + 0.75 * 11.5


def test_a_share_of_episodes_revisits_earlier_lessons_and_does_not_count():
    line = lessons("min_lesson_length:1", "threshold:0,min_lesson_length:1", levels=(1, 9, 3))
    made = trainer(toy("Graded", 4) + "curriculum.revisit=0.25 algo.buffer_size=1e4" + line)
    advance(made, 60).behaviors["Toy"].metrics.report()
    paid = advance(made, 6000).behaviors["Toy"].metrics.report()["Environment/Return"]
    assert paid == pytest.approx(0.25, abs=0.03)  # Only the earlier lesson pays.
    assert level(made) == 1


def test_automatic_difficulty_settles_at_the_edge_of_success():
    line = "curriculum=auto curriculum.auto.window=16 env.difficulty.level={easy:0,target:10}"
    made, levels = trainer(f"{toy('Graded')} {line} algo.buffer_size=1e4"), []
    while made.steps < 6000:
        made.tick()
        levels.append(made.curriculum.metrics()["Environment/Difficulty"])
    assert 0.3 < min(levels[-150:]) < 0.5 < max(levels[-150:]) < 0.65
    assert made.curriculum.target()["level"].value == 10


def adaptive(*names):
    spans = ",".join(f"{name}:{{easy:0,target:1}}" for name in names)
    line = f"{toy('Graded')} curriculum=auto +env.difficulty={{{spans}}}"
    return AdaptiveSchedule(settings(line).curriculum.auto)


def played(schedule, windows, wall=0.2):
    """Every episode succeeds, unless `wall` is above its limit."""
    for _ in range(windows):
        schedule.record(
            np.full(100, float(schedule.parameters(schedule.level)["wall"].value <= wall))
        )
        schedule.advance(lambda _: 0.0)
    return {name: each.value for name, each in schedule.parameters(schedule.level).items()}


@pytest.mark.parametrize("names", [("wall", "free"), ("free", "wall")])
@pytest.mark.parametrize("wall", [0, 0.2])
def test_a_parameter_that_is_too_hard_does_not_hold_back_another(names, wall):
    reached = played(adaptive(*names), 80, wall)
    assert reached == {"free": 1, "wall": pytest.approx(wall, abs=0.061)}


def test_automatic_difficulty_resumes_each_parameter_where_it_was():
    before, after = adaptive("wall", "free"), adaptive("wall", "free")
    played(before, 20)
    after.load_state_dict(copy.deepcopy(before.state_dict()))
    assert played(after, 9) == played(before, 9)


def test_a_difficulty_stored_for_other_parameters_is_given_to_all():
    other, format_1 = adaptive("wall"), {"level": 0.18, "window": [True], "success": 1.0}
    played(other, 3)
    for state in (other.state_dict(), format_1):
        schedule = adaptive("wall", "free")
        schedule.load_state_dict(state)
        assert played(schedule, 0) == pytest.approx({"wall": 0.18, "free": 0.18})


def test_an_automatic_target_can_be_a_range():
    made = trainer(f"curriculum=auto env.difficulty.size.target=[8,12] {SMALL}")
    assert made.curriculum.parameters({"auto": 0.5})["size"] == Uniform(min_value=6, max_value=8)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("curriculum.parameters.size=4", "'size' is set in two places"),
        (
            "curriculum.lessons.dungeon.0.completion_criteria=null",
            "only the last lesson needs none",
        ),
        ("curriculum.lessons.dungeon.1.parameters.dragon_speed.max_value=0", "at most max_value"),
        (
            "curriculum.lessons.dungeon.2.parameters.ticks_per_cell=2",
            "first lesson must set it too",
        ),
        ("curriculum=auto env=gym env.id=CartPole-v1", "auto.parameters: give each one"),
    ],
)
def test_mistakes_are_named(line, message):
    with pytest.raises(PipelineError, match=message):
        settings(line)
