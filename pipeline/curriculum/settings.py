"""The settings of a curriculum. `conf/curriculum/` explains each."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from pipeline.envs.parameters import AnySampler, Constant, Span
from pipeline.settings.base import Count, Natural, Positive, Settings, Share, Steerable, invalid


class Criteria(Settings):
    block = "completion_criteria"
    measure: str
    behavior: str | None
    threshold: float
    min_lesson_length: Natural
    signal_smoothing: bool
    require_reset: bool

    @model_validator(mode="after")
    def _a_share(self) -> Self:
        if self.measure in ("progress", "win_rate") and not 0 <= self.threshold <= 1:
            raise invalid("threshold", f"should be from 0 to 1 for {self.measure}.")
        return self


class Lesson(Settings):
    block = "lesson"

    name: str
    parameters: dict[str, AnySampler]
    completion_criteria: Criteria | None


class AdaptiveSettings(Settings):
    block = "auto"
    parameters: dict[str, Span]
    behavior: str | None
    success: float
    aim: Share
    rate: Positive
    window: Count

    @model_validator(mode="after")
    def _something_to_tune(self) -> Self:
        if not self.parameters:
            raise invalid(
                "parameters", "give each one, as in env.difficulty.NAME={easy:1,target:9}."
            )
        return self


class CurriculumSettings(Settings):
    parameters: Steerable[dict[str, AnySampler]]
    lessons: dict[str, Annotated[tuple[Lesson, ...], Field(min_length=1)]]
    auto: AdaptiveSettings | None
    revisit: Annotated[float, Field(ge=0, lt=1)]

    @model_validator(mode="after")
    def _complete(self) -> Self:
        owners = [set(self.parameters)]
        if self.auto:
            owners.append(set(self.auto.parameters))
        for name, lessons in self.lessons.items():
            for index, lesson in enumerate(lessons):
                key = f"lessons.{name}.{index}"
                if lesson.completion_criteria is None and index + 1 < len(lessons):
                    raise invalid(f"{key}.completion_criteria", "only the last lesson needs none.")
                for late in lesson.parameters.keys() - lessons[0].parameters.keys():
                    raise invalid(f"{key}.parameters.{late}", "the first lesson must set it too.")
            owners.append(set(lessons[0].parameters))
        for name in self.names:
            if sum(name in owner for owner in owners) > 1:
                raise invalid("", f"'{name}' is set in two places. Keep one, or change the lesson.")
        if self.revisit and not (self.lessons or self.auto):
            raise invalid("revisit", "there are no lessons to revisit.")
        return self

    @property
    def names(self) -> tuple[str, ...]:
        """Every parameter that is ever set."""
        first = [name for lessons in self.lessons.values() for name in lessons[0].parameters]
        adaptive = list(self.auto.parameters) if self.auto else []
        return (*self.parameters, *first, *adaptive)

    def hardest(self, name: str) -> tuple[str, object]:
        """The key that gives one of `names` its last value, and that value."""
        if self.auto and name in self.auto.parameters:
            return f"curriculum.auto.parameters.{name}.target", self.auto.parameters[name].target
        key, sampler = f"curriculum.parameters.{name}", self.parameters.get(name)
        for schedule, lessons in self.lessons.items():
            for index, lesson in enumerate(lessons):
                if name in lesson.parameters:
                    key = f"curriculum.lessons.{schedule}.{index}.parameters.{name}"
                    sampler = lesson.parameters[name]
        return key, sampler.value if isinstance(sampler, Constant) else sampler
