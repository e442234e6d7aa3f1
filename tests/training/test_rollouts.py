"""Collectors that play apart from the trainer. `test_cluster.py` has those on a real Ray cluster."""

import pickle
import signal
import threading
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from helpers import (
    QUIET,
    SMALL,
    advance,
    build,
    learner_of,
    recent_score,
    settings,
    stage,
    start,
    toy,
    train,
    trainer,
    trainer_of,
    values,
    wait_until,
    weights,
)
from pipeline.algos.ppo import PPO
from pipeline.cli.learn import run
from pipeline.envs.protocol import EnvContext
from pipeline.errors import PipelineError
from pipeline.nets.batch import Batch
from pipeline.runs import checkpoints
from pipeline.runs.folder import saved_config
from pipeline.settings.amend import amend
from pipeline.settings.changes import Change
from pipeline.training import machine
from pipeline.training.asynchronous import Asynchronous
from pipeline.training.remote import RemoteCollector
from pipeline.training.rollout import Lockstep
from pipeline.training.settings import RunSettings
from team_games import game

TEAM = game("Toll") + " env.groups=[[porter_0,runner_0]] "
OVERLAP = " rollout=overlap algo.learning_rate=0.01 "
SELF_PLAY = " algo.self_play={save_steps:300,swap_steps:100,window:2,team_change:900} "
LESSONS = " curriculum.lessons.l=[{name:a,parameters:{level:1},completion_criteria:{min_lesson_length:200,require_reset:true}},{name:b,parameters:{level:9},completion_criteria:{threshold:0.1}},{name:c,parameters:{level:2}}] "


class Several(Asynchronous):
    """Collectors that answer in a random order, with all that they are told pickled on the way."""

    def __init__(self, line, odds=(1, 1, 1)):
        super().__init__(
            trainer_of(chosen := settings(line)),
            chosen.env.build(EnvContext(0, chosen.curriculum.names)),
        )
        self.rng, self.odds = np.random.default_rng(0), np.array(odds) / sum(odds)
        self.collectors, self.requests = {}, {}
        for index in range(len(odds)):
            self.start(index)

    def start(self, index):
        link, chosen = self.connect(index), self.trainer.settings
        env = chosen.env.build(EnvContext(link.start, chosen.curriculum.names))
        self.collectors[index], self.requests[index] = (
            RemoteCollector(env, self.trainer.may_team, link.start),
            deque(),
        )
        self.ask(link)

    def send(self, link, request):
        self.requests[link.index].append(pickle.dumps(request))

    def next_segment(self):
        index = self.rng.choice(len(self.odds), p=self.odds)
        segment = self.collectors[index].play(pickle.loads(self.requests[index].popleft()))
        return next(link for link in self.links if link.index == index), pickle.loads(
            pickle.dumps(segment)
        )

    def play(self, restart_every=10**9):
        while not self.trainer.finished:
            self.tick()
            if self.rng.random() < 1 / restart_every and not self._ticks:
                self.start(1)
        return self.trainer


@pytest.mark.parametrize(
    "task",
    [
        "env=dungeon algo=coma algo.network.memory=true",
        toy("Hybrid") + "algo=sac algo.buffer_init_steps=1e4",
        TEAM + " algo=mappo",
    ],
)
def test_the_table_is_the_one_that_lockstep_writes(task):
    def table(rollout):
        made = trainer(
            f"{task} algo.buffer_size=1e4 algo.network={{deterministic:true,normalize:false}} rollout={rollout}"
        )
        table = learner_of(advance(made, 1500)).table
        made.rollout.close()
        columns = table.state_dict()["columns"]
        return columns | {
            "episode": np.unique(table["episode"], return_inverse=True)[1],
            "version": 0,
        }

    np.testing.assert_equal(table("overlap"), table("lockstep"))


def test_the_game_steps_during_an_update(monkeypatch):
    made = trainer(toy("Echo") + SMALL + OVERLAP)
    step, learn, ticks = made.env.step, PPO.learn, []
    updating, stepped = threading.Event(), threading.Event()

    def held_step(actions):
        ticks.append(0)
        if len(ticks) == 22 and updating.wait(20):  # The update is due after 16 ticks.
            stepped.set()
        return step(actions)

    def held_learn(learner):
        if learner.collected >= 256:
            updating.set()
            assert stepped.wait(20)
        return learn(learner)

    made.env.step = held_step
    monkeypatch.setattr(PPO, "learn", held_learn)
    assert learner_of(advance(made, 256)).version == 1
    made.rollout.close()
    assert not made.rollout._thread.is_alive()


