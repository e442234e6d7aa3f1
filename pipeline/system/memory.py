"""Refusing, before it is allocated, what cannot fit in memory."""

import sys

import psutil

from pipeline.errors import PipelineError


def check_fits(size: int, what: str, remedy: str = "") -> None:
    limit, whose = psutil.virtual_memory().total, "this machine has"
    if sys.platform == "linux":
        process = psutil.Process()
        allowed = process.rlimit(psutil.RLIMIT_AS)[0]
        left = allowed - process.memory_info().vms
        if allowed != psutil.RLIM_INFINITY and left < limit:
            limit, whose = left, "ulimit -v leaves this process"
    if size > limit:
        raise PipelineError(
            f"{what} needs {size / 2**30:,.1f} GiB, and {whose} {limit / 2**30:.1f} GiB of "
            f"memory. {remedy}".strip()
        )
