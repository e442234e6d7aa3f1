"""Torch's views and in-place changes, as ONNX values that never change."""

from collections import defaultdict
from itertools import pairwise

import numpy as np

from pipeline.tracing.values import Graph, Value
from pipeline.tracing.views import ANY_LENGTH, TensorView, UntraceableError

Write = tuple[TensorView, Value]


class Storages:
    """Keeps what was written to each storage, and works out from that what any view holds."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._writes: dict[int, list[Write]] = defaultdict(list)

    def write(self, view: TensorView, value: Value) -> None:
        if ANY_LENGTH in view.shape:
            self._writes[view.storage].append((view, value))
        elif view.size:
            value = value.to(view.dtype).expand(view.shape).transpose(view.order)
            self._writes[view.storage].append((view.permuted(view.order).unexpanded(), value))

    def read(self, view: TensorView) -> Value:
        if not view.size:
            return self._graph.constant(np.zeros([max(n, 0) for n in view.shape]), view.dtype)
        if ANY_LENGTH in view.shape:
            return self._writes[view.storage][0][1]
        return self.read_unexpanded(view).expand(view.shape)

    def read_unexpanded(self, view: TensorView) -> Value:
        """With a length of 1 along each axis that only repeats, for an operator to broadcast."""
        view = view.unexpanded()
        order = view.order
        ordered = view.permuted(order)
        return self._in_order(ordered).reshape(ordered.shape).transpose(np.argsort(order).tolist())

    def _in_order(self, view: TensorView) -> Value:
        """The elements of a view whose axes are as they lie in memory, in any shape."""
        writes = self._writes[view.storage]
        written, value = next(each for each in reversed(writes) if each[0].overlaps(view))
        if written.dtype != view.dtype:
            raise UntraceableError("it views a tensor as another type")
        if _squeezed(written) == _squeezed(view):
            return value
        if view.is_dense:
            return self._graph.concat(self._pieces(writes, view.offset, view.stop), 0)
        start, stop = written.offset, written.stop
        if not (written.is_dense and start <= view.offset and view.stop <= stop):
            start, stop = view.offset, view.stop
        flat = self._graph.concat(self._pieces(writes, start, stop), 0)
        return _strided(flat, view._replace(offset=view.offset - start))

    def _pieces(self, writes: list[Write], start: int, stop: int) -> list[Value]:
        """Flat values that together hold the storage's elements from `start` to `stop`."""
        if start >= stop:
            return []
        last = next(
            place
            for place in reversed(range(len(writes)))
            if writes[place][0].offset < stop and start < writes[place][0].stop
        )
        (view, value), earlier = writes[last], writes[:last]
        if not view.is_dense:
            low, high = min(start, view.offset), max(stop, view.stop)
            under = self._graph.concat(self._pieces(earlier, low, high), 0)
            places = self._graph.ints(view.elements().ravel() - low)
            over = under.shaped(under.shape, "ScatterElements", places, value.flat())
            return [over.slice([start - low], [stop - low])]
        low, high = max(start, view.offset), min(stop, view.stop)
        own = value.flat().slice([low - view.offset], [high - view.offset])
        return [*self._pieces(earlier, start, low), own, *self._pieces(earlier, high, stop)]


def _squeezed(view: TensorView) -> tuple[int, list[tuple[int, int]]]:
    return view.offset, [axis for axis in zip(view.shape, view.stride, strict=True) if axis[0] > 1]


def _strided(flat: Value, view: TensorView) -> Value:
    """Where each stride divides the one before, the view is a box in a grid, which is a slice."""
    sizes, strides = zip(*_squeezed(view)[1], strict=True)
    bounds = list(pairwise([flat.size, *strides, 1]))
    if all(outer % inner == 0 for outer, inner in bounds):
        grid = [outer // inner for outer, inner in bounds]
        starts = [int(each) for each in np.unravel_index(view.offset, grid)]
        stops = [start + size for start, size in zip(starts, [*sizes, 1], strict=True)]
        if all(stop <= length for stop, length in zip(stops, grid, strict=True)):
            return flat.reshape(grid).slice(starts, stops)
    return flat.shaped(view.shape, "Gather", flat.graph.ints(view.elements()))
