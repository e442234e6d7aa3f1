"""The array type, and helpers for the small arrays of one tick."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

#: In an array of row numbers: there is no such row.
NONE = -1
_CHUNK_ROWS, _CHUNK_BYTES = 1024, 2**22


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
    shape = (max(length, 2 * len(array)), *array.shape[1:])
    # Zeros take no memory until they are written.
    larger = np.full(shape, fill, array.dtype) if fill else np.zeros(shape, array.dtype)
    larger[: len(array)] = array
    return larger


def round_length(length: int | np.integer[Any], up: bool = True) -> int:
    """The nearest of eight lengths an octave. A traced function needs a graph for each shape."""
    step = 1 << max(int(length).bit_length() - 4, 0)
    return int(length + (step - 1) * up) // step * step


def padded(array: Array, length: int | None = None) -> Array:
    """With its rows repeated from the first, up to `length` or else to a round length."""
    length = round_length(len(array)) if length is None else length
    return array if length == len(array) else array.take(np.arange(length), 0, mode="wrap")


def in_chunks(rows: Array, row_bytes: int) -> list[Array]:
    """Few enough rows at a time that work on them stays in the processor's cache."""
    size = min(max(_CHUNK_BYTES // max(row_bytes, 1), 16), _CHUNK_ROWS)
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def counts_up(lengths: Array) -> Array:
    """0, 1, ... length - 1 for each length in turn."""
    starts: Array = np.repeat(lengths.cumsum() - lengths, lengths)
    return np.arange(len(starts)) - starts


def chain_ends(links: Array) -> Array:
    """[R] the row at which each row's chain of `links` ends, in log2(length) passes."""
    end = np.where(links == NONE, np.arange(len(links)), links)
    while (end[end] != end).any():
        end = end[end]
    return end


def discounted_sum(term: Array, decay: Array, next_row: Array) -> Array:
    """Solve x = term + decay * x[next_row], all [R]. `decay` is 0 where a chain ends.

    Each pass doubles the reach, so chains of length L take log2(L) passes.
    """
    while decay.any():
        term = term + decay * term[next_row]
        decay = decay * decay[next_row]
        next_row = next_row[next_row]
    return term
