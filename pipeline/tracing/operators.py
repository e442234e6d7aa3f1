"""Torch's operators that are not elementwise, in terms of ONNX's. Torch reduces others to these.

A rule takes the operator's own arguments, with a `Value` for each tensor. Its result need only
have the right elements: it is then given the recorded shape and type.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pipeline.tracing import lstm
from pipeline.tracing.elementwise import Rule, clamp
from pipeline.tracing.values import Operand, Value
from pipeline.tracing.views import UntraceableError

Axes = Sequence[int] | None


def _every(x: Value, axes: Axes) -> Sequence[int]:
    return axes or range(len(x.shape))


def _sum(x: Value, axes: Axes = None, keepdim: bool = False) -> Value:
    return (x if x.dtype.is_floating_point else x.to(torch.int64)).sum(_every(x, axes))


def _extreme(kind: str) -> Rule:
    return lambda x, axes=None, keepdim=False: x.reduce(kind, _every(x, axes))


def _place_of(kind: str) -> Rule:
    def rule(x: Value, axis: int | None = None, keepdim: bool = False) -> Value:
        x, axis = (x.flat(), 0) if axis is None else (x, axis % len(x.shape))
        shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        return x.graph.node(kind, [x], shape, torch.int64, axis=axis)

    return rule


def _extreme_and_place(which: str) -> Rule:
    def rule(x: Value, axis: int | None = None, keepdim: bool = False) -> Any:
        if axis is None:
            return _extreme(f"Reduce{which}")(x)
        return x.reduce(f"Reduce{which}", [axis]), _place_of(f"Arg{which}")(x, axis)

    return rule


def _var(
    x: Value, axes: Axes = None, correction: float | None = None, keepdim: bool = False
) -> Any:
    centred = x - x.mean(_every(x, axes))
    squares = (centred * centred).sum(_every(x, axes))
    return squares / (x.size // squares.size - (1 if correction is None else correction))


def _cat(parts: Sequence[Value], axis: int = 0) -> Value:
    filled = [part for part in parts if part.size]
    dtype = filled[0].dtype
    for part in filled:
        dtype = torch.promote_types(dtype, part.dtype)
    return filled[0].graph.concat([part.to(dtype) for part in filled], axis % len(filled[0].shape))


def _stack(parts: Sequence[Value], axis: int = 0) -> Value:
    shape = list(parts[0].shape)
    shape.insert(axis % (len(shape) + 1), 1)
    return _cat([part.reshape(shape) for part in parts], axis)


def _slice_backward(
    gradient: Value, shape: Sequence[int], axis: int, start: int, stop: int, step: int
) -> Value:
    if step != 1:
        raise UntraceableError("it differentiates a slice with a step")
    start, stop, _ = slice(start, stop).indices(shape[axis])
    pads = np.zeros((2, len(shape)), np.int64)
    pads[:, axis] = start, shape[axis] - stop
    return gradient.shaped(shape, "Pad", gradient.graph.ints(pads.ravel()))


def _select_backward(gradient: Value, shape: Sequence[int], axis: int, index: int) -> Value:
    thin, index = list(shape), index % shape[axis]
    thin[axis] = 1
    return _slice_backward(gradient.reshape(thin), shape, axis, index, index + 1, 1)


def _repeat(x: Value, repeats: Sequence[int]) -> Value:
    x = x.reshape((1,) * (len(repeats) - len(x.shape)) + x.shape)
    return x.shaped(np.multiply(x.shape, repeats).tolist(), "Tile", x.graph.ints(repeats))


def _index_select(x: Value, axis: int, index: Value) -> Value:
    axis %= len(x.shape)
    shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    return x.shaped(shape, "Gather", index, axis=axis)


def _only_index(indices: Sequence[Value | None]) -> tuple[int, Value]:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) > 1 or given[0][1].dtype == torch.bool:
        raise UntraceableError("it indexes with a mask, or with several tensors at once")
    return given[0]


def _put_rows(x: Value, axis: int, index: Value, rows: Value, reduction: str) -> Value:
    order = [axis % len(x.shape), *(i for i in range(len(x.shape)) if i != axis % len(x.shape))]
    x, rows = x.transpose(order), rows.transpose(order)
    if reduction == "add" and x.graph.threads > 1:  # ScatterND's threads would race for a row.
        index = index.reshape([index.size, *[1] * (len(x.shape) - 1)]).expand(rows.shape)
        result = x.shaped(x.shape, "ScatterElements", index, rows, reduction=reduction)
    else:
        index = index.reshape([index.size, 1])
        result = x.shaped(x.shape, "ScatterND", index, rows, reduction=reduction)
    return result.transpose(np.argsort(order).tolist())


def _index_put(x: Value, indices: Sequence[Value | None], rows: Value, adds: bool = False) -> Value:
    axis, index = _only_index(indices)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    rows = rows.expand((*before, *index.shape, *after)).reshape((*before, index.size, *after))
    return _put_rows(x, axis, index, rows, "add" if adds else "none")


def _scatter(reduction: str) -> Rule:
    def rule(x: Value, axis: int, index: Value, source: Operand) -> Value:
        values = x.like(source)
        if values.shape:
            values = values.slice([0] * len(index.shape), index.shape)
        options = {"axis": axis, "reduction": reduction}
        return x.shaped(x.shape, "ScatterElements", index, values.expand(index.shape), **options)

    return rule


def _add_product(x: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    return (a * alpha).product(b, x * beta if beta else None)


def _shifted(x: Value, axis: int) -> Value:
    """ONNX Runtime's own softmax is slow along a short axis, and most of ours are short."""
    return x - x.reduce("ReduceMax", [axis])


