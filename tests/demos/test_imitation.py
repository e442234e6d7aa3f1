"""Demonstrations, cloning and reward signals."""

import os
import shutil
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import pipeline
import toys
from helpers import SMALL, advance, learner_of, recent_score, stage, toy, train, trainer, values
from pipeline.data.specs import ActionSpec, BehaviorSpec, Sensor
from pipeline.data.step import Actions, Step
from pipeline.demos.parsing import parse
from pipeline.demos.reading import behavior_of, load_demonstrations
from pipeline.demos.writing import DemoWriter
from pipeline.errors import PipelineError
from pipeline.system.files import read_json

SPEC = BehaviorSpec(
    (
        Sensor("eye", (4, 3, 2), "image", "uint8"),
        Sensor("grid", (2, 2, 3), "image"),
        Sensor("v", (2,)),
    ),
    ActionSpec(1, (3,), (0.0,), (9.0,)),
)
SAC = "algo=sac algo.buffer_init_steps=128 algo.steps_per_update=8 algo.init_entcoef=0.2 "
LEARNERS = {name: f"algo={name} {SMALL}" for name in ("ppo", "mappo", "coma")} | {
    "sac": SAC + SMALL
}


def written(path, lengths, seed=0):
    """A file of random lives, and the steps and actions that went in."""
    rng, history = np.random.default_rng(seed), []
    path.unlink(missing_ok=True)
    with DemoWriter(path, "Some?one", SPEC) as writer:
        for length in lengths:
            for age in range(length + 1):
                obs = [(255 * rng.random((1, *s.shape))).astype(s.dtype) for s in SPEC.sensors]
                mask = np.array([[True, True, rng.random() < 0.5]])
                step = Step.of(
                    [0], obs, rng.random(), rng.integers(1, 3) * (age == length), mask=mask
                )
                actions = Actions(rng.random((1, 1), np.float32), rng.integers(2, size=(1, 1)))
                writer.add(step, np.array([age]), actions, np.ones(1, bool))
                history.append((step, actions))
    return history


def demos_of(task, script, episodes=300):
    pipeline.record(script, "demos", *toy(task).split(), episodes=episodes)
    return "demos"


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.integers(0, 99))
def test_what_is_written_is_read_back(lengths, seed):
    history = written(Path("a.demo"), lengths, seed)
    assert behavior_of("a.demo") == ("Some?one", SPEC)
    table = load_demonstrations("a.demo", SPEC)
    assert len(table.transitions()) == sum(lengths)
    for row in table.transitions():
        (step, actions), (after, _) = history[row], history[table["next"][row]]
        for stored, given_ in zip(table.obs, step.obs, strict=True):
            assert_array_equal(stored[[row]], given_)
        assert (table["continuous"][row], table["discrete"][row]) == (
            actions.continuous,
            actions.discrete,
        )
        assert_array_equal(table["mask"][[row]], step.mask)
        assert (table["reward"][row + 1], table["status"][row + 1]) == (after.reward, after.status)


@given(st.floats(0, 1))
@example(0.999)
def test_a_file_cut_anywhere_gives_its_whole_records_or_an_error(share):
    written(Path("a.demo"), [3, 4])
    whole, data = parse(Path("a.demo")), Path("a.demo").read_bytes()
    Path("a.demo").write_bytes(data[: int(share * len(data))])
    try:
        part = parse(Path("a.demo"))
    except PipelineError as error:
        assert str(error).startswith("a.demo: ") and share < 0.4
    else:
        assert_array_equal(part.obs[0], whole.obs[0][: len(part.reward)])
        assert_array_equal(
            part.actions.continuous[:-1], whole.actions.continuous[: len(part.reward) - 1]
        )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_a_corrupt_file_is_read_or_refused_in_bounded_memory(seed):
    written(Path("a.demo"), [2, 2])
    data, rng, refused = Path("a.demo").read_bytes(), np.random.default_rng(seed), 0
    tracemalloc.start()
    for _ in range(150):
        place = rng.integers(len(data))
        junk = (b"\xff\xff\xff\xff\x07", rng.bytes(1), rng.bytes(8))[rng.integers(3)]
        Path("a.demo").write_bytes(data[:place] + junk + data[place + len(junk) :])
        try:
            load_demonstrations("a.demo", behavior_of("a.demo")[1])
        except PipelineError as error:
            refused += "a.demo" in str(error)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert refused > 30 and peak < 20e6


@given(st.binary(max_size=200))
def test_any_other_file_is_refused(data):
    Path("a.demo").write_bytes(data)
    with pytest.raises(PipelineError, match="^a.demo: "):
        parse(Path("a.demo"))


