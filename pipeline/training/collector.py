"""Playing: the one place that steps a game. Training, evaluation and `auto` all use it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from pipeline.algos.recording import DecisionRecord
from pipeline.curriculum.curriculum import UNCOUNTED
from pipeline.data.arrays import Array
from pipeline.data.episodes import EpisodeTracker, StepInfo
from pipeline.data.step import Actions, Step
from pipeline.envs.protocol import Statistic, Tick
from pipeline.envs.teams import Teams
from pipeline.self_play.league import LeagueNews


@dataclass(slots=True)
class Observed:
    """The N agents of one behaviour that reported in a tick."""

    step: Step
    info: StepInfo
    tag: int | Array  # the curriculum's, for the episodes that begin; one, or [N]
    endless: bool  # whether the behaviour's groups never end
    # Only in training:
    learning: Array | None = None  # [N] in self-play, False where an opponent plays
    demonstrated: Array | None = None  # [ended] True where a teacher played
    stored: tuple[Step, StepInfo] | None = None  # the rows for the learner's table
    decided: DecisionRecord | None = None  # what those agents did next, once they have acted


@dataclass(slots=True)
class Experience:
    """All that happened in one tick."""

    behaviors: dict[str, Observed]
    #: By behaviour, the slots whose episodes were dropped before this tick. None is all of them.
    lost: dict[str, Array | None]
    statistics: list[Statistic]
    ticks: int
    rounded: tuple[str, ...] = ()  # the parameters that the game takes as whole numbers
    league: LeagueNews = field(default_factory=LeagueNews)


class Collector:
    """Steps an environment, and follows its episodes. A team counts as one behaviour.

    A tick is `advance`, `observe` and then `act`. Without `act`, the next tick is a reset.
    """

    def __init__(self, teams: Teams, endless: bool | None = None) -> None:
        self.teams, self._endless = teams, endless
        self.trackers: dict[str, EpisodeTracker] = {}
        self.actions: Mapping[str, Actions] | None = None  # None: the next tick is a reset
        self.was_reset = False  # in the latest tick

    def advance(self) -> Tick:
        """Wait for the game. Nothing of the tick is taken in yet, so a fault undoes nothing."""
        actions, self.actions = self.actions, None  # If the step fails, its episodes are gone.
        tick = self.teams.reset() if actions is None else self.teams.step(actions)
        self.was_reset = actions is None or tick.was_reset
        tick.steps = {name: step for name, step in tick.steps.items() if len(step)}
        if not tick.checked:
            for name, step in tick.steps.items():
                step.check(self.teams.specs[name], f"Behaviour '{name}'")
        return tick

    def observe(self, tick: Tick, tag: int = 0) -> Experience:
        """Episodes that begin now carry `tag`, unless their arena still has old parameters."""
        lost: dict[str, Array | None] = dict(tick.lost)
        if self.was_reset:
            lost = dict.fromkeys(self.trackers)
        for name, slots in lost.items():
            self.tracker(name).abandon(slots)
        behaviors, behind = {}, tick.behind
        for name, step in tick.steps.items():
            tags = tag if behind is None else np.where(np.isin(step.arena, behind), UNCOUNTED, tag)
            tracker = self.tracker(name)
            behaviors[name] = Observed(step, tracker.record(step, tags), tags, tracker.endless)
        return Experience(behaviors, lost, tick.statistics, tick.ticks, tick.rounded)

    def act(self, experience: Experience, decide: Callable[[str, Observed], Actions]) -> None:
        """`decide` answers for those of a behaviour's agents that have not ended."""
        self.actions = {
            name: decide(name, observed)
            for name, observed in experience.behaviors.items()
            if len(observed.step) > observed.step.ended
        }

    def tracker(self, name: str) -> EpisodeTracker:
        if name not in self.trackers:
            self.trackers[name] = EpisodeTracker(self._endless)
        return self.trackers[name]
