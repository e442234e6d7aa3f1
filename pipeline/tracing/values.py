"""The nodes of an ONNX graph, written with Python's operators."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import torch

from pipeline.data.arrays import Array
from pipeline.tracing.views import UntraceableError

Shape: TypeAlias = tuple[int, ...]

#: Each type's name in NumPy, and its number in ONNX.
DTYPES: dict[torch.dtype, tuple[Any, int]] = {
    torch.float32: (np.float32, 1),
    torch.uint8: (np.uint8, 2),
    torch.int32: (np.int32, 6),
    torch.int64: (np.int64, 7),
    torch.bool: (np.bool_, 9),
    torch.float64: (np.float64, 11),
}
#: The types of nodes that are no operator.
INPUT, INITIALIZER = "input", "initializer"


class Graph:
    """Makes nodes, each after its inputs. Asked for the same node twice, it gives the first."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.nodes: dict[Any, Value] = {}

    def node(
        self, kind: str, inputs: Sequence["Value"], shape: Shape, dtype: torch.dtype, **options: Any
    ) -> "Value":
        if dtype not in DTYPES:
            raise UntraceableError(f"it computes in {dtype}")
        key = (kind, *inputs, shape, dtype, *options.items())
        if key not in self.nodes:
            name = f"{kind}_{len(self.nodes)}"
            self.nodes[key] = Value(self, name, kind, tuple(inputs), options, shape, dtype)
        return self.nodes[key]

    def input(self, shape: Shape, dtype: torch.dtype) -> "Value":
        return self.node(INPUT, (), shape, dtype, number=len(self.nodes))

    def constant(self, values: Array | Sequence[int] | float, dtype: torch.dtype) -> "Value":
        array = np.asarray(values, DTYPES[dtype][0])
        return self.node(INITIALIZER, (), array.shape, dtype, data=array.tobytes())

    def ints(self, values: Array | Sequence[int]) -> "Value":
        return self.constant(values, torch.int64)

    def concat(self, parts: Sequence["Value"], axis: int) -> "Value":
        first, length = parts[0], sum(part.shape[axis] for part in parts)
        if len(parts) == 1:
            return first
        shape = (*first.shape[:axis], length, *first.shape[axis + 1 :])
        return self.node("Concat", parts, shape, first.dtype, axis=axis)


