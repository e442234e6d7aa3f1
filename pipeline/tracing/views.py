"""What a recording is made of: operators, and the places in memory that they read and write."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from pipeline.data.arrays import Array

#: The length of a tensor of which only some rows are read, so that its length does not matter.
ANY_LENGTH = -1
#: Calls that are no operator: a tensor whose bytes are the one argument, and random numbers.
CONSTANT, DRAW = "constant", "draw"


class UntraceableError(Exception):
    """Its message completes "It runs as plain torch, since ..."."""


class TensorView(NamedTuple):
    """A tensor, as the elements of a numbered storage that it covers."""

    storage: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def stop(self) -> int:
        """Just past its last element."""
        steps = ((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return self.offset + sum(steps) + 1

    @property
    def order(self) -> list[int]:
        """Its axes as they lie in memory, the outermost first. Those of length 1 lead."""
        axes = range(len(self.shape))
        return sorted(axes, key=lambda axis: (self.shape[axis] != 1, -self.stride[axis]))

    @property
    def is_dense(self) -> bool:
        """Whether it covers each element from `offset` to `stop` once."""
        inner = 1
        for axis in reversed(self.order):
            if self.shape[axis] > 1 and self.stride[axis] != inner:
                return False
            inner *= self.shape[axis]
        return True

    def permuted(self, order: list[int]) -> "TensorView":
        shape, stride = (tuple(each[axis] for axis in order) for each in (self.shape, self.stride))
        return self._replace(shape=shape, stride=stride)

    def with_rank(self, rank: int) -> "TensorView":
        """With leading axes of length 1, as broadcasting adds them."""
        more = rank - len(self.shape)
        return self._replace(shape=(1,) * more + self.shape, stride=(0,) * more + self.stride)

    def unexpanded(self) -> "TensorView":
        """With a length of 1 along each axis that only repeats."""
        pairs = list(zip(self.shape, self.stride, strict=True))
        shape = tuple(size if step else 1 for size, step in pairs)
        return self._replace(shape=shape, stride=tuple(step * (size != 1) for size, step in pairs))

    def elements(self) -> Array:
        """In its own shape, the place of each element in the storage."""
        places = np.array(self.offset)
        for size, step in zip(self.shape, self.stride, strict=True):
            places = np.add.outer(places, np.arange(size) * step)
        return places

    def overlaps(self, other: "TensorView") -> bool:
        if self.stop <= other.offset or other.stop <= self.offset:
            return False
        if self.is_dense or other.is_dense:
            return True
        return bool(np.isin(self.elements(), other.elements(), kind="table").any())


class Call(NamedTuple):
    """One of torch's operators. Each tensor among its arguments is a `TensorView`."""

    operator: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: tuple[TensorView, ...]
