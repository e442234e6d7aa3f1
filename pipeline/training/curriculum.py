"""Which parameters are in force, and which episodes count toward changing them."""

import logging
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from pipeline.data.arrays import Array, grown, needed
from pipeline.data.ledger import Entry, Episodes
from pipeline.data.step import Step
from pipeline.envs.parameters import Parameters
from pipeline.envs.protocol import Statistic
from pipeline.errors import PipelineError, choices
from pipeline.state import Stateful
from pipeline.training.courses import Automatic, Course, Lessons, Progress
from pipeline.training.lessons import CurriculumSettings

log = logging.getLogger(__name__)

#: The tag of an episode that counts toward no lesson.
UNCOUNTED = -1
_OF_EPISODES = {"reward": "reward", "group_reward": "group_reward", "return": "score"}
_OF_SELF_PLAY = ("elo", "win_rate")
_EPISODES_BEFORE_A_WARNING, _EPISODES_IN_A_VISIT = 100, 16


class Curriculum(Stateful):
    """Every episode is tagged with the stage that it began in, and counts only in that stage.

    Earlier lessons are revisited by putting their parameters in force for a while. That asks
    nothing of the environment, so it works for Unity too.
    """

    saved = ("courses", "stage", "visiting", "credit", "rng", "arena_tags")

    def __init__(self, settings: CurriculumSettings, seed: int) -> None:
        self.settings, self.rng = settings, np.random.default_rng(seed)
        self.courses: dict[str, Course] = {
            f"lessons.{name}": Lessons(name, lessons) for name, lessons in settings.lessons.items()
        }
        if settings.auto:
            self.courses["auto"] = Automatic(settings.auto)
        self.stage = 0
        self.visiting: dict[str, float] | None = None  # each course's level, during a visit
        self.credit = 0.0  # episodes that are due to earlier lessons
        self.arena_tags = np.zeros(0, np.int64)  # of the latest episode in each arena
        self._heard: set[str] = set()
        self._episodes = 0

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A resume may have dropped some courses, or all."""
        kept = {key: course for key, course in state["courses"].items() if key in self.courses}
        super().load_state_dict(state | {"courses": kept})

    def foreseen(self) -> Iterator[tuple[str, Parameters]]:
        """Each lesson's parameters, by its key."""
        for name, lessons in self.settings.lessons.items():
            for index, lesson in enumerate(lessons):
                yield f"curriculum.lessons.{name}.{index}.parameters", lesson.parameters

    def parameters(self, levels: dict[str, float] | None = None) -> Parameters:
        """Those in force now, or at the given levels."""
        levels = levels or self.visiting or {}
        parameters = dict(self.settings.parameters)
        for key, course in self.courses.items():
            parameters |= course.parameters(levels.get(key, course.level))
        return parameters

    def target(self) -> Parameters:
        """The hardest. Evaluation uses them, so that runs with different curricula compare."""
        return self.parameters({key: course.top for key, course in self.courses.items()})

    def tag(self, step: Step, behind: Array | None) -> int | Array:
        tag = UNCOUNTED if self.visiting else self.stage
        return tag if behind is None else np.where(np.isin(step.arena, behind), UNCOUNTED, tag)

    def begin(self, step: Step, entry: Entry, tag: int | Array) -> None:
        """Note the episodes that begin in this step."""
        if self.courses and len(new := np.concatenate([entry.founders, entry.renewed])):
            self.arena_tags = grown(self.arena_tags, needed(step.arena), UNCOUNTED)
            self.arena_tags[step.arena[new]] = tag[new] if isinstance(tag, np.ndarray) else tag
            if any(course.level for course in self.courses.values()):
                self.credit += len(new) * (self.settings.revisit - bool(self.visiting))

    def counts(self, arena: int) -> bool:
        """Whether the arena's latest episode began in this stage."""
        return arena < len(self.arena_tags) and bool(self.arena_tags[arena] == self.stage)

    def take_episodes(self, behavior: str, episodes: Episodes) -> None:
        if self.courses:
            counted = episodes.tag == self.stage
            for measure, field in _OF_EPISODES.items():
                self.take(measure, behavior, getattr(episodes, field)[counted])
            before, self._episodes = self._episodes, self._episodes + len(episodes)
            if before < _EPISODES_BEFORE_A_WARNING <= self._episodes:
                self._call_out_unheard()

    def take_statistic(self, statistic: Statistic) -> None:
        values, arena = statistic.values, statistic.arena
        if self.courses and arena is not None:
            self.arena_tags = grown(self.arena_tags, needed(arena), UNCOUNTED)
            values = values[self.arena_tags[arena] == self.stage]
        self.take(statistic.name, None, values[: 0 if arena is None and self.visiting else None])

    def take(self, measure: str, behavior: str | None, values: Array) -> None:
        self._heard.add(measure)
        for course in self.courses.values():
            watched = course.watches()
            wanted = watched and watched[0] == measure
            if (
                watched
                and wanted
                and len(values)
                and (not behavior or watched[1] in (None, behavior))
            ):
                course.take(values)

    def move(self, progress: Progress) -> tuple[bool, bool]:
        """Whether the parameters changed, and whether the environment must now be reset."""
        changed = staged = reset = False
        for course in self.courses.values():
            criteria = course.criteria if isinstance(course, Lessons) else None
            if course.move(progress):
                changed, staged = True, staged or course.in_stages
                reset |= bool(criteria and criteria.require_reset)
        if staged:
            self.stage, self.visiting, self.credit, self._episodes = self.stage + 1, None, 0.0, 0
            for course in self.courses.values():
                course.forget()
        elif self.visiting and self.credit <= 0:
            self.visiting, changed = None, True
        elif not self.visiting and self.credit >= _EPISODES_IN_A_VISIT:
            self.visiting = {key: course.earlier(self.rng) for key, course in self.courses.items()}
            changed = True
        return changed, reset

    def metrics(self) -> dict[str, float]:
        now = self.parameters({key: course.level for key, course in self.courses.items()})
        metrics = {f"Environment/Parameter/{name}": s.mean_value() for name, s in now.items()}
        for course in self.courses.values():
            metrics |= course.metrics()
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
                    f"results count. Valid choices: {', '.join(sorted(behaviors))}."
                )

    def named_behaviors(self) -> dict[str, str]:
        """By the key that names each."""
        return {f"curriculum.{key}.behavior": name for key, _, name in self._criteria() if name}

    def _call_out_unheard(self) -> None:
        for course in self.courses.values():
            if (watched := course.watches()) and watched[0] not in self._heard:
                log.warning(
                    "'%s' waits for the statistic '%s', but none has come in %d episodes. %s",
                    *(course.name, watched[0], self._episodes),
                    choices(watched[0], {*self._heard, "progress"}),
                )
