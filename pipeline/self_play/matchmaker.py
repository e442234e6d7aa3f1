"""A collector's side of self-play: who plays each agent."""

import logging
from collections.abc import Mapping

from pipeline.data.arrays import NONE, Array, grown, required_length
from pipeline.self_play.league import Game, League
from pipeline.self_play.opponents import LEARNER
from pipeline.self_play.sides import TEAMS, Reports, Sides
from pipeline.state import Stateful

log = logging.getLogger(__name__)


class Matchmaker(Stateful):
    """An arena gets its learning team and its opponents when a game begins, and keeps them."""

    saved = ("sides", "learning", "assigned", "players")

    def __init__(self, league: League) -> None:
        self._league, self.sides = league, Sides()
        self.learning: dict[int, int] = {}  # by arena, the team that learns there
        self.assigned: dict[int, dict[str, int]] = {}  # by side, the player of each behaviour
        self.players: dict[str, Array] = {}  # by behaviour, [slots]
        self._warned = False

    def assign_players(self, reports: Reports) -> tuple[dict[str, Array], list[Game]]:
        """Who plays each reporting agent, by behaviour, and the games that have just ended."""
        reports = {name: both for name, both in reports.items() if self._league.includes(name)}
        if not reports:
            return {}, []
        changes, players = self.sides.record(reports), {}
        for move in changes.moved:
            self._move(*move)
        for name, (step, _) in reports.items():
            known = self.players.get(name, step.slot[:0])
            self.players[name] = grown(known, required_length(step.slot))
            players[name] = self.players[name][step.slot]
        games = self._finish(changes.results)
        for side in (*changes.emptied, *changes.results):
            self.assigned.pop(side, None)
        self._league.refresh(self.opponents_in_play)
        if changes.joined:
            self._join(changes.joined)
            for name, (step, _) in reports.items():
                players[name][step.ended :] = self.players[name][step.slot[step.ended :]]
        return players, games

    def abandon(self, name: str, slots: Array | None) -> None:
        for side in self.sides.abandon(name, slots):
            self.assigned.pop(side, None)

    def _in_play(self, arena: int) -> bool:
        return any(arena * TEAMS + team in self.assigned for team in self._league.members)

    def opponents_in_play(self, name: str) -> set[int]:
        if name not in self.players:
            return set()
        on_sides = {assigned[name] for assigned in self.assigned.values() if name in assigned}
        slots = (self.sides.side[name][: len(self.players[name])] != NONE).nonzero()[0]
        return on_sides.union(self.players[name][slots].tolist())

    def _join(self, newcomers: list[tuple[str, int, int]]) -> None:
        self._league.register({(side % TEAMS, name) for name, _, side in newcomers})
        for name, slot, side in newcomers:
            arena, team = divmod(side, TEAMS)
            if not self._in_play(arena):
                self.learning[arena] = self._league.team
            if name not in (assigned := self.assigned.setdefault(side, {})):
                learns = team == self.learning[arena]
                assigned[name] = LEARNER if learns else self._league.pool(name).draw()
            self.players[name][slot] = assigned[name]

    def _move(self, name: str, slot: int, left: int, side: int) -> None:
        """An opponent takes its new side's policy, but no agent begins or stops learning."""
        if not self._in_play(side // TEAMS):
            self.learning[side // TEAMS] = self.learning[left // TEAMS]
        before = int(self.players[name][slot])
        after = self.assigned.setdefault(side, {}).setdefault(name, before)
        if LEARNER not in (before, after):
            self.players[name][slot] = after

    def _finish(self, results: Mapping[int, float]) -> list[Game]:
        if results and len(self._league.members) == 1 and not self._warned:
            self._warned = True
            log.warning("Self-play has met only one team, so there is nobody to play against.")
        games = []
        for side, result in results.items():
            team = self.learning[arena := side // TEAMS]
            if side == (ours := arena * TEAMS + team):
                continue
            if results.get(ours) == result != 0.5 and not self._warned:
                self._warned = True
                log.warning(
                    "Both teams %s a game, going by the sign of their last rewards, so the ratings "
                    "mean little. Have the environment state the outcome (docs/self-play.md).",
                    "won" if result else "lost",
                )
            opponents = {name: n for name, n in self.assigned.get(side, {}).items() if n != LEARNER}
            # Unity does not say who played whom. There the opponent's result alone is known.
            games += self._league.rate(team, opponents, arena, results.get(ours, 1 - result))
        return games