def _softmax(x: Value, axis: int, half_to_float: bool = False) -> Value:
    weights = _shifted(x, axis).map("Exp")
    return weights / weights.sum([axis])


def _log_softmax(x: Value, axis: int, half_to_float: bool = False) -> Value:
    return _shifted(x, axis) - _shifted(x, axis).map("Exp").sum([axis]).map("Log")


def _softmax_backward(gradient: Value, y: Value, axis: int, dtype: Any = None) -> Value:
    return y * (gradient - (gradient * y).sum([axis]))


def _log_softmax_backward(gradient: Value, y: Value, axis: int, dtype: Any) -> Value:
    return gradient - y.map("Exp") * gradient.sum([axis])


def _swapped(x: Value) -> Value:
    *batch, rows, columns = range(len(x.shape))
    return x.transpose([*batch, columns, rows])


def _attention_weights(q: Value, k: Value, attn_mask: Value | None, scale: float) -> Value:
    scores = (q @ _swapped(k)) * scale
    return _softmax(scores if attn_mask is None else scores + attn_mask, -1)


def _attention(
    q: Value, k: Value, v: Value, *, attn_mask: Value | None = None, scale: float | None = None
) -> tuple[Value, Value]:
    """Its second result serves only the backward pass, which here does without it."""
    weights = _attention_weights(q, k, attn_mask, scale or q.shape[-1] ** -0.5)
    return weights @ v, q.like(0.0)


