"""Playing episodes without learning: to evaluate, to record, to film, and for matches."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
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
from pipeline.training.self_play import results_of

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

    def play(self, ours: Casting, seed: int, episodes: int) -> dict[str, Scores]:
        with self.open(seed, episodes) as env:
            return Match(env, episodes, ours).play(self.max_ticks)

    def contest(self, ours: Casting, theirs: Casting, seed: int, games: int) -> dict[str, Scores]:
        """Our scores against theirs. We play the even teams in half the games, then the odd."""
        scores: dict[str, Scores] = defaultdict(Scores)
        with self.open(seed, games) as env:
            for parity, count in enumerate([games - games // 2, games // 2]):
                match = Match(env, count, ours, theirs, parity)
                for name, part in match.play(self.max_ticks).items():
                    scores[name] += part
        return dict(scores)


class Match:
    """Scores the first `episodes` to begin. The first to end would favour the short ones."""

    def __init__(
        self,
        env: Environment,
        episodes: int,
        ours: Casting,
        theirs: Casting | None = None,
        parity: int = 0,
        watcher: Watcher | None = None,
    ) -> None:
        self._env, self._wanted, self._parity, self._watcher = env, episodes, parity, watcher
        self._castings = [ours] if theirs is None else [ours, theirs]
        self._players: dict[str, list[Player]] = {}
        self._sides: set[int] = set()  # the castings that have played
        self._lonely = 0  # ticks on which agents ended before all of them had
        self._ledgers: dict[str, Ledger] = defaultdict(Ledger)
        self._open: dict[str, set[int]] = defaultdict(set)  # scored episodes that have not ended
        self.scores: dict[str, Scores] = defaultdict(Scores)

    def ticks(self) -> Iterator[None]:
        """Yields whenever the environment is in a new state, until the episodes have ended."""
        tick = self._env.reset()
        while True:
            actions = self._answer(tick)
            if self._enough() and not any(self._open.values()):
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

    def _begun(self, name: str) -> int:
        return len(self._open[name]) + len(self.scores[name].score)

    def _enough(self) -> bool:
        return any(self._begun(name) >= self._wanted for name in self._players) or not self._wanted

    def _answer(self, tick: Tick) -> dict[str, Actions]:
        for name, slots in tick.lost.items():
            self._ledgers[name].abandon(slots)
            self._open[name].intersection_update(self._ledgers[name].standing()[0].tolist())
        actions, admitting = {}, not self._enough()
        for name, step in tick.steps.items():
            spec = self._env.specs[name]
            step.check(spec, f"Behaviour '{name}'")
            if name not in self._players:
                self._players[name] = [casting(name, spec) for casting in self._castings]
            entry = self._ledgers[name].record(step)
            side = (step.team + self._parity) % len(self._castings)
            self._sides.update(side[entry.founders].tolist())
            if admitting and len(entry.founders):
                begun = entry.episode[entry.founders[side[entry.founders] == 0]]
                self._open[name].update(begun[: self._wanted - self._begun(name)].tolist())
            if len(step) > step.ended:
                actions[name] = self._decide(name, step, entry, side[step.ended :])
            if self._watcher:
                self._watcher(
                    name, step, actions.get(name), np.isin(entry.episode, [*self._open[name]])
                )
            self._score(name, step, entry)
        if len(self._sides) < len(self._castings) and any(s.ended for s in tick.steps.values()):
            self._lonely += 1
            if self._lonely > self._wanted:
                raise PipelineError("A match needs a game of two teams, and this one has only one.")
        return actions

    def _decide(self, name: str, step: Step, entry: Entry, side: Array) -> Actions:
        players, deciding, age = self._players[name], step.deciding, entry.age[step.ended :]
        if len(players) == 1:
            return players[0].act(deciding, age)
        actions = Actions.zeros(len(deciding), self._env.specs[name])
        for index, player in enumerate(players):
            if len(rows := np.flatnonzero(side == index)):
                actions[rows] = player.act(deciding[rows], age[rows])
        return actions

    def _score(self, name: str, step: Step, entry: Entry) -> None:
        if entry.finished is not None:
            ended = entry.episode[entry.finished.last]
            episodes = entry.finished[np.isin(ended, [*self._open[name]])]
            self._open[name].difference_update(ended.tolist())
            results = results_of(step, episodes.last)
            self.scores[name] += Scores(
                *(a.tolist() for a in (episodes.score, episodes.length, results))
            )
