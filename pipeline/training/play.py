"""Playing episodes without learning: to evaluate, to record, to film, and for matches."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from pipeline.data.arrays import Array
from pipeline.data.ledger import Entry, Ledger
from pipeline.data.specs import BehaviorSpec
from pipeline.data.step import Actions, Step
from pipeline.envs.parameters import Parameters
from pipeline.envs.protocol import Environment, EnvSettings, Launch, Tick
from pipeline.envs.workers import make_environment
from pipeline.errors import PipelineError
from pipeline.nets.players import Player
from pipeline.training.sides import Sides, sides_of

log = logging.getLogger(__name__)

Casting = Callable[[str, BehaviorSpec], Player]
"""Makes the player of a behaviour."""
Watcher = Callable[[str, Step, Actions | None, Array], None]
"""Sees a behaviour's step, the actions that answer it, and which of its agents are scored."""


@dataclass
class Scores:
    """One behaviour's episodes."""

    score: list[float] = field(default_factory=list)
    length: list[int] = field(default_factory=list)
    result: list[float] = field(default_factory=list)  # 1 won, 0.5 drawn, 0 lost

    def __add__(self, other: "Scores") -> "Scores":
        return Scores(
            self.score + other.score, self.length + other.length, self.result + other.result
        )


@dataclass(frozen=True)
class Venue:
    """Makes separate copies of an environment, at fixed parameters."""

    settings: EnvSettings
    parameters: Parameters
    max_ticks: int
    log_dir: Path | None = None

    @contextmanager
    def open(self, seed: int, episodes: int, render: bool = False) -> Iterator[Environment]:
        # Copies in this process are cheap, and more of them make fewer, larger batches.
        apart = self.settings.num_workers or self.settings.behaviors_may_come_late
        copies = min(episodes, self.settings.num_envs if apart else max(self.settings.num_envs, 32))
        changes = {"num_envs": 1, "num_workers": 0} if render else {"num_envs": copies}
        launch = Launch(seed, tuple(self.parameters), self.log_dir, render)
        with closing(make_environment(self.settings.model_copy(update=changes), launch)) as env:
            env.set_parameters(self.parameters)
            yield env

    def with_endless_groups(self) -> "Venue":
        return replace(self, settings=self.settings.model_copy(update={"endless_groups": True}))

    def play(self, ours: Casting, seed: int, episodes: int) -> dict[str, Scores]:
        with self.open(seed, episodes) as env:
            return Match(env, episodes, ours, endless=self.settings.endless_groups).play(
                self.max_ticks
            )

    def contest(self, ours: Casting, theirs: Casting, seed: int, games: int) -> dict[str, Scores]:
        """Our scores against theirs. We play the first team in half the games, then the second."""
        ranks: dict[int, int] = {}
        scores: dict[str, Scores] = defaultdict(Scores)
        with self.open(seed, games) as env:
            for parity, count in enumerate([games - games // 2, games // 2]):
                match = Match(
                    env, count, ours, Rival(theirs, parity, ranks), self.settings.endless_groups
                )
                for name, part in match.play(self.max_ticks).items():
                    scores[name] += part
        return dict(scores)


@dataclass(frozen=True)
class Rival:
    """Plays every other team, counting from `parity` in the order in which teams first appear."""

    casting: Casting
    parity: int
    ranks: dict[int, int]  # by team id, which can be any number

    def plays(self, team: Array) -> Array:
        """[N] 1 where it plays, and 0 elsewhere."""
        teams, index = np.unique(team, return_inverse=True)
        ranks = np.array([self.ranks.setdefault(each, len(self.ranks)) for each in teams.tolist()])
        return np.asarray((ranks[index] + self.parity) % 2)


class Match:
    """Scores the first `episodes` to begin. The first to end would favour the short ones."""

    def __init__(
        self,
        env: Environment,
        episodes: int,
        ours: Casting,
        rival: Rival | None = None,
        endless: bool | None = None,
        watcher: Watcher | None = None,
    ) -> None:
        self._env, self._wanted, self._rival, self._watcher = env, episodes, rival, watcher
        self._castings = [ours] if rival is None else [ours, rival.casting]
        self._players: dict[str, list[Player]] = {}
        self._played: set[int] = set()  # the castings that have played
        self._lonely = 0  # ticks on which agents ended before all of them had
        self._ledgers: dict[str, Ledger] = defaultdict(lambda: Ledger(endless))
        self._open: dict[str, set[int]] = defaultdict(set)  # scored episodes that have not ended
        self._sides = Sides()
        # By side, the behaviours of scored episodes whose teammates still play.
        self._undecided: dict[int, list[str]] = defaultdict(list)
        self.scores: dict[str, Scores] = defaultdict(Scores)

    def ticks(self) -> Iterator[None]:
        """Yields whenever the environment is in a new state, until the episodes have ended."""
        tick = self._env.reset()
        while True:
            actions = self._answer(tick)
            if self._enough() and not any(self._open.values()) and not self._undecided:
                return
            yield
            tick = self._env.step(actions)

    def play(self, max_ticks: int) -> dict[str, Scores]:
        """`max_ticks` is how long to go on with no scored episode ending."""
        scored = waited = 0
        for _ in self.ticks():
            before, scored = scored, sum(len(scores.score) for scores in self.scores.values())
            waited = waited + 1 if scored == before else 0
            if waited > max_ticks:
                log.warning(
                    "No episode ended in %d ticks (evaluation.max_ticks). Those still running are "
                    "scored as they stand.",
                    max_ticks,
                )
                self._score_unfinished()
                break
        return dict(self.scores)

    def _score_unfinished(self) -> None:
        for name, episodes in self._open.items():
            for episode, score, length in zip(*self._ledgers[name].standing(), strict=True):
                if episode in episodes:
                    self.scores[name] += Scores([float(score)], [int(length)], [0.5])
        self._settle(dict.fromkeys(self._undecided, 0.5))

    def _begun(self, name: str) -> int:
        return len(self._open[name]) + len(self.scores[name].score)

    def _enough(self) -> bool:
        return any(self._begun(name) >= self._wanted for name in self._players) or not self._wanted

    def _answer(self, tick: Tick) -> dict[str, Actions]:
        for name, slots in tick.lost.items():
            self._ledgers[name].abandon(slots)
            self._open[name].intersection_update(self._ledgers[name].standing()[0].tolist())
            self._settle(dict.fromkeys(self._sides.abandon(name, slots), 0.5))
        reports = {}
        for name, step in tick.steps.items():
            step.check(spec := self._env.specs[name], f"Behaviour '{name}'")
            if name not in self._players:
                self._players[name] = [casting(name, spec) for casting in self._castings]
            reports[name] = step, (entry := self._ledgers[name].record(step))
            self._open[name].difference_update(entry.merged.tolist())
        admitting = not self._enough()
        actions = {name: self._follow(name, *both, admitting) for name, both in reports.items()}
        if self._rival:
            changes = self._sides.record(reports)
            self._settle(dict.fromkeys(changes.emptied, 0.5) | changes.results)
            self._lonely += len(self._played) < 2 and any(s.ended for s in tick.steps.values())
            if self._lonely > self._wanted:
                raise PipelineError("A match needs a game of two teams, and this one has only one.")
        return {name: answer for name, answer in actions.items() if answer is not None}

    def _follow(self, name: str, step: Step, entry: Entry, admitting: bool) -> Actions | None:
        """Score the episodes that end, take up those that begin, and decide."""
        side = self._rival.plays(step.team) if self._rival else np.zeros(len(step), np.int64)
        self._played.update(side[entry.founders].tolist())
        running = self._open[name]

        def admit(begun: Array) -> None:
            if admitting and len(begun):
                ours = entry.episode[begun[side[begun] == 0]]
                running.update(ours[: self._wanted - self._begun(name)].tolist())

        admit(entry.founders)
        scored = np.isin(entry.episode, [*running]) if self._watcher or entry.finished else None
        if entry.finished is not None and scored is not None:
            episodes = entry.finished[scored[entry.finished.last]]
            running.difference_update(entry.episode[episodes.last].tolist())
            self.scores[name] += Scores(episodes.score.tolist(), episodes.length.tolist())
            for each in sides_of(step)[episodes.last].tolist() if self._rival else ():
                self._undecided[each].append(name)
            admit(entry.renewed)
        asking = len(step) > step.ended
        actions = self._decide(name, step, entry, side[step.ended :]) if asking else None
        if self._watcher and scored is not None:
            self._watcher(name, step, actions, scored)
        return actions

    def _settle(self, results: Mapping[int, float]) -> None:
        for side, result in results.items():
            for name in self._undecided.pop(side, ()):
                self.scores[name].result.append(result)

    def _decide(self, name: str, step: Step, entry: Entry, side: Array) -> Actions:
        players, deciding, age = self._players[name], step.deciding, entry.age[step.ended :]
        if len(players) == 1:
            return players[0].act(deciding, age)
        actions = Actions.zeros(len(deciding), self._env.specs[name])
        for index, player in enumerate(players):
            if len(rows := np.flatnonzero(side == index)):
                actions[rows] = player.act(deciding[rows], age[rows])
        return actions
