"""Each finding has a broken task, which must raise it within a fifth of the run, and once."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import pipeline
from helpers import PLAYER, SMALL, stage, train, values
from pipeline.findings.evidence import ScoreBlock
from pipeline.findings.learning import reward_is_exploited
from pipeline.findings.lessons import LessonWatch
from pipeline.system.files import read_json
from pipeline.tracking.store import connect, store_uri
from pipeline.training.reporter import Reporter

MATCH = "algo=ppo env=gym env.id=ordinary.Match "
LESSONS = "curriculum.lessons.l=[{name:a,parameters:{level:1},completion_criteria:{%s}},{name:b,parameters:{level:2}}] "
#: With the default budget and sizes, these are also run by benchmarks/findings.py.
BROKEN = {
    "constant_observation": MATCH + "env.kwargs.show=zeros",
    "observation_scale": MATCH + "env.kwargs.show=huge algo.network.normalize=false",
    "no_reward": MATCH + "env.kwargs.pay=nothing",
    "constant_reward": MATCH + "env.kwargs.pay=always",
    "no_episode_end": MATCH + "env.kwargs.length=-1 env.num_envs=4",
    "ignored_group_reward": "algo=ppo env=dungeon curriculum=none env.kwargs={size:4,dragon_speed:0}",
    "actions_at_bounds": MATCH
    + "env.kwargs={act:far,length:1} algo.learning_rate=0.01 algo.num_epoch=4 algo.initial_std=0.5",
    "unstable_updates": MATCH + "env.kwargs.act=open algo.learning_rate=1",
    "entropy_collapse": MATCH + "env.kwargs.pay=noise algo.beta=0 algo.learning_rate=0.3",
    "uninformative_critic": MATCH + "env.kwargs={pay:noise,length:1}",
    "collapse": MATCH + "env.kwargs.pay=fading algo.learning_rate=0.01",
    "too_few_updates": MATCH + "algo.buffer_size=40000 algo.batch_size=40000",
    "discriminator_won": MATCH
    + "env.kwargs={show:zeros,pay:nothing} algo.reward_signals.gail={demo_path:demos,learning_rate:0.01}",
    "bonus_drowns_reward": MATCH
    + "env.kwargs={show:noisy,pay:crumbs} algo.reward_signals.curiosity.strength=1",
    "lesson_out_of_reach": MATCH
    + "algo.learning_rate=0.01 "
    + LESSONS % "threshold:50,min_lesson_length:100",
}


def record_other_game():
    pipeline.record(
        lambda obs, _: obs[0].argmax(1),
        "demos",
        *(MATCH + "env.kwargs.show=huge").split(),
        episodes=30,
    )


class EnoughError(Exception):
    pass


@pytest.mark.parametrize("kind", BROKEN)
@pytest.mark.slow
def test_a_broken_task_raises_its_finding_early(kind, said, monkeypatch):
    def stop(reporter, training):
        if f", {kind}. " in said.text or training.steps > 20_000:
            raise EnoughError

    if kind == "discriminator_won":
        record_other_game()
    shorter = "env.kwargs.fade=600" * (kind == "collapse")
    monkeypatch.setattr(Reporter, "on_tick", stop)
    with pytest.raises(EnoughError):
        train(
            f"max_steps=1e5 algo.buffer_size=1024 algo.batch_size=256 algo.network.hidden_units=16 evaluation.interval=0 {BROKEN[kind]} {shorter}"
        )
    (summary,) = Path("outputs").glob("*/summary.json")
    assert kind in [each["kind"] for each in read_json(summary)["findings"]]


@pytest.mark.slow
def test_a_finding_is_said_once_in_all_three_places_even_after_a_resume(said):
    result = train(f"{BROKEN['constant_observation']} {SMALL} max_steps=9000 tracking.mode=live")
    stage(f"resume={result.folder} max_steps=16000 tracking.mode=offline")
    found, *others = read_json(result.folder / "summary.json")["findings"]
    assert found["kind"] not in [each["kind"] for each in others]
    assert re.match(
        "Match: observation never changed in .* steps, and is all zeros", found["message"]
    )
    assert said.text.count(found["message"][:32]) == 1
    home = Path("outputs").absolute()
    tags = connect(store_uri(home), home).get_run(result.run_id).data.tags
    assert "`constant_observation` Match: observation never" in tags["mlflow.note.content"]


@pytest.mark.slow
def test_a_sound_run_has_none_and_logs_its_diagnostics():
    result = train(
        f"{MATCH} {SMALL} env.kwargs.show=tiny algo.learning_rate=0.01 max_steps=12000 summary_freq=1000"
    )
    assert read_json(result.folder / "summary.json")["findings"] == []
    assert 0 < values(result, "Policy/Clip Fraction")[0] < 1


@pytest.mark.parametrize(
    "line",
    [
        "env.id=ordinary.Maze",
        "env.kwargs.show=empty",
        "env.kwargs={act:least,length:1}",
        "env.kwargs.pay=nothing env.wrappers=[ordinary.Pausing]",
    ],
)
@pytest.mark.slow
def test_a_game_that_only_looks_broken_raises_none(line):
    result = train(f"{MATCH} {SMALL} algo.learning_rate=0.01 max_steps=9000 {line}")
    assert read_json(result.folder / "summary.json")["findings"] == []


def test_a_lesson_is_watched_afresh_when_another_list_empties_its_window():
    criteria = SimpleNamespace(min_lesson_length=100, measure="reward", threshold=0.5)
    lessons = [SimpleNamespace(name="a")]
    schedule = SimpleNamespace(level=0, criteria=criteria, lessons=lessons, name="l", window=[])
    watch = LessonWatch(schedule)
    for percent in range(30):
        schedule.window = [1.0] * (1 + 4 * (percent % 14))
        assert watch.lesson_out_of_reach(percent / 100) is None


def test_only_a_larger_budget_answers_a_finding_about_the_budget():
    def kinds():
        found = read_json(result.folder / "summary.json")["findings"]
        return [each["kind"] for each in found if each["kind"] != "greedy_differs"]

    few = "algo.buffer_size=256 algo.batch_size=256 algo.num_epoch=4"
    result = train(f"{MATCH} {SMALL} {few} max_steps=4200")
    stage(f"resume={result.folder} max_steps=4200")
    assert kinds() == ["too_few_updates"]
    stage(f"resume={result.folder} max_steps=9000")
    assert kinds() == []


@pytest.mark.slow
def test_explained_variance_is_one_where_the_return_can_be_known_and_zero_where_it_is_noise():
    line = f"{SMALL} algo.learning_rate=0.01 max_steps=5000 summary_freq=1000 "
    known = train(MATCH + line + "env.id=ordinary.Reusing env.num_envs=1 env.kwargs.pay=always")
    noise = train(MATCH + line + "env.kwargs={pay:noise,length:1}")
    found = [values(run, "Policy/Explained Variance")[-1] for run in (known, noise)]
    assert found == pytest.approx([1, 0], abs=0.05)


def exploit_in(returns, metrics, std=1.0, best=100.0):
    blocks = [
        (ScoreBlock(10_000 * n, paid, 1 / 7, 1.0), ScoreBlock(10_000 * n, wanted, std / 7, std))
        for n, (paid, wanted) in enumerate(zip(returns, metrics, strict=True))
    ]
    seen = SimpleNamespace(metric_blocks=blocks, metric="Kills", best_metric=best, patience=20_000)
    return reward_is_exploited(seen)


def test_a_return_that_rises_without_the_metric_is_an_exploit():
    assert "Kills has gone from 4 to 2" in exploit_in([1, 3, 4], [1, 4, 2])
    assert "from 1 to 9" in exploit_in([1, 5, 9], [2, 2, 2])
    assert not exploit_in([1, 5, 9], [1, 2, 3])
    assert not exploit_in([5, 4, 3], [4, 3, 2])  # That is a collapse.
    assert not exploit_in([1, 5, 9], [0.98] * 3, std=0.14, best=1.0)  # It wins, and wins sooner.
    assert not exploit_in([1, 5, 9], [0] * 3, std=0.0, best=0.0)  # Shaping leads to a first win.


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="The arena's build is a shell script")
@pytest.mark.parametrize("bonus", [0, 0.04])
def test_a_bot_that_stares_for_its_bonus_is_found_out_and_its_page_shows_why(bonus):
    game = f"env=unity env.path={PLAYER} env.args=[--scene,arena] curriculum.parameters.aim_bonus={bonus}"
    run = train(
        f"{game} algo=ppo algo.buffer_size=1024 max_steps=1.2e5 evaluation.metric=Game/Score"
    ).folder
    kinds = [each["kind"] for each in read_json(run / "summary.json")["findings"]]
    assert ("reward_is_exploited" in kinds) == bool(bonus)
    if bonus:
        stage(f"stage=explain run={run} episodes=4")
        page = (run / "explain.html").read_text("utf-8")
        assert "Game/Score has gone from" in page
        assert re.search(r"In all</th></tr>\s*<tr><td>0.039</td>", page)
