"""Evaluation during a run."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

from pipeline.data.metrics import SCORE
from pipeline.evaluation.best import BestModel, reaches
from pipeline.evaluation.environments import EvalEnvFactory
from pipeline.evaluation.outcomes import Evaluation, Scores
from pipeline.evaluation.players import player_factory
from pipeline.evaluation.scoring import Model, Scorer, conditions_of, score_of, why_no_score
from pipeline.runs.checkpoints import Checkpoint
from pipeline.runs.scores import Score
from pipeline.tracking.views import glance_at
from pipeline.training.callbacks import Callback, Training

log = logging.getLogger(__name__)


class Evaluator(Callback):
    """With `env.extra_copies` it has copies of its own, and so cannot disturb training."""

    saved = ("is_due", "ended", "ticks_at_last_end")

    def __init__(self) -> None:
        self.is_due = False
        self.ended = 0  # episodes of training, since it last borrowed the copies
        self.ticks_at_last_end = 0
        self.latest: tuple[Evaluation, Score] | None = None

    def on_start(self, training: Training) -> None:
        self._training, self._trainer = training, training.trainer
        self.best = BestModel(training.run)
        self._counted: dict[str, int] = {}  # by behaviour, the episodes that `ended` has had
        self._has_warned, self._is_training = False, True
        self._follow_the_task()
        if self._has_reached_the_target():
            training.stop()

    def on_tick(self, training: Training) -> None:
        settings, trainer = training.settings.evaluation, self._trainer
        if trainer.task is not self._followed:
            self._follow_the_task()
        self.is_due |= training.due(settings.interval)
        may_interrupt = not (self.plays and self.borrows) or self._is_between_episodes()
        if not (self.is_due and (may_interrupt or trainer.finished)):
            return
        self.is_due, self.ended, self.ticks_at_last_end = False, 0, trainer.ticks
        if trainer.finished and settings.final_episodes:  # That evaluation is longer.
            return
        began = time.perf_counter()
        late = training.steps % settings.interval
        on_time = training.due(settings.interval) or late < settings.interval / 10
        self._evaluate(settings.episodes, training.steps - late if on_time else training.steps)
        if self._has_reached_the_target() and not trainer.finished:
            log.info(
                "Reached evaluation.target (%g) with %s.", settings.target, self.best.scores[0]
            )
            training.stop()
        spent = time.perf_counter() - began
        trainer.seconds["Evaluation"] = trainer.seconds.get("Evaluation", 0.0) + spent

    def on_end(self, training: Training, error: BaseException | None) -> None:
        self._is_training = False
        if self._trainer.task is not self._followed:  # It was steered in its last tick.
            self._follow_the_task()

    def _follow_the_task(self) -> None:
        self._followed = self._trainer.task
        self.task = self._followed.under(self._training.settings.plain())
        self.latest = None
        self.best.follow(self.task.key, self._training.steps)
        self._training.run.task(self.task)

    def _has_reached_the_target(self) -> bool:
        settings = self._training.settings
        wanted = conditions_of(settings, self.task)
        return reaches(self.best.saved, settings.evaluation.target, wanted, self._trainer.same_task)

    def _is_between_episodes(self) -> bool:
        """Borrowing drops the running episodes, so it waits for a moment when that costs little.

        That is the end of an episode, once each copy has had its share of whole ones. Otherwise
        training on long episodes would never see an end. Call it once a tick.
        """
        trainer, settings = self._trainer, self._trainer.settings
        assert settings.env is not None
        new = 0
        for name, behavior in trainer.behaviors.items():
            new = max(new, behavior.ended - self._counted.get(name, 0))
            self._counted[name] = behavior.ended
        if new:
            self.ended, self.ticks_at_last_end = self.ended + new, trainer.ticks
            return self.ended >= settings.env.num_envs
        waited = (trainer.ticks - self.ticks_at_last_end) / settings.env.num_envs
        return waited > settings.evaluation.max_ticks  # The game may have no end.

    @cached_property
    def plays(self) -> bool:
        """Whether it plays during training. If not, it goes by the latest training episodes."""
        settings = self._trainer.settings
        return bool(
            settings.env and (settings.env.separate_evaluation or settings.evaluation.kwargs)
        )

    @cached_property
    def borrows(self) -> bool:
        """Whether it plays in training's own copies."""
        settings = self._trainer.settings
        if settings.env is None or settings.env.extra_copies or settings.is_offline:
            return False
        return settings.evaluation.kwargs.keys() <= set(settings.curriculum.names)

    @property
    def model(self) -> Model:
        """The weights as they are now."""
        return partial(player_factory, self._trainer.live_policies)

    def scorer(self, purpose: str) -> Scorer:
        trainer = self._trainer
        envs = EvalEnvFactory.of(trainer.settings, self._training.folder)
        if self.borrows:
            envs = replace(envs, borrow=self._training.rollout.lend)
        if trainer.endless_groups:
            envs = envs.with_endless_groups()
        competitive = len(trainer.league.members) > 1
        return Scorer.of(trainer.settings, envs, self.task, competitive, purpose)

    def from_training(self, episodes: int) -> tuple[Evaluation, Score | None]:
        """The latest episodes of the present lesson."""
        trainer, curriculum = self._trainer, self._trainer.curriculum

        def latest(values: Sequence[tuple[float, int]]) -> list[float]:
            return [value for value, phase in values if phase == curriculum.phase][-episodes:]

        scores = {}
        for name, behavior in trainer.behaviors.items():
            if own := latest(list(zip(behavior.recent, behavior.recent_phases, strict=True))):
                scores[name] = Scores(own, team=tuple(behavior.members))
        conditions = conditions_of(trainer.settings, trainer.task).in_training()
        values = latest(trainer.recent_metric)
        evaluation = Evaluation(scores, {conditions.metric: values} if values else {})
        score = evaluation.score(conditions, trainer.task.name, trainer.steps, curriculum.level)
        return evaluation, score

    def _evaluate(self, episodes: int, step: int) -> None:
        training = self._training
        if not self.plays:
            evaluation, score = self.from_training(episodes)
            # A lesson's first few episodes are too few to choose a model by.
            best = self.best.scores
            is_enough = score and score.episodes >= min([episodes, *(s.episodes for s in best)])
            self.record(evaluation, [score] if score else [], step, may_be_best=bool(is_enough))
            return

        def must_stop(share: float) -> bool:
            return training.interrupts.pressing

        training.rollout.wait()  # Copies of some games share their random numbers.
        scorer = self.scorer("evaluation")
        evaluation = scorer.play(self.model, episodes, must_stop)
        if training.interrupts.pressing:
            self.is_due = True
            return
        score = scorer.score(evaluation, training.steps)
        again = partial(score_of, scorer, episodes, must_stop)
        self.record(evaluation, [score] if score else [], step, again)

    def record(
        self,
        evaluation: Evaluation,
        scores: Sequence[Score],
        step: int,
        score_again: Callable[[Checkpoint], Score | None] = lambda _: None,
        may_be_best: bool = True,
    ) -> None:
        """Keep the policies if they are the best so far, and log it. A pruner may stop the log."""
        training, metric = self._training, self._trainer.settings.evaluation.metric
        if scores:
            self.latest = (evaluation, scores[0])
            if may_be_best:
                weights = self._trainer.policies() | self._trainer.critics()
                self.best.challenge(weights, scores, score_again)
            training.run.metrics(
                {glance_at(self.task.name): scores[0].value}, step, anew=not self._is_training
            )
        elif metric and evaluation.scores and not self._has_warned:
            self._has_warned = True
            log.warning("There is no score yet, since %s", why_no_score(evaluation, metric))
        for name, values in evaluation.metrics().items():
            training.log(values, step, name)
        of_the_run = evaluation.games_metrics()
        if len(self._trainer.team_of) > 1 and evaluation.mean_return is not None:
            of_the_run[SCORE] = evaluation.mean_return
        if of_the_run:
            training.log(of_the_run, step)