@pytest.mark.skipif(sys.platform != "linux", reason="limits memory with setrlimit")
def test_a_file_that_cannot_fit_in_memory_is_refused_before_it_is_read():
    import resource

    written(path := Path("a.demo"), [3])
    os.truncate(path, 8 * 2**30)  # Sparse, so it takes no room.
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30, before[1]))
    try:
        with pytest.raises(PipelineError, match="a.demo: it needs 8.0 GiB, and ulimit -v"):
            parse(path)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def test_a_buffer_that_cannot_hold_one_tick_is_named():
    with pytest.raises(PipelineError, match="buffer_size"):
        train(f"{toy('Echo')} algo=bc algo.teacher=toys:echo algo.buffer_size=8 max_steps=200")


def test_messages_name_the_file_the_field_and_both_values(said):
    written(Path("a.demo"), [3])
    with pytest.raises(
        PipelineError, match="a.demo does not fit.*Observations: expected 1, found 3"
    ):
        trainer(toy("Echo") + "algo.behavioral_cloning.demo_path=a.demo")
    with pytest.raises(
        PipelineError, match="Toy.demo .*'vector'.*expected shape \\[2\\], found \\[1\\]"
    ):
        trainer(toy("Echo") + f"algo.reward_signals.gail.demo_path={demos_of('Aim', toys.aim, 4)}")
    Path("a.demo").write_bytes(Path("a.demo").read_bytes()[:-9])
    parse(Path("a.demo"))
    assert "a.demo was cut short: number_steps is 4, and 3 whole records" in said.text


@pytest.mark.parametrize(
    ("name", "records", "ends", "reward", "first"),
    [
        ("ExpertBasic", 73, 10, 9.28, [1.0]),
        ("3DBall-test", 2144, 21, 213.4, [5.4158]),
        ("ExpertGrid-masks", 326, 96, 93.71, [0.0]),
        ("testdcvis", 38, 0, 0.0, [8292.9216 * 255, 0.0]),
        ("testhybridvis", 25, 0, 4.0, [8261.7571 * 255, 0.0]),
        ("ExpertPyramid", 1751, 9, 16.264, [12.7233, 13.3164, 14.0, 7.9927]),
        ("Balance", 202, 3, 0.0, [-10.5662]),
    ],
)
def test_real_recordings(name, records, ends, reward, first, shared_data, said):
    demo = parse(shared_data / "demos" / f"{name}.demo")
    assert (len(demo.status), np.count_nonzero(demo.status)) == (records, ends)
    assert demo.reward.sum() == pytest.approx(reward, abs=1e-2) and not said.text
    assert [obs[0].sum() for obs in demo.obs] == pytest.approx(first, rel=1e-4)


def test_each_observation_is_paired_with_the_action_taken_there(shared_data):
    def table_of(name):
        path = shared_data / "demos" / f"{name}.demo"
        table = load_demonstrations(path, behavior_of(path)[1])
        return table, table.transitions()

    table, rows = table_of("3DBall-test")  # Recorded: the action is in the next record.
    change = table.obs[0][rows + 1] - table.obs[0][rows]
    assert abs(np.corrcoef(table["continuous"][rows].T, change[:, :2].T)[:2, 2:]).max() > 0.95
    table, rows = table_of("ExpertGrid-masks")  # Converted: it is in the same one.
    assert not table["mask"].all() and table["mask"][rows, table["discrete"][rows, 0]].all()


def test_record_then_inspect(said):
    folder = train(f"{SMALL} env.num_envs=4 max_steps=50").folder
    for _ in range(2):
        stage(f"stage=record run={folder} episodes=5")
    shutil.copy(Path(demos_of("Aim", toys.aim, 4), "Toy.demo"), folder / "demos" / "A.demo")
    stage(f"stage=inspect demos={folder / 'demos'}")
    for line in (
        "Files: 2",
        "senses (vector [16])",
        "Episodes: 30 whole",
        "Returns: mean",
        "branch 0: 0: ",
    ):
        assert line in said.text
    assert "A.demo does not match the others" in said.text


def test_offline_cloning_with_and_without_an_environment():
    line = f"algo=bc demos={demos_of('Echo', toys.echo)} max_steps=4000 algo.learning_rate=0.01 "
    alone = train(line)
    summary = read_json(alone.folder / "summary.json")
    assert summary["Cloning/Held-out Accuracy"] == 1 > summary["Cloning/Majority Accuracy"]
    assert alone.eval_return is None and (alone.folder / "Toy.onnx").exists()
    playing = train(line + toy("Echo") + "evaluation.interval=1000")
    assert values(playing, "Evaluation/Return")[-1] > 0.9
    assert values(playing, "Evaluation/Episode Length")[:3] == [1, 1, 1]


