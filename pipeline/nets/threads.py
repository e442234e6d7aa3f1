"""How many cores the networks use. Like torch's own count, this is set for the whole process.

Threads share out each operation and wait for one another after it. That pays only for a large
network, and costs dearly when the game or another run wants a core.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from threadpoolctl import threadpool_limits

#: Launchers limit this to a job's share of the cores, through OMP_NUM_THREADS.
_CORES = torch.get_num_threads()
#: Below this many weights, sharing out an operation costs more than it gives.
_LARGE = 200_000


def choose_threads(wanted: int | None, weights: int = 0) -> None:
    """`weights` are the largest policy's."""
    # NumPy's products are tiny here, and its idle threads spin on the cores that the game needs.
    threadpool_limits(1, "blas")
    torch.set_num_threads(wanted or (_CORES if weights > _LARGE else 1))


@contextmanager
def restoring_threads() -> Iterator[None]:
    """For a caller whose own work goes on afterwards."""
    before = torch.get_num_threads()
    try:
        with threadpool_limits():
            yield
    finally:
        torch.set_num_threads(before)
