"""Who is alive in each slot, which episode they are in, and what they have earned."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.data.arrays import NONE, Array, every, grown, needed
from pipeline.data.step import Step
from pipeline.errors import PipelineError
from pipeline.state import Stateful


@dataclass(slots=True)
class Episodes:
    """The E episodes that ended this tick. An episode lasts until its group has no member left."""

    last: Array  # [E] the place in the step of one of its last members
    tag: Array  # [E] the tag that it began under
    score: Array  # [E] the sum of its members' own rewards, plus the group's reward once
    reward: Array  # [E] the mean of its members' own rewards, plus the group's reward once
    group_reward: Array  # [E]
    members: Array  # [E] how many agents took part
    length: Array  # [E] the most decisions that a member made

    def __len__(self) -> int:
        return len(self.last)

    def __getitem__(self, index: Array) -> "Episodes":
        return Episodes(*(getattr(self, name)[index] for name in self.__slots__))


@dataclass(slots=True)
class Entry:
    """What the ledger knows of the N agents in one step."""

    age: Array  # [N] decisions made so far; 0 for a newcomer
    episode: Array  # [N] a number that no other episode has
    earned: Array  # [ended] each ended agent's own reward over its life
    finished: Episodes | None
    founders: Array  # for each episode that began, the place of one of its first members

    def among(self, chosen: Array) -> "Entry":
        """The ages and episodes of some of the agents, for a table that stores only those."""
        nothing = self.founders[:0]
        return Entry(self.age[chosen], self.episode[chosen], nothing, None, nothing)


class Ledger(Stateful):
    """The accounts of one behaviour. They grow with the agents alive at once, and no further."""

    saved = ("slots", "groups", "begun")

    def __init__(self) -> None:
        self.slots = _columns(age=int, episode=int, group=int, own=float, shared=float)
        self.groups = _columns(
            living=int, members=int, length=int, episode=int, tag=int, own=float, shared=float
        )
        self.begun = 0

    def record(self, step: Step, tag: int | Array = 0) -> Entry:
        """Enter a step. Episodes that begin in it carry `tag` (one, or one for each report)."""
        slot, ended, slots = step.slot, step.ended, self.slots
        if needed(slot) > len(slots["age"]):
            _grow(slots, needed(slot), age=NONE)
        age = slots["age"][slot] + 1
        if ended:
            if not every(age[:ended]):
                raise PipelineError(
                    "An agent was reported as ended before it had asked for a decision. "
                    "Report each agent as ACTIVE first, and as ended once."
                )
            slots["age"][slot[:ended]] = NONE
            age[ended:] = slots["age"][slot[ended:]] + 1
        slots["age"][slot[ended:]] = age[ended:]

        # A reward on an agent's first report follows no action of its own, so it is ignored.
        everyone_is_known = every(age)
        known = slice(None) if everyone_is_known else age.nonzero()[0]
        slots["own"][slot[known]] += step.reward[known]
        if np.count_nonzero(step.group_reward):
            # Members hear of a group reward at different ticks. The latest to report knows most.
            earners = slot[known]
            slots["shared"][earners] += step.group_reward[known]
            self.groups["shared"][slots["group"][earners]] = slots["shared"][earners]

        episode, earned = slots["episode"][slot], slots["own"][slot[:ended]]
        finished = self._finish(slot[:ended], earned, age[:ended]) if ended else None
        founders = slot[:0]
        if not everyone_is_known:
            (new,) = (age == 0).nonzero()
            tags = tag[new] if isinstance(tag, np.ndarray) else tag
            episode[new], first = self._begin(slot[new], step.group[new], tags)
            founders = new[first]
        return Entry(age, episode, earned, finished, founders)

    def abandon(self, slots: Array | None = None) -> None:
        """Forget these agents' groups (by default, all) without scoring them."""
        age, group = self.slots["age"], self.slots["group"]
        lost = np.arange(len(age)) if slots is None else slots[slots < len(age)]
        lost = lost[age[lost] != NONE]
        self.groups["living"][group[lost]] = 0
        age[lost] = NONE

    def standing(self) -> tuple[Array, Array, Array]:
        """The episodes that have not ended, with their scores and lengths so far."""
        slots, groups = self.slots, self.groups
        alive, going = slots["age"] != NONE, groups["living"] > 0
        score, length = groups["own"] + groups["shared"], groups["length"].copy()
        np.add.at(score, slots["group"][alive], slots["own"][alive])
        np.maximum.at(length, slots["group"][alive], slots["age"][alive])
        return groups["episode"][going], score[going], length[going]

    def _finish(self, slot: Array, earned: Array, age: Array) -> Episodes | None:
        groups, group = self.groups, self.slots["group"][slot]
        np.add.at(groups["own"], group, earned)
        np.subtract.at(groups["living"], group, 1)
        np.maximum.at(groups["length"], group, age)
        last = _one_of_each(group, groups["living"][group] == 0)
        if not len(last):
            return None
        over = group[last]
        own, shared, members = groups["own"][over], groups["shared"][over], groups["members"][over]
        tag, length = groups["tag"][over], groups["length"][over]
        return Episodes(last, tag, own + shared, own / members + shared, shared, members, length)

    def _begin(self, slot: Array, group: Array, tag: int | Array) -> tuple[Array, Array]:
        groups, slots = self.groups, self.slots
        if needed(group) > len(groups["living"]):
            _grow(groups, needed(group))
        founders = _one_of_each(group, groups["living"][group] == 0)
        new = group[founders]
        for name in ("members", "length", "own", "shared"):
            groups[name][new] = 0
        groups["tag"][new] = tag[founders] if isinstance(tag, np.ndarray) else tag
        groups["episode"][new] = np.arange(self.begun, self.begun + len(new))
        self.begun += len(new)
        np.add.at(groups["living"], group, 1)
        np.add.at(groups["members"], group, 1)
        slots["group"][slot], slots["own"][slot] = group, 0.0
        slots["shared"][slot] = groups["shared"][group]
        slots["episode"][slot] = episode = groups["episode"][group]
        return episode, founders


def _columns(**dtypes: type) -> dict[str, Array]:
    return {name: np.zeros(0, dtype) for name, dtype in dtypes.items()}


def _grow(columns: dict[str, Array], length: int, **fills: Any) -> None:
    for name, column in columns.items():
        columns[name] = grown(column, length, fills.get(name, 0))


def _one_of_each(group: Array, wanted: Array) -> Array:
    """The place of one wanted member of each group."""
    (places,) = wanted.nonzero()
    chosen = np.empty(needed(group), np.int64)
    chosen[group[places]] = places
    return places.compress(chosen[group[places]] == places)
