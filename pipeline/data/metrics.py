"""Values gathered between two reports."""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pipeline.data.arrays import Array

_REDUCTIONS: dict[str, dict[str, Any]] = {
    "mean": {"": np.mean},
    "sum": {"": np.sum},
    "latest": {"": lambda values: values[-1]},
    "distribution": {"": np.mean, " Std": np.std, " Min": np.min, " Max": np.max},
}

#: The curve that runs are scored by.
SCORE = "Evaluation/Return"


class MetricAccumulator:
    """Gathers values by name, and reduces them to one point of each curve when asked."""

    def __init__(self) -> None:
        self._values: dict[tuple[str, str], list[ArrayLike]] = defaultdict(list)

    def add(self, name: str, values: ArrayLike, reduction: str = "mean") -> None:
        self._values[name, reduction].append(values)

    def _gathered(self) -> list[tuple[str, str, Array]]:
        return [(*key, np.hstack(parts).astype(float)) for key, parts in self._values.items()]

    def report(self) -> dict[str, float]:
        """Reduce all that was gathered, and start again."""
        gathered = self._gathered()
        self._values.clear()
        return {
            name + suffix: float(reduce(values))
            for name, reduction, values in gathered
            for suffix, reduce in _REDUCTIONS[reduction].items()
            if len(values)
        }

    def state_dict(self) -> dict[str, Any]:
        return {"gathered": self._gathered()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, reduction, values in state["gathered"]:
            self.add(name, values, reduction)
