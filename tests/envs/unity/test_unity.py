"""Training over real gRPC, against a stand-in for a Unity build."""

import json
import os
import socket
import subprocess
import sys
import uuid
from contextlib import closing
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
import pytest

from helpers import (
    PLAYER,
    QUIET,
    SMALL,
    WINE,
    advance,
    build,
    environment,
    learner_of,
    stage,
    start,
    train,
    trainer,
    untimed,
    values,
)
from pipeline.data.step import Actions
from pipeline.errors import PipelineError
from pipeline.runs import checkpoints
from pipeline.runs.journal import curves
from pipeline.system.files import read_json

sends_megabytes = pytest.mark.skipif(WINE, reason="Wine sends them in parts, which aborts grpcio")
ODD_PLAYER = PLAYER.with_name("odd_player.py")


def builds():
    children = psutil.Process().children(recursive=True)
    return [c for c in children if "--mlagents-port" in str(c.as_dict(["cmdline"]))]


@pytest.fixture(autouse=True)
def no_build_is_left():
    build("Odd")
    yield
    assert not builds()


def unity(scene="reach", *arguments, algo="ppo"):
    quoted = ",".join(f"'{argument}'" for argument in ("--scene", scene, *arguments))
    return f"algo={algo} env=unity env.path=Odd env.args=[{quoted}] {SMALL} "


def test_a_build_trains_and_is_described(said):
    line = "algo.network.memory={memory_size:32,sequence_length:4} algo.learning_rate=0.01 algo.lambd=1 "
    result = train(unity("recall") + line + "curriculum.parameters.delay=2 max_steps=6000")
    assert result.eval_return > 0.85 and values(result, "Player/Score")
    assert "Recall (ppo): sensors: vector (vector [5]); actions: discrete [4]" in said.text
    assert "over 16 episodes of Odd, args --scene recall, delay 2, build" in said.text


@pytest.mark.parametrize("scene", ["rescue", "sensors", "noughts"])
@pytest.mark.slow
def test_groups_sensors_and_teams(scene):
    result = train(unity(scene, "--areas", 4, algo="coma") + "max_steps=1200 env.num_envs=2")
    assert values(result, "Losses/Baseline Loss") and result.steps >= 1200
    if scene == "rescue":
        assert 0 <= values(result, "Environment/Group Cumulative Reward")[0] < 1


@pytest.mark.slow
def test_two_behaviours_that_share_a_group_id_are_one_team_and_a_sensor_can_be_the_critics(said):
    line = "env.critic_sensors=[map,mop] algo.learning_rate=0.01 max_steps=2000"
    result = train(unity("gate", "--areas", 8, algo="coma") + line)
    assert result.eval_return > 0.8 and "Porter and Runner are one team" in said.text
    model = onnxruntime.InferenceSession(result.folder / "Runner.onnx")
    assert [each.shape[1] for each in model.get_inputs() if "obs" in each.name] == [2]
    assert "env.critic_sensors: no sensor 'mop' has appeared. Did you mean 'map'?" in said.text
    assert stage(f"resume={result.folder} max_steps=2200")["eval_return"] > 0.8


def test_agents_that_are_registered_after_their_first_decision_form_their_group():
    made = trainer(unity("latecomers", "--areas", 4, algo="coma"))
    with closing(made.env):
        behavior = advance(made, 600).behaviors["Rescue"]
    metrics = behavior.metrics.report()
    assert (
        made.collector.trackers[behavior.name].groups["size"].max() == 3
        and metrics["Environment/Episodes"] < 15
    )


@pytest.mark.slow
def test_a_group_whose_members_end_one_at_a_time_has_lessons_a_score_and_a_best_model(said):
    criteria = "completion_criteria:{measure:reward,threshold:-1,min_lesson_length:5}"
    lessons = f"[{{name:a,parameters:{{goal_radius:0.6}},{criteria}}},{{name:b,parameters:{{}}}}]"
    result = train(
        unity("rolling", "--areas", 4)
        + f"curriculum.lessons.l={lessons} max_steps=3000 env.separate_evaluation=true evaluation.final_episodes=3"
    )
    assert said.text.count("env.endless_groups") == 1 and -4 < result.eval_return < 4
    assert values(result, "Environment/Lesson Number/l")[-1] == 1
    assert (result.folder / "best" / "Reach.onnx").exists()


