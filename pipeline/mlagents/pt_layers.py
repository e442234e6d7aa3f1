"""ML-Agents' names for a network's layers, turned into ours."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pipeline.data.specs import Sensor
from pipeline.nets.value_scale import ValueScale
from pipeline.runs.transfer import Weights

_SENSOR = r"network_body\.observation_encoder\.processors\.(\d+)\.(.+)"
_ENCODER, _BODY = r"network_body\.observation_encoder\.", r"network_body\._body_endoder\."  # sic
_GAUSSIAN = r"action_model\._continuous_distribution\."
#: Patterns for the start of a name. An activation has a number there, and has none here.
_RENAMED = {
    rf"{_ENCODER}x_self_encoder\.seq_layers\.0": "body.encoder.entities.context.layers.0",
    **{
        rf"{_ENCODER}rsa\.fc_{theirs}\b": f"body.encoder.entities.{ours}"
        for theirs, ours in {"q": "query", "k": "key", "v": "value", "out": "out"}.items()
    },
    rf"{_BODY}layers\.\d+\.hypernet\.0": "body.hyper.code.layers.0",
    rf"{_BODY}layers\.\d+\.hypernet\.2": "body.hyper.code.layers.1",
    rf"{_BODY}layers\.\d+\.hypernet\.5": "body.hyper.weights",
    r"network_body\.lstm": "memory",
    rf"{_GAUSSIAN}mu": "mean",
    rf"{_GAUSSIAN}log_sigma$": "log_std",
    rf"{_GAUSSIAN}log_sigma": "log_std_head",
}
_IN_AN_IMAGE_ENCODER = {
    r"^(conv_layers|sequential)": "convolutions",
    r"^dense\.0": "dense",
    r"layers\.1\.": "first.",
    r"layers\.3\.": "second.",
}


def policy(theirs: Weights, sensors: Sequence[Sensor]) -> Weights:
    return _shared(theirs, sensors) | _stacked(theirs, "_discrete_distribution.branches.", "logits")


def critic(theirs: Weights, sensors: Sequence[Sensor]) -> Weights:
    """For an `AgentCritic`."""
    head = _stacked(theirs, "value_heads.value_heads.", "head.layer")
    scale = ValueScale(len(head["head.layer.bias"])).state_dict(prefix="head.")
    return _shared(theirs, sensors) | head | scale


def q_critics(theirs: Weights, sensors: Sequence[Sensor]) -> Weights:
    """For `QCritics`. Nothing, if the twins have encoders or memories: ours share those."""
    twins = [
        {k.removeprefix(name): v for k, v in theirs.items() if k.startswith(name)}
        for name in ("q1_network.", "q2_network.")
    ]
    first, second = (_shared(twin, sensors) for twin in twins)
    ours = {key: value for key, value in first.items() if key.startswith("inputs.")}
    if any(not key.startswith("body.mlp.") for key in first.keys() - ours.keys()):
        return {}
    for kind, plural in (("weight", "weights"), ("bias", "biases")):
        layers = [torch.stack([first[key], second[key]]) for key in first if key.endswith(kind)]
        # A choice's streams are side by side.
        heads = [
            [v for k, v in twin.items() if "value_heads." in k and k.endswith(kind)]
            for twin in twins
        ]
        layers.append(torch.stack([torch.stack(each, 1).flatten(0, 1) for each in heads]))
        for depth, values in enumerate(layers):
            ours[f"twins.{plural}.{depth}"] = values.view(*values.shape[:2], -1)
    return ours


def adam(saved: dict[str, Any], sensors: Sequence[Sensor]) -> dict[str, Any] | None:
    """PPO's optimiser: its steps, and both moments of each network's weights."""
    state = saved["Optimizer:value_optimizer"]["state"]
    if not state:
        return None
    # It numbers the policy's parameters and then the critic's, in the order of their files.
    keys = [
        (part, key)
        for part in ("Policy", "Optimizer:critic")
        for key in saved[part]
        if ".normalizer." not in key and not key.startswith("network_body.processors.")
    ]
    shared = "action_model" in str(list(saved["Optimizer:critic"]))
    moments = []
    for moment in ("exp_avg", "exp_avg_sq"):
        own, its_critic = (
            {
                keys[number][1]: each[moment]
                for number, each in state.items()
                if keys[number][0] == part
            }
            for part in ("Policy", "Policy" if shared else "Optimizer:critic")
        )
        moments.append({"policy": policy(own, sensors), "critic": critic(its_critic, sensors)})
    return {"steps": int(next(iter(state.values()))["step"]), "moments": moments}


def _stacked(theirs: Weights, marker: str, layer: str) -> Weights:
    """They have a layer for each branch or reward signal, where we have one for all."""
    parts = {
        f"{layer}.{kind}": [v for k, v in theirs.items() if marker in k and k.endswith(kind)]
        for kind in ("weight", "bias")
    }
    return {key: torch.cat(values) for key, values in parts.items() if values}


def _shared(theirs: Weights, sensors: Sequence[Sensor]) -> Weights:
    """What a policy and a critic both have, and the Gaussian's layers."""
    ours: Weights = {}
    by_sensor: dict[int, Weights] = {}
    for key, value in theirs.items():
        pattern = next((pattern for pattern in _RENAMED if re.match(pattern, key)), None)
        if pattern:
            ours[re.sub(pattern, _RENAMED[pattern], key)] = value
        elif found := re.fullmatch(_SENSOR, key):
            by_sensor.setdefault(int(found[1]), {})[found[2]] = value
        elif found := re.fullmatch(rf"{_BODY}(?:seq_)?layers\.(\d+)\.(weight|bias)", key):
            if key.replace("bias", "weight") in theirs:
                ours[f"body.mlp.layers.{int(found[1]) // 2}.{found[2]}"] = value
            else:  # A hypernetwork makes this layer's weights.
                ours["body.hyper.bias"] = value
    return ours | _encoders(by_sensor, sensors)


