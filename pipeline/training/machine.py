"""The device, the threads and the allocator."""

import logging

import numpy as np
import torch

from pipeline.algos.settings import AlgoSettings
from pipeline.data.specs import BehaviorSpec
from pipeline.errors import PipelineError
from pipeline.nets.policy import Policy
from pipeline.nets.threads import choose_threads
from pipeline.tracing import traced
from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)
#: The operations in a policy's pass over one batch from which a GPU is the faster. With fewer, a
#: gradient step waits on launching kernels. docs/speed.md has the figures on both sides of this.
_WORTH_A_GPU = 2e8


def choose_device(name: str, spec: BehaviorSpec, algo: AlgoSettings) -> torch.device:
    """Where one learner updates."""
    if name != "auto":
        return torch.device(name)
    if not torch.cuda.is_available():
        log.info("device=auto chose the CPU, since torch finds no GPU.")
        return torch.device("cpu")
    work = algo.batch_size * _operations(spec, algo)
    wanted = work >= _WORTH_A_GPU
    log.info(
        "device=auto chose the %s: a batch is %.2g operations, and a GPU pays from %.0g.",
        *("GPU" if wanted else "CPU", work, _WORTH_A_GPU),
    )
    return torch.device("cuda" if wanted else "cpu")


def _operations(spec: BehaviorSpec, algo: AlgoSettings) -> int:
    """Of the policy, for one row."""
    from torch.utils.flop_counter import FlopCounterMode  # Only now, since it is slow to import.

    with torch.random.fork_rng(devices=[]), torch.no_grad():
        policy = Policy(spec, algo.network, "clip")
        obs = [torch.zeros(1, *sensor.shape) for sensor in policy.spec.sensors]
        with FlopCounterMode(display=False) as counter:
            policy.step(obs, torch.zeros(1, algo.network.memory_size))
    return int(counter.get_total_flops())


def configure(settings: RunSettings) -> None:
    """Apply the settings that hold for the whole process."""
    kind, _, number = settings.device.partition(":")
    if kind == "cuda" and int(number or 0) >= torch.cuda.device_count():
        raise PipelineError(
            f"device: torch finds {torch.cuda.device_count()} CUDA devices, so there is no "
            f"'{settings.device}'. Use device=cpu, or install a CUDA build of torch."
        )
    traced.enabled = settings.fast_paths
    choose_threads(settings.threads)
    # glibc hands freed arrays back to the system, to be paged in again at each gradient step, until
    # it has seen a larger one freed. That would take two fifths of the group critic's time.
    np.empty(31 * 2**20, np.uint8)