def test_teams_have_the_ids_that_unity_gave_them():
    with closing(environment(unity("seventh", "--areas", 1))) as env:
        env.set_parameters({})
        assert env.reset().steps["Reach"].team.tolist() == [7]


def test_a_behaviour_can_appear_late_and_its_name_stays_in_the_folder(said):
    result = train(unity("late") + "max_steps=600 summary_freq=100 behaviors.Rech.beta=0")
    assert len(list(result.folder.glob("*.onnx"))) == 2 and not list(
        result.folder.parent.glob("*.onnx")
    )
    steps = [step for step, _ in curves(result.folder)["Environment/Episode Length"]]
    assert steps[-1] >= 500 and "Reach/Environment/Episode Length" not in curves(result.folder)
    assert "no behaviour 'Rech' has appeared. Did you mean 'Reach'" in said.text


def test_separate_evaluation_launches_a_build_of_its_own():
    result = train(unity() + "max_steps=300 env.separate_evaluation=true")
    assert values(result, "Evaluation/Episode Length")[0] > 5


@pytest.mark.parametrize(
    ("fault", "message", "learnt"),
    [
        ("exit", "(?s)worker 0 exited with code 3.*Cannot open the display", False),
        ("absent", "worker 0 did not connect within 5 s", False),
        ("version", "worker 0 speaks protocol version '2.0.0'", False),
        ("hang", "(?s)worker 0 gave no answer within 5 s.*used up its restarts", True),
        ("malformed", "worker 0 sent a malformed message", True),
        pytest.param("large", "worker 0 sent a message of 5.0 MB", True, marks=sends_megabytes),
        (
            "shape",
            "worker 0, behaviour 'Reach': sensor 'vector' has shape \\[8\\], but \\[1\\] came",
            True,
        ),
        ("nan", "worker 0, behaviour 'Reach': sensor 'vector' sent a NaN", True),
    ],
)
@pytest.mark.slow
def test_a_fault_gives_one_message_and_keeps_what_was_learnt(fault, message, learnt, monkeypatch):
    monkeypatch.setenv("ODD", fault)
    patience = 5 if fault in ("absent", "hang") else 60
    with pytest.raises(PipelineError, match=message):
        train(
            unity()
            + f"env.max_message_mb=4 env.restarts={{timeout_wait:{patience},max_lifetime_restarts:0}}"
        )
    (folder,) = Path("outputs").iterdir()
    assert read_json(folder / "summary.json")["status"] == "FAILED"
    assert (folder / "Reach.onnx").exists() == bool(checkpoints.listed(folder)) == learnt


@sends_megabytes
@pytest.mark.slow
def test_a_message_beyond_grpcs_usual_limit_is_accepted(monkeypatch):
    usual = train(unity() + "max_steps=350")
    monkeypatch.setenv("ODD", "large")
    large = train(unity() + "max_steps=350")
    greedy = {"Evaluation/Greedy Return": None}  # It is played only if there is time.
    assert large.steps >= 350 and untimed(large.folder) | greedy == untimed(usual.folder) | greedy


@pytest.mark.slow
def test_a_crashed_build_restarts_on_the_present_lesson(said):
    lessons = (
        "curriculum.lessons.goal=[{name:a,parameters:{goal_radius:0.5},completion_criteria:"
        "{measure:progress,threshold:0.1,min_lesson_length:0}},{name:b,parameters:{goal_radius:0.25}}]"
    )
    log = Path("player.jsonl").absolute()
    assert (
        train(
            unity("reach", "--crash-after", 1000, "--log", log) + f"max_steps=1500 {lessons}"
        ).steps
        >= 1500
    )
    assert "worker 0 exited with code" in said.text
    assert json.loads(log.read_text().splitlines()[-1])["goal_radius"] == 0.25


class Echo:
    channel_id, heard = uuid.UUID(int=77), []

    def __init__(self, worker):
        self.worker = worker

    def outgoing(self):
        return [f"hello {self.worker}".encode()]

    def receive(self, payload):
        self.heard.append(payload)


def test_a_users_own_side_channel(monkeypatch):
    monkeypatch.setenv("ODD", "echo")
    train(unity() + "max_steps=200 env.num_envs=2 env.side_channels=[test_unity.Echo]")
    assert set(Echo.heard) == {b"hello 0", b"hello 1"}


