"""Applying the rules as a run trains, and saying each finding once."""

import logging

from pipeline.curriculum.schedules import LessonSchedule
from pipeline.errors import NotFiniteError
from pipeline.findings import game, learning
from pipeline.findings.lessons import LessonWatch
from pipeline.training.callbacks import Callback, Training

log = logging.getLogger(__name__)
#: The rules are applied every so many steps.
PERIOD = 2048


class Findings(Callback):
    def on_start(self, training: Training) -> None:
        trainer, run = training.trainer, training.run
        self._trainer, self._run = trainer, run
        schedules = trainer.curriculum.schedules.values()
        self._lessons = [LessonWatch(s) for s in schedules if isinstance(s, LessonSchedule)]
        # A larger budget is a reason to resume, and it answers these two.
        answered = ("too_few_updates", "lesson_out_of_reach")
        self._budget = trainer.settings.budget
        self._said = [
            each
            for each in run.findings
            if each["kind"] not in answered or each["budget"] >= self._budget
        ]
        run.summarise(findings=self._said)

    def on_tick(self, training: Training) -> None:
        if training.due(PERIOD):
            self.check()

    def on_end(self, training: Training, error: BaseException | None) -> None:
        # The updates before a NaN may show why it came.
        if isinstance(error, NotFiniteError) or (training.trainer.finished and training.due(1)):
            self.check()

    def check(self) -> None:
        trainer, settings = self._trainer, self._trainer.settings
        for name, behavior in trainer.behaviors.items():
            evidence = behavior.evidence
            evidence.algo = settings.algo_for(next(iter(behavior.members)))
            evidence.has_lessons = bool(trainer.curriculum.schedules)
            # Automatic difficulty rises with the policy's skill, as a rival does.
            rivals = behavior.opponents or len(trainer.behaviors) > 1
            gets_harder = settings.curriculum.auto or "curriculum" in settings.schedules
            evidence.has_rivals = bool(rivals or gets_harder)
            evidence.metric = settings.evaluation.metric
            evidence.summarise()
            for rule in (*game.RULES, *learning.RULES):
                if evidence.steps and (message := rule(evidence)):
                    self._say(rule.__name__, f"{name}: ", message)
        for watch in self._lessons:
            if message := watch.lesson_out_of_reach(trainer.progress(None)):
                self._say("lesson_out_of_reach", "", message)

    def _say(self, kind: str, prefix: str, message: str) -> None:
        if not any(e["kind"] == kind and e["message"].startswith(prefix) for e in self._said):
            log.warning("Step %s, %s. %s%s", f"{self._trainer.steps:,}", kind, prefix, message)
            self._said.append({"kind": kind, "message": prefix + message, "budget": self._budget})
            self._run.summarise(findings=self._said)
            self._run.describe()
