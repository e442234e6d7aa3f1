"""The loop, with what falls due between ticks: reports, evaluations and checkpoints."""

import contextlib
import logging
import time
from collections.abc import Sequence
from typing import Protocol

from pipeline.errors import NotFiniteError, PipelineError, StoppedError, choices
from pipeline.interrupts import Interrupts
from pipeline.state import Stateful
from pipeline.tracking.console import Standing, progress
from pipeline.tracking.lookup import LATEST
from pipeline.tracking.run import Run
from pipeline.training import checkpoints
from pipeline.training.checkpoints import Checkpoint
from pipeline.training.evaluation import Evaluation, casting, evaluate
from pipeline.training.play import Scores, Venue
from pipeline.training.trainer import Trainer, derived_seed

log = logging.getLogger(__name__)
_SCORE = "Evaluation/Return"


class Listener(Protocol):
    """Another place that a run's results go to."""

    def on_metrics(self, behavior: str | None, values: dict[str, float], step: int) -> None: ...

    def on_checkpoint(self, trainer: Trainer) -> None: ...


class Session(Stateful):
    saved = ("train_seconds", "best", "best_stage", "first_behavior")

    def __init__(
        self, trainer: Trainer, run: Run, interrupts: Interrupts, listeners: Sequence[Listener] = ()
    ) -> None:
        self.trainer, self.run, self._listeners = trainer, run, listeners
        self._interrupts = interrupts
        self.settings = settings = trainer.settings
        self.venue = None
        if settings.env is not None and settings.env.separate_evaluation:
            target, logs = trainer.curriculum.target(), run.folder / "run_logs" / "evaluation"
            self.venue = Venue(settings.env, target, settings.evaluation.max_ticks, logs)
        self.train_seconds = 0.0
        self.best: float | None = None
        self.best_stage = 0
        self.reached_target = False
        self.first_behavior: str | None = None  # one that reported while it was the only one
        self._shown: dict[str, str] = {}
        self._saved_at, self._clock = time.monotonic(), 0.0
        self._reported = self._opened = (0, 0.0)  # steps and seconds
        self._called_out = False

    def restore(self, checkpoint: Checkpoint) -> None:
        """The trainer has been restored already."""
        self.load_state_dict(checkpoint["session"])
        target = self.settings.evaluation.target
        self.reached_target = target is not None and self.best is not None and self.best >= target
        self._reported = self._opened = (self.trainer.steps, self.train_seconds)
        log.info("Resuming from step %s.", f"{self.trainer.steps:,}")
        if self.trainer.finished:
            log.info(
                "It has finished training. A larger %s makes it go on.", self.settings.budget_key
            )
            self._called_out = True  # The game will not be asked for its behaviours.

    def train(self) -> None:
        """Run to the end. However it ends, what was learnt is saved if it is sound."""
        trainer, interrupts, first = self.trainer, self._interrupts, self.trainer.steps
        self._recall_best()
        try:
            with progress(self._standing) as show:
                while not (trainer.finished or self.reached_target or trainer.steps > first):
                    self._tick()  # With nothing to lose yet, a signal does not wait.
                    show()
                with interrupts.deferred(lambda: trainer.whole):
                    while not (trainer.finished or self.reached_target):
                        self._tick()
                        show()
                        interrupts.handle(self.save)
                    self._report(final=True)
                    self.save()
        except BaseException as error:
            # In mid-tick, a NaN may be in the weights, and a forced stop may have broken anything.
            sound = trainer.whole or not isinstance(error, NotFiniteError | StoppedError)
            if sound and trainer.steps > first:
                with contextlib.suppress(PipelineError, OSError):  # The first fault matters.
                    self.save()
            raise
        if not first:
            self._call_out_untrained_behaviors()

    def _recall_best(self) -> None:
        """The best model's own file is what counts, since it can be newer than any checkpoint."""
        try:
            best = checkpoints.read(self.run.folder / checkpoints.FOLDER / checkpoints.BEST)
        except checkpoints.DamagedError:
            self.best, self.best_stage = None, 0
        else:
            self.best, self.best_stage = best["score"], best.get("stage", self.best_stage)

    def _count_time(self) -> None:
        before, self._clock = self._clock, time.perf_counter()
        if self.trainer.steps:  # Waiting for a game to connect is not training.
            self.train_seconds += self._clock - before

    def _tick(self) -> None:
        trainer, settings, self._clock = self.trainer, self.settings, time.perf_counter()
        before, stage, opening = trainer.steps, trainer.curriculum.stage, not trainer.ticks
        trainer.tick()
        steps = trainer.steps
        self._count_time()

        def due(period: int) -> bool:
            return bool(period) and steps // period > before // period

        if (opening and not steps) or trainer.curriculum.stage != stage:
            self.log(None, trainer.curriculum.metrics(), steps)
        if steps > before:
            self._report_behaviors(final=False)
            if due(settings.summary_freq):
                self._report_run(steps - steps % settings.summary_freq)
            final = trainer.finished and settings.evaluation.final_episodes  # That one is longer.
            if due(settings.evaluation.interval) and not final:
                self._check_progress(steps - steps % settings.evaluation.interval)
            overdue = time.monotonic() - self._saved_at > 60 * settings.checkpoint_minutes
            if (overdue or due(settings.checkpoint_interval)) and not trainer.finished:
                self.save()
        self._count_time()

    def log(self, behavior: str | None, values: dict[str, float], step: int) -> None:
        """With several behaviours, names begin with the behaviour's. No curve changes its name."""
        several = len(self.trainer.behaviors) > 1
        if behavior and not several:
            self.first_behavior = behavior

        def name(key: str) -> str:
            kept = behavior == self.first_behavior and key != _SCORE  # That is now the run's mean.
            return f"{behavior}/{key}" if behavior and several and not kept else key

        self.run.metrics({name(key): value for key, value in values.items()}, step)
        for listener in self._listeners:
            listener.on_metrics(behavior, values, step)

    def _report(self, final: bool) -> None:
        self._report_behaviors(final)
        self._report_run(self.trainer.steps)

    def _report_behaviors(self, final: bool) -> None:
        for name, behavior in self.trainer.behaviors.items():
            if report := behavior.report(final):
                self.log(name, *report)
                for key, label in _SHOWN.items():
                    if key in report[0]:
                        label = f"{name} {label}" if len(self.trainer.behaviors) > 1 else label
                        self._shown[label] = f"{label} {report[0][key]:.4g}"

    def _report_run(self, step: int) -> None:
        trainer, (steps, seconds) = self.trainer, self._reported
        self._reported = (trainer.steps, self.train_seconds)
        values = trainer.tally.report() | trainer.curriculum.metrics()
        values |= {f"Time/{phase} Seconds": spent for phase, spent in trainer.seconds.items()}
        values |= {"Time/Train Seconds": self.train_seconds, "Environment/Ticks": trainer.ticks}
        if trainer.steps > steps and self.train_seconds > seconds:
            values["Time/Steps per Second"] = (trainer.steps - steps) / (
                self.train_seconds - seconds
            )
        self.log(None, values, step)
        if not self._called_out:
            self._called_out = True
            self._call_out_absent_behaviors()

    def _call_out_absent_behaviors(self) -> None:
        """A Unity behaviour may yet appear, so a name that matches none is only a warning."""
        found, named = self.trainer.behaviors, self.trainer.curriculum.named_behaviors()
        if self.settings.algo and found.keys() - self.settings.behaviors.keys():
            named |= {f"behaviors.{name}": name for name in self.settings.behaviors}
        for name in found.keys() - self.trainer.env.specs.keys():
            log.warning("'%s' is in the checkpoint but has not appeared. The run waits.", name)
        for key, name in named.items():
            if name not in found:
                log.warning(
                    "%s: no behaviour '%s' has appeared. %s", key, name, choices(name, found)
                )

    def _call_out_untrained_behaviors(self) -> None:
        for name, behavior in self.trainer.behaviors.items():
            if behavior.learner.finished and not behavior.updated:
                log.warning(
                    "'%s' ended before its first update, so it has learnt nothing. Raise "
                    "max_steps, or lower what an update waits for, such as buffer_size.",
                    name,
                )

    def evaluate(self, episodes: int, purpose: str) -> Evaluation:
        """It has its own environment and random numbers, so it cannot disturb training."""
        behaviors = self.trainer.behaviors
        if self.venue is None:
            recent = {name: list(b.recent)[-episodes:] for name, b in behaviors.items()}
            scores = {name: Scores(scores) for name, scores in recent.items() if scores}
            stages = [min(list(behaviors[name].recent_stages)[-episodes:]) for name in scores]
            return Evaluation(scores, stage=min(stages, default=0))
        seed = derived_seed(self.settings.seed, purpose)
        policies = {name: behavior.learner.policy for name, behavior in behaviors.items()}
        ours = casting(policies, seed, self.settings.evaluation.deterministic)
        venue = self.venue.with_endless_groups() if self.trainer.endless_groups else self.venue
        return evaluate(venue, ours, seed, episodes, len(self.trainer.league.members) > 1)

    def _check_progress(self, step: int) -> None:
        began, target = time.perf_counter(), self.settings.evaluation.target
        evaluation = self.evaluate(self.settings.evaluation.episodes, "evaluation")
        self.record(evaluation, step)
        if target is not None and evaluation.score is not None and evaluation.score >= target:
            self.reached_target = True
            log.info("Reached evaluation.target (%g) with %s.", target, evaluation)
        seconds = self.trainer.seconds
        seconds["Evaluation"] = seconds.get("Evaluation", 0.0) + time.perf_counter() - began

    def record(self, evaluation: Evaluation, step: int) -> None:
        """Log it, and keep the policies if they are the best so far."""
        for name, values in evaluation.metrics().items():
            self.log(name, values, step)
        if (score := evaluation.score) is None:
            return
        if len(self.trainer.behaviors) > 1:
            self.log(None, {_SCORE: score}, step)
        self._shown["evaluation"] = f"evaluation {score:.4g}"
        # A score from training belongs to its lesson, and a harder lesson's ranks higher.
        stage = evaluation.stage if self.venue is None else self.best_stage
        if self.best is None or (stage, score) >= (self.best_stage, self.best):
            self.best, self.best_stage = score, stage
            path = self.run.folder / checkpoints.FOLDER / checkpoints.BEST
            checkpoints.write(path, self.trainer.policies() | {"score": score, "stage": stage})
            self.run.artifact(path)  # At once, for a run that is killed and resumed from MLflow.

    def save(self) -> None:
        with self._interrupts.deferred():
            self._save()

    def _save(self) -> None:
        trainer, folder = self.trainer, self.run.folder
        path = checkpoints.path_at(folder, trainer.steps)
        settings = self.settings.plain()
        checkpoints.write(
            path, trainer.checkpoint() | {"session": self.state_dict(), "settings": settings}
        )
        checkpoints.prune(folder, trainer.steps, self.settings.keep_checkpoints)
        self._saved_at = time.monotonic()
        self.run.artifact(path, LATEST)
        self.run.summarise(
            steps=trainer.steps, ticks=trainer.ticks, train_seconds=self.train_seconds
        )
        for listener in self._listeners:
            listener.on_checkpoint(trainer)

    def _standing(self) -> Standing:
        trainer, (steps, seconds) = self.trainer, self._opened
        rate = (trainer.steps - steps) / max(self.train_seconds - seconds, 1e-9)
        figures = "  ".join(self._shown.values())
        return Standing(trainer.steps, trainer.budget, rate, figures, trainer.lessons())


_SHOWN = {
    "Environment/Return": "reward",
    "Self-play/ELO": "Elo",
    "Cloning/Held-out Loss": "held-out loss",
}
