"""Large matrix products on the CPU, by the faster of torch's two libraries.

The usual one, MKL, leaves AVX-512 unused on AMD's processors. There oneDNN is twice as fast.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

#: With fewer multiplications than this, calling oneDNN costs more than it saves.
LARGE = (
    2**22
    if torch.backends.cpu.get_cpu_capability() == "AVX512"
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    else math.inf
)
#: oneDNN keeps compiled code for each shape that it meets, so batches are padded to a multiple.
_ROWS = 64


def _by_rows(left: Tensor, right: Tensor) -> Tensor:
    """left @ right.T"""
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(left, right, None, "none", [], "")
    return result


class _ByRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        return _by_rows(left, right)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (left, right), (to_left, to_right) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _differentiably(slope, right.T) if to_left else None,
            _differentiably(slope.T, left.T) if to_right else None,
        )


_differentiably: Callable[[Tensor, Tensor], Tensor] = _ByRows.apply


def through(layer: nn.Linear, x: Tensor) -> Tensor:
    """`layer(x)`"""
    # Where one side is narrow, moving the data takes longer than multiplying it.
    wide = min(layer.in_features, layer.out_features) >= 64
    tracing = torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
    # Twice the size, since autograd adds to the call's cost.
    if tracing or not (wide and x.is_cpu) or x.numel() * layer.out_features < 2 * LARGE:
        return functional.linear(x, layer.weight, layer.bias)
    rows = x.reshape(-1, layer.in_features).contiguous()
    count = rows.shape[0]
    if spare := -count % _ROWS:
        rows = torch.cat([rows, rows.new_zeros(spare, layer.in_features)])
    rows = _differentiably(rows, layer.weight).add_(layer.bias)
    return (rows[:count] if spare else rows).view(*x.shape[:-1], -1)


def product(left: Tensor, right: Tensor) -> Tensor:
    """`torch.bmm`, for tensors that need no gradient."""
    if left.shape[1] * right.shape[1] * right.shape[2] < LARGE:
        return torch.bmm(left, right)
    right = right.mT
    parts = [_by_rows(left[index], right[index]) for index in range(left.shape[0])]
    return torch.stack(parts) if len(parts) > 1 else parts[0][None]
