"""The device, the threads and the allocator."""

import ctypes
import platform

import torch
from torch import nn

from pipeline.errors import PipelineError

#: Launchers limit this to a job's share of the cores, through OMP_NUM_THREADS.
_CORES = torch.get_num_threads()
#: Below this many weights, a second thread costs more than it gives.
_LARGE = 200_000


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise PipelineError(
            f"device: torch finds {torch.cuda.device_count()} CUDA devices, so there is no "
            f"'{name}'. Use device=cpu, or install a CUDA build of torch."
        )
    return device


def choose_threads(wanted: int | None, policies: list[nn.Module]) -> None:
    large = any(sum(p.numel() for p in policy.parameters()) > _LARGE for policy in policies)
    torch.set_num_threads(wanted or (_CORES if large else 1))


def keep_freed_memory() -> None:
    """glibc hands each large temporary back to the system, and the next must be paged in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-1, 256 * 2**20)  # M_TRIM_THRESHOLD
        mallopt(-3, 32 * 2**20)  # M_MMAP_THRESHOLD
