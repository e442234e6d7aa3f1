"""`pipeline.explain` against values that can be worked out by hand, and `stage=explain`'s page."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from mlflow import MlflowClient
from numpy.testing import assert_allclose

import pipeline
import toys
from helpers import QUIET, ROOT, SMALL, build, slow_but, stage, toy, train
from pipeline.data.specs import ActionSpec, BehaviorSpec, Sensor
from pipeline.data.step import Step
from pipeline.demos.reading import read
from pipeline.demos.writing import write
from pipeline.envs.protocol import Statistic
from pipeline.errors import PipelineError
from pipeline.nets.action_distribution import probability_of
from pipeline.nets.players import Actor
from pipeline.tracking.store import store_uri

REPLAY = " algo.buffer_init_steps=128 algo.steps_per_update=4 algo.learning_rate=0.003 algo.batch_size=64 algo.network.hidden_units=32 "
ON_POLICY = f" {SMALL} algo.learning_rate=0.01 "
LEARNERS = {
    "ppo": ON_POLICY,
    "mappo": ON_POLICY,
    "coma": ON_POLICY,
    "coma_2018": f"{ON_POLICY} algo.target_update_interval=4",
    "sac": REPLAY,
    "masac": REPLAY,
    "qmix": REPLAY,
    "vdn": REPLAY,
}
NASTY = '</script><img src=x onerror="document.title=1">{{7*7}}'


def own(name):
    return toy(name).replace(f"toys.{name}", f"{__name__}.{name}")


class Countdown(toys.Solo):
    """Pays 100 for each of three steps, whatever is done. The agent sees the clock."""

    length, spec = 3, toys.vector_spec(4, branches=(2,))

    def observe(self):
        return [toys.one_hot(np.full(self.count, self.clock), 4)]

    def pay(self, actions):
        return 100.0


class SteeredCountdown(Countdown):
    spec = toys.vector_spec(4, continuous=2)


CASES = [(name, "Countdown") for name in LEARNERS] + [
    (name, "SteeredCountdown") for name in ("ppo", "sac", "masac")
]


@pytest.mark.parametrize("case", slow_but(CASES, ("coma", "Countdown"), ("sac", "Countdown")))
def test_values_are_the_discounted_rewards_to_come_in_the_games_units(case):
    algo, game = case
    signal = "algo.reward_signals.extrinsic={gamma:0.5,strength:0.1}"
    # So high a temperature that its bonuses would be far above the tolerance.
    hot = "algo.init_entcoef=0.5 " if "sac" in algo else ""
    run = train(f"{own(game)} algo={algo} {LEARNERS[algo]} {signal} {hot} max_steps=4000").folder
    table = pipeline.explain(run, episodes=8)
    assert (
        len(table) == 24 and set(table["reward"]) == {100} and set(table["episode_return"]) == {300}
    )
    assert_allclose(table.groupby("time")["value"].mean(), [175, 150, 100], atol=5)
    assert table["advantage"].abs().mean() < 5


class Both(toys.Sacrifice):
    """Two in a group press a button or not, once. The group gets 10 for the first's and 2 for the second's."""

    def step(self, actions):
        pressed = actions["Toy"].discrete[:, 0].reshape(2, -1)
        paid = 10.0 * pressed[0] + 2.0 * pressed[1]
        ends = [
            self.report(self.slots, seat, toys.TERMINATED, group_reward=paid) for seat in (0, 1)
        ]
        return toys.Tick({"Toy": Step.join([*ends, self.reset().steps["Toy"]])}, self.count)


@pytest.mark.parametrize("algo", slow_but(["coma", "coma_2018", "masac"], "coma"))
def test_each_member_is_credited_with_its_own_part(algo):
    undecided = (
        "algo.entropy_share=0.9 algo.init_entcoef=2"
        if algo == "masac"
        else "algo.beta=4 algo.beta_schedule=constant"
    )
    run = train(f"{own('Both')} algo={algo} {LEARNERS[algo]} {undecided} max_steps=6000").folder
    table = pipeline.explain(run, episodes=100)
    worth = np.where(table["agent"] == 0, 10, 2)
    chance = np.where(table["action"] == 1, table["probability"], 1 - table["probability"])
    assert 0.2 < chance.mean() < 0.95
    assert_allclose(table["advantage"], worth * (table["action"] - chance), atol=0.6)
    if algo == "coma":
        assert_allclose(table["baseline"] + table["advantage"], table["group_reward"], atol=1e-3)
        assert_allclose(table["value"], (worth * chance).sum() / 100, atol=0.6)


def test_qmix_compares_a_member_with_chance():
    run = train(f"{own('Both')} algo=vdn {REPLAY} algo.exploration_final=0.5 max_steps=2000").folder
    table = pipeline.explain(run, episodes=4)
    assert set(table["probability"]) == {1}
    assert_allclose(table["value"], 12, atol=0.5)
    assert_allclose(table["advantage"], [5, 1] * 4, atol=0.5)


def test_the_best_model_is_explained_as_its_checkpoint_is():
    run = train(f"{toy('Sacrifice')} {SMALL} max_steps=600").folder
    best, last = pipeline.explain(f"{run}@best"), pipeline.explain(run)
    assert best["episode"].nunique() == 20 and best["baseline"].notna().all()
    assert_allclose(best["value"], last["value"])


@pytest.mark.parametrize(
    "folder",
    sorted(ROOT.glob("tests/format_*/*/checkpoints")),
    ids=lambda path: "/".join(path.parts[-3:-1]),
)
@pytest.mark.slow
def test_an_earlier_releases_run_is_explained(folder):
    run = shutil.copytree(folder.parent, "run")
    if folder.parent.name == "bc":
        with pytest.raises(PipelineError, match="no environment"):
            pipeline.explain(run, episodes=2)
        return
    table = pipeline.explain(run, episodes=2)
    assert table["value"].notna().all() == (folder.parent.name not in ("dagger", "reinforce"))


TEAM = "env=pettingzoo env.id=mpe2.simple_speaker_listener_v4 env.groups=[[speaker_0,listener_0]] env.num_envs=2 env.global_state=true"


@pytest.mark.parametrize(
    "more",
    slow_but(
        [
            "algo=coma",
            "algo=masac",
            "algo=qmix",
            "algo=coma algo.network.memory.sequence_length=4",
            "algo=masac algo.network.memory.sequence_length=4",
        ],
        "algo=coma",
    ),
)
def test_a_teams_members_keep_their_own_sensors_and_actions(more):
    pytest.importorskip("mpe2")
    table = pipeline.explain(train(f"{TEAM} {more} max_steps=200").folder, episodes=2)
    assert table.groupby("behavior")["agent"].nunique().to_dict() == {"listener": 1, "speaker": 1}
    assert len(table) == 100 and table["value"].notna().all()
    assert set(zip(table["behavior"], table["name"], strict=True)) == {
        ("listener", "listener_0"),
        ("speaker", "speaker_0"),
    }
    (column,) = table.filter(like="obs.")
    assert {len(obs) for obs in table[column]} == {3, 11}


@pytest.mark.parametrize("more", ["algo=ppo", "algo=sac algo.network.memory.sequence_length=2"])
def test_the_table_agrees_with_a_loaded_policy(more):
    run = train(f"{toy('Hybrid')} {more} max_steps=64").folder
    table, policy = pipeline.explain(run), pipeline.load_policy(run)
    mask = np.tile([True, True, True, True, False], (len(table), 1))
    drawn = policy.distribution(np.stack(table["obs.vector"]), mask, first=True)
    assert_allclose(
        drawn.mean,
        policy.act(np.stack(table["obs.vector"]), mask, first=True).continuous,
        rtol=1e-5,
    )
    assert [p.shape for p in drawn.probabilities] == [(20, 2), (20, 3)] and not drawn.probabilities[
        1
    ][:, 2].any()
    assert table["action.0"].between(10, 20).all() and (drawn.std > 0).all()


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_a_probability_is_how_often_that_action_is_drawn(algo):
    policy = pipeline.load_policy(
        train(f"{toy('Hybrid')} algo={algo} max_steps=64").folder
    )._actor.policy
    count = 200_000
    drawn = Actor(policy, 0).decide(
        Step.of(np.arange(count), [np.ones((count, 2), "f")]), np.zeros(count)
    )
    actions = drawn.actions
    near = (abs(actions.continuous[:, 0] - 16) < 0.25) & (actions.discrete == [1, 0]).all(1)
    claimed = probability_of(actions[near], policy, drawn.outputs[near], None)
    assert claimed.mean() * 0.5 == pytest.approx(near.mean(), rel=0.08)


class Named(toys.Echo):
    """Only the first sensor's bit matters. Every name in it is markup."""

    spec = BehaviorSpec((Sensor(NASTY, (2,)), Sensor("noise", (1,))), ActionSpec(0, (2,)))

    def observe(self):
        return [toys.one_hot(self.secret, 2), self.rng.random((self.count, 1), np.float32)]

    def step(self, actions):
        tick = super().step(actions)
        tick.statistics.append(Statistic(NASTY, self.slots.astype(float), self.slots))
        return tick


