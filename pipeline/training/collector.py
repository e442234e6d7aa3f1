"""Playing: the collector steps an environment, tracks episodes, acts, and writes rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.algos.recording import RecordingActor
from pipeline.curriculum.curriculum import UNCOUNTED
from pipeline.data.arrays import Array
from pipeline.data.episodes import EpisodeTracker, StepInfo
from pipeline.data.step import Actions, Step
from pipeline.envs.parameters import Parameters
from pipeline.envs.protocol import Environment, EnvSettings, Resumable, Statistic, Tick
from pipeline.envs.teams import Teams
from pipeline.nets.players import act_by_player
from pipeline.self_play.league import Game, League
from pipeline.self_play.matchmaker import Matchmaker
from pipeline.self_play.opponents import LEARNER
from pipeline.state import Stateful


@dataclass(slots=True)
class Report:
    """What the N reporting agents of one behaviour did in a tick."""

    step: Step
    info: StepInfo
    tag: int | Array  # the curriculum's, for the episodes that begin; one, or [N]
    endless: bool  # whether the behaviour's groups never end
    players: Array | None = None  # [N] in self-play: LEARNER, or an opponent's number
    rows: slice | None = None  # those written to the learner's table
    demonstrated: Array | None = None  # [ended] True where a teacher played


@dataclass(slots=True)
class Experience:
    """What a collector tells the trainer after a tick."""

    reports: dict[str, Report]
    games: list[Game]
    statistics: list[Statistic]
    ticks: int


class Collector(Stateful):
    """Owns an environment, and knows no critic and no optimiser.

    A tick is `advance`, `check`, `observe` and then `act`. A team counts as one behaviour.
    """

    saved = ("trackers", "actors", "matchmaker")

    def __init__(
        self,
        env: Environment,
        settings: EnvSettings | None,
        league: League,
        may_team: Callable[[list[str]], bool],
    ) -> None:
        self.env, self._league, self.matchmaker = env, league, Matchmaker(league)
        self._endless = settings.endless_groups if settings else None
        self.teams = Teams(env, settings, may_team)
        self.trackers: dict[str, EpisodeTracker] = {}
        self.actors: dict[str, RecordingActor] = {}
        self.finished: set[str] = set()  # behaviours that still play, but write no more rows
        self.actions: Mapping[str, Actions] | None = None  # None: the next tick is a reset

    def add(self, name: str, actor: RecordingActor) -> None:
        self.actors[name], self.trackers[name] = actor, EpisodeTracker(self._endless)

    def remove(self, name: str) -> None:
        del self.actors[name], self.trackers[name]

    def reset(self, parameters: Parameters) -> Tick:
        for name in self.actors:
            self._abandon(name, None)
        self.env.set_parameters(parameters)
        self.teams.form(tick := self.env.reset(), reset=True)
        return self.teams.join(tick)

    def advance(self, parameters: Callable[[], Parameters]) -> Tick:
        """Step, or else reset under these parameters."""
        return (None if self.actions is None else self.step()) or self.reset(parameters())

    def step(self) -> Tick | None:
        """None if a team has formed, whose episodes must begin with a reset."""
        actions, self.actions = self.actions, None  # If the step fails, its episodes are gone.
        assert actions is not None
        tick = self.env.step(actions)
        return None if self.teams.form(tick, reset=False) else self.teams.join(tick)

    def check(self, tick: Tick) -> None:
        """Refuse bad observations while there is still nothing of the tick to undo."""
        for name, slots in tick.lost.items():
            self._abandon(name, slots)
        tick.steps = {name: step for name, step in tick.steps.items() if len(step)}
        for name, step in () if tick.checked else tick.steps.items():
            step.check(self.env.specs[name], f"Behaviour '{name}'")

    def observe(self, tick: Tick, tag: int) -> Experience:
        """Episodes that begin now carry `tag`, unless their arena still has old parameters."""
        reports, behind = {}, tick.behind
        for name, step in tick.steps.items():
            tags = tag if behind is None else np.where(np.isin(step.arena, behind), UNCOUNTED, tag)
            tracker = self.trackers[name]
            reports[name] = Report(step, tracker.record(step, tags), tags, tracker.endless)
        pairs = {name: (report.step, report.info) for name, report in reports.items()}
        players, games = self.matchmaker.assign_players(pairs)
        for name, report in reports.items():
            report.players = players.get(name)
            self._write(name, report)
        return Experience(reports, games, tick.statistics, tick.ticks)

    def act(self, reports: Mapping[str, Report]) -> None:
        asking = (item for item in reports.items() if len(item[1].step) > item[1].step.ended)
        self.actions = self.teams.split({name: self._decide(name, each) for name, each in asking})

    def _write(self, name: str, report: Report) -> None:
        actor, step, info = self.actors[name], report.step, report.info
        if name in self.finished:
            actor.table.abandon()
        elif report.players is None:
            report.rows = actor.observe(step, info)
        elif len(own := (report.players == LEARNER).nonzero()[0]):
            report.rows = actor.observe(step[own], info.among(own))
        if step.ended:
            report.demonstrated = actor.demonstrated(step.arena[: step.ended])

    def _decide(self, name: str, report: Report) -> Actions:
        step, age, players = report.step, report.info.age, report.players
        ours = self.actors[name].actor if name in self.finished else self.actors[name]
        if players is None:
            return ours.act(step.deciding, age[step.ended :])
        pool = self._league.pool(name).opponents
        return act_by_player(
            lambda n: ours if n == LEARNER else pool[n].player,
            players,
            step,
            age,
            self.teams.specs[name],
        )

    def _abandon(self, name: str, slots: Array | None) -> None:
        self.trackers[name].abandon(slots)
        self.actors[name].table.abandon(slots)
        self.matchmaker.abandon(name, slots)

    def state_dict(self) -> dict[str, Any]:
        game = None
        if self.actions is not None and isinstance(self.env, Resumable):
            actions = {name: [a.continuous, a.discrete] for name, a in self.actions.items()}
            game = {"env": self.env.state_dict(), "actions": actions}
        return super().state_dict() | {"game": game}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """With no saved game, episodes begin again."""
        super().load_state_dict(state)
        if (game := state["game"]) and isinstance(self.env, Resumable):
            self.env.load_state_dict(game["env"])
            self.actions = {name: Actions(*parts) for name, parts in game["actions"].items()}
