"""Our codec against the stand-in player's, and against bytes captured from ML-Agents."""

import io
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image

from helpers import ROOT, settings
from pipeline.data.specs import ActionSpec, BehaviorSpec, Sensor
from pipeline.data.step import TERMINATED, TRUNCATED, Actions, Step
from pipeline.demos.parsing import SPEC_MARK
from pipeline.demos.reading import behavior_of, load_demonstrations
from pipeline.demos.writing import DemoWriter
from pipeline.envs.parameters import Constant, Gaussian, MultiRange, Uniform
from pipeline.envs.unity import messages, side_channels
from pipeline.envs.unity.actions import ActionEncoder, action_spec
from pipeline.envs.unity.agents import AgentList, AgentRegistry
from pipeline.envs.unity.builds import find_build
from pipeline.errors import PipelineError
from pipeline.nets.export import to_onnx
from pipeline.nets.policy import Policy
from unity_player import wire

BRAIN = messages.BrainParameters(
    brain_name="A", action_spec={"num_discrete_actions": 1, "discrete_branch_sizes": [2]}
)


def listed(*agents):
    return (
        wire.Message().output.report.agents.add(value={"value": agents}).value.SerializeToString()
    )


def floats(values, shape=None, **more):
    return {"shape": shape or np.shape(values), "floats": {"data": np.ravel(values)}, **more}


def png(*pictures):
    data = io.BytesIO()
    for picture in pictures:
        Image.fromarray(picture).save(data, "PNG")
    return data.getvalue()


def decoded(observation, package="3.0.0", order="auto"):
    data = listed({"observations": [observation]})
    return (
        AgentList(BRAIN, data, ("1.5.0", package), order).step(data, 0, AgentRegistry()).obs[0][0]
    )


def test_the_descriptor_is_compiled_from_the_proto_file():
    folder = ROOT / "pipeline" / "envs" / "unity"
    compiler = [
        sys.executable,
        "-m",
        "grpc_tools.protoc",
        f"-I{folder}",
        "--descriptor_set_out=out",
    ]
    subprocess.run([*compiler, "messages.proto"], check=True)
    assert Path("out").read_bytes() == (folder / "messages.desc").read_bytes()


def test_side_channel_frames_match_ml_agents():
    parameters = "1e894c530f81ea11a9d0822485860400"
    assert side_channels.parameter_frames({"mass": Constant(value=2)}, 0, 0).hex() == (
        parameters + "10000000040000006d6173730000000000000040"
    )
    uniform = {"g": Uniform(min_value=1, max_value=2, seed=8)}
    assert side_channels.parameter_frames(uniform, 0, 0).hex() == (
        parameters + "1900000001000000670100000008000000000000000000803f00000040"
    )
    engine = side_channels.engine_frames(settings("env=unity").env.engine).hex()
    assert "2c3451e97e4fea11b238784f4387d1f708000000020000000000a041" in engine


def test_the_player_draws_from_our_samplers_and_workers_differ():
    samplers = {"a": Gaussian(mean=5, st_dev=0.1), "b": MultiRange(intervals=[(0, 1), (8, 9)])}
    first, second = (
        dict(wire.read_parameters(side_channels.parameter_frames(samplers, seed, 0)))
        for seed in (0, 1)
    )
    assert 4 < first["a"]() < 6 and first["a"]() != second["a"]()
    assert {int(first["b"]()) for _ in range(50)} == {0, 8}


@given(
    st.integers(0, 40),
    st.lists(st.sampled_from([1, 2, 128, 129, 20_000]), max_size=3),
    st.booleans(),
)
def test_actions_decode_as_they_were_given(continuous, branches, deprecated):
    rng, spec = np.random.default_rng(0), ActionSpec(continuous, tuple(branches))
    discrete = np.array([[0] * len(branches), np.subtract(branches, 1)], np.int64)
    actions = Actions(rng.random((2, continuous), np.float32), discrete)
    records = messages.AgentActionList.FromString(
        ActionEncoder(spec, deprecated).encode(actions)
    ).value
    assert len(records) == 2
    for record, reals, choices in zip(
        records, actions.continuous.tolist(), discrete.tolist(), strict=True
    ):
        if deprecated:
            assert record.vector_actions_deprecated == reals + choices
        else:
            assert (record.continuous_actions, record.discrete_actions) == (reals, choices)


def test_older_action_specs():
    old = messages.BrainParameters(vector_action_size_deprecated=[3, 2])
    assert action_spec(old) == ActionSpec(0, (3, 2))
    old.vector_action_space_type_deprecated = 1
    assert action_spec(old) == ActionSpec(3)