class Noisy(toys.Solo):
    """Long episodes of pictures that do not compress."""

    length, spec = 1500, toys.vector_spec(300, branches=(2,))

    def observe(self):
        return [self.rng.random((self.count, 300), np.float32)]

    def pay(self, actions):
        return self.rng.random(self.count)

    def render(self):
        return self.rng.integers(256, size=(200, 200, 3), dtype=np.uint8)


def page_of(line, more=""):
    run = train(line).folder
    stage(f"stage=explain run={run} {more}")
    return run / "explain.html"


def episodes_in(page):
    return json.loads(
        re.search(r'type="application/json">(.*?)</script>', page.read_text("utf-8"))[1]
    )


def test_the_page_is_bounded():
    page = page_of(f"{own('Noisy')} algo=ppo max_steps=32", "episodes=2")
    best, _, worst = episodes_in(page)
    assert best["return"] > worst["return"] and best["length"] == 1500
    assert len(best["agents"][0]["time"]) == 400 and len(best["frames"]) > 5
    assert best["agents"][0]["time"][::399] == [0, 1499]
    assert best["agents"][0]["total"][-1] == pytest.approx(best["return"], rel=1e-2)
    assert page.stat().st_size < 3e6


def test_the_page_is_attached_to_the_run():
    result = pipeline.train(*f"{QUIET} {toy('Echo')} max_steps=64".split())
    stage(f"stage=explain run={result.folder}@best tracking.mode=live")
    client = MlflowClient(store_uri(result.folder.parent))
    (run,) = client.search_runs([client.get_experiment_by_name("pipeline").experiment_id])
    assert run.info.status == "FINISHED"
    assert "explain-best.html" in [each.path for each in client.list_artifacts(run.info.run_id)]


