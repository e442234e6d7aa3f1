"""A policy for a changed game first acts as it did."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from helpers import settings
from pipeline.data.specs import ActionSpec, BehaviorSpec, Sensor
from pipeline.errors import PipelineError
from pipeline.nets.critics import CounterfactualCritic
from pipeline.nets.policy import Policy
from pipeline.nets.q_critics import QCritics
from pipeline.nets.twins import TwinShape
from pipeline.runs.game_changes import assumptions, match_sensors, old_places
from pipeline.runs.transfer import load_weights

BODY, EYE = Sensor("VectorSensor_size3", (3,)), Sensor("eye", (1, 5, 5), "image")
GOAL, OTHERS = Sensor("goal", (2,), goal=True), Sensor("others", (4, 3), "entities")
KIND = Sensor("kind", (1,), "categories", choices=((0, 3),))
RAYS, WIDER = Sensor("rays", (4,)), Sensor("VectorSensor_size5", (5,))
ACTIONS = ActionSpec(2, (3, 2))


def network(line=""):
    return settings(f"algo.network={{hidden_units:8,vis_encode_type:match3{line}}}").algo.network


def observations(sensors):
    return [
        torch.rand(16, *sensor.shape).round(decimals=0 if sensor.choices else 3)
        for sensor in sensors
    ]


def trained(kind, spec, *arguments):
    """With no weight, bias or statistic as it began."""
    made = kind(spec, *arguments)
    for parameter in made.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    made.inputs.update([x.numpy() for x in observations(spec.sensors)], np.arange(16))
    return made


def as_before(old, new, obs):
    """What the old sensors would have shown."""
    named = {sensor.name[:6]: x for sensor, x in zip(new, obs, strict=True)}
    return [named[sensor.name[:6]][..., : sensor.shape[-1]] for sensor in old]


@pytest.mark.parametrize("line", ["", ",num_layers:1", ",memory:{memory_size:4}"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ([BODY], [RAYS, WIDER]),
        ([BODY, RAYS], [RAYS, KIND, BODY]),
        ([BODY, EYE], [replace(EYE, name="another"), EYE, WIDER]),
        ([BODY], [OTHERS, GOAL, BODY]),
        (
            [OTHERS, GOAL, BODY],
            [RAYS, replace(OTHERS, shape=(4, 5)), replace(GOAL, shape=(3,)), WIDER],
        ),
    ],
)
def test_new_inputs_change_nothing(old, new, line):
    before, after = (BehaviorSpec(tuple(each), ACTIONS) for each in (old, new))
    source, policy = (
        trained(Policy, before, network(line), "clip"),
        Policy(after, network(line), "clip"),
    )
    load_weights(policy, source.state_dict(), before, after)
    obs, memory = observations(new), torch.rand(16, 4)
    wanted = source.step(as_before(old, new, obs), memory)[0]
    torch.testing.assert_close(policy.step(obs, memory)[0], wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("batch_norm", [False, True])
def test_critics_are_fitted_too(batch_norm):
    before, after = (BehaviorSpec(each, ACTIONS) for each in ((BODY,), (RAYS, WIDER)))
    parts = network(), 1, TwinShape(8, 2, batch_norm)
    source, critics = trained(QCritics, before, *parts), QCritics(after, *parts)
    load_weights(critics, source.state_dict(), before, after)
    obs, action = observations(after.sensors), torch.rand(16, 2)
    wanted = source(source.state(source.inputs([obs[1][:, :3]]), None, None), action)
    torch.testing.assert_close(
        critics(critics.state(critics.inputs(obs), None, None), action), wanted
    )
    source, critic = (
        trained(CounterfactualCritic, before, network(), 1),
        CounterfactualCritic(after, network(), 1),
    )
    loaded = load_weights(critic, source.state_dict(), before, after)
    assert [layer for layer, fits in loaded.items() if not fits] == ["inputs.parts.0"]
    old, new = (each.obs_action_embed.layers[0].weight for each in (source, critic))
    assert new.equal(torch.cat([torch.zeros(8, 4), old[:, :3], torch.zeros(8, 2), old[:, 3:]], 1))


def test_a_stacked_vector_grows_in_each_frame_and_keeps_its_newest_frames():
    before = BehaviorSpec((Sensor("StackingSensor_size2_VectorSensor_size3", (6,)),), ACTIONS)
    after = BehaviorSpec((Sensor("StackingSensor_size3_VectorSensor_size4", (12,)),), ACTIONS)
    source, policy = trained(Policy, before, network(), "clip"), Policy(after, network(), "clip")
    load_weights(policy, source.state_dict(), before, after)
    frames = torch.rand(16, 3, 4)
    wanted = source.step([frames[:, 1:, :3].flatten(1)], None)[0]
    torch.testing.assert_close(policy.step([frames.flatten(1)], None)[0], wanted)


@pytest.mark.parametrize("squash", ["clip", "tanh"])
def test_new_actions_start_unlikely(squash):
    before, after = BehaviorSpec((BODY,), ACTIONS), BehaviorSpec((BODY,), ActionSpec(3, (4, 2, 3)))
    source, policy = trained(Policy, before, network(), squash), Policy(after, network(), squash)
    source.logits.bias.data -= 30
    assert all(load_weights(policy, source.state_dict(), before, after).values())
    obs = observations([BODY])
    old, new = source.step(obs, None)[0], policy.step(obs, None)[0]
    torch.testing.assert_close(new[:, [0, 1, 3, 4, 6, 7, 8, 10, 11]], old)
    assert not new[:, 2].any() and (new[:, 5] == -2).all()
    assert new[:, 6:10].softmax(1)[:, 3].max() < 0.002 and new[:, 12:].softmax(1)[:, 0].min() > 0.99


def test_what_was_assumed_is_said():
    before = BehaviorSpec((BODY, RAYS, EYE), ACTIONS)
    after = BehaviorSpec((replace(RAYS, name="lidar"), Sensor("map", (9,)), WIDER), ActionSpec(3))
    said = list(assumptions(before, after, {}))
    endings = [
        "under another name",
        "starts with zero weight",
        'init_changes.VectorSensor_size5=[3,4]"',
        "needed it is lost",
        "its first choice",
    ]
    assert all(line.endswith(ending) for line, ending in zip(said, endings, strict=True))


def test_sensors_with_no_names_keep_their_order_and_a_stack_its_newest_frame():
    old = [Sensor("obs_0", (8,)), Sensor("obs_1", (10,))]
    assert match_sensors(old, [Sensor("a", (10,)), Sensor("b", (10,))]) == {0: 0, 1: 1}
    stacked = Sensor("StackingSensor_size2_VectorSensor_size8", (16,))
    assert old_places(old[0], stacked, {}).tolist() == [-1] * 8 + list(range(8))


@pytest.mark.parametrize(
    ("name", "sizes", "changes", "gained"),
    [
        ("RayPerceptionSensor", (12, 15), None, [2, 7, 12]),  # A third tag, in three rays.
        ("RayPerceptionSensor", (21, 27), None, range(21, 27)),  # Two more rays, with one tag.
        ("RayPerceptionSensor", (12, 15), [0, 5, 10], [0, 5, 10]),
        ("StackingSensor_size2_RayPerceptionSensor", (18, 24), None, [1, 5, 9, 13, 17, 21]),
        ("Array", (12, 15), None, [12, 13, 14]),
    ],
)
def test_a_ray_sensors_layout_is_known_and_a_guess_can_be_corrected(name, sizes, changes, gained):
    before, after = (BehaviorSpec((Sensor(name, (size,)),), ACTIONS) for size in sizes)
    changes = {name: changes} if changes else {}
    source, policy = trained(Policy, before, network(), "clip"), Policy(after, network(), "clip")
    load_weights(policy, source.state_dict(), before, after, changes)
    seen = torch.rand(16, sizes[1])
    wanted = source.step([seen[:, np.delete(np.arange(sizes[1]), gained)]], None)[0]
    torch.testing.assert_close(policy.step([seen], None)[0], wanted)
    assert len(list(assumptions(before, after, changes))) == (not changes)


def test_a_removed_tag_and_a_correction_that_cannot_be():
    three, two = Sensor("FrontRays", (15,)), Sensor("FrontRays", (12,))
    assert old_places(three, two, {}).tolist() == [0, 1, 3, 4, 5, 6, 8, 9, 10, 11, 13, 14]
    with pytest.raises(PipelineError, match="init_changes.FrontRays: .* give 3 different places"):
        old_places(two, three, {"FrontRays": [1, 2]})
