"""From a recorded program to an ONNX model."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch

from pipeline.tracing.elementwise import ELEMENTWISE, MASKS
from pipeline.tracing.operators import RULES
from pipeline.tracing.recording import Recording
from pipeline.tracing.storages import Storages
from pipeline.tracing.values import DTYPES, INITIALIZER, INPUT, Graph, Value
from pipeline.tracing.views import ANY_LENGTH, CONSTANT, DRAW, Call, TensorView, UntraceableError

#: These say how a result is stored, which its view already says.
_STORAGE_OPTIONS = {"device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory"}
_OPSET, _IR_VERSION, _RUNTIME_DOMAIN = 18, 9, "com.microsoft"


@dataclass
class Translation:
    """A graph that is given the states, and gives what they should become."""

    graph: Graph
    inputs: list[Value]  # one for each leaf of the arguments
    draws: list[Value]
    states: dict[int, Value]
    next_states: dict[int, Value]
    results: dict[str, Value]

    def needed(self) -> list[Value]:
        """The nodes that some output depends on, each after its inputs."""
        wanted = {*self.next_states.values(), *self.results.values()}
        for value in reversed(self.graph.nodes.values()):
            if value in wanted:
                wanted.update(value.inputs)
        return [value for value in self.graph.nodes.values() if value in wanted]


def translate(recording: Recording, threads: int) -> Translation:
    program, graph = recording.program, Graph(threads)
    storages = Storages(graph)

    def fed(view: TensorView) -> Value:
        storages.write(view, value := graph.input(view.shape, view.dtype))
        return value

    def output(view: TensorView) -> Value:
        """Each needs a node of its own that computes it."""
        value = storages.read(view)
        if value in outputs or value.kind in (INPUT, INITIALIZER):
            value = value.shaped(value.shape, "Identity", _number=len(outputs))
        outputs.add(value)
        return value

    outputs: set[Value] = set()
    whole = {
        number: TensorView(number, state.dtype, tuple(state.shape), state.stride(), 0)
        for number, state in recording.states.items()
    }
    inputs, states = list(map(fed, program.inputs)), {n: fed(view) for n, view in whole.items()}
    draws = []
    for call in program.calls:
        if call.operator == DRAW:
            draws.append(fed(call.outputs[0]))
        elif call.operator == CONSTANT:
            (view,) = call.outputs
            values = np.frombuffer(call.args[0], DTYPES[view.dtype][0]).reshape(view.shape)
            storages.write(view, graph.constant(values, view.dtype))
        else:
            _apply(call, storages, graph)
    next_states = {number: output(whole[number]) for number in recording.before}
    results = {
        k: output(view) for k, view in program.results.items() if isinstance(view, TensorView)
    }
    return Translation(graph, inputs, draws, states, next_states, results)


def _apply(call: Call, storages: Storages, graph: Graph) -> None:
    def read(argument: Any) -> Any:
        if isinstance(argument, TensorView):
            return storages.read(argument)
        return [read(each) for each in argument] if isinstance(argument, tuple) else argument

    options = {k: read(v) for k, v in call.kwargs.items() if k not in _STORAGE_OPTIONS}
    try:
        if call.operator in ELEMENTWISE:
            _apply_elementwise(call, options, storages, graph)
            return
        results = RULES[call.operator](*read(call.args), **options)
    except TypeError:
        raise UntraceableError(f"{call.operator} has no traced form with its options") from None
    results = results if isinstance(results, tuple) else (results,)
    for view, value in zip(call.outputs, results, strict=True):
        storages.write(view, value)


def _apply_elementwise(
    call: Call, options: dict[str, Any], storages: Storages, graph: Graph
) -> None:
    """It works in the order that its result lies in memory, so that nothing is transposed."""
    (result,) = call.outputs
    operands = [each for i, each in enumerate(call.args) if i != MASKS.get(call.operator)]
    dtype = _common_type(operands) if result.dtype == torch.bool else result.dtype
    args = []
    for place, argument in enumerate(call.args):
        if isinstance(argument, TensorView):
            view = argument.with_rank(len(result.shape)).permuted(result.order)
            argument = storages.read_unexpanded(view)
            argument = argument if place == MASKS.get(call.operator) else argument.to(dtype)
        elif place == 0 or (call.operator == "where" and place == 1):
            argument = graph.constant(argument, dtype)
        args.append(argument)
    storages.write(result.permuted(result.order), ELEMENTWISE[call.operator](*args, **options))


def _common_type(operands: Iterable[Any]) -> torch.dtype:
    """What a comparison's operands are compared as."""
    kinds = {bool: torch.bool, int: torch.uint8, float: torch.float32}
    types = [each.dtype if isinstance(each, TensorView) else kinds[type(each)] for each in operands]
    return reduce(torch.promote_types, types)


def serialized(translation: Translation) -> bytes:
    from onnx import helper  # Only now, since it is slow to import.

    def described(value: Value) -> Any:
        shape = [None if size == ANY_LENGTH else size for size in value.shape]
        return helper.make_tensor_value_info(value.name, DTYPES[value.dtype][1], shape)

    inputs, initializers, nodes = [], [], []
    for value in translation.needed():
        if value.kind == INPUT:
            inputs.append(described(value))
        elif value.kind == INITIALIZER:
            about = (value.name, DTYPES[value.dtype][1], value.shape)
            initializers.append(helper.make_tensor(*about, value.options["data"], raw=True))
        else:
            options = {key: each for key, each in value.options.items() if key != "_number"}
            domain = _RUNTIME_DOMAIN if value.kind == "FusedMatMul" else ""
            names = [each.name for each in value.inputs]
            nodes.append(
                helper.make_node(value.kind, names, [value.name], domain=domain, **options)
            )
    outputs = map(described, [*translation.next_states.values(), *translation.results.values()])
    graph = helper.make_graph(nodes, "traced", inputs, list(outputs), initializers)
    versions = [helper.make_opsetid("", _OPSET), helper.make_opsetid(_RUNTIME_DOMAIN, 1)]
    model = helper.make_model(graph, opset_imports=versions, ir_version=_IR_VERSION)
    return bytes(model.SerializeToString())