@pytest.mark.slow
def test_unitys_camera_gives_the_frames():
    page = page_of(f"env=unity env.path={build()} env.args=[--scene,sensors] algo=ppo max_steps=64")
    assert all(each["frames"] for each in episodes_in(page))


@pytest.mark.slow
def test_the_timeline_can_be_scrubbed_in_a_browser(browser):
    from selenium.webdriver import ActionChains

    page = page_of(f"{SMALL} max_steps=600", "episodes=3")
    worst = episodes_in(page)[2]
    browser.get(page.as_uri())

    def find(selector):
        return browser.find_element("css selector", selector)

    find(".tabs button:nth-child(3)").click()
    first = find("img").get_attribute("src")
    assert find("img").get_property("naturalWidth") > 100
    ActionChains(browser).click_and_hold(find("svg.value")).move_by_offset(
        100, 0
    ).release().perform()
    assert 0.5 < int(find("input").get_property("value")) / worst["length"] < 0.8
    assert find("img").get_attribute("src") != first
    find(".blame button, .credit button").click()
    moment = (worst["credit"] or worst["blame"])[0]
    assert find("output").text.startswith(f"time {moment['time']} of")
    row = find(f".now tr:nth-child({moment['agent'] + 2})").text.split()
    assert float(row[-1]) == pytest.approx(moment["advantage"], rel=0.01)
    assert "way to the dragon or key" in find(".inputs").text
    assert not browser.get_log("browser")


