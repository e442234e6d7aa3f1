"""A policy as the ONNX file that Unity loads. `docs/models.md` has the contract."""

import copy
import io
import json
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from pipeline.data.specs import ActionSpec
from pipeline.errors import PipelineError
from pipeline.nets.layers import MASKED, concat
from pipeline.nets.model_check import Examples, check_model
from pipeline.nets.policy import Policy
from pipeline.system.files import replacing

#: The only opset that both of Unity's inference engines are known to load.
OPSET, IR_VERSION = 9, 4
_CONTRACT_VERSION = 3


def export(policy: Policy, path: Path, examples: Examples | None = None) -> None:
    """The file is written only if it acts as the policy does on the `examples`."""
    model = checked_model(policy, examples)
    with replacing(path) as partial:
        partial.write_bytes(model)


def stamp(path: Path, about: Mapping[str, str]) -> None:
    """Add to an exported file's `metadata_props`."""
    model = onnx.load(path)
    helper.set_model_props(model, _props_of(model) | dict(about))
    with replacing(path) as partial:
        partial.write_bytes(model.SerializeToString())


def stamp_of(path: Path) -> dict[str, str]:
    """The `metadata_props` of any ONNX file."""
    try:
        return _props_of(onnx.load(path, load_external_data=False))
    except (OSError, DecodeError) as error:
        raise PipelineError(f"{path} cannot be read as an ONNX model: {error}") from None


def _props_of(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def checked_model(policy: Policy, examples: Examples | None = None) -> bytes:
    model: bytes = to_onnx(policy).SerializeToString()
    check_model(model, policy, examples)
    return model


def columns_of(actions: ActionSpec) -> dict[str, list[str]]:
    """By output, what each of its columns is. Unity's actions have only their numbers."""
    size = actions.continuous
    numbered = [f"continuous[{i}]" for i in range(size)]
    numbered += [f"discrete[{i}]" for i in range(len(actions.branches))]
    names = list(actions.names or numbered)
    both = {"continuous_actions": names[:size], "discrete_actions": names[size:]}
    return {output: columns for output, columns in both.items() if columns}


def to_onnx(policy: Policy) -> onnx.ModelProto:
    inputs, outputs, constants = _contract(policy)
    example = tuple(torch.ones(2, *shape) for shape in inputs.values())
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        try:
            torch.onnx.export(
                _Deployed(copy.deepcopy(policy).cpu()),
                example,
                buffer,  # type: ignore[arg-type]
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_axes={name: {0: "batch"} for name in inputs | outputs},
                opset_version=OPSET,
                # Or of two equal weights one is an Identity, which Barracuda reads as zeros.
                keep_initializers_as_inputs=True,
                dynamo=False,  # The newer exporter writes opset 18, whatever it is asked for.
            )
        except RuntimeError as error:
            raise PipelineError(f"The policy cannot be exported to ONNX: {error}") from None
    model = onnx.load_from_string(buffer.getvalue())
    graph = model.graph

    def declare(name: str, shape: list[int | str]) -> onnx.ValueInfoProto:
        kind = TensorProto.INT64 if name.endswith("discrete_actions") else TensorProto.FLOAT
        return helper.make_tensor_value_info(name, kind, shape)

    # Declared anew, since the exporter drops unused inputs and leaves some sizes open.
    del graph.input[:], graph.output[:]
    graph.input.extend(declare(name, ["batch", *shape]) for name, shape in inputs.items())
    for name, value in constants.items():
        array = np.array(value, np.float32)
        graph.initializer.append(numpy_helper.from_array(array, f"{name}.value"))
        graph.node.append(helper.make_node("Identity", [f"{name}.value"], [name], name=name))
        graph.output.append(declare(name, list(array.shape)))
    graph.output.extend(declare(name, ["batch", *shape]) for name, shape in outputs.items())
    model.ir_version, model.producer_name = IR_VERSION, "pipeline"
    described = {
        "inputs": {f"obs_{i}": str(sensor) for i, sensor in enumerate(policy.spec.sensors)},
        "columns": columns_of(policy.spec.actions),
        "wrappers": policy.spec.wrappers,
    }
    helper.set_model_props(model, {key: json.dumps(value) for key, value in described.items()})
    onnx.checker.check_model(model)
    return model


Shapes = dict[str, tuple[int, ...]]


def _contract(policy: Policy) -> tuple[Shapes, Shapes, dict[str, object]]:
    """The inputs and outputs with their shapes after the batch, and the constants."""
    actions, memory = policy.spec.actions, policy.settings.memory_size
    inputs = {f"obs_{i}": sensor.shape for i, sensor in enumerate(policy.spec.sensors)}
    outputs: Shapes = {}
    constants: dict[str, object] = {"version_number": [_CONTRACT_VERSION], "memory_size": [memory]}
    if actions.continuous:
        constants["continuous_action_output_shape"] = [actions.continuous]
        for name in ("continuous_actions", "deterministic_continuous_actions"):
            outputs[name] = (actions.continuous,)
    if actions.branches:
        inputs["action_masks"] = (actions.choices,)
        constants["discrete_action_output_shape"] = [actions.branches]
        for name in ("discrete_actions", "deterministic_discrete_actions"):
            outputs[name] = (len(actions.branches),)
    if memory:
        inputs["recurrent_in"] = outputs["recurrent_out"] = (1, memory)
    return inputs, outputs, constants


class _Deployed(nn.Module):
    """The policy with its masking, sampling and scaling: Unity does none of those."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        policy, spec = self.policy, self.policy.spec.actions
        sensors, memory_size = len(policy.spec.sensors), policy.settings.memory_size
        memory = inputs[-1].reshape(-1, memory_size) if memory_size else inputs[0]
        # Barracuda holds [entities, features] transposed, and Unity fills it as if it did not.
        seen = [
            x.transpose(1, 2).reshape(-1, *sensor.shape) if sensor.for_barracuda else x
            for sensor, x in zip(policy.spec.sensors, inputs, strict=False)
        ]
        outputs, memory = policy.step(seen, memory)
        results, size = [], spec.continuous
        if size:
            mean, log_std = outputs[:, :size], outputs[:, size : 2 * size]
            noisy = mean if policy.steady else mean + log_std.exp() * torch.randn_like(mean)
            for raw in (noisy, mean):
                action = policy.squashed(raw) * policy.actions.reach + policy.actions.middle
                if spec.whole:
                    whole = torch.tensor(spec.whole).float()
                    action = (action + 0.5).floor() * whole + action * (1 - whole)
                results.append(action)
        if spec.branches:
            mask = inputs[sensors]
            logits = outputs[:, 2 * size :] * mask + MASKED * (1 - mask)
            branches = [logits[:, span] for span in spec.spans]
            sampled = concat([torch.multinomial(branch.softmax(1), 1) for branch in branches])
            best = concat([branch.argmax(1, keepdim=True) for branch in branches])
            for chosen in (best if policy.greedy else sampled, best):
                results.append(chosen + torch.tensor(spec.first) if spec.first else chosen)
        if memory_size:
            results.append(memory.reshape(-1, 1, memory_size))
        return tuple(results)
