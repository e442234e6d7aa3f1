"""The training loop, with what falls due between ticks: reports, evaluations and checkpoints."""

import contextlib
import logging
import time
from collections.abc import Sequence

from pipeline.errors import NotFiniteError, PipelineError, StoppedError
from pipeline.files import write_json
from pipeline.interrupts import Interrupts
from pipeline.persistence import checkpoints
from pipeline.persistence.checkpoints import Checkpoint
from pipeline.tracking.lookup import LATEST
from pipeline.tracking.progress import progress
from pipeline.tracking.run import Run
from pipeline.training import findings
from pipeline.training.evaluator import Evaluator
from pipeline.training.history import History
from pipeline.training.reporter import Listener, Reporter
from pipeline.training.rollout import Rollout
from pipeline.training.settings import RunSettings
from pipeline.training.steering import Steering

log = logging.getLogger(__name__)


class Runner:
    """Ticks a rollout until the run ends. However it ends, what was learnt is saved if sound."""

    def __init__(
        self,
        rollout: Rollout,
        run: Run,
        interrupts: Interrupts,
        listeners: Sequence[Listener] = (),
    ) -> None:
        self.rollout, self.run, self._interrupts = rollout, run, interrupts
        self.trainer = rollout.trainer
        self.reporter = Reporter(self.trainer, run, listeners)
        self.evaluator = Evaluator(self.reporter)
        self._findings = findings.Findings(self.trainer, run)
        self._history, self._steering = (
            History(self.trainer, run.folder),
            Steering(rollout, run.folder),
        )
        self._saved_at, self._clock = time.monotonic(), 0.0

    @property
    def settings(self) -> RunSettings:
        return self.trainer.settings

    @property
    def finished(self) -> bool:
        best, target = self.evaluator.best, self.settings.evaluation.target
        return self.trainer.finished or (best is not None and target is not None and best >= target)

    def restore(self, checkpoint: Checkpoint) -> None:
        """The rollout has been restored already."""
        self.reporter.load_state_dict(checkpoint["reporter"])
        log.info("Resuming from step %s.", f"{self.trainer.steps:,}")
        if self.trainer.finished:
            key = self.settings.budget_key
            log.info("It has finished training. A larger %s makes it go on.", key)

    def train(self) -> None:
        trainer, interrupts, first = self.trainer, self._interrupts, self.trainer.steps
        try:
            with progress(self.reporter.status) as show:
                while not (self.finished or trainer.steps > first):
                    self._tick()  # With nothing to lose yet, a signal does not wait.
                    show()
                with interrupts.deferred(lambda: self.rollout.consistent):
                    while not self.finished:
                        self._tick()
                        show()
                        self._steer()
                        interrupts.handle(self.save)
                    self.reporter.report_behaviors(final=True)
                    self.reporter.report_run(trainer.steps)
                    self.save()
        except BaseException as error:
            if isinstance(error, NotFiniteError):  # The updates before it may show why.
                self._findings.check()
            # In mid-tick, a NaN may be in the weights, and a forced stop may have broken anything.
            sound = self.rollout.consistent or not isinstance(error, NotFiniteError | StoppedError)
            if sound and trainer.steps > first:
                with contextlib.suppress(PipelineError, OSError):  # The first fault matters.
                    self.save()
            raise
        if not first:
            self.reporter.warn_about_untrained_behaviors()

    def save(self) -> None:
        with self._interrupts.deferred():
            self._save()

    def _tick(self) -> None:
        trainer, reporter, settings = self.trainer, self.reporter, self.settings
        before, phase, opening = trainer.steps, trainer.curriculum.phase, not trainer.ticks
        self._clock = time.perf_counter()
        self.rollout.tick()
        steps = trainer.steps
        self._count_time(steps)

        def due(period: int) -> bool:
            return bool(period) and steps // period > before // period

        if (opening and not steps) or trainer.curriculum.phase != phase:
            reporter.log(None, trainer.curriculum.metrics(), steps)
        if steps > before:
            finished = trainer.finished
            reporter.report_behaviors(final=False)
            self._history.note()
            if due(findings.PERIOD) or finished:
                self._findings.check()
            if due(settings.summary_freq):
                reporter.report_run(steps - steps % settings.summary_freq)
            final = finished and settings.evaluation.final_episodes  # That one is longer.
            if due(settings.evaluation.interval) and not final:
                self._evaluate(steps - steps % settings.evaluation.interval)
            overdue = time.monotonic() - self._saved_at > 60 * settings.checkpoint_minutes
            if (overdue or due(settings.checkpoint_interval)) and not finished:
                self.save()
        self._count_time(steps)

    def _steer(self) -> None:
        for answer, request in self._steering.requests():
            try:
                text = self._steering.apply(request["changes"], request["lessons"])
            except PipelineError as error:
                write_json(answer, {"refused": True, "text": str(error)})
                continue
            log.info("Steered. %s", text)
            if request["changes"] or request["lessons"]:
                self.run.reconfigure(self.settings.plain(), request["command"])
                self.reporter.log(None, self.trainer.curriculum.metrics(), self.trainer.steps)
            self.save()
            write_json(answer, {"refused": False, "text": text})

    def _count_time(self, steps: int) -> None:
        before, self._clock = self._clock, time.perf_counter()
        if steps:  # Waiting for a game to connect is not training.
            self.reporter.train_seconds += self._clock - before

    def _evaluate(self, step: int) -> None:
        began, settings = time.perf_counter(), self.settings.evaluation
        self.rollout.wait()  # Copies of some games share their random numbers.
        evaluation = self.evaluator.evaluate(settings.episodes, "evaluation")
        self.evaluator.record(evaluation, step)
        if self.finished and not self.trainer.finished:
            log.info("Reached evaluation.target (%g) with %s.", settings.target, evaluation)
        seconds = self.trainer.seconds
        seconds["Evaluation"] = seconds.get("Evaluation", 0.0) + time.perf_counter() - began

    def _save(self) -> None:
        trainer, reporter, folder = self.trainer, self.reporter, self.run.folder
        path = checkpoints.path_at(folder, trainer.steps)
        rest = {"reporter": reporter.state_dict(), "settings": self.settings.plain()}
        self._history.save()
        checkpoints.write(path, self.rollout.checkpoint() | rest)
        checkpoints.prune(folder, trainer.steps, self.settings.keep_checkpoints)
        self._saved_at = time.monotonic()
        self.run.artifact(path, LATEST)
        self.run.summarise(
            steps=trainer.steps, ticks=trainer.ticks, train_seconds=reporter.train_seconds
        )
        for listener in reporter.listeners:
            listener.on_checkpoint(trainer)