def test_the_ratio_is_against_the_weights_that_acted(monkeypatch):
    made, versions, lags = trainer(toy("Aim") + SMALL + OVERLAP + "algo=ppo max_lag=1"), {}, set()
    learn = PPO.learn

    def checked(learner):
        table, rows = learner.table, learner.table.transitions()
        if learner.collected < learner.rollout_size:
            return {}
        versions[learner.version] = pickle.loads(pickle.dumps(learner.policy))
        for version in set(table["version"][rows].tolist()):
            own = rows[table["version"][rows] == version]
            outputs = versions[version].step(
                Batch.of(table, own, learner.device).obs, torch.empty(0)
            )[0]
            np.testing.assert_allclose(table["outputs"][own], outputs.detach(), atol=1e-5)
            lags.add(learner.version - version)
        return learn(learner)

    monkeypatch.setattr(PPO, "learn", checked)
    advance(made, 1500).rollout.close()
    assert 1 in lags and max(lags) <= 2


@pytest.mark.parametrize(
    "line",
    [
        toy("Sacrifice") + SMALL + "algo=coma max_steps=5000",
        toy("Recall")
        + SMALL
        + "algo=ppo algo.network.memory={memory_size:8,sequence_length:4} max_steps=6000",
        toy("Echo") + "algo=qmix algo.buffer_init_steps=200 algo.steps_per_update=8 max_steps=2000",
        toy("Echo") + "algo=bc algo.teacher=toys:echo algo.steps_per_round=200 max_steps=1000",
    ],
)
@pytest.mark.slow
def test_overlap_learns(line):
    assert recent_score(line + OVERLAP) > 0.8


@pytest.mark.parametrize(
    "task",
    [
        toy("Duel") + SMALL + SELF_PLAY,
        toy("Aim")
        + "algo=sac algo.batch_size=32 algo.buffer_init_steps=200 algo.steps_per_update=8 ",
    ],
)
@pytest.mark.slow
def test_a_seed_repeats_and_any_rollout_resumes_another(task):
    def first_layer(folder):
        (policy,) = checkpoints.read_latest(folder)["policies"].values()
        return policy["weights"]["body.mlp.layers.0.weight"]

    first, second = (
        train(f"{task} {OVERLAP} max_steps=1200 evaluation.interval=500 summary_freq=300")
        for _ in range(2)
    )
    assert torch.equal(weights(first.folder), weights(second.folder))
    for steps, rollout in [(1500, "lockstep"), (1800, "overlap")]:
        before = first_layer(first.folder)
        assert stage(f"resume={first.folder} max_steps={steps} rollout={rollout}")["steps"] >= steps
        # It has gone on learning from those weights, and not from new ones.
        assert 0 < (first_layer(first.folder) - before).norm() < 0.5 * before.norm()


def test_the_settings_of_the_rollout_that_a_resume_leaves_are_kept_and_unread():
    run = train(f"{toy('Graded')} {SMALL} algo=ppo rollout=overlap max_lag=1 max_steps=300")
    summary = stage(f"resume={run.folder} max_steps=900 summary_freq=300 rollout=lockstep")
    assert summary["steps"] == 912 and values(run, "Policy/Lag")[-1] == 0
    with pytest.raises(PipelineError, match="max_lag: lockstep has no lag"):
        stage(f"resume={run.folder} max_lag=2")
    on_ray = settings("rollout=ray ray.address=127.0.0.1:6379 max_lag=1").plain()
    left = amend(RunSettings, on_ray, [Change(("rollout",), "overlap")])
    assert left.plain() == on_ray | {"rollout": "overlap"}


def test_several_collectors_share_lessons_and_survive_restarts():
    rollout = Several(toy("Graded") + SMALL + LESSONS + "algo=ppo max_steps=4000")
    made = rollout.play(restart_every=5)
    # An episode of the first lesson that was counted in the second would have passed it.
    assert made.curriculum.metrics()["Environment/Lesson Number/l"] == 1 and rollout._starts > 6
    metrics = made.behaviors["Toy"].metrics.report()
    assert metrics["Environment/Episode Length"] == 3 and 0 < metrics["Policy/Lag"] < 2
    assert len(learner_of(made).table) < 400


