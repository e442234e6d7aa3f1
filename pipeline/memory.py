"""Refusing, before it is allocated, what cannot fit in this machine's memory."""

import psutil

from pipeline.errors import PipelineError


def check_fits(size: int, what: str, remedy: str = "") -> None:
    total = psutil.virtual_memory().total
    if size > total:
        raise PipelineError(
            f"{what} needs {size / 2**30:,.1f} GiB, and this machine has {total / 2**30:.1f} GiB "
            f"of memory. {remedy}".strip()
        )