@dataclass(eq=False, slots=True)
class Value:
    """A node, and the tensor that it gives."""

    graph: Graph = field(repr=False)
    name: str
    kind: str
    inputs: tuple["Value", ...] = field(repr=False)
    options: dict[str, Any] = field(repr=False)
    shape: Shape
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def like(self, operand: "Operand") -> "Value":
        return operand if isinstance(operand, Value) else self.graph.constant(operand, self.dtype)

    def shaped(self, shape: Sequence[int], kind: str, *others: "Value", **options: Any) -> "Value":
        """An operator whose result has this shape."""
        return self.graph.node(kind, (self, *others), tuple(shape), self.dtype, **options)

    def map(self, kind: str, *operands: "Operand", **options: Any) -> "Value":
        """An elementwise operator."""
        others = [self.like(each) for each in operands]
        return self.shaped(_broadcast(self, *others), kind, *others, **options)

    def test(self, kind: str, *operands: "Operand") -> "Value":
        """An elementwise operator that gives True or False."""
        inputs = [self, *map(self.like, operands)]
        return self.graph.node(kind, inputs, _broadcast(*inputs), torch.bool)

    def where(self, chosen: "Value", otherwise: "Operand") -> "Value":
        inputs = [self, chosen, chosen.like(otherwise)]
        return self.graph.node("Where", inputs, _broadcast(*inputs), chosen.dtype)

    def __add__(self, other: "Operand") -> "Value":
        return self.map("Add", other)

    def __sub__(self, other: "Operand") -> "Value":
        return self.map("Sub", other)

    def __rsub__(self, other: float) -> "Value":
        return self.like(other) - self

    def __mul__(self, other: "Operand") -> "Value":
        is_one = not isinstance(other, Value) and other == 1
        return self if is_one else self.map("Mul", other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self.map("Div", other)

    def __matmul__(self, other: "Value") -> "Value":
        return self.product(other)

    def product(self, other: "Value", bias: "Value | None" = None) -> "Value":
        """It reads a transposed operand where it lies."""
        shape = (*self.shape[:-1], other.shape[-1])
        (a, flip_a), (b, flip_b) = self._untransposed(), other._untransposed()
        if len(shape) == 2:
            more = [] if bias is None else [bias]
            return a.shaped(shape, "Gemm", b, *more, transA=flip_a, transB=flip_b)
        product = a.shaped(shape, "FusedMatMul", b, transA=flip_a, transB=flip_b)
        return product if bias is None else product + bias

    def _untransposed(self) -> tuple["Value", int]:
        *batch, rows, columns = range(len(self.shape))
        is_swapped = self.kind == "Transpose" and self.options["perm"] == (*batch, columns, rows)
        return (self.inputs[0], 1) if is_swapped else (self, 0)

    def to(self, dtype: torch.dtype) -> "Value":
        if dtype == self.dtype:
            return self
        return self.graph.node("Cast", [self], self.shape, dtype, to=DTYPES.get(dtype, (0, 0))[1])

    def reshape(self, shape: Sequence[int]) -> "Value":
        source = self.inputs[0] if self.kind == "Reshape" else self
        if source.shape == tuple(shape):
            return source
        return source.shaped(shape, "Reshape", self.graph.ints(shape), allowzero=1)

    def flat(self) -> "Value":
        return self.reshape([self.size])

    def expand(self, shape: Sequence[int]) -> "Value":
        if self.size == math.prod(shape):
            return self.reshape(shape)
        return self.shaped(shape, "Expand", self.graph.ints(shape))

    def transpose(self, order: Sequence[int]) -> "Value":
        shape = [self.shape[axis] for axis in order]
        moved = [axis for axis in order if self.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(shape)
        if self.kind == "Transpose":
            return self.inputs[0].transpose([self.options["perm"][axis] for axis in order])
        return self.shaped(shape, "Transpose", perm=tuple(order))

    def slice(self, starts: Sequence[int], stops: Sequence[int]) -> "Value":
        shape = tuple(stop - start for start, stop in zip(starts, stops, strict=True))
        if shape == self.shape:
            return self
        return self.shaped(shape, "Slice", self.graph.ints(starts), self.graph.ints(stops))

    def reduce(self, kind: str, axes: Sequence[int]) -> "Value":
        """The reduced axes stay, with a length of 1."""
        axes = sorted(axis % max(len(self.shape), 1) for axis in axes)
        shape = [1 if axis in axes else size for axis, size in enumerate(self.shape)]
        if math.prod(shape) == self.size:
            return self
        return self.shaped(shape, kind, self.graph.ints(axes))

    def sum(self, axes: Sequence[int]) -> "Value":
        """Where the axes are next to each other, a product with ones is many times the faster."""
        total = self.reduce("ReduceSum", axes)
        if total is self or self.dtype != torch.float32 or total.size == 1:
            return total
        summed = [axis for axis, size in enumerate(total.shape) if size != self.shape[axis]]
        outer, inner = math.prod(self.shape[: summed[0]]), math.prod(self.shape[summed[-1] + 1 :])
        if outer * inner != total.size:
            return total
        count = self.size // total.size
        ones = self.graph.constant(np.ones((1, count)), self.dtype)
        if outer == 1:
            return (ones @ self.reshape([count, inner])).reshape(total.shape)
        if inner == 1:
            return (ones @ self.reshape([outer, count]).transpose([1, 0])).reshape(total.shape)
        rows = self.reshape([outer, count, inner])
        return ones.shaped([outer, 1, inner], "MatMul", rows).reshape(total.shape)

    def mean(self, axes: Sequence[int]) -> "Value":
        total = self.sum(axes)
        return total * (total.size / self.size)


Operand: TypeAlias = Value | float


def _broadcast(*values: Value) -> Shape:
    shapes = {value.shape for value in values if value.shape}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
