"""Torch's operators in terms of ONNX's. Any other is first reduced to these by torch itself.

A rule takes the operator's own arguments, with a `Value` for each tensor. Its result need only
have the right elements: it is then given the recorded shape and type.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from pipeline.tracing import lstm
from pipeline.tracing.values import Operand, Value
from pipeline.tracing.views import UntraceableError

Rule = Callable[..., Any]
Axes = Sequence[int] | None


def _plain(kind: str) -> Rule:
    return lambda x, *others: x.map(kind, *others)


def _test(kind: str) -> Rule:
    return lambda x, *others: x.test(kind, *others)


def _logical(kind: str) -> Rule:
    return lambda *values: _test(kind)(*(each.to(torch.bool) for each in values))


def _bitwise(kind: str) -> Rule:
    return lambda x, *others: x.map(kind if x.dtype == torch.bool else f"Bitwise{kind}", *others)


def _is(condition: Value, like: Value) -> Value:
    """1 or 0. To multiply by that is faster than to choose with it."""
    return condition.to(like.dtype)


def _clamp(x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    if isinstance(min, int | float) and isinstance(max, int | float):
        return x.map("Clip", min, max)
    x = x if min is None else x.map("Max", min)
    return x if max is None else x.map("Min", max)


def _pow(x: Value, exponent: Operand) -> Value:
    if exponent == 1:
        return x
    return x * x if exponent == 2 else x.map("Pow", exponent)


def _expm1(x: Value) -> Value:
    """Near 0, exp(x) - 1 would lose all its digits."""
    return (x.to(torch.float64).map("Exp") - 1).to(x.dtype)


def _sigmoid(x: Value) -> Value:
    """ONNX Runtime's own is 0 far sooner, which matters where its logarithm is taken."""
    return (x.map("Neg").map("Exp") + 1).map("Reciprocal")


def _threshold_backward(gradient: Value, x: Value, least: float) -> Value:
    """To multiply by 0 is fast, but keeps a NaN. One in a product reaches the weights anyway."""
    source, is_above = gradient, x.test("Greater", least)
    while source.kind in ("Pad", "Reshape", "Transpose"):
        source = source.inputs[0]
    is_a_product = source.kind in ("FusedMatMul", "Gemm")
    return gradient * _is(is_above, x) if is_a_product else is_above.where(gradient, 0)


def _silu_backward(gradient: Value, x: Value) -> Value:
    gate = x.map("Sigmoid")  # This and x * gate are the forward pass's own nodes.
    return gradient * (gate + x * gate * (1 - gate))


def _softplus_backward(gradient: Value, x: Value, beta: float, threshold: float) -> Value:
    return gradient * (x * beta).map("Sigmoid")


def _elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return (x.map("Relu") + ((x.map("Min", 0) * input_scale).map("Exp") - 1) * alpha) * scale


def _elu_backward(
    gradient: Value, alpha: float, scale: float, input_scale: float, is_result: bool, x: Value
) -> Value:
    if is_result:
        below = (x + alpha * scale) * input_scale
    else:
        below = (x.map("Min", 0) * input_scale).map("Exp") * (alpha * scale * input_scale)
    return gradient * x.test("LessOrEqual", 0).where(below, scale)


def _leaky_relu_backward(gradient: Value, x: Value, slope: float, is_result: bool) -> Value:
    return gradient * (_is(x.test("Greater", 0), x) * (1 - slope) + slope)


def _div(x: Value, y: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode:
        raise UntraceableError("it divides with rounding")
    return x / y


def _remainder(x: Value, y: Operand) -> Value:
    return x - (x / y).map("Floor") * y if x.dtype.is_floating_point else x.map("Mod", y)


#: Their tensors all have one type, and are broadcast against each other.
ELEMENTWISE: dict[str, Rule] = {
    **{name: _plain(name.title()) for name in ("abs", "ceil", "cos", "erf", "exp", "floor", "log")},
    **{name: _plain(name.title()) for name in ("neg", "reciprocal", "relu", "round")},
    **{name: _plain(name.title()) for name in ("sign", "sin", "sqrt", "tanh")},
    **{f"logical_{name}": _logical(name.title()) for name in ("and", "not", "or")},
    **{f"bitwise_{name}": _bitwise(name.title()) for name in ("and", "not", "or")},
    "_to_copy": lambda x: x,
    "add": lambda x, y, alpha=1: x + y * alpha,
    "addcdiv": lambda x, y, z, value=1: x + y / z * value,
    "addcmul": lambda x, y, z, value=1: x + y * z * value,
    "clamp": _clamp,
    "clamp_max": _plain("Min"),
    "clamp_min": _plain("Max"),
    "clone": lambda x: x,
    "copy": lambda target, source, non_blocking=False: source,
    "div": _div,
    "elu": _elu,
    "elu_backward": _elu_backward,
    "eq": _test("Equal"),
    "expm1": _expm1,
    "fill": lambda x, value: x.like(value),
    "ge": _test("GreaterOrEqual"),
    "gt": _test("Greater"),
    "isnan": _test("IsNaN"),
    "le": _test("LessOrEqual"),
    "leaky_relu": lambda x, slope=0.01: x.map("LeakyRelu", alpha=float(slope)),
    "leaky_relu_backward": _leaky_relu_backward,
    "lerp": lambda x, end, weight: x + (end - x) * weight,
    "log1p": lambda x: (x.to(torch.float64) + 1).map("Log"),
    "lt": _test("Less"),
    "masked_fill": lambda x, mask, value: mask.where(x.like(value), x),
    "maximum": _plain("Max"),
    "minimum": _plain("Min"),
    "mul": lambda x, y: x * y,
    "ne": lambda x, y: x.test("Equal", y).test("Not"),
    "pow": _pow,
    "remainder": _remainder,
    "rsqrt": lambda x: x.map("Sqrt").map("Reciprocal"),
    "rsub": lambda x, y, alpha=1: x.like(y) - x * alpha,
    "sgn": _plain("Sign"),
    "sigmoid": _sigmoid,
    "sigmoid_backward": lambda gradient, y: gradient * y * (1 - y),
    "silu": lambda x: x * x.map("Sigmoid"),
    "silu_backward": _silu_backward,
    "softplus": lambda x, beta=1, threshold=20: (x * beta).map("Softplus") * (1 / beta),
    "softplus_backward": _softplus_backward,
    "sub": lambda x, y, alpha=1: x - y * alpha,
    "tanh_backward": lambda gradient, y: gradient * (1 - y * y),
    "threshold_backward": _threshold_backward,
    "where": lambda condition, x, y: condition.where(x, y),
}
#: Of those, the place of an argument that is a mask whatever the others are.
MASKS = {"masked_fill": 1, "where": 0}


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
    return gradient * _clamp(x - target, -delta, delta) * (1 / x.size if reduction == 1 else 1)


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