def test_their_groups_stay_apart():
    made = Several(
        toy("Sacrifice") + SMALL + "algo=coma algo.learning_rate=0.01 max_steps=6000"
    ).play(30)
    assert np.mean(made.behaviors["Toy"].recent) > 0.8
    table = learner_of(made).table
    assert np.unique(table["episode"] * 10**6 + table["tick"], return_counts=True)[1].max() == 2


@pytest.mark.slow
def test_they_find_a_team_and_play_one_league():
    made = Several(TEAM + SMALL + "algo=mappo max_steps=600").play()
    assert len(made.behaviors) == 1 and len(made.team_of) == 2
    made = Several(
        toy("Duel") + SMALL + SELF_PLAY + "algo=ppo algo.learning_rate=0.01 max_steps=3000"
    ).play(30)
    (pool,) = (behavior.opponents for behavior in made.behaviors.values())
    assert pool.elo != 1200 and len(pool.opponents) < 16 and made.league.changed_at > 1500


def test_the_rows_of_a_straggler_are_dropped_and_it_is_said(said):
    made = Several(toy("Echo") + SMALL + "algo=ppo max_steps=9000", odds=(15, 15, 1)).play()
    assert said.text.count("too late to learn from") == 1
    assert made.behaviors["Toy"].metrics.report()["Policy/Lag"] < 1


@pytest.mark.slow
def test_threaded_overlaps_a_unity_game_whose_behaviours_come_late():
    settings_ = {
        "threaded": True,
        "max_steps": 1500,
        "summary_freq": 500,
        "hyperparameters": {"buffer_size": 256, "batch_size": 64},
    }
    Path("config.yaml").write_text(yaml.safe_dump({"default_settings": settings_}))
    run(["config.yaml", f"--env={build()}", "--offline", "--env-args", "--scene", "late"])
    folder = Path("results/ppo")
    assert saved_config(folder)["rollout"] == "overlap" and len(list(folder.glob("*.onnx"))) == 2
    assert values(folder, "Reach/Policy/Lag")[-1] > 0


@pytest.mark.slow
def test_a_games_error_reaches_the_user_and_a_hung_game_does_not_hold_the_run():
    line = QUIET + toy("Faulty") + SMALL + OVERLAP
    with pytest.raises(RuntimeError, match="the game broke"):
        train(line + "env.kwargs={tick:40,fault:raise}")
    process = start(*(line + "env.kwargs={tick:40,fault:hang} output_dir=hung").split())
    wait_until(Path("hanging").exists)
    process.send_signal(signal.SIGTERM)
    assert "To go on from the last checkpoint" in process.communicate(timeout=60)[0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("rollout=ray env=unity", "give env.path and no base_port"),
        ("ray.collectors=2", "only rollout=ray reads these"),
        ("max_lag=1", "max_lag: lockstep has no lag"),
        ("rollout=overlap algo=masac max_lag=1", "max_lag: only on-policy learners read this"),
        ("rollout=overlap algo=bc demos=x", "an offline learner plays no game"),
    ],
)
def test_what_cannot_work_is_refused(line, message):
    with pytest.raises(PipelineError, match=message):
        settings(line)


@pytest.mark.parametrize(
    ("line", "device"),
    [  # As measured on an H200.
        ("", "cpu"),
        ("algo=ppo env=gym env.id=CartPole-v1", "cpu"),
        ("algo=sac env=gym env.id=Pendulum-v1", "cpu"),
        (
            "algo=ppo env=gym env.id=CartPole-v1 algo.buffer_size=131072 algo.batch_size=32768",
            "cuda",
        ),
        ("algo.buffer_size=196608 algo.batch_size=24576 algo.network.hidden_units=256", "cuda"),
    ],
)
def test_auto_takes_a_gpu_only_where_it_was_the_faster(line, device, monkeypatch, said):
    chosen = settings(line)
    (spec,) = chosen.env.build(EnvContext(0)).specs.values()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert machine.choose_device("auto", spec, chosen.algo).type == device
    assert f"chose the {'GPU' if device == 'cuda' else 'CPU'}" in said.text


def test_acting_on_a_copy_of_the_policy_changes_nothing(monkeypatch):
    def trained():
        made = advance(trainer(toy("Hybrid") + SMALL), 800)
        return made.collector.actors["Toy"].actor.policy, learner_of(made).policy

    shared, expected = trained()
    monkeypatch.setattr(Lockstep, "_acts_on_the_cpu", lambda *_: True)
    copied, found = trained()
    assert shared is expected and copied is not found
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)
