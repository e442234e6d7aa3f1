"""Making the runs of one task comparable, when some of them failed or were stopped."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pipeline.tracking.history import FAILED, STOPPED, RunHistory

#: A run that was stopped before this share of the usual length was only a try.
_SHORTEST = 0.25


def was_only_a_try(run: RunHistory, others: Sequence[RunHistory]) -> bool:
    """Cutting the `others` to its length would leave nothing to compare."""
    usual = np.median([each.x["steps"][-1] for each in others if each.status != FAILED])
    return run.status == STOPPED and bool(run.x["steps"][-1] < _SHORTEST * usual)


def shared_step(runs: Sequence[RunHistory]) -> float | None:
    """The last that all the stopped runs reached, if another run went further."""
    ends = [run.x["steps"][-1] for run in runs if run.status == STOPPED]
    longest = max((run.x["steps"][-1] for run in runs if run.status != FAILED), default=0)
    return float(min(ends)) if ends and min(ends) < longest else None


def as_counted(run: RunHistory, worst: float, step: float | None) -> RunHistory:
    """A failed run gives no policy, so it has the `worst` score. Any other is cut at `step`."""
    if run.status == FAILED:
        x = {axis: values[-1:] if len(values) else np.zeros(1) for axis, values in run.x.items()}
        return replace(run, x=x, values=np.array([worst]))
    steps = run.x["steps"]
    if step is None or step >= steps[-1]:
        return run
    at = max(step, steps[0])  # With no earlier score, its first is the nearest.
    x = {axis: np.append(v[steps < at], np.interp(at, steps, v)) for axis, v in run.x.items()}
    values = np.append(run.values[steps < at], np.interp(at, steps, run.values))
    return replace(run, x=x, values=values)
