"""Evaluation during a run, and the best model so far."""

from pathlib import Path

from pipeline.curriculum.curriculum import Curriculum
from pipeline.errors import PipelineError
from pipeline.evaluation.environments import EvalEnvFactory
from pipeline.evaluation.evaluation import Evaluation, evaluate, player_factory
from pipeline.evaluation.matches import PlayerFactory, Scores
from pipeline.persistence import checkpoints
from pipeline.seeds import derived_seed
from pipeline.tracking.views import SCORE
from pipeline.training.reporter import Reporter
from pipeline.training.settings import RunSettings


def eval_envs_of(settings: RunSettings, folder: Path | None = None) -> EvalEnvFactory:
    """The run's environment, at its target difficulty."""
    if settings.env is None:
        raise PipelineError("The run had no environment. Give one, such as env=gym env.id=NAME.")
    target = Curriculum(settings.curriculum, 0).target()
    logs = folder and folder / "run_logs" / "evaluation"
    return EvalEnvFactory(settings.env, target, settings.evaluation.max_ticks, logs)


class Evaluator:
    """It has its own environments and random numbers, so it cannot disturb training."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._trainer = reporter, reporter.trainer
        folder = reporter.run.folder
        # The best model's own file is what counts, since it can be newer than any checkpoint.
        self._path = checkpoints.best_path(folder)
        try:
            best = checkpoints.read(self._path)
        except checkpoints.DamagedError:
            best = {}
        self.best: float | None = best.get("score")
        self._best_phase: int = best.get("phase", self._trainer.curriculum.phase if best else 0)

    @property
    def envs(self) -> EvalEnvFactory | None:
        """Without them, scores are those of the latest training episodes."""
        settings = self._trainer.settings
        separate = settings.env and settings.env.separate_evaluation
        return eval_envs_of(settings, self._reporter.run.folder) if separate else None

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
            self._reporter.log(name, values, step)
        if (score := evaluation.score) is None:
            return
        if len(self._trainer.team_of) > 1:
            self._reporter.log(None, {SCORE: score}, step)
        self._reporter.shown["evaluation"] = f"evaluation {score:.4g}"
        # A score from training belongs to its lesson, and a harder lesson's ranks higher.
        phase = evaluation.phase if self.envs is None else self._best_phase
        if self.best is None or (phase, score) >= (self._best_phase, self.best):
            self.best, self._best_phase = score, phase
            best = self._trainer.policies() | {"score": score, "phase": phase}
            checkpoints.write(self._path, best)
            self._reporter.run.artifact(self._path)  # Now, in case the run is resumed from MLflow.
