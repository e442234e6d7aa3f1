"""Credit assignment: whose rewards count for an agent, and whose future follows its decision."""

import copy
from typing import NamedTuple, Protocol, Self

import numpy as np

from pipeline.data.arrays import NONE, Array, counts_up, discounted_sum, padded, round_length
from pipeline.data.step import ACTIVE, TERMINATED, TRUNCATED
from pipeline.data.table import Table


class Credit(Protocol):
    """A table's R rows as chains of states, along which returns are computed.

    A moment is one state of whoever is credited: of one agent, or of one group at one tick.
    """

    moment: Array  # [R] rows that share a moment share a value
    next: Array  # [R] the row that holds the following state's value, or NONE
    linked: Array  # [R] True where the following state has a return of its own
    over: Array  # [R] True where nothing more can be earned

    def __init__(self, table: Table) -> None: ...

    def pooled(self, own: Array, shared: Array) -> Array:
        """[R, ...] the reward on the way to `next`, from what each row's own transition earned."""

    def prepared_for(self, rows: Array) -> Self:
        """With what a critic will ask of these rows worked out, since a graph runs no NumPy."""


class AgentCredit:
    """Each agent is credited with its own rewards and its copy of the group's, until it ends."""

    traced_fields = ()

    def __init__(self, table: Table) -> None:
        self.moment, self.next = np.arange(len(table)), table["next"]
        self.linked = (self.next != NONE) & (self.next[self.next] != NONE)
        self.over = table["status"] == TERMINATED

    def pooled(self, own: Array, shared: Array | float = 0.0) -> Array:
        return own + shared

    def prepared_for(self, rows: Array) -> Self:
        return self


class Places(NamedTuple):
    """The K places for a member in each of the M moments that N rows belong to.

    At most Q of those rows are in one moment, which in a large group can be far fewer than K. All
    three numbers are rounded up, and what pads them belongs to no row.
    """

    rows: Array  # [N] of the table
    moment: Array  # [N] from 0 to M
    members: Array  # [K, M] each member's latest row in the table; any row for padding
    present: Array  # [K, M] 1.0 for a member, and 0.0 for padding
    askers: Array  # [Q, M] the rows' own places, from 0 to K
    asker: Array  # [N] each row's index among the Q * M


