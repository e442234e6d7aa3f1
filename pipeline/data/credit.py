"""Whose rewards count for an agent, and where its future goes on when it ends."""

from typing import Protocol

import numpy as np

from pipeline.data.arrays import NONE, Array
from pipeline.data.step import ACTIVE, TERMINATED, TRUNCATED
from pipeline.data.table import Table


class Credit(Protocol):
    """A reading of a table's R rows."""

    moment: Array  # [R] rows that share a moment share a value
    over: Array  # [R] True where nothing more can be earned
    onward: Array  # [R] the row whose return is this row's future, or NONE

    def pooled(self, reward: Array) -> Array:
        """[R, ...] what each row's transition is credited with, given what each earned itself."""


class Alone:
    """Each agent answers for its own rewards, until it ends."""

    def __init__(self, table: Table) -> None:
        self.moment = np.arange(len(table))
        self.over = table["status"] == TERMINATED
        self.onward = self.moment

    def pooled(self, reward: Array) -> Array:
        return reward


class Together:
    """Each agent answers for its whole group's rewards, until the group ends.

    A moment is one group at one tick. `members` [moments, largest group] holds the latest row of
    each agent that is alive then, padded with NONE. A group's last moment, when none is alive,
    holds the final observations to bootstrap from.
    """

    def __init__(self, table: Table) -> None:
        self._next = following = table["next"]
        status, rows = table["status"], np.arange(len(table))
        tick = table["tick"] - table["tick"].min()
        episode_key = (table["episode"] - table["episode"].min()) * (tick.max() + 2)
        keys, self.moment = np.unique(episode_key + tick, return_inverse=True)
        self._moments = len(keys)

        # A decision's row stands for its agent at every moment until that agent reports again.
        deciding = rows[status == ACTIVE]
        until = np.where(following == NONE, tick.max() + 1, tick[following])[deciding]
        spans = np.searchsorted(keys, episode_key[deciding] + until) - self.moment[deciding]
        member = np.repeat(deciding, spans)
        moment = self.moment[member] + _counts_up(spans)

        goes_on = self._any(moment)[self.moment]
        cut_short = self._any(self.moment[status == TRUNCATED])[self.moment]
        final = rows[~goes_on & ((status == TRUNCATED) | ~cut_short)]
        member, moment = np.append(member, final), np.append(moment, self.moment[final])
        self.over = ~goes_on & ~cut_short

        sizes = np.bincount(moment, minlength=len(keys))
        order = np.argsort(moment, kind="stable")
        member, moment, seat = member[order], moment[order], _counts_up(sizes)
        self.members = np.full((len(keys), sizes.max()), NONE)
        self.members[moment, seat] = member
        at_home = moment == self.moment[member]
        self.seat = np.zeros_like(rows)  # [R] a deciding row's column in its own moment
        self.seat[member[at_home]] = seat[at_home]

        # An agent that leaves inherits the future of a groupmate that decides at that moment.
        heir = np.full(len(keys), NONE)
        carrying_on = rows[following != NONE]
        heir[self.moment[carrying_on]] = carrying_on
        self.onward = np.where(status == ACTIVE, rows, heir[self.moment])

    def pooled(self, reward: Array) -> Array:
        rows = np.flatnonzero(self._next != NONE)
        arrival = self.moment[self._next[rows]]
        arrived = np.zeros((self._moments, *reward.shape[1:]))
        np.add.at(arrived, arrival, reward[rows])
        # Moments are sorted by episode and then by tick, so a difference stays in one episode.
        so_far = arrived.cumsum(axis=0)
        pooled = np.zeros_like(reward)
        pooled[rows] = so_far[arrival] - so_far[self.moment[rows]]
        return pooled

    def _any(self, moments: Array) -> Array:
        return np.bincount(moments, minlength=self._moments) > 0


def _counts_up(lengths: Array) -> Array:
    """0, 1, ... length - 1 for each length in turn."""
    starts: Array = np.repeat(lengths.cumsum() - lengths, lengths)
    return np.arange(len(starts)) - starts
