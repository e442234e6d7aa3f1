"""The sides of competitive games: who is on each, when it has finished, and whether it won."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from pipeline.data.arrays import NONE, Array, grown, required_length
from pipeline.data.episodes import StepInfo
from pipeline.data.state import Stateful
from pipeline.data.step import Step

#: A side is one team in one arena, numbered arena * TEAMS + team. Unity's team ids have 32 bits.
TEAMS = 2**32
RESULTS = {1.0: "Wins", 0.5: "Draws", 0.0: "Losses"}
Reports = Mapping[str, tuple[Step, StepInfo]]


def sides_of(step: Step) -> Array:
    return np.asarray(step.arena * TEAMS + step.team % TEAMS)


@dataclass(slots=True)
class Changes:
    """What one tick did to the sides, in this order. An agent is (behaviour, slot)."""

    walkovers: list[tuple[str, int, int]] = field(default_factory=list)  # agent, side
    moved: list[tuple[str, int, int, int]] = field(default_factory=list)  # agent, from, to
    emptied: list[int] = field(default_factory=list)  # by moves, so with no result
    results: dict[int, float] = field(default_factory=dict)  # 1 won, 0.5 drawn, 0 lost
    joined: list[tuple[str, int, int]] = field(default_factory=list)  # agent, side


class Sides(Stateful):
    """A side's game is over when its last member ends. docs/self-play.md says how it is judged."""

    saved = ("side", "living", "earlier")

    def __init__(self) -> None:
        self.side: dict[str, Array] = {}  # by behaviour, [slots]
        self.living: dict[int, int] = {}
        self.earlier: dict[int, float] = {}  # the last rewards of members that have ended

    def record(self, reports: Reports) -> Changes:
        changes = Changes()
        endings: dict[int, list[tuple[float, float, float]]] = defaultdict(list)
        for name, (step, info) in reports.items():
            side, slot = sides_of(step), step.slot
            known = self.side[name] = grown(
                self.side.get(name, slot[:0]), required_length(slot), NONE
            )
            for index in ((known[slot] != side) | (info.age == 0)).nonzero()[0].tolist():
                agent = (name, int(slot[index]))
                if info.age[index]:
                    changes.moved.append((*agent, int(known[agent[1]]), int(side[index])))
                elif index < step.ended:
                    changes.walkovers.append((*agent, int(side[index])))
                else:
                    changes.joined.append((*agent, int(side[index])))
            for index in range(step.ended):
                stated = np.nan if step.outcome is None else step.outcome[index]
                rewards = float(step.reward[index]), float(step.group_reward[index])
                endings[int(side[index])].append((float(stated), *rewards))
            known[slot[: step.ended]] = NONE
            known[slot[step.ended :]] = side[step.ended :]

        for to in [each[2] for each in changes.walkovers] + [each[3] for each in changes.moved]:
            self.living[to] = self.living.get(to, 0) + 1
        for _, _, left, _ in changes.moved:
            if self._leave(left, 1):
                self.earlier.pop(left, None)
                changes.emptied.append(left)
        if endings:
            changes.results = self._results(endings)
        for *_, to in changes.joined:
            self.living[to] = self.living.get(to, 0) + 1
        return changes

    def abandon(self, name: str, slots: Array | None) -> set[int]:
        """Forget these agents (by default, all) and their sides, which are returned."""
        known = self.side.get(name, np.zeros(0, np.int64))
        chosen = slice(None) if slots is None else slots[slots < len(known)]
        lost = set(known[chosen].tolist()) - {NONE}
        known[chosen] = NONE
        for side in lost:
            self.living.pop(side, None)
            self.earlier.pop(side, None)
        return lost

    def _leave(self, side: int, members: int) -> bool:
        """Returns whether nobody is left."""
        if (left := self.living.pop(side, 0) - members) > 0:
            self.living[side] = left
        return left <= 0

    def _results(self, endings: Mapping[int, list[tuple[float, float, float]]]) -> dict[int, float]:
        evidence: dict[int, dict[int, tuple[float | None, float | None]]] = defaultdict(dict)
        for side, members in endings.items():
            outcomes, own, shared = zip(*members, strict=True)
            reward = sum(own) + max(shared, key=abs)  # Each has a copy of the group's reward.
            if self._leave(side, len(members)):
                stated = [outcome for outcome in outcomes if not np.isnan(outcome)]
                last = sum(stated) / len(stated) if stated else _by_sign(reward)
                evidence[side // TEAMS][side] = last, _by_sign(self.earlier.pop(side, 0.0))
            else:
                self.earlier[side] = self.earlier.get(side, 0.0) + reward
        results = {}
        for arena in evidence.values():
            for side, ours in arena.items():
                rivals = [theirs for other, theirs in arena.items() if other != side]
                theirs = rivals[0] if len(rivals) == 1 else (None, None)
                opposite = [None if result is None else 1 - result for result in theirs]
                candidates = (ours[0], opposite[0], ours[1], opposite[1], 0.5)
                results[side] = next(each for each in candidates if each is not None)
        return results


def _by_sign(reward: float) -> float | None:
    return float(reward > 0) if reward else None