def _attention_backward(
    gradient: Value,
    q: Value,
    k: Value,
    v: Value,
    output: Value,
    log_sums: Value,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> tuple[Value, Value, Value]:
    scale = scale or q.shape[-1] ** -0.5
    weights = _attention_weights(q, k, attn_mask, scale)
    scores = _softmax_backward(gradient @ _swapped(v), weights, -1) * scale
    return scores @ k, _swapped(scores) @ q, _swapped(weights) @ gradient


def _moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    mean = x.mean(axes)
    return mean, ((x - mean) * (x - mean)).mean(axes)


def _inverse_std(variance: Value, epsilon: float) -> Value:
    return (variance + epsilon).map("Sqrt").map("Reciprocal")


def _layer_norm(
    x: Value, shape: Sequence[int], gain: Value | None, shift: Value | None, epsilon: float
) -> tuple[Value, Value, Value]:
    mean, variance = _moments(x, range(-len(shape), 0))
    scale = _inverse_std(variance, epsilon)
    y = (x - mean) * scale * (1 if gain is None else gain)
    return y if shift is None else y + shift, mean, scale


def _layer_norm_backward(
    gradient: Value,
    x: Value,
    shape: Sequence[int],
    mean: Value,
    scale: Value,
    gain: Value | None,
    shift: Value | None,
    wanted: Sequence[bool],
) -> tuple[Value, Value, Value]:
    inner, outer = range(-len(shape), 0), range(len(x.shape) - len(shape))
    y, gained = (x - mean) * scale, gradient * (1 if gain is None else gain)
    to_input = (gained - gained.mean(inner) - y * (gained * y).mean(inner)) * scale
    return to_input, (gradient * y).sum(outer), gradient.sum(outer)


def _by_channel(x: Value, *vectors: Value | None) -> tuple[list[int], list[Any]]:
    """The axes that batch norm reduces, and the vectors in a shape that broadcasts along those."""
    shape = [1, x.shape[1], *[1] * (len(x.shape) - 2)]
    fitted = [each.reshape(shape) if each is not None and each.size else None for each in vectors]
    return [0, *range(2, len(x.shape))], fitted


def _batch_norm(x: Value, *rest: Any) -> tuple[Value, ...]:
    *vectors, training, momentum, epsilon = rest
    axes, (gain, shift, running_mean, running_variance) = _by_channel(x, *vectors)
    mean, variance = _moments(x, axes) if training else (running_mean, running_variance)
    scale = _inverse_std(variance, epsilon)
    y = (x - mean) * (scale if gain is None else scale * gain)
    results = (y if shift is None else y + shift, mean, scale)
    if not training or running_mean is None:
        return results
    count = x.size // mean.size
    return (
        *results,
        running_mean + (mean - running_mean) * momentum,
        running_variance + (variance * (count / (count - 1)) - running_variance) * momentum,
    )


def _batch_norm_backward(gradient: Value, x: Value, *rest: Any) -> tuple[Value, Value, Value]:
    *vectors, training, epsilon, _ = rest
    axes, (gain, running_mean, running_variance, mean, scale) = _by_channel(x, *vectors)
    if not training:
        mean, scale = running_mean, _inverse_std(running_variance, epsilon)
    to_shift, to_gain = gradient.sum(axes), (gradient * (x - mean)).sum(axes) * scale
    if training:  # The batch's own mean and variance depend on each row too.
        share = mean.size / x.size
        gradient = gradient - to_shift * share - (x - mean) * (to_gain * scale * share)
    return gradient * (scale if gain is None else scale * gain), to_gain, to_shift


def _reduced(losses: Value, reduction: int) -> Value:
    """Torch numbers them: none, mean, sum."""
    every = range(len(losses.shape))
    return (losses, losses.mean(every), losses.sum(every))[reduction]


def _huber(x: Value, target: Value, reduction: int = 1, delta: float = 1.0) -> Value:
    error = (x - target).map("Abs")
    within = error.map("Min", delta)
    return _reduced(within * (error - within * 0.5), reduction)


def _huber_backward(
    gradient: Value, x: Value, target: Value, reduction: int, delta: float = math.inf
) -> Value:
    return gradient * clamp(x - target, -delta, delta) * (1 / x.size if reduction == 1 else 1)


RULES: dict[str, Rule] = {
    "_log_softmax": _log_softmax,
    "_log_softmax_backward_data": _log_softmax_backward,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
    "_softmax": _softmax,
    "_softmax_backward_data": _softmax_backward,
    "addmm": _add_product,
    "amax": _extreme("ReduceMax"),
    "amin": _extreme("ReduceMin"),
    "argmax": _place_of("ArgMax"),
    "argmin": _place_of("ArgMin"),
    "baddbmm": _add_product,
    "bmm": lambda a, b: a @ b,
    "cat": _cat,
    "dot": lambda a, b: (a * b).sum([0]),
    "gather": lambda x, axis, index: x.shaped(index.shape, "GatherElements", index, axis=axis),
    "huber_loss": _huber,
    "huber_loss_backward": _huber_backward,
    "index": lambda x, indices: _index_select(x, *_only_index(indices)),
    "index_add": lambda x, axis, index, rows: _put_rows(x, axis, index, rows, "add"),
    "index_copy": lambda x, axis, index, rows: _put_rows(x, axis, index, rows, "none"),
    "index_fill": lambda x, axis, index, value: _index_put(
        x, [None] * (axis % len(x.shape)) + [index], x.like(value)
    ),
    "index_put": _index_put,
    "index_select": _index_select,
    "log_sigmoid_backward": lambda gradient, x, _: gradient * (0 - x).map("Sigmoid"),
    "log_sigmoid_forward": lambda x: (0 - (0 - x).map("Softplus"), x.like(0.0)),
    "max": _extreme_and_place("Max"),
    "mean": lambda x, axes=None, keepdim=False: x.mean(_every(x, axes)),
    "min": _extreme_and_place("Min"),
    "mkldnn_rnn_layer": lstm.forward,
    "mkldnn_rnn_layer_backward": lstm.backward,
    "mm": lambda a, b: a @ b,
    "mse_loss": lambda x, target, reduction=1: _reduced((x - target) * (x - target), reduction),
    "mse_loss_backward": lambda *args: _huber_backward(*args) * 2,
    "mv": lambda a, b: (a * b).sum([1]),
    "native_batch_norm": _batch_norm,
    "native_batch_norm_backward": _batch_norm_backward,
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "repeat": _repeat,
    "scatter": _scatter("none"),
    "scatter_add": _scatter("add"),
    "select_backward": _select_backward,
    "slice_backward": _slice_backward,
    "stack": _stack,
    "std": lambda *args, **options: _var(*args, **options).map("Sqrt"),
    "sum": _sum,
    "var": _var,
}
