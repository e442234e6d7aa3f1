"""How the cores are used. Like torch's own count of threads, this is set for the whole process.

Torch's threads share out each operation and wait for one another after it. That pays only for a
large network, and costs dearly when the game or another run wants a core. So where an update has
jobs that are apart, half of the cores go to a helper thread, which takes whole jobs.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import torch
from threadpoolctl import threadpool_limits

Result = TypeVar("Result")

#: Launchers limit this to a job's share of the cores, through OMP_NUM_THREADS.
_CORES = torch.get_num_threads()
#: Below this many weights, sharing out an operation costs more than it gives.
_LARGE = 200_000
_helpers: list[ThreadPoolExecutor] = []  # one, or none


def choose_threads(wanted: int | None, weights: int = 0, helper_has_work: bool = False) -> None:
    """`weights` are the largest policy's."""
    threads = wanted or _CORES
    helped = helper_has_work and threads > 1
    each = threads // (1 + helped) if wanted or weights > _LARGE else 1
    # NumPy's products are tiny here, and its idle threads spin on the cores that the game needs.
    threadpool_limits(1, "blas")
    torch.set_num_threads(each)
    _helpers[:] = [_helper(each, os.getpid())] if helped else []


@contextmanager
def restoring_threads() -> Iterator[None]:
    """For a caller whose own work goes on afterwards."""
    before = torch.get_num_threads()
    try:
        with threadpool_limits():
            yield
    finally:
        torch.set_num_threads(before)


@cache
def _helper(threads: int, process: int) -> ThreadPoolExecutor:
    """One for each process, since a fork copies the executor but not its thread."""
    return ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(threads,))


def run(jobs: Sequence[Callable[[], Result]], sharing: bool) -> list[Result]:
    """The results of jobs that write nothing in common. The helper may take the first half."""
    half, differentiating = len(jobs) // 2, torch.is_grad_enabled()
    if not (sharing and half and _helpers):
        return [job() for job in jobs]

    def first_half() -> list[Result]:
        with torch.set_grad_enabled(differentiating):  # Each thread has its own setting.
            return [job() for job in jobs[:half]]

    helped = _helpers[0].submit(first_half)
    try:
        own = [job() for job in jobs[half:]]
    finally:
        wait([helped])
    return helped.result() + own
