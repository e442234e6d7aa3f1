"""The device and the threads."""

import torch

from pipeline.errors import PipelineError
from pipeline.fast import switch
from pipeline.fast.threads import choose_threads
from pipeline.training.settings import RunSettings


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


def configure(settings: RunSettings) -> None:
    """Apply the settings that hold for the whole process."""
    switch.enabled = settings.fast_paths
    choose_threads(settings.threads)