def _encoders(by_sensor: dict[int, Weights], sensors: Sequence[Sensor]) -> Weights:
    ours: Weights = {}
    contexts: list[Tensor] = []
    for index, theirs in by_sensor.items():
        sensor, earlier = sensors[index], [s.kind for s in sensors[:index] if all(s.shape)]
        if sensor.kind == "vector":
            count, mean, squares = (
                theirs[f"normalizer.{name}"]
                for name in ("normalization_steps", "running_mean", "running_variance")
            )
            totals = torch.stack([count.expand_as(mean).double(), mean.double(), squares.double()])
            statistics = {"mean": mean, "std": (squares / count).sqrt(), "totals": totals}
            ours |= {f"inputs.parts.{index}.{name}": value for name, value in statistics.items()}
        elif sensor.kind == "entities":  # Their layer reads [context, entity].
            weight, bias = theirs.values()
            layer = f"body.encoder.entities.embeddings.{earlier.count('entities')}"
            ours |= {f"{layer}.weight": weight[:, -sensor.shape[1] :], f"{layer}.bias": bias}
            contexts.append(weight[:, : -sensor.shape[1]])
        else:
            part = f"body.encoder.parts.{len(earlier) - earlier.count('entities')}"
            if "sequential.0.weight" in theirs:  # A ResNet.
                ours[f"{part}.slope"] = torch.zeros(())
            for key, value in theirs.items():
                name = key
                for pattern, replacement in _IN_AN_IMAGE_ENCODER.items():
                    name = re.sub(pattern, replacement, name)
                ours[f"{part}.{name}"] = value
    if contexts and contexts[0].numel():
        ours["body.encoder.entities.from_context.weight"] = torch.stack(contexts).mean(0)
        ours["body.encoder.entities.from_context.bias"] = torch.zeros(len(contexts[0]))
    return ours