@pytest.mark.parametrize("algo", ["ppo", "sac"])
@pytest.mark.slow
def test_a_clone_is_a_start_for_any_learner(algo):
    clone = train(
        f"algo=bc demos={demos_of('Aim', toys.aim)} max_steps=1e4 algo.network.hidden_units=16 algo.learning_rate=0.01"
    )
    line = f"{toy('Aim')} {LEARNERS[algo]} max_steps=16 evaluation.deterministic=true"
    assert (
        train(f"{line} init_from={clone.folder}").eval_return > 0.9 > 0.75 > train(line).eval_return
    )


@pytest.mark.parametrize("kind", ["function", "run", "onnx"])
def test_a_teacher_labels_the_students_states_and_is_scored_apart(kind):
    teacher = "toys:echo"
    if kind != "function":
        folder = train(
            f"{toy('Echo')} {LEARNERS['ppo']} algo.learning_rate=0.01 max_steps=1500"
        ).folder
        teacher = folder if kind == "run" else folder / "Toy.onnx"
    result = train(f"{toy('Echo')} algo=bc algo.teacher={teacher} max_steps=3000 summary_freq=1000")
    student = values(result, "Environment/Cumulative Reward")
    assert set(values(result, "Teacher/Cumulative Reward")) == {1}
    assert student[0] < 0.7 and student[-1] > 0.9


@pytest.mark.parametrize("algo", LEARNERS)
@pytest.mark.slow
def test_cloning_on_the_side_teaches_actions_in_the_environments_units(algo):
    line = f"{toy('Aim')} {LEARNERS[algo]} algo.learning_rate=0.005 max_steps=2500 "
    line += "algo.reward_signals.extrinsic.strength=0 " + "algo.init_entcoef=1e-4" * (algo == "sac")
    result = train(
        f"{line} algo.behavioral_cloning.demo_path={demos_of('Aim', toys.aim)} evaluation.deterministic=true"
    )
    assert result.eval_return > 0.9


@pytest.mark.slow
def test_cloning_on_the_side_decays_away():
    cloning = f"algo.behavioral_cloning={{demo_path:{demos_of('Aim', toys.aim)},steps:600}}"
    result = train(f"{toy('Aim')} {LEARNERS['ppo']} {cloning} max_steps=1280 summary_freq=256")
    assert len(values(result, "Losses/Pretraining Loss")) == 2


@pytest.mark.parametrize("options", ["", ",use_vail:true"])
@pytest.mark.parametrize("algo", ["ppo", "sac"])
@pytest.mark.slow
def test_gail_alone_recovers_the_expert(algo, options):
    gail = f"{{demo_path:{demos_of('Echo', toys.echo)},use_actions:true,learning_rate:0.005,network:{{hidden_units:16}}{options}}}"
    line = f"{toy('Echo')} {LEARNERS[algo]} algo.learning_rate=0.01 max_steps=4000 "
    assert recent_score(line + f"algo.reward_signals={{extrinsic:null,gail:{gail}}}") > 0.9


@pytest.mark.parametrize("algo", LEARNERS)
@pytest.mark.slow
def test_every_add_on_changes_the_update_and_logs_its_loss(algo):
    demos = demos_of("Sacrifice", lambda obs, mask: np.ones(len(obs[0])), 20)

    def outcome(more):
        made = advance(trainer(f"{toy('Sacrifice')} {LEARNERS[algo]} {more}"), 600)
        flat = torch.cat(
            [parameter.flatten() for parameter in learner_of(made).policy.parameters()]
        )
        return flat, made.behaviors["Toy"].metrics.report()

    for block, own, loss in [
        ("reward_signals.gail", f"demo_path:{demos},", "Losses/GAIL Loss"),
        ("reward_signals.curiosity", "", "Losses/Curiosity Forward Loss"),
        ("reward_signals.rnd", "", "Losses/RND Loss"),
        ("behavioral_cloning", f"demo_path:{demos},", "Losses/Pretraining Loss"),
    ]:
        (muted, _), (active, metrics) = (
            outcome(f"algo.{block}={{{own}strength:{s}}}") for s in (0, 1)
        )
        assert not muted.equal(active) and metrics[loss] > 0
        if block.startswith("reward"):
            name = block.split(".")[1].capitalize()
            assert metrics[f"Policy/{name} Reward"] > 0
            assert any(key.startswith(f"Policy/{name} Value") for key in metrics)


def test_a_life_that_was_lost_with_its_worker_is_not_joined_to_the_next():
    obs = [np.zeros((1, *sensor.shape), sensor.dtype) for sensor in SPEC.sensors]
    with DemoWriter(Path("lost.demo"), "Someone", SPEC) as writer:
        for age, status in [(0, 0), (1, 0), (0, 0), (1, 1)]:
            step = Step.of([0], obs, status=status)
            writer.add(step, np.array([age]), Actions.zeros(1, SPEC), np.ones(1, bool))
    assert parse(Path("lost.demo")).status.tolist() == [0, 1]
