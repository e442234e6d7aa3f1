"""The table of experience. Rollouts, replay and demonstrations are all one."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.data.arrays import NONE, Array, grown, in_chunks, required_length
from pipeline.data.episodes import StepInfo
from pipeline.data.specs import BehaviorSpec
from pipeline.data.step import ACTIVE, Actions, Step
from pipeline.data.teams import TeamSpec, rows_by_member
from pipeline.errors import PipelineError

#: Rows that were learnt from stay at most this many ticks for a groupmate that has not reported.
CONTEXT = 128


class Table:
    """One row is one observation, with the action taken there. A transition is (i, next[i]).

    A reward sits on the row where it arrived, and a final observation is an ordinary row.
    Read a column as `table["reward"]`. With `ring` rows given, new rows overwrite the oldest;
    otherwise the table grows. The first `pinned` rows of a ring are never overwritten. `extra`
    adds columns of floats, by width, for a learner's own use.
    """

    def __init__(self, spec: BehaviorSpec, ring: int | None = None, **extra: int) -> None:
        self.spec, self.ring, self.extra = spec, ring, tuple(extra)
        self._columns = {
            name: np.zeros((ring or 0, *shape), dtype)
            for name, (shape, dtype) in _layout(spec, extra).items()
        }
        self.sensors = tuple(f"obs_{index}" for index in range(len(spec.sensors)))  # their columns
        self._pending = np.zeros(0, np.int64)  # [slots] the row that awaits its outcome
        self._changed = np.zeros(ring or 0, bool)
        self._size = self._cursor = self._tick = self.pinned = 0
        self._row_bytes = self.row_bytes(spec)

    @staticmethod
    def row_bytes(spec: BehaviorSpec, **extra: int) -> int:
        layout = _layout(spec, extra).values()
        return sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in layout)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, name: str) -> Array:
        return self._columns[name][: self._size]

    @property
    def obs(self) -> tuple[Array, ...]:
        return tuple(self[name] for name in self.sensors)

    @property
    def capacity(self) -> int:
        return len(self._changed)

    def take_changes(self) -> Array:
        """The rows written since the last call. So only one copy can follow a table."""
        rows = np.flatnonzero(self._changed[: self._size])
        self._changed[rows] = False
        return rows

    def transitions(self) -> Array:
        """The rows whose outcome is known, and that have not been learnt from yet."""
        return np.flatnonzero((self["next"] != NONE) & ~self["spent"])

    def in_chunks(self, rows: Array) -> list[Array]:
        """For a pass over many rows, outside training."""
        return in_chunks(rows, self._row_bytes)

    def latest(self, count: int) -> Array:
        """The newest rows that are not pinned."""
        size, end = self._size - self.pinned, self._cursor - self.pinned
        return self.pinned + np.arange(end - min(count, size), end) % max(size, 1)

    def by_member(self, rows: Array) -> list[tuple[int, Array]]:
        """These rows, parted among a team's members. A single behaviour is member 0."""
        if not isinstance(self.spec, TeamSpec):
            return [(0, rows)] if len(rows) else []
        return [(member, rows[own]) for member, own in rows_by_member([self.obs[0][rows]])]

    def seen_by(self, member: int, rows: Array) -> Step:
        """Those rows of one member, with its own sensors and mask."""
        step = Step.of(rows, [values[rows] for values in self.obs], mask=self["mask"][rows])
        return self.spec.unpad(member, step) if isinstance(self.spec, TeamSpec) else step

    def pin(self, recordings: "Table") -> None:
        """Put another table's rows before this ring, which must still be empty."""
        self._make_room_to_pin(len(recordings))
        self._reserve(len(recordings))
        for name in recordings._columns:
            self[name][:] = recordings[name]

    def _make_room_to_pin(self, rows: int) -> None:
        assert self.ring is not None and not self._size
        self.pinned, self._changed = rows, np.zeros(rows + self.ring, bool)
        for name, column in self._columns.items():
            self._columns[name] = np.zeros((self.capacity, *column.shape[1:]), column.dtype)

    def add(self, step: Step, info: StepInfo) -> slice:
        """Store these reports, each linked to its agent's previous row. Returns their rows."""
        if self.ring is not None and 4 * len(step) > self.ring:
            raise PipelineError(
                f"buffer_size: {self.ring} is too small for {len(step)} agents at once. Make it "
                f"at least {4 * len(step)}."
            )
        place = self._reserve(len(step))
        rows, columns = np.arange(place.start, place.stop), self._columns
        self._pending = pending = grown(self._pending, required_length(step.slot), NONE)
        previous = np.where(info.age, pending[step.slot], NONE)
        if step.ended:
            pending[step.slot[: step.ended]] = NONE
        pending[step.slot[step.ended :]] = rows[step.ended :]
        linked = previous != NONE
        columns["next"][place] = NONE
        columns["next"][previous[linked]] = rows[linked]
        for name, values in zip(self.sensors, step.obs, strict=True):
            columns[name][place] = values
        columns["mask"][place] = True if step.mask is None else step.mask
        if step.ended and step.mask is not None:
            self._allow_something(slice(place.start, place.start + step.ended))
        columns["previous"][place] = previous
        rewards = (step.reward, step.group_reward) if step.shaped is None else step.shaped.T
        columns["reward"][place], columns["group_reward"][place] = rewards
        columns["status"][place] = step.status
        columns["age"][place] = info.age
        columns["episode"][place] = info.episode
        columns["tick"][place] = self._tick
        columns["spent"][place] = False
        self._tick += 1
        return place

    def add_stream(
        self,
        obs: Sequence[Array],
        mask: Array | None,
        actions: Actions,
        reward: Array,
        status: Array,
    ) -> None:
        """Store one agent's reports over time, which may span many episodes."""
        place, columns = self._reserve(len(status)), self._columns
        rows = np.arange(place.start, place.stop)
        begins = np.append(True, status[:-1] != ACTIVE)
        first = np.maximum.accumulate(np.where(begins, rows, 0))
        values = {
            **dict(zip(self.sensors, obs, strict=True)),
            "mask": True if mask is None else mask,
            "continuous": actions.continuous,
            "discrete": actions.discrete,
            "reward": reward,
            "status": status,
            "next": np.where(np.append(begins[1:], True), NONE, rows + 1),
            "previous": np.where(begins, NONE, rows - 1),
            "age": rows - first,
            "episode": first,
            "tick": rows,
        }
        for name, column in values.items():
            columns[name][place] = column
        self._allow_something(place)

    def _allow_something(self, rows: slice) -> None:
        """A final observation may mask a whole branch, and yet be bootstrapped from."""
        for span in self.spec.actions.spans:
            mask = self._columns["mask"][rows, span]
            mask[~mask.any(axis=1)] = True

    def decide(self, slot: Array, actions: Actions, version: int = 0, **extra: Array) -> None:
        """Store what these agents do at their latest rows."""
        rows = self._pending[slot]
        self._changed[rows], self._columns["version"][rows] = True, version
        extra |= {"continuous": actions.continuous, "discrete": actions.discrete}
        for name, values in extra.items():
            if values.size:
                self._columns[name][rows] = values

    def abandon(self, slots: Array | None = None) -> None:
        """These agents (by default, all) will not report again. Their last rows only bootstrap."""
        self._pending[slice(None) if slots is None else slots[slots < len(self._pending)]] = NONE

    def carry_over(self) -> None:
        """Begin the next rollout. Rows that await an outcome stay.

        So do, marked as spent, the rows of their groupmates since then: the critic needs them.
        """
        pending = self._pending[self._pending != NONE]
        following, tick = self["next"], self["tick"]
        episodes, episode = np.unique(self["episode"], return_inverse=True)
        waiting_since = np.full(len(episodes), self._tick)
        np.minimum.at(waiting_since, episode[pending], tick[pending])
        until = np.where(following == NONE, tick, tick[following])
        keep = (until > waiting_since[episode]) & (~self["spent"] | (until >= self._tick - CONTEXT))
        keep[following[keep & (following != NONE)]] = True  # Its agent may have changed groups.
        keep[pending] = True
        self["spent"][following != NONE] = True

        kept = np.flatnonzero(keep)
        renumbered = np.full(self._size + 1, NONE)  # The spare last entry maps NONE to itself.
        renumbered[kept] = np.arange(len(kept))
        for column in self._columns.values():
            column[: len(kept)] = column[kept]
        self._size = self._cursor = len(kept)
        self._changed[: len(kept)] = True
        for links in (self["next"], self["previous"], self._pending):
            links[:] = renumbered[links]

    def _reserve(self, count: int) -> slice:
        if self.ring is None:
            if self._cursor + count > self.capacity:
                self._grow(self._cursor + count)
        else:
            if self._cursor + count > self.capacity:
                self._forget(self._cursor, self._size)
                self._size, self._cursor = self._cursor, self.pinned
            self._forget(self._cursor, min(self._cursor + count, self._size))
        place = slice(self._cursor, self._cursor + count)
        self._cursor = place.stop
        self._size = max(self._size, place.stop)
        self._changed[place] = True
        return place

    def _grow(self, rows: int) -> None:
        self._changed = grown(self._changed, rows)
        for name, column in self._columns.items():
            self._columns[name] = grown(column, rows)

    def _forget(self, start: int, stop: int) -> None:
        """Unlink the ring's oldest rows. Links run forward in time, so no `next` leads to one."""
        if start < stop:
            following = self._columns["next"][start:stop]
            self._columns["previous"][following[following != NONE]] = NONE
            self._pending[(self._pending >= start) & (self._pending < stop)] = NONE

    def state_dict(self) -> dict[str, Any]:
        columns = {name: self[name] for name in self._columns}
        return {
            "columns": columns,
            "pending": self._pending,
            "cursor": self._cursor,
            "tick": self._tick,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._size = len(state["columns"]["next"])
        self._pending, self._cursor, self._tick = state["pending"], state["cursor"], state["tick"]
        self._grow(self._size)
        self._changed[: self._size] = True
        for name, values in state["columns"].items():
            self[name][:] = values


def _layout(spec: BehaviorSpec, extra: dict[str, int]) -> dict[str, tuple[tuple[int, ...], str]]:
    actions = spec.actions
    return {
        **{f"obs_{i}": (sensor.shape, sensor.dtype) for i, sensor in enumerate(spec.sensors)},
        "mask": ((actions.choices,), "bool"),
        "continuous": ((actions.continuous,), "float32"),
        "discrete": ((len(actions.branches),), "int64"),
        "reward": ((), "float32"),
        "group_reward": ((), "float32"),
        "status": ((), "int8"),
        "next": ((), "int64"),  # the same agent's following row, or NONE
        "previous": ((), "int64"),
        "age": ((), "int32"),
        "episode": ((), "int64"),
        "tick": ((), "int64"),
        "version": ((), "int32"),  # of the weights that chose the action
        "spent": ((), "bool"),  # learnt from in an earlier rollout, and kept as context
        **{name: ((width,), "float32") for name, width in extra.items()},
    }
