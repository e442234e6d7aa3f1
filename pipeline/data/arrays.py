"""The array type, and growth for arrays that are indexed by slot."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

#: In an array of row numbers: there is no such row.
NONE = -1


def grown(array: Array, length: int, fill: Any = 0) -> Array:
    """`array` with at least `length` rows. It doubles, so that growing costs constant time."""
    if length <= len(array):
        return array
    larger = np.full((max(length, 2 * len(array)), *array.shape[1:]), fill, array.dtype)
    larger[: len(array)] = array
    return larger