@pytest.mark.slow
def test_names_stay_text_and_the_input_that_matters_comes_first(browser):
    page = page_of(f"{own('Named')} algo=ppo {ON_POLICY} max_steps=1500", "episodes=16")
    browser.get(page.as_uri())
    rows = [row.text for row in browser.find_elements("css selector", ".inputs tr")]
    assert rows[0].startswith(NASTY) and re.fullmatch(r"noise [01]%", rows[-1])
    assert NASTY in browser.find_element("css selector", ".own").text
    assert NASTY in browser.find_element("css selector", ".statistics").text
    assert len(browser.find_elements("css selector", "img")) == 1 and browser.title != "1"


def test_the_limit_on_play_counts_each_decisions_memory(monkeypatch, said):
    run = train(
        f"{own('Countdown')} algo=ppo {SMALL} algo.network.memory=true max_steps=300"
    ).folder
    # The 8,000 rows of 2,000 episodes have under 1 MB of observations, and far more of memories.
    monkeypatch.setattr("pipeline.explanation.playing._MOST_BYTES", 2**21)
    assert pipeline.explain(run, episodes=2000)["episode"].nunique() < 2000
    assert "Play stopped" in said.text


class Unpaid(Countdown):
    """It never pays, and has an empty sensor, as a Unity agent with a vector of size 0 can."""

    spec = BehaviorSpec((Sensor("clock", (4,)), Sensor("empty", (0,))), ActionSpec(branches=(2,)))

    def observe(self):
        return [*super().observe(), np.zeros((self.count, 0), np.float32)]

    def pay(self, actions):
        return 0.0


def test_a_game_with_an_empty_sensor_and_no_reward_has_a_page():
    run = train(f"{own('Unpaid')} algo=ppo {SMALL} max_steps=300").folder
    stage(f"stage=explain run={run}")
    assert "clock[0]" in (run / "explain.html").read_text("utf-8")


def test_a_run_that_had_no_game_is_explained_in_one():
    pipeline.record(lambda obs, _: obs[0][:, 2] > 0, "demos", "env=gym", "env.id=CartPole-v1")
    demo = read(next(Path("demos").iterdir()))
    write(replace(demo, behavior="Other", path=Path("other.demo")))
    run = train("algo=offline demos=other.demo max_steps=64").folder
    assert pipeline.explain(run, "env=gym", "env.id=CartPole-v1", episodes=2)["value"].notna().all()


def test_a_loaded_policy_takes_its_sensors_by_name():
    run = train(f"{toy('Goal')} max_steps=64").folder
    policy, bit, goal = pipeline.load_policy(run), np.eye(2), np.eye(2)[::-1]
    by_name = policy.distribution({"goal": goal, "bit": bit})
    assert_allclose(by_name.probabilities, policy.distribution([bit, goal]).probabilities)
    with pytest.raises(PipelineError, match=r"sensors \['bit', 'goal'\]"):
        policy.act({"bit": bit})
    with pytest.raises(PipelineError, match="no behaviour 'Tyo'"):
        pipeline.load_policy(run, "Tyo")
