"""Episode tracking: who is alive in each slot, in which episode, and with what return."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.data.arrays import NONE, Array, every, grown, required_length
from pipeline.data.group_rewards import GroupRewardCounter
from pipeline.data.state import Stateful
from pipeline.data.step import WALKOVER, Step
from pipeline.errors import PipelineError

#: Groups count as endless once they have replaced their members this many times without ending.
_TURNOVERS = 5
_NO_TAG_YET = np.iinfo(np.int64).max


@dataclass(slots=True)
class Episodes:
    """The E episodes that ended this tick."""

    last: Array  # [E] the index in the step of one of its last members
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
class StepInfo:
    """What is known of the N agents in one step."""

    age: Array  # [N] decisions made so far; 0 for a newcomer
    episode: Array  # [N] the number of its group's episode, which no other has
    group_gain: Array  # [N] the group reward that is new since any member last reported
    earned: Array  # [ended] each ended agent's own reward over its life
    finished: Episodes | None
    starters: Array  # for each episode that began, the index of one of its members
    restarted: Array  # the same for each endless group that finished an episode and goes on
    merged: Array  # the episodes that went on as part of another, and so will never finish

    def among(self, chosen: Array) -> "StepInfo":
        """What a table needs of some of the agents."""
        nothing, columns = self.starters[:0], (self.age, self.episode, self.group_gain)
        age, episode, group_gain = (column[chosen] for column in columns)
        return StepInfo(age, episode, group_gain, nothing, None, nothing, nothing, nothing)


class EpisodeTracker(Stateful):
    """Follows one behaviour's agents through their groups' episodes (docs/algorithms.md, Groups).

    An episode lasts until its group has no member left. With `endless` groups, whose members end
    one at a time, it lasts until as many have ended as the group holds. None detects which it is.
    Within a step, agents first change groups, then end, and then begin. One whose game is a
    walkover begins before all of that, so its slot and its group must not be in use.
    """

    saved = ("slots", "groups", "group_rewards", "begun", "lives_in_groups", "found_endless")

    def __init__(self, endless: bool | None = None) -> None:
        # `own` is a life's reward, and `counted` the part of it that earlier groups have had.
        self.slots = _columns(age=int, episode=int, group=int, tag=int, own=float, counted=float)
        # `size` is the most members that were alive at once.
        counts = dict.fromkeys(("living", "members", "size", "length", "episode", "tag"), int)
        self.groups = _columns(**counts, own=float, shared=float)
        self.group_rewards = GroupRewardCounter()
        self.begun = 0
        self.lives_in_groups = 0  # in the finished episodes of more than one member
        self.found_endless, self._endless = False, endless

    @property
    def endless(self) -> bool:
        return self.found_endless if self._endless is None else self._endless

    def record(self, step: Step, tag: int | Array = 0) -> StepInfo:
        """Take in a step. Lives and episodes that begin in it carry `tag` (one, or [N])."""
        slot, ended, slots = step.slot, step.ended, self.slots
        age = self._age(step)
        starters = restarted = merged = slot[:0]
        if ended and not every(age[:ended]):
            starters = self._begin(step, (age[:ended] == 0).nonzero()[0], tag)
        # A reward on an agent's first report follows no action of its own, so it is ignored.
        everyone_is_known = every(age)
        known = slice(None) if everyone_is_known else (age + step.status).nonzero()[0]
        earners, group_gain = slot[known], np.zeros(len(slot), np.float32)
        slots["own"][earners] += step.reward[known]
        gains = self.group_rewards.count(earners, step.group_reward[known], slots["group"])
        group = slots["group"][earners]
        if gains is not None:
            group_gain[known] = gains
            self.groups["shared"][group] += gains  # Once, however many members name the group.

        if np.count_nonzero(group != step.group[known]):
            (movers,) = ((slots["group"][slot] != step.group) & (age > 0)).nonzero()
            founders, merged = self._move(step, movers, tag)
            starters = np.concatenate([starters, founders])
        episode, earned = slots["episode"][slot], slots["own"][slot[:ended]]
        finished = self._finish(slot[:ended], age[:ended]) if ended else None
        if finished is not None and self.endless:
            restarted = finished.last[self.groups["living"][step.group[finished.last]] > 0]
        if not everyone_is_known:
            new = ended + (age[ended:] == 0).nonzero()[0]
            starters = np.concatenate([starters, self._begin(step, new, tag)])
            episode[new] = slots["episode"][slot[new]]
        return StepInfo(age, episode, group_gain, earned, finished, starters, restarted, merged)

    def abandon(self, slots: Array | None = None) -> None:
        """Forget these agents' groups (by default, all) without scoring them."""
        age, group = self.slots["age"], self.slots["group"]
        lost = np.arange(len(age)) if slots is None else slots[slots < len(age)]
        lost = lost[age[lost] != NONE]
        self.groups["living"][group[lost]] = 0
        age[lost], self.group_rewards.trusted[lost] = NONE, False

    def unfinished(self) -> tuple[Array, Array, Array]:
        """The episodes that have not ended, with their scores and lengths so far."""
        slots, groups = self.slots, self.groups
        alive, going = slots["age"] != NONE, groups["living"] > 0
        score, length = groups["own"] + groups["shared"], groups["length"].copy()
        np.add.at(score, slots["group"][alive], (slots["own"] - slots["counted"])[alive])
        np.maximum.at(length, slots["group"][alive], slots["age"][alive])
        return groups["episode"][going], score[going], length[going]

    def _age(self, step: Step) -> Array:
        slot, ended = step.slot, step.ended
        if required_length(slot) > len(self.slots["age"]):
            _grow(self.slots, required_length(slot), age=NONE)
            self.group_rewards.grow(len(self.slots["age"]))
        ages = self.slots["age"]
        age: Array = ages[slot] + 1
        if ended:
            if not every(age[:ended] + (step.status[:ended] == WALKOVER)):
                raise PipelineError(
                    "An agent was reported as ended before it had asked for a decision. "
                    "Report each agent as ACTIVE first, and as ended once."
                )
            ages[slot[:ended]] = NONE
            age[ended:] = ages[slot[ended:]] + 1
        ages[slot[ended:]] = age[ended:]
        return age

    def _begin(self, step: Step, new: Array, tag: int | Array) -> Array:
        """Those reports' agents begin their lives. Returns one for each episode so begun."""
        slots, born = self.slots, step.slot[new]
        slots["own"][born] = slots["counted"][born] = 0.0
        slots["tag"][born] = _at(tag, new)
        return self._join(step, new, tag)

    def _join(self, step: Step, joining: Array, tag: int | Array) -> Array:
        """Put those reports' agents in their groups. Returns one for each episode so begun."""
        groups, slots = self.groups, self.slots
        slot, group = step.slot[joining], step.group[joining]
        if required_length(group) > len(groups["living"]):
            _grow(groups, required_length(group))
        starters = joining[_one_of_each(group, groups["living"][group] == 0)]
        if len(new := step.group[starters]):
            for name in ("members", "size", "length", "own", "shared"):
                groups[name][new] = 0
            groups["tag"][new] = _at(tag, starters)
            groups["episode"][new] = np.arange(self.begun, self.begun + len(new))
            self.begun += len(new)
            self.group_rewards.start(new)
        np.add.at(groups["living"], group, 1)
        np.add.at(groups["members"], group, 1)
        groups["size"][group] = np.maximum(groups["size"][group], groups["living"][group])
        slots["group"][slot], slots["episode"][slot] = group, groups["episode"][group]
        self.group_rewards.join(slot, group)
        return starters

    def _leave(self, slot: Array, group: Array) -> None:
        own = self.slots["own"][slot]
        np.add.at(self.groups["own"], group, own - self.slots["counted"][slot])
        np.subtract.at(self.groups["living"], group, 1)
        self.slots["counted"][slot] = own

    def _move(self, step: Step, movers: Array, tag: int | Array) -> tuple[Array, Array]:
        """Returns the starters, and the episodes that were left empty and so merge into others."""
        groups, slot = self.groups, step.slot[movers]
        old, new = self.slots["group"][slot], step.group[movers]
        starters = self._join(step, movers, tag)
        self._leave(slot, old)
        emptied = groups["living"][old] == 0
        np.subtract.at(groups["members"], old[emptied], 1)  # They count in their new groups.
        last = _one_of_each(old, emptied)
        last = last[np.abs(groups["shared"][old[last]]).argsort(kind="stable")]
        old, new = old[last], new[last]
        np.add.at(groups["own"], new, groups["own"][old])
        np.add.at(groups["members"], new, groups["members"][old])
        np.maximum.at(groups["length"], new, groups["length"][old])
        np.minimum.at(groups["tag"], new, groups["tag"][old])
        # A new group's members bring copies of one reward. An older group has counted its own.
        founded = np.isin(new, step.group[starters])
        groups["shared"][new[founded]] = groups["shared"][old[founded]]
        return starters, groups["episode"][old]

    def _finish(self, slot: Array, age: Array) -> Episodes | None:
        groups, group = self.groups, self.slots["group"][slot]
        self._leave(slot, group)
        self.group_rewards.trusted[slot] = False
        np.maximum.at(groups["length"], group, age)
        over = groups["living"][group] == 0
        if self._endless is None and not self.found_endless and not every(over):
            self.found_endless = self._groups_never_end()
        if self.endless:
            np.minimum.at(groups["tag"], group, self.slots["tag"][slot])
            over |= groups["members"][group] - groups["living"][group] >= groups["size"][group]
        if not len(last := _one_of_each(group, over)):
            return None
        group = group[last]
        own, shared, tag = groups["own"][group], groups["shared"][group], groups["tag"][group]
        lives, length = groups["members"][group] - groups["living"][group], groups["length"][group]
        self.lives_in_groups += int(lives[lives > 1].sum())
        mean_own = own / lives
        if self.endless:  # As if exactly one group's worth of lives had ended.
            own, shared = (total * groups["size"][group] / lives for total in (own, shared))
            groups["members"][group], groups["tag"][group] = groups["living"][group], _NO_TAG_YET
            groups["own"][group] = groups["shared"][group] = groups["length"][group] = 0
        return Episodes(last, tag, own + shared, mean_own + shared, shared, lives, length)

    def _groups_never_end(self) -> bool:
        """Whether the running groups have lost many more members than finished ones ever had."""
        groups = self.groups
        going = (groups["living"] > 0) & (groups["size"] > 1)
        ended = (groups["members"] - groups["living"])[going].sum()
        return bool(ended > max(_TURNOVERS * groups["size"][going].sum(), self.lives_in_groups))


def _at(tag: int | Array, index: Array) -> int | Array:
    return tag[index] if isinstance(tag, np.ndarray) else tag


def _columns(**dtypes: type) -> dict[str, Array]:
    return {name: np.zeros(0, dtype) for name, dtype in dtypes.items()}


def _grow(columns: dict[str, Array], length: int, **fills: Any) -> None:
    for name, column in columns.items():
        columns[name] = grown(column, length, fills.get(name, 0))


def _one_of_each(group: Array, wanted: Array) -> Array:
    """The index of the last wanted member of each group."""
    (places,) = wanted.nonzero()
    chosen = np.empty(required_length(group), np.int64)
    chosen[group[places]] = places
    return places.compress(chosen[group[places]] == places)
