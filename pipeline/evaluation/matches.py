"""Playing a number of episodes, and scoring them."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from pipeline.data.action_change import ActionChanges
from pipeline.data.arrays import Array
from pipeline.data.episodes import StepInfo
from pipeline.data.specs import BehaviorSpec
from pipeline.data.step import WALKOVER, Actions, Step
from pipeline.data.teams import members_of
from pipeline.envs.teams import Teams
from pipeline.errors import PipelineError
from pipeline.evaluation.outcomes import Evaluation, Scores
from pipeline.nets.players import Player, act_by_player
from pipeline.nets.teams import player_for
from pipeline.self_play.sides import Sides, sides_of
from pipeline.training.collector import Collector, Experience

log = logging.getLogger(__name__)

PlayerFactory = Callable[[str, BehaviorSpec], Player]
"""Makes the player of a behaviour."""
StepCallback = Callable[[str, Step, StepInfo, Actions, Array], None]
"""Sees a behaviour's step, its agents' episodes and actions, and which of them are scored."""


@dataclass(frozen=True)
class Rival:
    """Plays every other team, counting from `parity` in the order in which teams first appear."""

    player_factory: PlayerFactory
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
        teams: Teams,
        episodes: int,
        ours: PlayerFactory,
        rival: Rival | None = None,
        endless: bool | None = None,
        watcher: StepCallback | None = None,
    ) -> None:
        self._wanted, self._rival, self._watcher = episodes, rival, watcher
        self._factories = [ours] if rival is None else [ours, rival.player_factory]
        self._collector = Collector(teams, endless)
        self._collector.teams.form_declared()
        self._start()

    def _start(self) -> None:
        self._players: dict[str, list[Player]] = {}
        self._played: set[int] = set()  # the factories that have played
        self._one_sided = 0  # ticks on which agents ended before all of them had
        self._ticks = 0
        # The scored episodes that have not ended, each with the tick in which it began.
        self._open: dict[str, dict[int, int]] = defaultdict(dict)
        # By arena, for those in which episodes ended in this tick: when the scored ones began.
        self._ended: dict[int, list[int]] = {}
        # By arena, the first episode that is scored of its game, and the teams that have one.
        self._games: dict[str, dict[int, tuple[int | None, set[int]]]] = defaultdict(dict)
        self._sides = Sides()
        self._changes: dict[str, ActionChanges] = defaultdict(ActionChanges)
        # By side, the scored episodes whose teammates still play: the behaviour, and when it began.
        self._undecided: dict[int, list[tuple[str, int]]] = defaultdict(list)
        self.scores: dict[str, Scores] = defaultdict(Scores)
        #: By name, each value with the tick in which its episode began.
        self.statistics: dict[str, list[tuple[float, int]]] = defaultdict(list)

    def ticks(self) -> Iterator[None]:
        """Yields whenever the environment is in a new state, until the episodes have ended."""
        while True:
            self._tick()
            if self._enough() and not any(self._open.values()) and not self._undecided:
                return
            yield

    def play(self, max_ticks: int, must_stop: Callable[[], bool] = lambda: False) -> Evaluation:
        """`max_ticks` is how long to go on with no scored episode ending."""
        scored = waited = 0
        for _ in self.ticks():
            if must_stop():
                # Of those that began with one that still runs, only the short ones have ended.
                running = [began for each in self._open.values() for began in each.values()]
                return self._evaluation(min(running, default=self._ticks + 1))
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
        return self._evaluation(self._ticks + 1)

    def _evaluation(self, tick: int) -> Evaluation:
        """Of the episodes that began before `tick`."""
        scores = {name: each.begun_before(tick) for name, each in self.scores.items()}
        statistics = {
            name: [value for value, began in values if began < tick]
            for name, values in self.statistics.items()
        }
        return Evaluation(
            {name: each for name, each in scores.items() if each.score},
            {name: values for name, values in statistics.items() if values},
            self._ticks,
        )

    def _score_unfinished(self) -> None:
        for name, episodes in self._open.items():
            unfinished = self._collector.tracker(name).unfinished()
            for episode, score, length in zip(*unfinished, strict=True):
                if episode in episodes:
                    scores, began = self.scores[name], [episodes[episode]]
                    scores.extend(Scores([float(score)], [int(length)], began, cut_short=1))
                    if self._rival:
                        scores.extend(Scores(result=[0.5], result_began=began))
        self._record_results(dict.fromkeys(self._undecided, 0.5))

    def _begun(self, name: str) -> int:
        return len(self._open[name]) + len(self.scores[name].score)

    def _enough(self) -> bool:
        return any(self._begun(name) >= self._wanted for name in self._players) or not self._wanted

    def _tick(self) -> None:
        collector = self._collector
        experience = collector.observe(collector.advance())
        if collector.was_reset:
            self._start()  # Any scores so far were of parts of a team that has now formed.
        else:
            self._drop_lost_episodes(experience)
        self._ticks, self._ended = self._ticks + 1, {}
        reports = {name: (each.step, each.info) for name, each in experience.behaviors.items()}
        for name, (_, info) in reports.items():
            if name not in self._players:
                spec = collector.teams.specs[name]
                self._players[name] = [player_for(name, spec, make) for make in self._factories]
                self.scores[name].team = tuple(members_of(name, spec))
            for episode in info.merged.tolist():
                self._open[name].pop(episode, None)
        # A behaviour that first decides later in a game, as the second player does, gets its share.
        admitting = not self._enough() or any(self._open.values())
        actions = {
            name: self._score_and_act(name, *both, admitting) for name, both in reports.items()
        }
        collector.act(experience, lambda name, _: actions[name])
        if not collector.was_reset:  # Those would be of the episodes that it dropped.
            self._take_statistics(experience)
        if self._rival:
            changes = self._sides.record(reports)
            self._record_results(dict.fromkeys(changes.emptied, 0.5) | changes.results)
            self._one_sided += len(self._played) < 2 and any(s.ended for s, _ in reports.values())
            if self._one_sided > self._wanted:
                raise PipelineError("A match needs a game of two teams, and this one has only one.")

    def _take_statistics(self, experience: Experience) -> None:
        """But not from the end of an episode that is not scored. Unity does not say the arena."""
        for statistic in experience.statistics:
            arenas = statistic.arena
            anywhere = [began for each in self._ended.values() for began in each]
            for index, value in enumerate(statistic.values.tolist()):
                if arenas is None:
                    began = anywhere if self._ended else [self._ticks]
                else:
                    began = self._ended.get(int(arenas[index]), [self._ticks])
                if began and math.isfinite(value):
                    self.statistics[statistic.name].append((value, max(began)))

    def _drop_lost_episodes(self, experience: Experience) -> None:
        for name, slots in experience.lost.items():
            whole = self._collector.tracker(name).unfinished()[0].tolist()
            if observed := experience.behaviors.get(name):  # Some may have ended in this tick.
                whole += observed.info.episode.tolist()
            self._open[name] = {e: began for e, began in self._open[name].items() if e in whole}
            self._record_results(dict.fromkeys(self._sides.abandon(name, slots), 0.5))

    def _score_and_act(self, name: str, step: Step, info: StepInfo, admitting: bool) -> Actions:
        """Score the episodes that end, take up those that begin, and decide."""
        side = self._rival.plays(step.team) if self._rival else np.zeros(len(step), np.int64)
        self._played.update(side[info.starters].tolist())
        running = self._open[name]

        def admit(begun: Array) -> None:
            if admitting and len(begun):
                self._admit(name, step, info, begun[side[begun] == 0])

        admit(info.starters)
        scored = np.isin(info.episode, [*running]) if self._watcher or info.finished else None
        if info.finished is not None and scored is not None:
            episodes = info.finished[scored[info.finished.last]]
            began = [running.pop(episode) for episode in info.episode[episodes.last].tolist()]
            self.scores[name].extend(
                Scores(episodes.score.tolist(), episodes.length.tolist(), began)
            )
            for arena in step.arena[info.finished.last].tolist():
                self._ended.setdefault(arena, [])
            for arena, tick in zip(step.arena[episodes.last].tolist(), began, strict=True):
                self._ended[arena].append(tick)
            if self._rival:
                for each, tick in zip(sides_of(step)[episodes.last].tolist(), began, strict=True):
                    self._undecided[each].append((name, tick))
            admit(info.restarted)
        players, spec = self._players[name], self._collector.teams.specs[name]
        actions = act_by_player(lambda n, *seen: players[n].act(*seen), side, step, info.age, spec)
        if spec.actions.continuous and len(step) > step.ended:
            counts = ((info.age > 0) & (side == 0))[step.ended :]
            if len(changes := self._changes[name].of(spec, step.deciding, actions, counts)):
                self.scores[name].moves.append(float(changes.mean()))
        if self._watcher and scored is not None:
            self._watcher(name, step, info, actions, scored & (step.status != WALKOVER))
        return actions

    def _admit(self, name: str, step: Step, info: StepInfo, begun: Array) -> None:
        """Take up episodes while more are wanted, and then only the other teams of those games.

        Otherwise a turn-based game would be scored mostly by its openers.
        """
        running, games = self._open[name], self._games[name]
        ending = set(info.episode[: step.ended].tolist())
        columns = (begun, info.episode[begun], step.arena[begun], step.team[begun])
        for row, episode, arena, team in zip(*(each.tolist() for each in columns), strict=True):
            first, teams = games.get(arena, (None, set()))
            same_game = first in running and (row < step.ended or first not in ending)
            if same_game and team not in teams:
                teams.add(team)
            elif self._begun(name) < self._wanted:
                games[arena] = (episode, {team})
            else:
                continue
            running[episode] = self._ticks

    def _record_results(self, results: Mapping[int, float]) -> None:
        for side, result in results.items():
            for name, began in self._undecided.pop(side, ()):
                self.scores[name].extend(Scores(result=[result], result_began=[began]))
