"""Evaluation during a run, and the best model so far."""

import logging
import time
from dataclasses import replace
from pathlib import Path

from pipeline.curriculum.curriculum import Curriculum
from pipeline.data.metrics import SCORE
from pipeline.data.seeds import derived_seed
from pipeline.errors import PipelineError
from pipeline.evaluation.environments import EvalEnvFactory
from pipeline.evaluation.evaluation import Evaluation, evaluate, player_factory
from pipeline.evaluation.matches import PlayerFactory, Scores
from pipeline.runs import checkpoints
from pipeline.runs.folder import GAME_LOGS
from pipeline.training.callbacks import Callback, Training
from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)


def eval_envs_of(settings: RunSettings, folder: Path | None = None) -> EvalEnvFactory:
    """The run's environment, at its target difficulty."""
    if settings.env is None:
        raise PipelineError("The run had no environment. Give one, such as env=gym env.id=NAME.")
    target = Curriculum(settings.curriculum, 0).target()
    logs = folder and folder / GAME_LOGS / "evaluation"
    return EvalEnvFactory(settings.env, target, settings.evaluation.max_ticks, logs)


def reaches_target(score: float | None, settings: RunSettings) -> bool:
    target = settings.evaluation.target
    return score is not None and target is not None and score >= target


class Evaluator(Callback):
    """With `env.extra_copies` it has copies of its own, and so cannot disturb training."""

    saved = ("is_due", "ended", "ticks_at_last_end")

    def __init__(self) -> None:
        self.is_due = False
        self.ended = 0  # episodes of training, since it last borrowed the copies
        self.ticks_at_last_end = 0

    def on_start(self, training: Training) -> None:
        self._training, self._trainer = training, training.trainer
        best = checkpoints.read_best(training.folder)
        self.best: float | None = best.get("score")
        self._best_phase: int = best.get("phase", self._trainer.curriculum.phase if best else 0)
        self._counted: dict[str, int] = {}  # by behaviour, the episodes that `ended` has had
        if reaches_target(self.best, training.settings):
            training.stop()

    def on_tick(self, training: Training) -> None:
        settings, trainer = training.settings.evaluation, self._trainer
        self.is_due |= training.due(settings.interval)
        may_interrupt = not self.borrows or self._is_between_episodes() or trainer.finished
        if not (self.is_due and may_interrupt):
            return
        self.is_due, self.ended, self.ticks_at_last_end = False, 0, trainer.ticks
        if trainer.finished and settings.final_episodes:  # That evaluation is longer.
            return
        began = time.perf_counter()
        training.rollout.wait()  # Copies of some games share their random numbers.
        evaluation = self.evaluate(settings.episodes, "evaluation")
        late = training.steps % settings.interval
        on_time = training.due(settings.interval) or late < settings.interval / 10
        self.record(evaluation, training.steps - late if on_time else training.steps)
        if reaches_target(self.best, training.settings) and not trainer.finished:
            log.info("Reached evaluation.target (%g) with %s.", settings.target, evaluation)
            training.stop()
        spent = time.perf_counter() - began
        trainer.seconds["Evaluation"] = trainer.seconds.get("Evaluation", 0.0) + spent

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

    @property
    def borrows(self) -> bool:
        """Whether it plays in training's own copies."""
        env, offline = self._trainer.settings.env, self._trainer.settings.demos
        return bool(env and env.separate_evaluation and not (env.extra_copies or offline))

    @property
    def envs(self) -> EvalEnvFactory | None:
        """Without them, scores are those of the latest training episodes."""
        settings = self._trainer.settings
        separate = settings.env and settings.env.separate_evaluation
        if not separate:
            return None
        envs = eval_envs_of(settings, self._training.folder)
        return replace(envs, borrow=self._training.rollout.lend) if self.borrows else envs

    def players(self, seed: int) -> PlayerFactory:
        trainer = self._trainer
        return player_factory(
            trainer.live_policies, seed, trainer.settings.evaluation.deterministic
        )

    def evaluate(self, episodes: int, purpose: str) -> Evaluation:
        trainer, behaviors = self._trainer, self._trainer.behaviors
        if self.envs is None:
            recent = {name: list(b.recent)[-episodes:] for name, b in behaviors.items()}
            scores = {n: Scores(s, team=(*behaviors[n].members,)) for n, s in recent.items() if s}
            phases = [min(list(behaviors[name].recent_phases)[-episodes:]) for name in scores]
            return Evaluation(scores, phase=min(phases, default=0))
        seed = derived_seed(trainer.settings.seed, purpose)
        envs = self.envs.with_endless_groups() if trainer.endless_groups else self.envs
        return evaluate(envs, self.players(seed), seed, episodes, len(trainer.league.members) > 1)

    def record(self, evaluation: Evaluation, step: int) -> None:
        """Log it, and keep the policies if they are the best so far."""
        for name, values in evaluation.metrics().items():
            self._training.log(values, step, name)
        if (score := evaluation.score) is None:
            return
        if len(self._trainer.team_of) > 1:
            self._training.log({SCORE: score}, step)
        # A score from training belongs to its lesson, and a harder lesson's ranks higher.
        phase = evaluation.phase if self.envs is None else self._best_phase
        if self.best is None or (phase, score) >= (self._best_phase, self.best):
            self.best, self._best_phase = score, phase
            best = self._trainer.policies() | {"score": score, "phase": phase}
            checkpoints.write(path := checkpoints.best_path(self._training.folder), best)
            self._training.run.artifact(path)  # Now, in case the run is resumed from MLflow.
