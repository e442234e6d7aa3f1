"""The replay buffer, and drawing minibatches from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from pipeline.algos.base import check_fits_in_memory
from pipeline.data.arrays import NONE, Array
from pipeline.data.sequences import follow
from pipeline.data.specs import BehaviorSpec
from pipeline.data.table import Table
from pipeline.nets.batch import Batch, read, select_rows, tensor
from pipeline.nets.lstm import Sequences
from pipeline.nets.policy import Policy
from pipeline.nets.q_critics import QCritics

_BLOCK_BYTES = 2**23


class ReplayBuffer(Table):
    """The replay buffer: a table used as a ring. Resumed at another size, it keeps the newest."""

    def __init__(self, spec: BehaviorSpec, ring: int, **extra: int) -> None:
        check_fits_in_memory(spec, ring, **extra)
        super().__init__(spec, ring, **extra)

    def pin(self, recordings: Table) -> None:
        check_fits_in_memory(self.spec, self.capacity + len(recordings))
        super().pin(recordings)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"pinned": self.pinned}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        columns, cursor, pinned = state["columns"], state["cursor"], state.get("pinned", 0)
        if pinned != self.pinned:
            self._make_room_to_pin(pinned)
        saved = len(columns["next"])
        kept = np.arange(saved)  # The saved rows, in the order that they will have here.
        if saved > self.capacity:
            newest = np.roll(kept[pinned:], pinned - cursor)[pinned - self.capacity :]
            kept, cursor = np.append(kept[:pinned], newest), self.capacity
        place = np.full(saved + 1, NONE)  # The spare last entry maps NONE to itself.
        place[kept] = np.arange(len(kept))

        # Observations are nearly all of the bytes, so they come afterwards, a block at a time.
        small = {name: 0 if name in self.sensors else columns[name][kept] for name in columns}
        small |= {name: place[small[name]] for name in ("next", "previous")}
        pending = place[state["pending"]]
        super().load_state_dict(state | {"columns": small, "pending": pending, "cursor": cursor})
        block = max(_BLOCK_BYTES // self.row_bytes(self.spec), 1)
        for start in range(0, saved, block):
            rows = place[:saved][start : start + block]
            for name in self.sensors:
                self[name][rows[rows != NONE]] = columns[name][start : start + block][rows != NONE]


@dataclass(slots=True)
class States:
    """N rows to evaluate networks on. With memory, they are picked out of longer sequences."""

    inputs: Sequence[Tensor]  # preprocessed for the policy
    critic_inputs: Sequence[Tensor]
    mask: Tensor | None  # [N, choices]
    sequences: Sequences | None = None
    memory: Tensor | None = None
    wanted: Tensor | None = None  # [N] places among the sequences' rows

    def outputs(self, policy: Policy) -> Tensor:
        return self._picked(policy(self.inputs, self.sequences, self.memory))

    def features(self, critics: QCritics) -> Tensor:
        return self._picked(critics.state(self.critic_inputs, self.sequences, self.memory))

    def _picked(self, values: Tensor) -> Tensor:
        return values if self.wanted is None else values.index_select(0, self.wanted)


@dataclass(slots=True)
class ReplayBatch:
    """N transitions of n steps each."""

    path: Array  # [N, n + 1] a row and those after it; the last repeats where a life ends sooner
    first: States  # N rows: path[:, 0]
    following: States  # n * N rows: path[:, 1], then path[:, 2], and so on
    last: States  # N rows: path[:, -1], which are also the last of `following`
    action: Tensor | None  # [N, continuous] what was done, in -1..1
    one_hot: Tensor | None  # [N, choices, 1]
    taken: tuple[Tensor, Tensor]  # the same as the table holds it: continuous, and discrete

    @property
    def rows(self) -> Array:
        return self.path[:, 0]


def sample_batch(
    table: Table,
    rng: np.random.Generator,
    policy: Policy,
    critics: QCritics,
    size: int,
    n_step: int,
    burn_in: int,
    pinned_share: float = 0.0,
) -> ReplayBatch:
    """`size` transitions, uniformly and with replacement from each part of the table.

    With memory they come in whole sequences, so there may be a few more.
    """
    device, spec, length = policy.device, table.spec.actions, policy.settings.sequence_length
    rows = np.concatenate(
        [
            _sequence_starts(table, rng, *part, length)
            for part in parts_of(table, size, pinned_share)
        ]
    )
    if policy.memory is None:
        path = _path(table, rows, n_step)
        batch = Batch.of(table, path.T.ravel(), device)
        ours, theirs = policy.inputs(batch.obs), critics.inputs(batch.obs)
        masks = batch.mask
        first, following, last = (
            States(
                [x[s] for x in ours], [x[s] for x in theirs], None if masks is None else masks[s]
            )
            for s in (slice(size), slice(size, None), slice(-size, None))
        )
        continuous, discrete = batch.continuous[:size], batch.discrete[:size]
    else:
        sequences, learnt = _with_burn_in(table, rows, length, burn_in, n_step)
        path = _path(table, sequences.rows[learnt], n_step)
        onward = learnt + (path[:, 1:] != path[:, :-1]).T.cumsum(axis=0)  # [n, N] places
        batch = Batch.of(table, sequences.rows, device)
        ours, theirs = policy.inputs(batch.obs), critics.inputs(batch.obs)
        masks, (memory,) = batch.mask, read(table, ["memory"], sequences.first, device)
        first, following, last = (
            States(ours, theirs, None if masks is None else masks[at], sequences, memory, at)
            for at in (tensor(each, device) for each in (learnt, onward.ravel(), onward[-1]))
        )
        continuous, discrete = select_rows(
            (batch.continuous, batch.discrete), tensor(learnt, device)
        )
    action = policy.actions.unit(continuous) if spec.continuous else None
    one_hot = policy.actions.one_hot(discrete.float())[:, :, None] if spec.branches else None
    return ReplayBatch(path, first, following, last, action, one_hot, (continuous, discrete))


def parts_of(table: Table, size: int, pinned_share: float) -> list[tuple[range, int]]:
    """The ring's rows and the pinned ones, each with how many of a minibatch are drawn there."""
    pinned = round(size * pinned_share)
    parts = [(range(table.pinned, len(table)), size - pinned), (range(table.pinned), pinned)]
    return [(among, count) for among, count in parts if count]


