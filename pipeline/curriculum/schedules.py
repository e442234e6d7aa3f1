"""Two ways through a range of difficulty: written lessons, and one that tunes itself."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pipeline.curriculum.settings import AdaptiveSettings, Criteria, Lesson
from pipeline.data.arrays import Array
from pipeline.data.state import Stateful
from pipeline.envs.parameters import Constant, Sampler, Uniform

Progress = Callable[[str | None], float]
"""The share of its steps that a behaviour has taken."""

#: Difficulty falls at this share of the rate. A quick fall takes away what is yet to be learnt.
_FALL = 0.1


class LessonSchedule(Stateful):
    """ML-Agents' curriculum: a list of lessons, each of which ends when its criteria are met."""

    saved = ("level", "window", "smoothed")
    in_phases = True  # Each level is judged afresh, by episodes that began at it.

    def __init__(self, name: str, lessons: Sequence[Lesson]) -> None:
        self.name, self.lessons = name, lessons
        self.level: float = 0
        self.max_level: float = len(lessons) - 1
        self.window: list[float] = []
        self.smoothed: float | None = None

    @property
    def criteria(self) -> Criteria | None:
        is_last = self.level >= self.max_level
        return None if is_last else self.lessons[int(self.level)].completion_criteria

    def parameters(self, level: float) -> dict[str, Sampler]:
        """A lesson keeps whatever it does not set."""
        lessons = self.lessons[: int(level) + 1]
        return {name: value for lesson in lessons for name, value in lesson.parameters.items()}

    def measure(self) -> tuple[str, str | None] | None:
        """The measure and the behaviour that it wants values of now."""
        if self.criteria is None:
            return None
        # Progress has no values of its own, but its episodes are counted.
        measure = "reward" if self.criteria.measure == "progress" else self.criteria.measure
        return measure, self.criteria.behavior

    def record(self, values: Array) -> None:
        assert self.criteria is not None
        needed = max(self.criteria.min_lesson_length, 1)
        self.window = (self.window + values.tolist())[-needed:]
        if len(self.window) == needed:
            now = self.window[-1] if self.criteria.measure == "elo" else sum(self.window) / needed
            if self.criteria.signal_smoothing and self.smoothed is not None:
                now = 0.25 * self.smoothed + 0.75 * now
            self.smoothed = now

    def clear(self) -> None:
        self.window, self.smoothed = [], None

    def _measured(self, criteria: Criteria, progress: Progress) -> float | None:
        if criteria.measure != "progress":
            return self.smoothed
        enough = len(self.window) >= criteria.min_lesson_length
        return progress(criteria.behavior) if enough else None

    def advance(self, progress: Progress) -> bool:
        if self.criteria is None:
            return False
        measured = self._measured(self.criteria, progress)
        passed = measured is not None and measured > self.criteria.threshold
        if passed:
            self.level += 1
        return passed

    def earlier_level(self, rng: np.random.Generator) -> float:
        return int(rng.integers(max(int(self.level), 1)))

    def metrics(self) -> dict[str, float]:
        return {f"Environment/Lesson Number/{self.name}": self.level}

    def describe(self, progress: Progress) -> str:
        level = int(min(self.level, self.max_level))
        text = f"{self.name}: lesson {level} of 0-{self.max_level} ({self.lessons[level].name})"
        if (criteria := self.criteria) is None:
            return f"{text}, the last"
        measured, needed = self._measured(criteria, progress), max(criteria.min_lesson_length, 1)
        counted = f"{len(self.window)} of {needed} episodes"
        now = counted if measured is None else f"now {measured:.3g}"
        return f"{text} waits for {criteria.measure} > {criteria.threshold:g} ({now})"


class AdaptiveSchedule(Stateful):
    """Raises each parameter's difficulty from 0 to 1, while more than `aim` of episodes succeed.

    One parameter moves at a time, so a fall in success has one cause. The next to rise is the one
    that has cost the fewest failures for the way that it has come.
    """

    saved = ("names", "level", "levels", "failures", "moving", "window", "success")
    name, in_phases, max_level = "auto", False, 1.0

    def __init__(self, settings: AdaptiveSettings) -> None:
        self.settings, self.level = settings, 0.0  # the mean of `levels`
        self.names = list(settings.parameters)
        self.levels, self.failures = np.zeros((2, len(self.names)))
        self.moving = 0  # the parameter that last rose
        self.window: deque[bool] = deque()
        self.success: float | None = None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """If the parameters have changed, or format 1 did not name them, all start at the mean."""
        if state.get("names") != self.names:
            fresh = self.state_dict() | {"levels": np.full(len(self.names), state["level"])}
            state = fresh | {key: state[key] for key in ("level", "window", "success")}
        super().load_state_dict(state)

    def parameters(self, level: float) -> dict[str, Sampler]:
        """Another level lies on the line from the present ones to the easiest, or the hardest."""
        parameters: dict[str, Sampler] = {}
        for (name, span), now in zip(self.settings.parameters.items(), self.levels, strict=True):
            own = now if level == self.level else np.interp(level, [0, self.level, 1], [0, now, 1])
            ends = np.atleast_1d(span.target) * own + span.easy * (1 - own)
            low, high = float(ends.min()), float(ends.max())
            if low < high:
                parameters[name] = Uniform.parse({"min_value": low, "max_value": high})
            else:
                parameters[name] = Constant.parse({"value": low})
        return parameters

    def measure(self) -> tuple[str, str | None]:
        return "reward", self.settings.behavior

    def record(self, values: Array) -> None:
        self.window.extend((values > self.settings.success).tolist())

    def clear(self) -> None:
        self.window.clear()

    def advance(self, progress: Progress) -> bool:
        settings, levels, before = self.settings, self.levels, self.level
        if len(self.window) < settings.window:
            return False
        self.success = sum(self.window) / len(self.window)
        self.clear()
        if before:
            self.failures[self.moving] += 1 - self.success
        step = settings.rate * (self.success - settings.aim)
        if step < 0:
            step *= _FALL
        if step > 0 and before < 1:
            cost = self.failures / np.maximum(levels, 1e-3)
            self.moving = int(np.where(levels < 1, cost, np.inf).argmin())
        elif not levels[self.moving]:
            self.moving = int(levels.argmax())
        levels[self.moving] = np.clip(levels[self.moving] + step, 0, 1)
        self.level = float(levels.mean())
        return self.level != before

    def earlier_level(self, rng: np.random.Generator) -> float:
        return float(rng.uniform(0, self.level))

    def metrics(self) -> dict[str, float]:
        success = {} if self.success is None else {"Environment/Success": self.success}
        return {"Environment/Difficulty": self.level, **success}

    def describe(self, progress: Progress) -> str:
        now = "none yet" if self.success is None else f"now {self.success:.0%}"
        return f"difficulty {self.level:.2f} rises while success > {self.settings.aim:.0%} ({now})"


#: Sets some parameters, by a `level` that rises from 0 to `max_level`.
Schedule = LessonSchedule | AdaptiveSchedule
