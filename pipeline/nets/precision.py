"""bfloat16 for the convolutions of an update, on a processor that has it.

Weights, gradients and Adam stay float32. So do acting, evaluation and the exported model.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

#: A processor with no instructions for it is slower at it than at float32.
HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()
_is_allowed = ContextVar("bfloat16", default=False)


@contextmanager
def allowing_bfloat16(allowed: bool) -> Iterator[None]:
    """On this thread alone, since another may be acting."""
    before = _is_allowed.set(allowed and HAS_BFLOAT16)
    try:
        yield
    finally:
        _is_allowed.reset(before)


def precision_for(images: Tensor) -> torch.dtype:
    return torch.bfloat16 if _is_allowed.get() and images.is_cpu else torch.float32
