"""Self-play: which side learns in each arena, whom it faces, and who won."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from pipeline.data.arrays import NONE, Array, grown, needed
from pipeline.state import Stateful
from pipeline.training.behavior import Behavior
from pipeline.training.opponents import LEARNER, Roster
from pipeline.training.sides import RESULTS, TEAMS, Reports, Sides

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Game:
    """One rated game, for one behaviour of the side that learnt."""

    behavior: str
    arena: int
    result: float
    elo: float


class League(Stateful):
    """An arena gets its learning team and its opponents when a game begins, and keeps them."""

    saved = ("team", "changed_at", "members", "sides", "learning", "assigned", "players")

    def __init__(self, behaviors: Mapping[str, Behavior]) -> None:
        self._behaviors = behaviors
        self.team = self.changed_at = 0
        self.members: dict[int, list[str]] = {}  # each team's behaviours
        self.sides = Sides()
        self.learning: dict[int, int] = {}  # by arena, the team that learns there
        self.assigned: dict[int, dict[str, int]] = {}  # by side, the player of each behaviour
        self.players: dict[str, Array] = {}  # by behaviour, [slots]
        self._warned = False

    def _roster(self, name: str) -> Roster:
        roster = self._behaviors[name].roster
        assert roster is not None
        return roster

    def cast(self, reports: Reports) -> tuple[dict[str, Array], list[Game]]:
        """Who plays each reporting agent, by behaviour, and the games that have just ended."""
        reports = {name: both for name, both in reports.items() if self._behaviors[name].roster}
        if not reports:
            return {}, []
        changes, players = self.sides.record(reports), {}
        for move in changes.moved:
            self._move(*move)
        for name, (step, _) in reports.items():
            self.players[name] = grown(self.players.get(name, step.slot[:0]), needed(step.slot))
            players[name] = self.players[name][step.slot]
        games = self._finish(changes.results)
        for side in (*changes.emptied, *changes.results):
            self.assigned.pop(side, None)
        self._refresh()
        if changes.joined:
            self._join(changes.joined)
            for name, (step, _) in reports.items():
                players[name][step.ended :] = self.players[name][step.slot[step.ended :]]
        return players, games

    def abandon(self, name: str, slots: Array | None) -> None:
        for side in self.sides.abandon(name, slots):
            self.assigned.pop(side, None)

    def _in_play(self, arena: int) -> bool:
        return any(arena * TEAMS + team in self.assigned for team in self.members)

    def _join(self, newcomers: list[tuple[str, int, int]]) -> None:
        for team, name in sorted({(side % TEAMS, name) for name, _, side in newcomers}):
            if name not in self.members.setdefault(team, []):
                self.members[team].append(name)
        if self.team not in self.members:
            self.team = min(self.members)
        for name, slot, side in newcomers:
            arena, team = divmod(side, TEAMS)
            if not self._in_play(arena):
                self.learning[arena] = self.team
            if name not in (assigned := self.assigned.setdefault(side, {})):
                learns = team == self.learning[arena]
                assigned[name] = LEARNER if learns else self._roster(name).draw()
            self.players[name][slot] = assigned[name]

    def _move(self, name: str, slot: int, left: int, side: int) -> None:
        """An opponent takes its new side's policy, but no agent begins or stops learning."""
        if not self._in_play(side // TEAMS):
            self.learning[side // TEAMS] = self.learning[left // TEAMS]
        before = int(self.players[name][slot])
        after = self.assigned.setdefault(side, {}).setdefault(name, before)
        if LEARNER not in (before, after):
            self.players[name][slot] = after

    def _finish(self, over: Mapping[int, float]) -> list[Game]:
        if over and len(self.members) == 1 and not self._warned:
            self._warned = True
            log.warning("Self-play has met only one team, so there is nobody to play against.")
        games = []
        for side, result in over.items():
            arena = side // TEAMS
            ours = arena * TEAMS + self.learning[arena]
            if side == ours:
                continue
            if over.get(ours) == result != 0.5 and not self._warned:
                self._warned = True
                log.warning(
                    "Both teams %s a game, going by the sign of their last rewards, so the ratings "
                    "mean little. Have the environment state the outcome (docs/self-play.md).",
                    "won" if result else "lost",
                )
            # Unity does not say who played whom. There the opponent's result alone is known.
            games += self._rate(side, ours % TEAMS, over.get(ours, 1 - result))
        return games

    def _rate(self, side: int, team: int, result: float) -> list[Game]:
        ours = {name: self._roster(name) for name in self.members.get(team, ())}
        numbers = {name: n for name, n in self.assigned.get(side, {}).items() if n != LEARNER}
        theirs = [self._roster(name).opponents[number] for name, number in numbers.items()]
        if not ours or not theirs:
            return []
        anchor = next(
            filter(None, (self._roster(b).anchor_name(n) for b, n in numbers.items())), None
        )
        if anchor:  # An anchor is a yardstick. Its games leave the ratings alone.
            for name in ours:
                for value, word in RESULTS.items():
                    tally = self._behaviors[name].tally
                    tally.add(f"Self-play/{word} vs {anchor}", round(2 * result) / 2 == value)
            return []
        lead = sum(r.elo for r in ours.values()) / len(ours) - sum(o.rating for o in theirs) / len(
            theirs
        )
        change = next(iter(ours.values())).settings.elo_k * (result - 1 / (1 + 10 ** (-lead / 400)))
        for opponent in theirs:
            opponent.rating -= change
            opponent.conceded += 0.02 * (result - opponent.conceded)
        for name, roster in ours.items():
            roster.elo += change
            self._behaviors[name].tally.add("Self-play/Win Rate", result == 1)
        return [Game(name, side // TEAMS, result, roster.elo) for name, roster in ours.items()]

    def _playing(self, name: str) -> set[int]:
        """The opponents that are in mid-game."""
        on_sides = {assigned[name] for assigned in self.assigned.values() if name in assigned}
        known = self.sides.side[name]
        slots = (known[: len(self.players[name])] != NONE).nonzero()[0]
        return on_sides.union(self.players[name][slots].tolist())

    def _refresh(self) -> None:
        """Take snapshots, and pass the turn to learn to the next team, when it is time to."""
        total = 0
        for name in self.players:
            total += (steps := self._behaviors[name].learner.steps)
            self._roster(name).refresh(steps, partial(self._playing, name))
        if self.team not in self.members:
            return
        settings = self._roster(self.members[self.team][0]).settings
        due = total - self.changed_at >= (settings.team_change or 5 * settings.save_steps)
        unfinished = [
            team
            for team, names in sorted(self.members.items())
            if not all(self._behaviors[name].learner.finished for name in names)
        ]
        if unfinished and (due or self.team not in unfinished):
            self.team = next((team for team in unfinished if team > self.team), unfinished[0])
            self.changed_at = total
