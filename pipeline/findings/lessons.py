"""The finding about a lesson that will not be passed in time."""

import numpy as np

from pipeline.curriculum.schedules import LessonSchedule

_PATIENCE = 0.15  # the share of the run that a lesson is watched for
_HOPE = 5  # Learning often speeds up, so the rest of the run is allowed this many times the pace.


class LessonWatch:
    """Follows one list's measure through its present lesson."""

    def __init__(self, schedule: LessonSchedule) -> None:
        self._schedule, self._level = schedule, -1.0
        self._points: list[tuple[float, float, int]] = []  # progress, measure, episodes

    def lesson_out_of_reach(self, progress: float) -> str | None:
        schedule, points = self._schedule, self._points
        # Another list's new lesson empties this one's window too.
        if schedule.level != self._level or (points and len(schedule.window) < points[-1][2]):
            self._level, points[:] = schedule.level, []
        if (criteria := schedule.criteria) is None or not schedule.window:
            return None
        if points and progress - points[-1][0] < 0.005:
            return None
        points.append((progress, float(np.mean(schedule.window)), len(schedule.window)))
        if len(points) < 6 or points[-1][0] - points[0][0] < _PATIENCE or progress > 0.9:
            return None
        lesson = f"Lesson '{schedule.lessons[int(schedule.level)].name}' of {schedule.name}"
        when, measure, episodes = np.array(points[len(points) // 2 :]).T
        pace = (episodes[-1] - episodes[0]) / (when[-1] - when[0])
        most = episodes[-1] + _HOPE * pace * (1 - progress)
        if pace and most < criteria.min_lesson_length:
            return (
                f"{lesson} needs {criteria.min_lesson_length:,} episodes, and this run can hardly "
                f"play {most:,.0f}. Lower min_lesson_length, or raise the budget."
            )
        slope = max(np.polyfit(when, measure, 1)[0], 0)
        hoped = max(measure.max() + _HOPE * slope * (1 - progress), *schedule.window)
        if criteria.measure in ("progress", "elo") or hoped > criteria.threshold:
            return None
        return (
            f"{lesson} waits for {criteria.measure} > {criteria.threshold:g}, but that is "
            f"{measure[-1]:.3g} and barely rising, and none of the latest episodes reached it. "
            "Lower the threshold, make the lesson easier, or move on with stage=steer."
        )
