"""Torch's elementwise operators in terms of ONNX's. `operators.py` has the others."""

from collections.abc import Callable
from typing import Any

import torch

from pipeline.tracing.values import Operand, Value
from pipeline.tracing.views import UntraceableError

Rule = Callable[..., Any]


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


def clamp(x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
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
    "clamp": clamp,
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
