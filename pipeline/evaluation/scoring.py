"""Scoring frozen weights on a task."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from pipeline.data.seeds import derived_seed
from pipeline.data.specs import BehaviorSpec
from pipeline.errors import choices
from pipeline.evaluation.environments import EvalEnvFactory, Stop, never
from pipeline.evaluation.matches import PlayerFactory
from pipeline.evaluation.outcomes import Evaluation
from pipeline.evaluation.players import players_in, random_players
from pipeline.nets.players import Actor, Player
from pipeline.runs.checkpoints import Checkpoint
from pipeline.runs.scores import RETURN, Acting, Conditions, Score
from pipeline.runs.tasks import Task
from pipeline.training.settings import RunSettings

Model = Callable[[int, bool], PlayerFactory]
"""Some weights. Given a seed and whether to be greedy, it gives their players."""
FINAL = "final evaluation"


@dataclass(frozen=True)
class Scorer:
    """All that it scores is under the same conditions, and on the same seed's episodes."""

    envs: EvalEnvFactory
    task: Task
    conditions: Conditions
    seed: int

    @classmethod
    def of(
        cls,
        settings: RunSettings,
        envs: EvalEnvFactory,
        task: Task,
        competitive: bool,
        purpose: str = FINAL,
    ) -> Self:
        """A `competitive` game is played against a random player: any policy draws with itself."""
        opponent = "a random player" if competitive else None
        conditions = replace(conditions_of(settings, task), opponent=opponent)
        return cls(envs, task, conditions, derived_seed(settings.seed, purpose))

    def acting_otherwise(self) -> Self:
        """Greedy in place of sampled, or the reverse."""
        was_greedy = self.conditions.acting == "greedy"
        conditions = replace(self.conditions, acting="sampled" if was_greedy else "greedy")
        return replace(self, conditions=conditions)

    def play(self, model: Model, episodes: int, must_stop: Stop = never) -> Evaluation:
        make, players = model(self.seed, self.conditions.acting == "greedy"), []

        def ours(name: str, spec: BehaviorSpec) -> Player:
            players.append(player := make(name, spec))
            return player

        if self.conditions.opponent:
            theirs = random_players(self.seed)
            played = self.envs.play_against(ours, theirs, self.seed, episodes, must_stop)
        else:
            played = self.envs.play(ours, self.seed, episodes, must_stop)
        greedy = all(isinstance(each, Actor) and each.policy.greedy for each in players)
        return replace(played, never_samples=greedy)

    def score(self, evaluation: Evaluation, steps: int) -> Score | None:
        score = evaluation.score(self.conditions, self.task.name, steps)
        return score and replace(score, never_samples=evaluation.never_samples)


def score_of(scorer: Scorer, episodes: int, must_stop: Stop, saved: Checkpoint) -> Score | None:
    evaluation = scorer.play(partial(players_in, saved), episodes, must_stop)
    return scorer.score(evaluation, saved["steps"])


def conditions_of(settings: RunSettings, task: Task) -> Conditions:
    evaluation = settings.evaluation
    acting: Acting = "greedy" if evaluation.deterministic else "sampled"
    return Conditions(task.key, evaluation.metric or RETURN, acting, "evaluation")


def why_no_score(evaluation: Evaluation, metric: str) -> str:
    if not evaluation.scores:
        return "no episode ended."
    return (
        f"the game reported no statistic '{metric}' (evaluation.metric). "
        f"{choices(metric, evaluation.statistics)} A Python game reports those in env.statistics."
    )
