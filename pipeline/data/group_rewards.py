"""Counting a group's reward once, though every member reports a copy of it at its own pace."""

import numpy as np

from pipeline.data.arrays import Array, every, grown, required_length
from pipeline.data.state import Stateful


class GroupRewardCounter(Stateful):
    """Turns the members' copies into what each group has gained since its previous report.

    A member's copy covers the time since its own previous report, so the sum of its copies is the
    group's total so far. One that joins between its groupmates' reports cannot know what was paid
    just before. It is `trusted` once it has reported together with a trusted member, or when none
    is left.
    """

    saved = ("reported", "trusted", "total")

    def __init__(self) -> None:
        self.reported = np.zeros(0)  # [slots] the group's total, as this member last knew it
        self.trusted = np.zeros(0, bool)  # [slots] False for an empty slot
        self.total = np.zeros(0)  # [groups]
        self._current = np.zeros(0, bool)  # [groups] whether the total is as of this tick

    def count(self, slot: Array, copy: Array, group_of: Array) -> Array | None:
        """[N] the gain of each report's group, or None for no gains. `group_of` is [slots]."""
        self._current = np.zeros(len(self.total), bool)
        group, trusted = group_of[slot], self.trusted[slot]
        unrewarded = not (np.count_nonzero(copy) or np.count_nonzero(self.total[group]))
        if unrewarded and every(trusted):
            return None
        self.reported[slot] += copy
        if not every(trusted):
            trusted |= ~np.isin(group, group_of[self.trusted.nonzero()[0]])
        news = np.where(trusted, self.reported[slot] - self.total[group], 0.0)
        # A member that ended earlier in the tick can have missed a reward, so the largest counts.
        order, gains = np.abs(news).argsort(kind="stable"), np.zeros_like(self.total)
        gains[group[order]] = news[order]
        self.total += gains
        self._current[group[trusted]] = True
        self.join(slot[self._current[group]], group[self._current[group]])
        return gains[group]

    def start(self, group: Array) -> None:
        """These groups begin an episode."""
        self.total = grown(self.total, required_length(group))
        self._current = grown(self._current, len(self.total))
        self.total[group], self._current[group] = 0.0, True

    def join(self, slot: Array, group: Array) -> None:
        self.reported[slot], self.trusted[slot] = self.total[group], self._current[group]

    def grow(self, slots: int) -> None:
        self.reported, self.trusted = grown(self.reported, slots), grown(self.trusted, slots)
