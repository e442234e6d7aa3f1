"""The two operators of torch's LSTM, forward and backward, in terms of ONNX's.

Torch can spell an LSTM out in simpler operators, but that graph has four times the nodes.
"""

from typing import Any, NamedTuple

from pipeline.tracing.values import Value
from pipeline.tracing.views import UntraceableError


class _Unrolled(NamedTuple):
    """For each of T steps. The first two also hold the state before the first step."""

    outputs: list[Value]  # [B, H]
    cells: list[Value]  # [B, H]
    gates: list[Value]  # [B, 4 * H] the sigmoids: input, forget, one that is unused, and output
    candidates: list[Value]  # [B, H]
    squashed: list[Value]  # [B, H] the tanh of the cell


def _quarter(gates: Value, number: int) -> Value:
    rows, width = gates.shape[0], gates.shape[1] // 4
    return gates.slice([0, number * width], [rows, (number + 1) * width])


def _at(steps: Value, time: int, batch: int) -> Value:
    """One step's rows of [T * B, features]."""
    return steps.slice([time * batch, 0], [(time + 1) * batch, steps.shape[1]])


def _unroll(x: Value, weights: tuple[Value, ...], output: Value, cell: Value) -> _Unrolled:
    """The backward pass calls it too, and gets the very same nodes."""
    (length, batch, _), (from_input, from_output, bias, second_bias) = x.shape, weights
    flat = x.reshape([length * batch, x.shape[2]])
    projected = flat.product(from_input.transpose([1, 0]), bias + second_bias)
    run = _Unrolled([output], [cell], [], [], [])
    for time in range(length):
        raw = run.outputs[-1].product(from_output.transpose([1, 0]), _at(projected, time, batch))
        run.gates.append(gates := raw.map("Sigmoid"))
        run.candidates.append(candidate := _quarter(raw, 2).map("Tanh"))
        run.cells.append(_quarter(gates, 1) * run.cells[-1] + _quarter(gates, 0) * candidate)
        run.squashed.append(run.cells[-1].map("Tanh"))
        run.outputs.append(_quarter(gates, 3) * run.squashed[-1])
    return run


def forward(x: Value, *arguments: Any) -> tuple[Value, ...]:
    """`x` is [T, B, inputs]. The last result serves only oneDNN's own backward pass."""
    *weights, output, cell, reverse, batch_sizes, _, _, _, has_biases, _, _, _ = arguments
    if reverse or batch_sizes or not has_biases:
        raise UntraceableError("its LSTM is reversed, packed, or without biases")
    run = _unroll(x, tuple(weights), output, cell)
    return x.graph.concat(run.outputs[1:], 0), run.outputs[-1], run.cells[-1], x.like(0.0)


def backward(x: Value, *arguments: Any) -> tuple[Value, ...]:
    """The gradients of `x`, the two weights, the two biases, and the two first states."""
    weights, (output, cell), given = arguments[:4], arguments[4:6], arguments[9:12]
    (length, batch, _), graph, run = x.shape, x.graph, _unroll(x, weights, output, cell)
    shapes = [(length * batch, output.shape[1]), output.shape, output.shape]
    d_outputs, d_output, d_cell = (
        (x.like(0.0) if each is None else each).expand(shape)
        for each, shape in zip(given, shapes, strict=True)
    )

    # All that does not depend on later steps is multiplied out first, for all steps at once.
    gates, candidate, squashed, before = (
        graph.concat(each, 0) for each in (run.gates, run.candidates, run.squashed, run.cells[:-1])
    )
    slopes = gates * (1 - gates)
    into_cell = _quarter(gates, 3) * (1 - squashed * squashed)
    into_gates = [
        _quarter(slopes, 0) * candidate,
        _quarter(slopes, 1) * before,
        _quarter(gates, 0) * (1 - candidate * candidate),
        _quarter(slopes, 3) * squashed,
    ]
    d_gates: list[Value] = []
    for time in reversed(range(length)):
        d_output = d_output + _at(d_outputs, time, batch)
        d_cell = d_cell + d_output * _at(into_cell, time, batch)
        sources = graph.concat([d_cell, d_cell, d_cell, d_output], 1)
        d_gates.insert(0, sources * _at(graph.concat(into_gates, 1), time, batch))
        d_output, d_cell = d_gates[0] @ weights[1], d_cell * _quarter(run.gates[time], 1)

    d_raw = graph.concat(d_gates, 0)
    inputs = (x.reshape([length * batch, x.shape[2]]), graph.concat(run.outputs[:-1], 0))
    d_weights = [d_raw.transpose([1, 0]) @ each for each in inputs]
    return d_raw @ weights[0], *d_weights, d_raw.sum([0]), d_raw.sum([0]), d_output, d_cell
