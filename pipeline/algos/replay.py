"""Drawing minibatches from a replay ring."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from pipeline.data.arrays import NONE, Array
from pipeline.data.sequences import follow
from pipeline.data.table import Table
from pipeline.nets.batch import Batch, picked, read, tensor
from pipeline.nets.memory import Runs
from pipeline.nets.policy import Policy

Network = Callable[[Sequence[Tensor], Runs | None, Tensor | None], Tensor]


@dataclass(slots=True)
class View:
    """N rows to evaluate networks on. With memory, they are picked out of longer runs."""

    inputs: Sequence[Tensor]
    mask: Tensor | None  # [N, choices]
    runs: Runs | None = None
    memory: Tensor | None = None
    wanted: Tensor | None = None  # [N] places among the runs' rows

    def __call__(self, network: Network) -> Tensor:
        result = network(self.inputs, self.runs, self.memory)
        return result if self.wanted is None else result.index_select(0, self.wanted)


@dataclass(slots=True)
class Replayed:
    path: Array  # [N, n + 1] a row and those after it; the last repeats where a life ends sooner
    now: View
    later: View
    unit: Tensor | None  # [N, continuous] what was done, in -1..1
    one_hot: Tensor | None  # [N, choices, 1]


def replay(
    table: Table, rng: np.random.Generator, policy: Policy, size: int, n_step: int, burn_in: int
) -> Replayed:
    """About `size` transitions, uniformly and with replacement."""
    device, spec, length = policy.device, table.spec.actions, policy.settings.sequence_length
    rows = _with_an_outcome(table, rng, size // length)
    if policy.memory is None:
        path = _path(table, rows, n_step)
        batch = Batch.of(table, np.concatenate([rows, path[:, -1]]), device)
        inputs, mask = policy.inputs.forward(batch.obs), batch.mask
        now, later = (
            View([x[half] for x in inputs], None if mask is None else mask[half])
            for half in (slice(len(rows)), slice(len(rows), None))
        )
        continuous, discrete = batch.continuous[: len(rows)], batch.discrete[: len(rows)]
    else:
        runs, learnt = _burnt_in(table, rows, length, burn_in, n_step)
        path = _path(table, runs.rows[learnt], n_step)
        ahead = learnt + (path[:, 1:] != path[:, :-1]).sum(axis=1)
        batch = Batch.of(table, runs.rows, device)
        inputs = policy.inputs.forward(batch.obs)
        (memory,) = read(table, ["memory"], runs.first, device)
        now, later = (
            View(inputs, None if batch.mask is None else batch.mask[places], runs, memory, places)
            for places in (tensor(learnt, device), tensor(ahead, device))
        )
        continuous, discrete = picked((batch.continuous, batch.discrete), tensor(learnt, device))
    return Replayed(
        path,
        now,
        later,
        policy.actions.unit(continuous) if spec.continuous else None,
        policy.actions.one_hot(discrete.float())[:, :, None] if spec.branches else None,
    )


def _with_an_outcome(table: Table, rng: np.random.Generator, count: int) -> Array:
    following, rows = table["next"], np.empty(0, np.int64)
    while len(rows) < count:
        drawn = rng.integers(len(table), size=2 * count)
        rows = np.concatenate([rows, drawn[following[drawn] != NONE]])
    return rows[:count]


def _path(table: Table, rows: Array, n_step: int) -> Array:
    path = [rows]
    for _ in range(n_step):
        following = table["next"][path[-1]]
        path.append(np.where(following == NONE, path[-1], following))
    return np.stack(path, axis=1)


def _burnt_in(
    table: Table, rows: Array, length: int, burn_in: int, n_step: int
) -> tuple[Runs, Array]:
    """The runs of `length` that hold `rows`, each with what comes just before and after it.

    Also returns the places, among the runs' rows, of the transitions to learn from.
    """
    earlier = follow(table["previous"], rows, length + burn_in)
    into_run = table["age"][rows] % length
    back = np.minimum(into_run + burn_in, (earlier != NONE).sum(axis=1) - 1)
    matrix = follow(table["next"], earlier[np.arange(len(rows)), back], burn_in + length + n_step)
    position = np.arange(matrix.shape[1]) - (back - into_run)[:, None]
    learnt = (position >= 0) & (position < length) & (table["next"][matrix] != NONE)
    return Runs.of(matrix), np.flatnonzero(learnt[matrix != NONE])
