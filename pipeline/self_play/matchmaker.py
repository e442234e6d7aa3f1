"""A collector's side of self-play: who plays each agent."""

import logging
from collections.abc import Collection, Mapping
from typing import Protocol

from pipeline.data.arrays import NONE, Array, grown, required_length
from pipeline.data.state import Stateful
from pipeline.nets.players import Player
from pipeline.self_play.league import GameResult, LeagueNews
from pipeline.self_play.opponents import LEARNER
from pipeline.self_play.sides import TEAMS, Reports, Sides

log = logging.getLogger(__name__)

#: In an array of players: an opponent that has yet to be drawn.
_UNDRAWN = -2


class Opponents(Protocol):
    """Those that one behaviour can meet, by number."""

    def draw(self) -> int: ...

    def player(self, number: int) -> Player: ...


class Matchmaker(Stateful):
    """An arena gets its learning team and its opponents when a game begins, and keeps them.

    `assign` says who learns. `draw` comes later, once the league has rated the tick's games.
    """

    saved = ("sides", "learning", "assigned", "players")

    def __init__(self) -> None:
        self.opponents: dict[str, Opponents] = {}  # by behaviour
        self.sides = Sides()
        self.learning: dict[int, int] = {}  # by arena, the team that learns there
        self.assigned: dict[int, dict[str, int]] = {}  # by side, the player of each behaviour
        self.players: dict[str, Array] = {}  # by behaviour, [slots]
        self._team = 0  # the one that learns in the games that begin now
        self._teams: set[int] = set()
        self._undrawn: list[tuple[str, int, int]] = []  # behaviour, slot and side
        self._warned = False

    def follow(self, team: int, teams: Collection[int]) -> None:
        """Take the league's word on which teams there are, and on which of them learns."""
        self._team = team
        self._teams.update(teams)

    def assign(self, reports: Reports, news: LeagueNews) -> dict[str, Array]:
        """By behaviour, [N] which of the reporting agents learn. `news` gets what has happened."""
        reports = {name: both for name, both in reports.items() if name in self.opponents}
        if not reports:
            return {}
        changes, learning = self.sides.record(reports), {}
        for move in changes.moved:
            self._move(*move)
        for name, (step, _) in reports.items():
            known = self.players.get(name, step.slot[:0])
            self.players[name] = grown(known, required_length(step.slot))
        if changes.walkovers:  # Their games are rated too, so their players are drawn now.
            self._join(changes.walkovers, news)
            self.draw()
        for name, (step, _) in reports.items():
            learning[name] = self.players[name][step.slot] == LEARNER
        news.results += self._finish(changes.results)
        for side in (*changes.emptied, *changes.results):
            self.assigned.pop(side, None)
        if changes.joined:
            self._join(changes.joined, news)
            for name, (step, _) in reports.items():  # A newcomer may have an ended agent's slot.
                deciding = slice(step.ended, None)
                learning[name][deciding] = self.players[name][step.slot[deciding]] == LEARNER
        return learning

    def draw(self) -> None:
        """Find opponents for the games that `assign` saw begin."""
        for name, slot, side in self._undrawn:
            if self.assigned[side][name] == _UNDRAWN:
                self.assigned[side][name] = self.opponents[name].draw()
            if self.players[name][slot] == _UNDRAWN:
                self.players[name][slot] = self.assigned[side][name]
        self._undrawn = []

    def abandon(self, name: str, slots: Array | None) -> None:
        for side in self.sides.abandon(name, slots):
            self.assigned.pop(side, None)
        self._undrawn = [each for each in self._undrawn if each[2] in self.assigned]

    def opponents_in_play(self, name: str) -> set[int]:
        if name not in self.players:
            return set()
        on_sides = {assigned[name] for assigned in self.assigned.values() if name in assigned}
        slots = (self.sides.side[name][: len(self.players[name])] != NONE).nonzero()[0]
        return on_sides.union(self.players[name][slots].tolist())

    def _in_play(self, arena: int) -> bool:
        return any(arena * TEAMS + team in self.assigned for team in self._teams)

    def _join(self, newcomers: list[tuple[str, int, int]], news: LeagueNews) -> None:
        news.members |= {(side % TEAMS, name) for name, _, side in newcomers}
        self._teams.update(side % TEAMS for _, _, side in newcomers)
        if self._team not in self._teams:
            self._team = min(self._teams)
        for name, slot, side in newcomers:
            arena, team = divmod(side, TEAMS)
            if not self._in_play(arena):
                self.learning[arena] = self._team
            player = LEARNER if team == self.learning[arena] else _UNDRAWN
            player = self.assigned.setdefault(side, {}).setdefault(name, player)
            self.players[name][slot] = player
            if player == _UNDRAWN:
                self._undrawn.append((name, slot, side))

    def _move(self, name: str, slot: int, left: int, side: int) -> None:
        """An opponent takes its new side's policy, but no agent begins or stops learning."""
        if not self._in_play(side // TEAMS):
            self.learning[side // TEAMS] = self.learning[left // TEAMS]
        before = int(self.players[name][slot])
        after = self.assigned.setdefault(side, {}).setdefault(name, before)
        if LEARNER not in (before, after):
            self.players[name][slot] = after

    def _finish(self, results: Mapping[int, float]) -> list[GameResult]:
        if results and len(self._teams) == 1 and not self._warned:
            self._warned = True
            log.warning("Self-play has met only one team, so there is nobody to play against.")
        games = []
        for side, result in results.items():
            arena = side // TEAMS
            team = self.learning[arena]
            ours = arena * TEAMS + team
            if side == ours:
                continue
            both_won_or_lost = result != 0.5 and results.get(ours) == result
            if both_won_or_lost and not self._warned:
                self._warned = True
                log.warning(
                    "Both teams %s a game, going by the sign of their last rewards, so the ratings "
                    "mean little. Have the environment state the outcome (docs/self-play.md).",
                    "won" if result else "lost",
                )
            opponents = {name: n for name, n in self.assigned.get(side, {}).items() if n != LEARNER}
            # Unity does not say who played whom. There the opponent's result alone is known.
            games.append(GameResult(team, opponents, arena, results.get(ours, 1 - result)))
        return games