def test_images_in_every_layout_give_the_same_picture():
    hwc = np.random.default_rng(0).integers(256, size=(4, 5, 3), dtype=np.uint8)
    chw, first, last = hwc.transpose(2, 0, 1), {"dimensions": [1, 2, 2]}, {"dimensions": [2, 2, 1]}
    for observation, *context in [
        ({"shape": chw.shape, "png": png(hwc), **first},),
        ({"shape": hwc.shape, "png": png(hwc), **last}, "2.0.1"),
        ({"shape": hwc.shape, "png": png(hwc)}, "1.0.8"),
        ({"shape": chw.shape, "png": png(hwc)},),
        (floats(hwc, **last), "2.0.1"),
        (floats(hwc), "1.0.8"),
        (floats(hwc, chw.shape, **first), "3.0.0"),
        (floats(hwc, chw.shape, **first), "4.0.0"),
        (floats(chw, **first), "4.0.1"),
        (floats(chw, **first), "3.0.0", "chw"),
        (floats(hwc, chw.shape, **first), "4.1.0", "hwc"),
    ]:
        assert_array_equal(decoded(observation, *context), chw)


def test_stacked_pngs_and_channel_mappings():
    a, b = (np.tile(np.uint8(colour), (2, 2, 1)) for colour in ((10, 20, 60), (1, 2, 3)))

    def channels(count, data, mapping=()):
        observation = {
            "shape": [count, 2, 2],
            "png": data,
            "channels": mapping,
            "dimensions": [1, 2, 2],
        }
        return decoded(observation)[:, 0, 0].tolist()

    assert channels(1, png(a)) == [30]
    assert channels(4, png(a, b)) == channels(4, png(a, b), [0, 1, 2, 3, -1, -1]) == [10, 20, 60, 1]
    assert channels(2, png(a, b), [0, 0, 0, 1, 1, 1]) == [30, 2]
    for data in (png(a), png(a)[:40] + png(b)[50:], b"junk"):
        with pytest.raises(PipelineError, match="sensor 'obs_0'"):
            channels(4, data)


def test_an_rgba_png_and_grids():
    def pixel(shape, picture, **more):
        return decoded(
            {"shape": shape, "png": png(np.uint8(picture)), "dimensions": [1, 2, 2], **more}
        )[:, 0, 0].tolist()

    assert pixel([4, 1, 1], [[[1, 2, 3, 4]]]) == [1, 2, 3, 4]
    assert pixel([3, 1, 1], [[[1, 2, 3, 4]]]) == [1, 2, 3]
    assert pixel([1, 1, 1], [[[255, 0, 0]]], name="GridSensor-OneHot") == [255]
    for shape in ([3, 2, 1], [8, 1, 2]):  # Not square, and stacked with four tags.
        with pytest.raises(PipelineError, match="set its Compression Type to None"):
            pixel(shape, [[[0, 0, 0]] * 2])


def test_a_branch_with_every_choice_masked_allows_them_all_with_one_warning(said):
    data = listed(
        *({"id": i, "observations": [floats([0.0])], "forbidden": [True, bool(i)]} for i in (0, 1))
    )
    agents = AgentList(BRAIN, data, ("1.5.0", "3.0.0"), "auto")
    for _ in range(2):
        assert agents.step(data, 0, AgentRegistry()).mask.tolist() == [[False, True], [True, True]]
    assert said.text.count("every choice of branch 0 masked") == 1


@pytest.mark.parametrize("package", ["2.0.1", "3.0.0"])
def test_a_model_reads_entities_as_the_packages_engine_holds_them(package):
    entities = np.random.default_rng(0).normal(size=(1, 4, 3)).astype(np.float32)
    data = listed({"observations": [floats(entities[0], dimensions=[4, 1])]})
    sensors = AgentList(BRAIN, data, ("1.5.0", package), "auto").spec.sensors
    policy = Policy(BehaviorSpec(sensors, ActionSpec(2)), settings().algo.network, "tanh")
    model = to_onnx(policy)
    # Barracuda holds [entities, features] as [features, entities], and Unity fills that in order.
    held = entities.reshape(1, 3, 4).swapaxes(1, 2) if package == "2.0.1" else entities
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (action,) = session.run(["deterministic_continuous_actions"], {"obs_0": held})
    wanted = policy.step([torch.from_numpy(entities)], None)[0][:, :2].tanh().detach()
    np.testing.assert_allclose(action, wanted, atol=1e-5)
    orders = [
        list(node.attribute[0].ints) for node in model.graph.node if node.op_type == "Transpose"
    ]
    assert orders and [0, 2, 3, 1] not in orders