class GroupCredit:
    """Each agent is credited with its whole group's rewards, until the group ends.

    A moment is one group at one tick on which a member reports. The group's clock counts the
    moments at which a member decides, and all who decide then share one return. The other moments
    only add their rewards. docs/algorithms.md gives the full definition.

    `members` [moments, largest group] holds the latest row of each agent that is alive then, padded
    with NONE. A group's last moment holds the final observations to bootstrap from.
    """

    traced_fields = ("_places",)

    def __init__(self, table: Table) -> None:
        self._places: Places | None = None
        following, episode, deciding = table["next"], table["episode"], table["status"] == ACTIVE
        tick = table["tick"] - table["tick"].min()
        stride = tick.max() + 2
        base = (episode - episode.min()) * stride
        # What a transition earns arrives in the group that it began in, even if the agent has left.
        self._earners = earners = np.flatnonzero(following != NONE)
        movers = earners[episode[earners] != episode[following[earners]]]
        keys, moment = np.unique(
            np.append(base + tick, base[movers] + tick[following[movers]]), return_inverse=True
        )
        self.moment, left_at = moment[: len(table)], moment[len(table) :]
        self._count = len(keys)

        # A decision's row stands for its agent at every moment until that agent reports again.
        unknown = np.where(table["spent"], tick + 1, stride - 1)
        until = np.searchsorted(keys, base + np.where(following == NONE, unknown, tick[following]))
        self._arrival = until[earners]
        alive = self._find_members(table, until)

        # A group's moments are consecutive. One that all have left goes on in the last one's next.
        self._goes_on = np.append(keys[1:] // stride == keys[:-1] // stride, False)
        self._after = np.where(self._goes_on, np.arange(1, len(keys) + 1), NONE)
        emptied = ~(alive | self._any(self.moment))[left_at]
        self._after[left_at[emptied]] = self.moment[following[movers[emptied]]]
        decides = self._any(self.moment[deciding])
        self._passing = (~decides & (self._after != NONE))[self._after] & (self._after != NONE)
        target, passing = self._after, self._passing
        while passing.any():
            target, passing = np.where(passing, target[target], target), passing & passing[target]

        # A critic with memory values a moment once for each row. The oldest agent's is used.
        self.holder = holder = self.members[:, 0].copy()  # [moments] the row that stands for each
        order = np.lexsort((table["age"], _PREFERENCE[table["status"]]))
        holder[self.moment[order]] = order
        target = np.where(deciding, target[self.moment], NONE)
        self.next = np.where(target == NONE, NONE, holder[target])
        self.linked = (target != NONE) & (self._after[target] != NONE)

    def _find_members(self, table: Table, until: Array) -> Array:
        """Set `members`, `position` and `over`. Returns [moments] whether any member is alive."""
        status, rows = table["status"], np.arange(len(table))
        deciding = rows[status == ACTIVE]
        spans = (until - self.moment)[deciding]
        member = np.repeat(deciding, spans)
        moment = self.moment[member] + counts_up(spans)

        alive = self._any(moment)
        cut_short = self._any(self.moment[status == TRUNCATED])[self.moment]
        final = rows[~alive[self.moment] & ((status == TRUNCATED) | ~cut_short)]
        member, moment = np.append(member, final), np.append(moment, self.moment[final])
        self.over = ~alive[self.moment] & ~cut_short

        sizes = np.bincount(moment, minlength=self._count)
        order = np.argsort(moment, kind="stable")
        member, moment, position = member[order], moment[order], counts_up(sizes)
        self.members = np.full((self._count, sizes.max()), NONE)
        self.members[moment, position] = member
        at_home = moment == self.moment[member]
        self.position = np.zeros_like(rows)  # [R] a deciding row's column in its own moment
        self.position[member[at_home]] = position[at_home]
        return alive

    def pooled(self, own: Array, shared: Array) -> Array:
        """Own rewards add up. `shared` is the group's gain, repeated by all who report it."""
        column = (-1, *[1] * (own.ndim - 1))
        copies = np.bincount(self._arrival)[self._arrival].reshape(column)
        arrived = np.zeros((self._count, *own.shape[1:]))
        np.add.at(arrived, self._arrival, own[self._earners] + shared[self._earners] / copies)
        gained = arrived[self._after] * self._goes_on.reshape(column)
        total = discounted_sum(gained, self._passing.reshape(column), self._after)
        return np.asarray(total[self.moment], own.dtype)

    def prepared_for(self, rows: Array) -> Self:
        prepared = copy.copy(self)
        prepared._places = self.places_of(rows)
        return prepared

    def places_of(self, rows: Array) -> Places:
        if self._places is not None and np.array_equal(self._places.rows, rows):
            return self._places
        order = np.argsort(self.moment[rows], kind="stable")
        moments, sizes = np.unique(self.moment[rows], return_counts=True)
        moment, rank = np.empty_like(order), np.empty_like(order)
        moment[order], rank[order] = np.repeat(np.arange(len(sizes)), sizes), counts_up(sizes)

        members = self.members[padded(moments)].T
        members = members[: round_length(np.count_nonzero((members != NONE).any(axis=1)))]
        size, count = members.shape
        askers = np.zeros((round_length(rank.max() + 1), count), np.int64)
        askers[rank, moment] = np.minimum(self.position[rows], size - 1)
        present = (members != NONE).astype(np.float32, order="C")
        filled = np.maximum(members, 0, order="C")
        return Places(rows, moment, filled, present, askers, rank * count + moment)

    def _any(self, moments: Array) -> Array:
        return np.bincount(moments, minlength=self._count) > 0


#: By status, how well a row stands for its moment: a decision best, and then a time limit.
_PREFERENCE = np.empty(3, np.int8)
_PREFERENCE[[TERMINATED, TRUNCATED, ACTIVE]] = 0, 1, 2
