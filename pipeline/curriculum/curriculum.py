"""Which parameters are in force, and which episodes count toward changing them."""

import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from pipeline.curriculum.schedules import AdaptiveSchedule, LessonSchedule, Progress, Schedule
from pipeline.curriculum.settings import CurriculumSettings
from pipeline.data.arrays import Array, grown, required_length
from pipeline.data.episodes import Episodes, StepInfo
from pipeline.data.state import Stateful
from pipeline.data.step import Step
from pipeline.envs.parameters import Parameters
from pipeline.envs.protocol import Statistic
from pipeline.errors import PipelineError, choices

log = logging.getLogger(__name__)

#: The tag of an episode that counts toward no lesson.
UNCOUNTED = -1
_OF_EPISODES = {"reward": "reward", "group_reward": "group_reward", "return": "score"}
_OF_SELF_PLAY = ("elo", "win_rate")
_EPISODES_BEFORE_A_WARNING, _EPISODES_IN_A_REVISIT = 100, 16


class Curriculum(Stateful):
    """Sets the environment's parameters from one or more schedules.

    A phase lasts until any lesson changes. Every episode is tagged with the phase that it began
    in, and counts only in that phase.

    Earlier lessons are revisited by putting their parameters in force for a while. That asks
    nothing of the environment, so it works for Unity too.
    """

    saved = ("schedules", "phase", "revisited", "revisits_due", "rng", "arena_tags")

    def __init__(self, settings: CurriculumSettings, seed: int) -> None:
        self.settings, self.rng = settings, np.random.default_rng(seed)
        self.schedules: dict[str, Schedule] = {
            f"lessons.{name}": LessonSchedule(name, lessons)
            for name, lessons in settings.lessons.items()
        }
        if settings.auto:
            self.schedules["auto"] = AdaptiveSchedule(settings.auto)
        self.phase = 0
        self.revisited: dict[str, float] | None = None  # each schedule's level, while revisiting
        self.revisits_due = 0.0  # episodes that are due to earlier lessons
        self.arena_tags = np.zeros(0, np.int64)  # of the latest episode in each arena
        self.team_of: dict[str, str] = {}  # by behaviour, the name that its results come under
        self.rounded: tuple[str, ...] = ()  # the parameters that the game takes as whole numbers
        self._reported: set[str] = set()
        self._episodes = 0

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A resume may have dropped some schedules, or all."""
        kept = {key: each for key, each in state["schedules"].items() if key in self.schedules}
        super().load_state_dict(state | {"schedules": kept})

    def lesson_parameters(self) -> Iterator[tuple[str, Parameters]]:
        """Each lesson's parameters, by its key."""
        for name, lessons in self.settings.lessons.items():
            for index, lesson in enumerate(lessons):
                yield f"curriculum.lessons.{name}.{index}.parameters", lesson.parameters

    def parameters(self, levels: dict[str, float] | None = None) -> Parameters:
        """Those in force now, or at the given levels."""
        levels = levels or self.revisited or {}
        parameters = dict(self.settings.parameters)
        for key, schedule in self.schedules.items():
            parameters |= schedule.parameters(levels.get(key, schedule.level))
        return parameters

    def target(self) -> Parameters:
        """The hardest. Evaluation uses them, so that runs with different curricula compare."""
        return self.parameters({key: each.max_level for key, each in self.schedules.items()})

    @property
    def level(self) -> float:
        """From 0 at the first lessons to 1 at the last."""
        shares = [s.level / s.max_level for s in self.schedules.values() if s.max_level]
        return min(sum(shares) / len(shares), 1.0) if shares else 1.0

    @property
    def tag(self) -> int:
        """For the episodes that begin now."""
        return UNCOUNTED if self.revisited else self.phase

    def begin(self, step: Step, info: StepInfo, tag: int | Array) -> None:
        """Note the episodes that begin in this step."""
        if self.schedules and len(new := np.concatenate([info.starters, info.restarted])):
            self.arena_tags = grown(self.arena_tags, required_length(step.arena), UNCOUNTED)
            self.arena_tags[step.arena[new]] = tag[new] if isinstance(tag, np.ndarray) else tag
            if any(schedule.level for schedule in self.schedules.values()):
                # Every episode owes its share of a revisit, and one that is a revisit pays one off.
                paid = 1 if self.revisited else 0
                self.revisits_due += len(new) * (self.settings.revisit - paid)

    def counts(self, arena: int) -> bool:
        """Whether the arena's latest episode began in this phase."""
        return arena < len(self.arena_tags) and bool(self.arena_tags[arena] == self.phase)

    def record_episodes(self, behavior: str, episodes: Episodes) -> None:
        if self.schedules:
            counted = episodes.tag == self.phase
            for measure, field in _OF_EPISODES.items():
                self.record(measure, behavior, getattr(episodes, field)[counted])
            before, self._episodes = self._episodes, self._episodes + len(episodes)
            if before < _EPISODES_BEFORE_A_WARNING <= self._episodes:
                self._warn_about_missing_statistics()

    def record_member(self, member: str, rows: Array, step: Step, info: StepInfo) -> None:
        """A team's agents that have ended. Those that end with their group get its reward too."""
        if self.schedules:
            rows = rows[[*map(self.counts, step.arena[rows])]]
            rewards = info.earned[rows]
            if ended := info.finished:
                together = info.episode[rows, None] == info.episode[ended.last]
                rewards = rewards + together @ ended.group_reward
            self.record("reward", member, rewards, member=True)

    def record_statistic(self, statistic: Statistic) -> None:
        values, arena = statistic.values, statistic.arena
        if self.schedules and arena is not None:
            self.arena_tags = grown(self.arena_tags, required_length(arena), UNCOUNTED)
            values = values[self.arena_tags[arena] == self.phase]
        elif self.revisited:  # With no arena, they may be from an earlier lesson.
            values = values[:0]
        self.record(statistic.name, None, values)

    def record(
        self, measure: str, behavior: str | None, values: Array, member: bool = False
    ) -> None:
        """Those of a team's `member` count only for a criterion that names it."""
        self._reported.add(measure)
        for schedule in self.schedules.values():
            watched, whose = schedule.measure() or (None, None)
            if whose and measure != "reward":  # Only that is a member's own.
                whose = self.team_of.get(whose, whose)
            takes_anyones = not whose and not member
            wanted = not behavior or whose == behavior or takes_anyones
            if watched == measure and len(values) and wanted:
                schedule.record(values)

    def advance(self, progress: Progress) -> tuple[bool, bool]:
        """Whether the parameters changed, and whether the environment must now be reset."""
        changed = new_phase = reset = False
        for schedule in self.schedules.values():
            criteria = schedule.criteria if isinstance(schedule, LessonSchedule) else None
            if schedule.advance(progress):
                changed, new_phase = True, new_phase or schedule.in_phases
                reset |= bool(criteria and criteria.require_reset)
        if new_phase:
            self.begin_phase()
        elif self.revisited and self.revisits_due <= 0:
            self.revisited, changed = None, True
        elif not self.revisited and self.revisits_due >= _EPISODES_IN_A_REVISIT:
            self.revisited = {
                key: schedule.earlier_level(self.rng) for key, schedule in self.schedules.items()
            }
            changed = True
        return changed, reset

    def levels_of(self, lessons: Mapping[str, int | str]) -> dict[str, int]:
        """By schedule, the numbers of lessons that the user has given by number or by name."""
        levels = {}
        for name, wanted in lessons.items():
            if name not in self.settings.lessons:
                hint = choices(name, self.settings.lessons)
                raise PipelineError(f"lesson.{name}: there is no such list of lessons. {hint}")
            names = [lesson.name for lesson in self.settings.lessons[name]]
            numbers = {each: number for number, each in enumerate(names)}
            numbers |= {str(number): number for number in range(len(names))}
            if str(wanted) not in numbers:
                hint = choices(str(wanted), numbers)
                raise PipelineError(f"lesson.{name}: there is no lesson '{wanted}'. {hint}")
            levels[f"lessons.{name}"] = numbers[str(wanted)]
        return levels

    def go_to(self, levels: Mapping[str, int]) -> None:
        if any(self.schedules[key].level != level for key, level in levels.items()):
            for key, level in levels.items():
                self.schedules[key].level = level
            self.begin_phase()

    def begin_phase(self) -> None:
        self.phase += 1
        self.revisited, self.revisits_due, self._episodes = None, 0.0, 0
        for schedule in self.schedules.values():
            schedule.clear()

    def metrics(self) -> dict[str, float]:
        now = self.parameters({key: schedule.level for key, schedule in self.schedules.items()})
        metrics = {
            f"Environment/Parameter/{name}": sampler.mean_given(name in self.rounded)
            for name, sampler in now.items()
        }
        for schedule in self.schedules.values():
            metrics |= schedule.metrics()
        return metrics

    def _criteria(self) -> list[tuple[str, str, str | None]]:
        """(key, measure, behaviour) for all that will ever be waited for."""
        found = [("auto", "reward", self.settings.auto.behavior)] if self.settings.auto else []
        for name, lessons in self.settings.lessons.items():
            for index, lesson in enumerate(lessons[:-1]):
                criteria = lesson.completion_criteria
                assert criteria is not None
                key = f"lessons.{name}.{index}.completion_criteria"
                found.append((key, criteria.measure, criteria.behavior))
        return found

    def check(self, behaviors: Collection[str], self_play: bool) -> None:
        """Refuse a criterion that is ambiguous, or that these behaviours could never meet."""
        for key, measure, behavior in self._criteria():
            where, own = f"curriculum.{key}", measure in (*_OF_EPISODES, *_OF_SELF_PLAY)
            if measure in _OF_SELF_PLAY and not self_play:
                raise PipelineError(f"{where}.measure: {measure} needs algo.self_play.")
            if behavior is None and len(behaviors) > 1 and (own or measure == "progress"):
                raise PipelineError(
                    f"{where}.behavior: there are several behaviours, so name the one whose "
                    f"results count. Valid choices: {', '.join(sorted(self.team_of or behaviors))}."
                )

    def named_behaviors(self) -> dict[str, str]:
        """By the key that names each."""
        return {f"curriculum.{key}.behavior": name for key, _, name in self._criteria() if name}

    def _warn_about_missing_statistics(self) -> None:
        for schedule in self.schedules.values():
            if (watched := schedule.measure()) and watched[0] not in self._reported:
                log.warning(
                    "'%s' waits for the statistic '%s', but none has come in %d episodes. %s",
                    *(schedule.name, watched[0], self._episodes),
                    choices(watched[0], {*self._reported, "progress"}),
                )