def test_a_demonstrations_images_are_read_as_the_games_are():
    chw = np.arange(24, dtype=np.float32).reshape(2, 3, 4) / 24
    spec = BehaviorSpec((Sensor("obs_0", (2, 3, 4), "image"),), ActionSpec(1))
    with DemoWriter(Path("a.demo"), "A", spec) as writer:
        for age in range(3):
            step = Step.of([0], [chw[None]], status=TERMINATED * (age == 2))
            writer.add(
                step,
                np.array([age]),
                None if age == 2 else Actions.zeros(1, spec),
                np.array([True]),
            )
    # Without our own description in it, it is as Unity would have recorded it.
    mark = SPEC_MARK.encode()
    Path("a.demo").write_bytes(Path("a.demo").read_bytes().replace(mark, b"x" * len(mark)))
    for last, wanted in ((False, chw), (True, chw.reshape(3, 4, 2).transpose(2, 0, 1))):
        game = replace(spec, sensors=(replace(spec.sensors[0], channels_last=last),))
        assert_array_equal(load_demonstrations("a.demo", game).obs[0][0], wanted)
    assert behavior_of("a.demo", "chw")[1].sensors[0].channels_last is False


def test_reused_ids_groups_and_masks():
    def agent(number, **more):
        return {"id": number, "observations": [floats([float(number)])], **more}

    first, roll = (
        listed(agent(0, group=7), agent(5, group=7, forbidden=[True, False]), agent(9)),
        AgentRegistry(),
    )
    agents = AgentList(BRAIN, first, ("1.5.0", "3.0.0"), "auto")
    step = agents.step(first, 0, roll)
    assert step.group.tolist() == [0, 0, 1]
    assert step.mask.tolist() == [[True, True], [False, True], [True, True]]

    ends = [
        agent(9, done=True, interrupted=True, reward=2),
        agent(0, done=True, group=7),
        agent(4, done=True),
    ]
    step = agents.step(listed(agent(9), *ends, agent(5, group=7, group_reward=3)), 0, roll)
    assert step.obs[0][:, 0].tolist() == [9, 0, 9, 5]  # Agent 4 never decided, so it is dropped.
    assert step.status.tolist() == [TRUNCATED, TERMINATED, 0, 0]
    assert (step.reward.tolist(), step.group_reward.tolist(), agents.asking) == (
        [2, 0, 0, 0],
        [0, 0, 0, 3],
        2,
    )

    for number in range(10, 100_000, 100):
        agents.step(listed(*(agent(number + i) for i in range(10))), 0, roll)
        agents.step(listed(*(agent(number + i, done=True) for i in range(10))), 0, roll)
    assert len(roll.living) == 2 and agents.step(listed(agent(1)), 0, roll).slot[0] < 3


def test_unpacked_numbers_are_accepted():
    observation = (
        b"\x08\x02" + b"\x22\x0a" + b"".join(b"\x0d" + np.float32(x).tobytes() for x in (1, 2))
    )
    record = messages.field_header(13, len(observation)) + observation + b"\x58\x01\x58\x00"
    data = messages.field_header(1, len(record)) + record
    step = AgentList(BRAIN, data, ("1.5.0", "3.0.0"), "auto").step(data, 0, AgentRegistry())
    assert (step.obs[0].tolist(), step.mask.tolist()) == ([[1, 2]], [[False, True]])


@pytest.mark.parametrize(
    ("platform", "program"),
    [
        ("linux", "My.Game.x86_64"),
        ("linux", "My.Game"),
        ("darwin", "My.Game.app/Contents/MacOS/Other"),
        ("win32", "My.Game.exe"),
        ("win32", "My.Game/Zed.exe"),
    ],
)
def test_builds_are_found_on_every_system(platform, program):
    with pytest.raises(PipelineError, match="no Unity build at 'My.Game'"):
        find_build("My.Game", platform)
    Path(program).parent.mkdir(parents=True, exist_ok=True)
    for file in (Path(program), Path(program).with_name("UnityCrashHandler64.exe")):
        file.touch()
    assert (
        find_build("My.Game", platform)
        == find_build(program.split("/")[0], platform)
        == Path(program).absolute()
    )


def test_an_agent_can_change_groups_at_any_report_and_a_number_means_one_group_in_a_step():
    def record(agent, group, done=False):
        return {"id": agent, "group": group, "done": done, "observations": [floats([0.0])]}

    messages = [
        [record(1, 0), record(2, 0), record(3, 8)],
        [record(1, 5), record(2, 5), record(3, 0, done=True)],
        [record(1, 5), record(2, 0)],
    ]
    roll, groups = AgentRegistry(), []
    agents = AgentList(BRAIN, listed(*messages[0]), ("1.5.0", "3.0.0"), "auto")
    for message in messages:
        step = agents.step(listed(*message), 0, roll)
        roll.free_empty_groups()
        groups.append(step.group[step.slot.argsort()].tolist())
    assert groups == [[0, 1, 2], [3, 3, 2], [3, 0]]
