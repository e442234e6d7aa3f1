"""Exported models against Unity's load checks, and ONNX Runtime against torch."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from helpers import settings
from pipeline.data.specs import ActionSpec, BehaviorSpec, Sensor
from pipeline.data.step import Step
from pipeline.nets.export import export
from pipeline.nets.players import Actor, OnnxPlayer
from pipeline.nets.policy import Policy

#: Found in the models that Unity ships, or that ML-Agents exports.
PROVEN = set(
    """Add ArgMax Cast Clip Concat Constant Conv Div Exp Gemm Identity LeakyRelu Less Log LSTM MatMul
    Mul Multinomial Pow RandomNormalLike ReduceMean ReduceSum Relu Reshape Sigmoid Slice Softmax
    Sqrt Squeeze Sub Tanh Transpose""".split()  # noqa: SIM905
)
VECTOR, EMPTY = Sensor("vector", (5,)), Sensor("unused", (0,))
IMAGE, GRID = Sensor("eye", (3, 40, 36), "image", "uint8"), Sensor("grid", (4, 6, 6), "image")
ENTITIES, GOAL = Sensor("list", (4, 3), "entities"), Sensor("goal", (2,), goal=True)
CATEGORIES = Sensor("cell", (2,), "categories", choices=((-1, 2), (0, 2)))
HYBRID = ActionSpec(2, (3, 2), (0.0, -4.0), (1.0, 8.0))
CASES = {
    "continuous": ((VECTOR, EMPTY, VECTOR), ActionSpec(3), ""),
    "discrete": ((VECTOR,), ActionSpec(0, (4,)), ""),
    "categories": ((CATEGORIES,), ActionSpec(0, (4, 2), first=(5, -1)), ""),
    "memory": ((VECTOR,), HYBRID, "memory.memory_size=8"),
    "entities": ((ENTITIES, Sensor("more", (2, 5), "entities")), HYBRID, ""),
    "everything": ((ENTITIES, IMAGE, GOAL, VECTOR), HYBRID, "memory.memory_size=8"),
    "plain goal": ((GOAL, VECTOR), HYBRID, "goal_conditioning_type=none"),
    **{kind: ((IMAGE,), HYBRID, f"vis_encode_type={kind}") for kind in ("nature_cnn", "resnet")},
    **{
        kind: ((GRID,), HYBRID, f"vis_encode_type={kind}") for kind in ("match3", "fully_connected")
    },
}


def observations(sensors, count, rng):
    def one(sensor):
        shape = (count, *sensor.shape)
        if sensor.dtype == "uint8":
            return rng.integers(256, size=shape, dtype=np.uint8)
        if sensor.kind == "categories":
            return np.float32([rng.integers(*pair, count) for pair in sensor.choices]).T
        present = rng.random((*shape[:-1], 1)) < 0.6 if sensor.kind == "entities" else 1
        return np.float32(rng.normal(1, 2, shape) * present)

    return [one(sensor) for sensor in sensors]


def exported(case, squash="clip"):
    sensors, actions, option = CASES[case]
    torch.manual_seed(0)
    network = settings(option and f"algo.network.{option}").algo.network
    policy = Policy(BehaviorSpec(sensors, actions), network, squash)
    policy.inputs.update(observations(sensors, 50, np.random.default_rng(0)), np.arange(50))
    with torch.no_grad():
        for head in filter(None, (policy.mean, policy.logits)):
            head.weight *= 10
    export(policy, path := Path("model.onnx"))
    return policy, path


def check_as_unity_does(path, spec, memory):
    model, actions = onnx.load(path), spec.actions
    graph = model.graph
    assert [(o.domain, o.version) for o in model.opset_import] == [
        ("", 9)
    ] and model.ir_version == 4
    assert {node.op_type for node in graph.node} - PROVEN <= {"MaxPool"}  # Only resnet has that.

    def shape(value):
        return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]

    inputs = {f"obs_{i}": ["batch", *sensor.shape] for i, sensor in enumerate(spec.sensors)}
    inputs |= {"action_masks": ["batch", actions.choices]} if actions.branches else {}
    inputs |= {"recurrent_in": ["batch", 1, memory]} if memory else {}
    assert {value.name: shape(value) for value in graph.input} == inputs
    assert all(value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT for value in graph.input)

    constants, variable = {"version_number": [3], "memory_size": [memory]}, {}
    for kind, width, constant, dtype in (
        ("continuous", actions.continuous, [actions.continuous], np.float32),
        ("discrete", len(actions.branches), [list(actions.branches)], np.int64),
    ):
        if width:
            constants[f"{kind}_action_output_shape"] = constant
            variable |= {f"{p}{kind}_actions": ((1, width), dtype) for p in ("", "deterministic_")}
    variable |= {"recurrent_out": ((1, 1, memory), np.float32)} if memory else {}

    # Package 3.0 runs the model once on zeros. Earlier ones look the constants up.
    session = onnxruntime.InferenceSession(path)
    zeros = {name: np.zeros([1, *dims[1:]], np.float32) for name, dims in inputs.items()}
    result = dict(zip([o.name for o in graph.output], session.run(None, zeros), strict=True))
    assert result.keys() == constants.keys() | variable.keys()
    stored = {each.name for each in graph.initializer}
    # Barracuda reads such a weight as zeros. The exporter writes one for any two that are equal.
    copies = {node.output[0] for node in graph.node if node.op_type == "Identity"}
    assert not [n for n in graph.node if n.op_type in ("Gemm", "Conv") and copies & {*n.input[1:]}]
    for name, value in constants.items():
        (node,) = [node for node in graph.node if name in node.output]
        assert node.op_type == "Identity" and node.input[0] in stored
        assert result[name].dtype == np.float32 and result[name].tolist() == value
    for name, (dims, dtype) in variable.items():
        assert (result[name].shape, result[name].dtype) == (dims, dtype)
        assert np.isfinite(result[name]).all()


@pytest.mark.parametrize(
    ("case", "squash"), [*((c, "clip") for c in CASES), ("everything", "tanh")]
)
def test_a_model_loads_in_unity_and_agrees_with_torch(case, squash):
    policy, path = exported(case, squash)
    spec, rng = policy.spec, np.random.default_rng(1)
    check_as_unity_does(path, spec, policy.settings.memory_size)
    for count in (1, 7, 70):
        players = Actor(policy, 0, deterministic=True), OnnxPlayer(path, spec)
        for age in range(3):
            mask = rng.random((count, spec.actions.choices)) < 0.6
            mask[:, [span.start for span in spec.actions.spans]] = True
            step = Step.of(np.arange(count), observations(spec.sensors, count, rng), mask=mask)
            ours, theirs = (player.act(step, np.full(count, age)) for player in players)
            assert_allclose(theirs.continuous, ours.continuous, atol=1e-3)
            assert_array_equal(theirs.discrete, ours.discrete)


@pytest.mark.parametrize("squash", ["clip", "tanh"])
def test_sampled_outputs_follow_the_trainers_distribution(squash):
    policy, path = exported("plain goal", squash)
    count, rng = 20_000, np.random.default_rng(2)
    obs = [each.repeat(count, 0) for each in observations(policy.spec.sensors, 1, rng)]
    mask = np.tile([True, False, True, True, True], (count, 1))
    ours = Actor(policy, 0).act(Step.of(np.arange(count), obs, mask=mask), np.zeros(count))
    feed = {"obs_0": obs[0], "obs_1": obs[1], "action_masks": np.float32(mask)}
    onnxruntime.set_seed(0)
    theirs = onnxruntime.InferenceSession(path).run(
        ["continuous_actions", "discrete_actions"], feed
    )
    assert not (theirs[1][:, 0] == 1).any()
    assert_allclose(theirs[1].mean(0), ours.discrete.mean(0), atol=0.04)
    reach = policy.spec.actions.reach
    for statistic in (np.mean, np.std):
        assert_allclose(
            statistic(theirs[0], 0) / reach, statistic(ours.continuous, 0) / reach, atol=0.03
        )