@pytest.mark.slow
def test_builds_run_at_once_and_none_waits_for_another():
    """How much faster that is, is in benchmarks/."""
    with closing(environment(unity("slow", "--areas", 1) + "env.num_envs=3")) as env:
        tick = env.reset()
        assert len(tick.steps["Reach"]) == 3
        listening = [c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"]
        assert listening or WINE  # It lists none.
        assert set(listening) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
        frozen = builds()[0]
        frozen = (frozen.children() or [frozen])[0]  # On Windows it is behind a launcher.
        frozen.suspend()
        workers = set()
        for _ in range(30):
            tick = env.step(
                {"Reach": Actions.zeros(len(tick.steps["Reach"].deciding), env.specs["Reach"])}
            )
            workers |= set(tick.steps["Reach"].slot % 3)
        frozen.resume()
        assert len(workers) == 2


@pytest.mark.slow
def test_four_runs_at_once_need_no_port_settings():
    runs = [trainer(unity() + "max_steps=100") for _ in range(4)]
    try:
        for made in runs:
            made.tick()
        # With one seed they play the same game, unless one hears another's build.
        first, *others = (learner_of(advance(made)).table["obs_0"] for made in runs)
        assert len(first) >= 100 and all(np.array_equal(first, other) for other in others)
    finally:
        for made in runs:
            made.env.close()


def test_an_old_package_is_told_what_it_can_do(monkeypatch, said):
    monkeypatch.setenv("ODD", "package 1.0.8")
    with pytest.raises(PipelineError, match="package 1.0.8, which refuses.*2.0 or later"):
        train(unity())
    monkeypatch.setenv("ODD", "package 1.9.1-preview")
    train(unity() + "max_steps=50")
    assert "can train, but it takes 2.0 or later to load the model" in said.text


def test_a_port_that_is_taken_is_named():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(PipelineError, match="Cannot listen"),
    ):
        train(unity() + f"env.base_port={taken.getsockname()[1]}")


def in_the_editor(*arguments, module="pipeline"):
    """A trainer that waits for Play, and a function that presses it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flag = "env.base_port" if module == "pipeline" else "--base-port"
    process = start(*arguments, f"{flag}={port}", module=module)

    def play(odd, *more):
        assert any("Press Play" in line for line in process.stdout)
        editor = [sys.executable, "-B", ODD_PLAYER, "--mlagents-port", str(port), *more]
        subprocess.run(editor, env=os.environ | {"ODD": odd}, capture_output=True, timeout=100)

    return process, play


@pytest.mark.slow
def test_stop_and_play_three_times_over_is_one_run():
    Path("a.yaml").write_text("behaviors: {Reach: {max_steps: 1500, summary_freq: 100}}")
    process, play = in_the_editor("a.yaml", "--offline", module="pipeline.learn")
    try:
        for odd in ("stop", "stop", "stop", ""):
            play(odd)
        output = process.communicate(timeout=100)[0]
    finally:
        process.kill()
    summary = read_json(Path("results/ppo/summary.json"))
    assert (process.returncode, summary["status"]) == (0, "FINISHED"), output
    lengths = values(Path("results/ppo"), "Environment/Episode Length")
    assert 1500 <= summary["steps"] < 1520 and max(lengths) <= 60


@pytest.mark.parametrize(
    ("odd", "arguments", "message"),
    [
        ("stop", [], "Play was not pressed again"),
        ("", ["--crash-after", "500"], "closed its connection"),
    ],
)
@pytest.mark.slow
def test_an_editor_that_stays_stopped_or_crashes_leaves_a_model(odd, arguments, message):
    process, play = in_the_editor(
        "algo=ppo", "env=unity", "env.restarts.timeout_wait=6", *QUIET.split()
    )
    try:
        play(odd, *arguments)
        assert message in process.communicate(timeout=100)[0]
    finally:
        process.kill()
    assert list(Path("outputs").glob("*/Reach.onnx"))


@pytest.mark.slow
def test_one_press_of_play_is_enough_for_auto_training_and_evaluation():
    line = f"{QUIET} algo=auto env=unity env.separate_evaluation=true max_steps=1200 evaluation.interval=500"
    process, play = in_the_editor(*line.split(), "algo.network.hidden_units=8")
    try:
        play("")
        output = process.communicate(timeout=100)[0]
    finally:
        process.kill()
    assert process.returncode == 0 and "Press Play" not in output, output
    assert "over 16 episodes\n" in output  # And not "the latest from training".
    assert len(values(next(Path("outputs").iterdir()), "Evaluation/Return")) >= 2
