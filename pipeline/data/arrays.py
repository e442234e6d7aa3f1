"""The array type, and helpers for the small arrays of one tick."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

#: In an array of row numbers: there is no such row.
NONE = -1


def required_length(numbers: Array) -> int:
    """The length that these indices need. On a tick's few agents, `max` takes five times longer."""
    return int(numbers[numbers.argmax()]) + 1


def every(values: Array) -> bool:
    """`values.all()`, which likewise spends longer on setting up than on a few agents."""
    return int(np.count_nonzero(values)) == values.size


def grown(array: Array, length: int, fill: Any = 0) -> Array:
    """`array` with at least `length` rows. It doubles, so that growing costs constant time."""
    if length <= len(array):
        return array
    larger = np.full((max(length, 2 * len(array)), *array.shape[1:]), fill, array.dtype)
    larger[: len(array)] = array
    return larger


def counts_up(lengths: Array) -> Array:
    """0, 1, ... length - 1 for each length in turn."""
    starts: Array = np.repeat(lengths.cumsum() - lengths, lengths)
    return np.arange(len(starts)) - starts


def discounted_sum(term: Array, decay: Array, next_row: Array) -> Array:
    """Solve x = term + decay * x[next_row], all [R]. `decay` is 0 where a chain ends.

    Each pass doubles the reach, so chains of length L take log2(L) passes.
    """
    while decay.any():
        term = term + decay * term[next_row]
        decay = decay * decay[next_row]
        next_row = next_row[next_row]
    return term
