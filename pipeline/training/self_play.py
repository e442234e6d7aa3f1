"""Self-play: which side learns in each arena, whom it faces, and who won."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pipeline.data.arrays import NONE, Array, every, grown, needed
from pipeline.data.ledger import Entry
from pipeline.data.step import Step
from pipeline.errors import PipelineError
from pipeline.state import Stateful
from pipeline.training.behavior import Behavior
from pipeline.training.opponents import LEARNER, Roster

log = logging.getLogger(__name__)
#: A side is one team in one arena, numbered arena * TEAMS + team.
TEAMS = 32
RESULTS = {1.0: "Wins", 0.5: "Draws", 0.0: "Losses"}
_NOBODY = np.zeros(0, np.int64)


def results_of(step: Step, rows: Array | slice) -> Array:
    """1, 0.5 or 0 for these ended agents: as stated, or else by the sign of their last reward."""
    by_sign = (np.sign(step.reward[rows] + step.group_reward[rows]) + 1) / 2
    if step.outcome is None:
        return np.asarray(by_sign)
    return np.where(np.isnan(step.outcome[rows]), by_sign, step.outcome[rows])


@dataclass(slots=True)
class Game:
    """One rated game, for one behaviour of the side that learnt."""

    behavior: str
    arena: int
    result: float
    elo: float


class League(Stateful):
    """An arena gets its learning team and its opponents when a game begins, and keeps them."""

    saved = ("team", "changed_at", "members", "living", "learning", "players", "sides")

    def __init__(self, behaviors: Mapping[str, Behavior]) -> None:
        self._behaviors = behaviors
        self.team = self.changed_at = 0
        self.members: dict[int, list[str]] = {}  # each team's behaviours
        self.living = np.zeros(0, np.int64)  # [sides] agents
        self.learning = np.zeros(0, np.int64)  # [arenas] the team that learns there
        self.players: dict[str, Array] = {}  # by behaviour, [sides]
        self.sides: dict[str, Array] = {}  # by behaviour, [slots]
        self._warned = False

    def _roster(self, name: str) -> Roster:
        roster = self._behaviors[name].roster
        assert roster is not None
        return roster

    def cast(
        self, reports: Mapping[str, tuple[Step, Entry]]
    ) -> tuple[dict[str, Array], list[Game]]:
        """Who plays each reporting agent, by behaviour, and the games that have just ended."""
        reports = {name: both for name, both in reports.items() if self._behaviors[name].roster}
        if not reports:
            return {}, []
        sides = {name: self._sides_of(name, step) for name, (step, _) in reports.items()}
        players = {name: self.players[name][side] for name, side in sides.items()}
        games = self._finish(reports, sides)
        self._refresh()
        for name, (step, entry) in reports.items():
            if not every(entry.age):
                (new,) = (entry.age == 0).nonzero()
                self._seat(name, step.slot[new], joining := sides[name][new])
                players[name][new] = self.players[name][joining]
        return players, games

    def abandon(self, name: str, slots: Array | None) -> None:
        if name in self.sides:
            sides = self.sides[name]
            lost = sides if slots is None else sides[slots[slots < len(sides)]]
            self._vacate(lost[lost != NONE])
            sides[slice(None) if slots is None else slots[slots < len(sides)]] = NONE

    def _vacate(self, sides: Array) -> None:
        self.living[sides] = 0
        for players in self.players.values():
            players[sides[sides < len(players)]] = NONE

    def _sides_of(self, name: str, step: Step) -> Array:
        if np.count_nonzero(step.team // TEAMS):
            raise PipelineError(f"Self-play takes teams 0 to {TEAMS - 1}. Put agents in groups.")
        self.learning = grown(self.learning, needed(step.arena))
        self.living = grown(self.living, len(self.learning) * TEAMS)
        self.players[name] = grown(self.players.get(name, _NOBODY), len(self.living), NONE)
        self.sides[name] = grown(self.sides.get(name, _NOBODY), needed(step.slot), NONE)
        return np.asarray(step.arena * TEAMS + step.team)

    def _seat(self, name: str, slots: Array, sides: Array) -> None:
        self.sides[name][slots] = sides
        for team in sorted(set((sides % TEAMS).tolist())):
            if name not in self.members.setdefault(team, []):
                self.members[team].append(name)
        if self.team not in self.members:
            self.team = min(self.members)
        living, players = self.living, self.players[name]
        for side in sides.tolist():
            arena, team = divmod(side, TEAMS)
            if not any(living[arena * TEAMS + each] for each in self.members):
                self.learning[arena] = self.team
            living[side] += 1
            if players[side] == NONE:
                learns = team == self.learning[arena]
                players[side] = LEARNER if learns else self._roster(name).draw()

    def _finish(
        self, reports: Mapping[str, tuple[Step, Entry]], sides: Mapping[str, Array]
    ) -> list[Game]:
        results: dict[int, float] = {}
        for name, (step, _) in reports.items():
            if step.ended:
                rows = slice(step.ended)
                ended = sides[name][rows]
                np.subtract.at(self.living, ended, 1)
                self.sides[name][step.slot[rows]] = NONE
                results |= zip(ended.tolist(), results_of(step, rows).tolist(), strict=True)
        over = {side: result for side, result in results.items() if self.living[side] == 0}
        if over and len(self.members) == 1 and not self._warned:
            self._warned = True
            log.warning("Self-play has met only one team, so there is nobody to play against.")
        games = []
        for side, result in over.items():
            arena = side // TEAMS
            ours = arena * TEAMS + int(self.learning[arena])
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
        if over:
            self._vacate(np.array(list(over)))
        return games

    def _rate(self, side: int, team: int, result: float) -> list[Game]:
        ours = {name: self._roster(name) for name in self.members.get(team, ())}
        numbers = {name: int(p[side]) for name, p in self.players.items() if side < len(p)}
        numbers = {name: number for name, number in numbers.items() if number > LEARNER}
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

    def _refresh(self) -> None:
        """Take snapshots, and pass the turn to learn to the next team, when it is time to."""
        total = 0
        for name, players in self.players.items():
            total += (steps := self._behaviors[name].learner.steps)
            self._roster(name).refresh(steps, lambda players=players: players[players > LEARNER])  # type: ignore[misc]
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
