"""The run's side of self-play: which team learns, the opponent pools, and the Elo ratings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from pipeline.algos.base import Learner
from pipeline.data.metrics import MetricAccumulator
from pipeline.data.state import Stateful
from pipeline.self_play.opponents import OpponentPool
from pipeline.self_play.sides import RESULTS

#: In the moving mean of the learner's results against one opponent.
_LATEST_GAME_WEIGHT = 0.02


class Competitor(Protocol):
    """A behaviour, as the league sees it."""

    learner: Learner
    metrics: MetricAccumulator
    opponents: OpponentPool | None


@dataclass(slots=True)
class GameResult:
    """How a game ended for the team that learnt in it."""

    team: int
    opponents: Mapping[str, int]  # by behaviour, the number of the one that it met
    arena: int
    result: float  # 1 won, 0.5 drawn, 0 lost


@dataclass(slots=True)
class LeagueNews:
    """What a collector tells the league of one tick."""

    members: set[tuple[int, str]] = field(default_factory=set)  # (team, behaviour) of newcomers
    results: list[GameResult] = field(default_factory=list)


@dataclass(slots=True)
class RatedGame:
    """One game, for one behaviour of the side that learnt."""

    behavior: str
    arena: int
    result: float  # 1 won, 0.5 drawn, 0 lost
    elo: float


def elo_change(lead: float, result: float, k: float) -> float:
    """What a player gains from a game, given its `lead` in rating over its opponent (Elo 1978)."""
    return float(k * (result - 1 / (1 + 10 ** (-lead / 400))))


class League(Stateful):
    """One team learns at a time against frozen opponents, as in ML-Agents.

    There is one league however many collectors play.
    """

    saved = ("team", "changed_at", "members")

    def __init__(self, behaviors: Mapping[str, Competitor]) -> None:
        self._behaviors = behaviors
        self.team = self.changed_at = 0  # the team that learns, and since which step
        self.members: dict[int, list[str]] = {}  # each team's behaviours

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.change_team()  # A larger budget may have given a team its turn back.

    def take(self, news: LeagueNews, in_play: Callable[[str], set[int]]) -> list[RatedGame]:
        """Rate the games that have ended, and take the snapshots that are due.

        `in_play` gives a behaviour's opponents that are in mid-game, and so must be kept.
        """
        # A collector may not have heard yet that a behaviour has become part of a team.
        known = self._behaviors.keys()
        games = []
        for each in news.results:
            if each.opponents.keys() <= known:
                games += self.rate(each.team, each.opponents, each.arena, each.result)
        if members := {pair for pair in news.members if pair[1] in known}:
            self.register(members)
        for name, behavior in self._behaviors.items():
            if behavior.opponents is not None:
                behavior.opponents.refresh(behavior.learner.steps, partial(in_play, name))
        return games

    def pool(self, name: str) -> OpponentPool:
        pool = self._behaviors[name].opponents
        assert pool is not None
        return pool

    def register(self, members: set[tuple[int, str]]) -> None:
        """Take note of these (team, behaviour) pairs."""
        for team, name in sorted(members):
            if name not in self.members.setdefault(team, []):
                self.members[team].append(name)
        if self.team not in self.members:
            self.team = min(self.members)

    def forget(self, name: str) -> None:
        """The behaviour has become part of a team, which registers under its own name."""
        members = {team: [n for n in names if n != name] for team, names in self.members.items()}
        self.members = {team: names for team, names in members.items() if names}

    def rate(
        self, team: int, opponents: Mapping[str, int], arena: int, result: float
    ) -> list[RatedGame]:
        """Record the learning team's result against these opponents, given by behaviour."""
        ours = {name: self.pool(name) for name in self.members.get(team, ())}
        theirs = [self.pool(name).opponents[number] for name, number in opponents.items()]
        if not ours or not theirs:
            return []
        anchors = (self.pool(name).anchor_name(number) for name, number in opponents.items())
        if anchor := next(filter(None, anchors), None):  # A yardstick, which ratings leave alone.
            for name in ours:
                for value, word in RESULTS.items():
                    happened = round(2 * result) / 2 == value
                    self._behaviors[name].metrics.add(f"Self-play/{word} vs {anchor}", happened)
            return []
        rating = sum(pool.elo for pool in ours.values()) / len(ours)
        lead = rating - sum(opponent.rating for opponent in theirs) / len(theirs)
        change = elo_change(lead, result, next(iter(ours.values())).settings.elo_k)
        for opponent in theirs:
            opponent.rating -= change
            opponent.learner_score += _LATEST_GAME_WEIGHT * (result - opponent.learner_score)
        for name, pool in ours.items():
            pool.elo += change
            self._behaviors[name].metrics.add("Self-play/Win Rate", result == 1)
        return [RatedGame(name, arena, result, pool.elo) for name, pool in ours.items()]

    def change_team(self) -> None:
        """Let the next team learn, if it is time to."""
        if self.team not in self.members:
            return
        total = sum(each.learner.steps for each in self._behaviors.values() if each.opponents)
        settings = self.pool(self.members[self.team][0]).settings
        due = total - self.changed_at >= (settings.team_change or 5 * settings.save_steps)
        unfinished = [
            team
            for team, names in sorted(self.members.items())
            if not all(self._behaviors[name].learner.finished for name in names)
        ]
        if unfinished and (due or self.team not in unfinished):
            self.team = next((team for team in unfinished if team > self.team), unfinished[0])
            self.changed_at = total
