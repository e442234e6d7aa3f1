"""`rollout=ray` on a real head and real nodes. `make test-ray` gives them a network of their own."""

import subprocess
from pathlib import Path

import psutil
import pytest

import ray_nodes
from helpers import QUIET, SMALL, build, command, start, toy, values, wait_until
from pipeline.runs.journal import curves
from pipeline.system import processes
from pipeline.system.files import read_json

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not ray_nodes.isolated(), reason="only `make test-ray` runs Ray"),
]
RAY = f"{QUIET} {SMALL} rollout=ray algo=ppo evaluation.interval=0 "
LESSONS = "curriculum.lessons.l=[{name:a,parameters:{level:1},completion_criteria:{min_lesson_length:50}},{name:b,parameters:{level:2}}] "


@pytest.fixture(scope="module")
def node():
    with ray_nodes.cluster(head_cpus=1) as add:
        yield add


def test_a_run_outlives_a_node_scores_no_broken_episode_and_takes_up_a_new_node(node):
    second = node(cpus=1)
    line = f"{RAY} {toy('Graded')} {LESSONS} ray.collectors=2 max_steps=1e9 summary_freq=1000"
    with Path("log").open("w") as log:
        process = start(*line.split(), stdout=log)

    def said(text, times=1):
        assert process.poll() is None, Path("log").read_text()
        return Path("log").read_text().count(text) >= times

    def goes_on():
        before = len(curves(folder).get("Played", ()))
        wait_until(lambda: said("") and len(curves(folder).get("Played", ())) > before + 20)

    try:
        wait_until(lambda: said("plays on", 2))
        (folder,) = Path("outputs").glob("*_ppo*")
        goes_on()
        family = psutil.Process(second.pid).children(recursive=True)
        assert any("ray::RayCollector" in " ".join(each.cmdline()) for each in family)
        processes.stop(second, patience=0)
        goes_on()
        node(cpus=1)
        wait_until(lambda: said("was lost") and said("plays on", 3), 240)
        goes_on()
    finally:
        process.terminate()
        process.wait()
    assert "sys.exit" not in Path("log").read_text()  # SIGTERM stopped it between two ticks.
    steps = read_json(folder / "summary.json")["steps"]
    code, output = command(f"resume={folder}", f"max_steps={steps + 3000}")
    assert code == 0 and "Resuming from" in output, output
    assert set(values(folder, "Environment/Episode Length")) == {3}
    assert set(values(folder, "Environment/Cumulative Reward Min")) == {1}
    assert values(folder, "Played")[-1] == 2 and max(values(folder, "Policy/Lag")) < 4


@pytest.mark.parametrize(
    ("line", "key", "least"),
    [
        (
            toy("Duel") + "algo.self_play={save_steps:500,swap_steps:250} max_steps=8000",
            "Evaluation/Wins",
            0.55,
        ),
        (
            "env=unity env.path=Game env.args=[--scene,recall] algo.network.memory={memory_size:16,sequence_length:8} max_steps=25000 algo.learning_rate=0.005",
            "Evaluation/Return",
            0.8,
        ),
    ],
    ids=["self-play", "unity"],
)
@pytest.mark.slow
def test_it_learns(node, line, key, least):
    build()
    more = "ray={collectors:2,cpus:0.5} algo.learning_rate=0.01 evaluation.final_episodes=200"
    more += " algo.num_epoch=4"  # At so high a rate, more would overshoot.
    code, output = command(*f"{RAY} {more} {line}".split())
    assert code == 0, output
    assert values(next(Path("outputs").glob("*_ppo*")), key)[-1] > least
    assert not [
        p
        for p in psutil.process_iter(["cmdline"])
        if "odd_player.py" in str(p.info) and Path.cwd().name in str(p.info)
    ]


def test_with_no_cluster_it_starts_one_and_a_collectors_error_ends_the_run(node, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS")
    line = f"{RAY} {toy('Faulty')} env.kwargs={{tick:9,fault:observation}} ray.collectors=1"
    code, output = command(*line.split(), stdin=subprocess.DEVNULL)
    assert code == 1 and "Collector 0: Behaviour 'Toy': sensor 'vector' sent a NaN" in output