def _sequence_starts(
    table: Table, rng: np.random.Generator, among: range, size: int, length: int
) -> Array:
    """The first rows of enough sequences to hold `size` transitions. There must be at least one.

    An episode is cut into sequences every `length` steps. Each transition is in exactly one, so
    drawing sequences uniformly, the short ones too, draws transitions uniformly.
    """
    following, age, rows = table["next"], table["age"], np.empty(0, np.int64)
    while len(rows) < size:
        drawn = rng.integers(among.start, among.stop, size=2 * size * length)
        drawn = drawn[following[drawn] != NONE]
        if length > 1:  # Where the ring has overwritten a sequence's start, it starts later.
            drawn = drawn[(age[drawn] % length == 0) | (table["previous"][drawn] == NONE)]
        rows = np.concatenate([rows, drawn])[:size]
    if length == 1:
        return rows
    steps_left = (follow(following, rows, length + 1) != NONE).sum(axis=1) - 1
    transitions = np.minimum(steps_left, length - age[rows] % length)
    return rows[: transitions.cumsum().searchsorted(size) + 1]


def _path(table: Table, rows: Array, n_step: int) -> Array:
    path = [rows]
    for _ in range(n_step):
        following = table["next"][path[-1]]
        path.append(np.where(following == NONE, path[-1], following))
    return np.stack(path, axis=1)


def _with_burn_in(
    table: Table, rows: Array, length: int, burn_in: int, n_step: int
) -> tuple[Sequences, Array]:
    """The sequences that start at `rows`, each with what comes just before and after it.

    Also returns the places, among the sequences' rows, of the transitions to learn from.
    """
    earlier = follow(table["previous"], rows, length + burn_in)
    offset = table["age"][rows] % length
    back = np.minimum(offset + burn_in, (earlier != NONE).sum(axis=1) - 1)
    matrix = follow(table["next"], earlier[np.arange(len(rows)), back], burn_in + length + n_step)
    position = np.arange(matrix.shape[1]) - (back - offset)[:, None]
    learnt = (position >= 0) & (position < length) & (table["next"][matrix] != NONE)
    return Sequences.of(matrix), np.flatnonzero(learnt[matrix != NONE])
