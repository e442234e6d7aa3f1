"""A replay buffer whose transitions are a whole group's: from one moment to the next."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline.algos.replay import ReplayBuffer, parts_of
from pipeline.data.arrays import NONE, Array
from pipeline.data.credit import GroupCredit
from pipeline.data.episodes import StepInfo
from pipeline.data.sequences import follow
from pipeline.data.specs import ActionSpec, BehaviorSpec
from pipeline.data.step import ACTIVE, TERMINATED, Step
from pipeline.data.table import Table
from pipeline.system.memory import check_fits


@dataclass(slots=True)
class TeamTransitions:
    """M transitions of groups that have at most K members."""

    members: Array  # [M, K] each living member's latest row, padded with NONE
    next_members: Array  # [M, K] the same, up to n moments later
    deciding: Array  # [M, K] which of `next_members` decide then; the rest keep to their actions
    first_deciding: Array  # [M, K] the same for `members`
    rewards: Array  # [M, n] the whole group's on each step of the way
    moved: Array  # [M, n] False for a step that only pads a short way
    ended: Array  # [M] whether the group has terminated at `next_members`
    deciders: Array  # [M, n, K] the rows that decide on each step and have an outcome, or NONE
    context: Array  # the members' rows at the moments in between, for an LSTM to run through

    @property
    def rows(self) -> Array:
        first = self.deciders[:, 0]
        return np.asarray(first[first != NONE])


class TeamReplay(ReplayBuffer):
    """Rows as in any replay buffer, and the moments that `GroupCredit` finds among them.

    A moment is stored at its `holder`, the one row that stands for it. Reading the whole ring for
    moments would be slow, so `index` reads a second table of recent rows, without observations.
    """

    def __init__(self, spec: BehaviorSpec, ring: int, **extra: int) -> None:
        super().__init__(spec, ring, **extra)
        # A float32 holds whole numbers only up to 2 ** 24, so the ring's row takes two.
        self._recent = Table(BehaviorSpec((), ActionSpec()), None, row=2, indexed=1)
        self._clear_moments()

    def _clear_moments(self) -> None:
        rows = self.capacity
        self._members = np.full((rows, 1), NONE, np.int32)
        self._moments: dict[str, Array] = {
            "next": np.full(rows, NONE),  # the holder of the group's following moment
            "age": np.zeros(rows, np.int32),  # how many moments the group had before this one
            "reward": np.zeros(rows, np.float32),  # on the way to `next`
            "over": np.zeros(rows, bool),  # whether the group has terminated at `next`
        }

    def pin(self, recordings: Table) -> None:
        """A recording holds no groupmates, so each of its rows is a moment of a group of one."""
        super().pin(recordings)
        self._clear_moments()
        rows, following, moments = np.arange(len(self)), self["next"], self._moments
        self._members[rows, 0], moments["next"][rows] = rows, following
        moments["age"][rows], moments["reward"][rows] = self["age"], self["reward"][following]
        moments["over"][rows] = self["status"][following] == TERMINATED

    def add(self, step: Step, info: StepInfo) -> slice:
        place, recent = super().add(step, info), self._recent
        self._moments["next"][place], self._moments["age"][place] = NONE, 0
        own = recent.add(replace(step, obs=(), mask=None), info)
        recent["row"][own] = np.transpose(np.divmod(np.arange(place.start, place.stop), 2**16))
        recent["indexed"][own] = False
        return place

    def abandon(self, slots: Array | None = None) -> None:
        super().abandon(slots)
        self._recent.abandon(slots)

    def index(self) -> None:
        """Store each new moment whose group has since decided again, or has ended.

        One is left out if its last member has moved to another group, which has yet to decide.
        """
        recent = self._recent
        credit, tick, earned = GroupCredit(recent), recent["tick"], recent["next"]
        reward = credit.pooled(recent["reward"][earned], recent["group_reward"][earned])
        row = (recent["row"].astype(np.int64) @ [2**16, 1]).clip(max=len(self) - 1)
        # The spare last entries answer for NONE. A ring may overwrite a row that waits for long.
        kept, row = np.append(self["tick"][row] == tick, True), np.append(row, NONE)
        intact = np.asarray(kept[credit.members].all(axis=1))[credit.moment]
        ended = (recent["status"][credit.members[:, 0]] != ACTIVE)[credit.moment]

        settled = (recent["status"] == ACTIVE) | ended
        ready = (credit.next != NONE) & (tick[credit.next] > tick) & (settled & intact)[credit.next]
        ready &= intact & (recent["indexed"][:, 0] == 0)
        recent["indexed"][ready] = True
        first = np.flatnonzero(ready & (credit.holder[credit.moment] == np.arange(len(recent))))
        second, moments = credit.next[first], self._moments
        self._widen(size := credit.members.shape[1])
        for holders in (first, second):
            self._members[row[holders]] = NONE
            self._members[row[holders], :size] = row[credit.members[credit.moment[holders]]]
        moments["next"][row[first]], moments["reward"][row[first]] = row[second], reward[first]
        moments["over"][row[first]] = credit.over[second]
        # In order, since each age builds on the one before.
        for earlier, later in zip(row[first].tolist(), row[second].tolist(), strict=True):
            moments["age"][later] = moments["age"][earlier] + 1
        recent.carry_over()

    def sample(
        self,
        rng: np.random.Generator,
        size: int,
        length: int,
        n_step: int,
        pinned_share: float = 0.0,
    ) -> TeamTransitions | None:
        """About `size` moments, uniformly, in sequences of `length`. None if there are none yet."""
        moments = self._moments
        drawn = [self._draw(rng, *part, length) for part in parts_of(self, size, pinned_share)]
        if not all(map(len, drawn)):
            return None
        path = follow(moments["next"], np.concatenate(drawn), n_step + 1)  # [M, n + 1]
        moved = path[:, 1:] != NONE
        steps, each = moved.sum(axis=1), np.arange(len(path))
        last, on_the_way = path[each, steps], self._members[path[:, :-1]]
        decide = (self["tick"][on_the_way] == self["tick"][path[:, :-1, None]]) & moved[..., None]
        members, next_members = self._members[path[:, 0]], self._members[last]
        return TeamTransitions(
            members,
            next_members,
            self["tick"][next_members] == self["tick"][last, None],
            self["tick"][members] == self["tick"][path[:, :1]],
            moments["reward"][path[:, :-1]] * moved,
            moved,
            moments["over"][path[each, steps - 1]],
            np.where(decide & (self["next"][on_the_way] != NONE), on_the_way, NONE),
            self._members[path[path != NONE]],
        )

    def _draw(self, rng: np.random.Generator, among: range, size: int, length: int) -> Array:
        """The holders of about `size` moments."""
        following = self._moments["next"]
        matrix = follow(following, self._sequence_starts(rng, among, size, length), length)
        learnt = (matrix != NONE) & (following[matrix] != NONE)
        learnt[learnt.sum(axis=1).cumsum().searchsorted(size) + 1 :] = False
        return np.asarray(matrix[learnt])

    def _sequence_starts(
        self, rng: np.random.Generator, among: range, size: int, length: int
    ) -> Array:
        """An episode is cut every `length` moments, so each moment is in exactly one sequence."""

        def usable(rows: Array) -> Array:
            moments, tick = self._moments, self["tick"]
            rows = rows[(moments["next"][rows] != NONE) & (moments["age"][rows] % length == 0)]
            oldest = self._members[rows, 0]  # The ring overwrites it before the moment's others.
            kept = (oldest < len(self)) & (tick[oldest.clip(max=len(self) - 1)] <= tick[rows])
            return np.asarray(rows[kept])

        draws, ends = 2 * size * length * self._members.shape[1], (among.start, among.stop)
        starts = usable(rng.integers(*ends, size=draws))[:size] if draws < len(among) else ()
        if len(starts) < size:
            starts = usable(np.arange(*ends))
            starts = rng.choice(starts, size) if len(starts) else starts
        return np.asarray(starts)

    def _widen(self, size: int) -> None:
        if (more := size - self._members.shape[1]) > 0:
            what = f"buffer_size: {self.capacity:,} rows in groups of {size}"
            check_fits(self._members.itemsize * self.capacity * size, what, "Make it smaller.")
            self._members = np.pad(self._members, ((0, 0), (0, more)), constant_values=NONE)

    def state_dict(self) -> dict[str, Any]:
        moments = self._moments | {"members": self._members}
        moments = {name: column[: len(self)] for name, column in moments.items()}
        return super().state_dict() | {"recent": self._recent.state_dict(), "moments": moments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._recent.load_state_dict(state["recent"])
        self._clear_moments()
        self._widen(state["moments"]["members"].shape[1])
        for name, column in (self._moments | {"members": self._members}).items():
            column[: len(self)] = state["moments"][name]
