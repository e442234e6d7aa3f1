"""An experiment-tracked reinforcement-learning trainer. `docs/api.md` describes these names.

They are imported on first use, so that environment workers do not have to load torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.api import evaluate, explain, load_policy, record, save_demos, train
    from pipeline.demos.episodes import Episode
    from pipeline.training.callbacks import Callback, Training

__all__ = [
    "Callback",
    "Episode",
    "Training",
    "evaluate",
    "explain",
    "load_policy",
    "record",
    "save_demos",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'pipeline' has no attribute '{name}'")
    return getattr(importlib.import_module("pipeline.api"), name)
