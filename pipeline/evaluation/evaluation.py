"""How good the policies are: on separate episodes, or else on the latest from training."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pipeline.data.seeds import derived_seed
from pipeline.data.specs import BehaviorSpec
from pipeline.errors import PipelineError
from pipeline.evaluation.environments import EvalEnvFactory
from pipeline.evaluation.matches import PlayerFactory, Scores
from pipeline.fast.acting import make_actor
from pipeline.nets.players import Player, RandomPlayer
from pipeline.nets.policy import Policy
from pipeline.self_play.sides import RESULTS


@dataclass(frozen=True)
class Evaluation:
    """The scores of some episodes. In a `competitive` game they are against a random player."""

    scores: dict[str, Scores]  # by behaviour or team; none is empty
    competitive: bool = False
    phase: int = 0  # of scores from training, the earliest phase of the curriculum among them

    @property
    def score(self) -> float | None:
        """The mean over episodes, and then over behaviours and teams."""
        means = [np.mean(scores.score) for scores in self.scores.values()]
        return float(np.mean(means)) if means else None

    def metrics(self) -> dict[str, dict[str, float]]:
        """By behaviour. Each member of a team has the team's."""
        metrics: dict[str, dict[str, float]] = {}
        for name, scores in self.scores.items():
            values = {"Return": np.mean(scores.score), "Return Std": np.std(scores.score)}
            if scores.length:
                values["Episode Length"] = np.mean(scores.length)
            if self.competitive:
                values |= {word: np.mean(np.equal(scores.result, r)) for r, word in RESULTS.items()}
            named = {f"Evaluation/{key}": float(value) for key, value in values.items()}
            metrics |= {behavior: dict(named) for behavior in scores.team or (name,)}
        return metrics

    def __str__(self) -> str:
        parts = []
        for name, scores in self.scores.items():
            text = f"{np.mean(scores.score):.4g} (std {np.std(scores.score):.3g})"
            text += f" over {len(scores.score)} episodes"
            if self.competitive:
                text += f", {np.mean(np.equal(scores.result, 1)):.1%} won against a random player"
            parts.append(f"{name}: {text}" if len(self.scores) > 1 else text)
        return "; ".join(parts) or "none, since no episode ended"


def player_factory(policies: Mapping[str, Policy], seed: int, deterministic: bool) -> PlayerFactory:
    """Each behaviour is played by the policy of its name, or else by the only one."""

    def make(name: str, spec: BehaviorSpec) -> Player:
        policy = policies.get(name, next(iter(policies.values())) if len(policies) == 1 else None)
        if policy is None:
            raise PipelineError(f"The run has no policy for '{name}', only for {list(policies)}.")
        if difference := spec.difference(policy.spec):
            raise PipelineError(f"The policy does not fit the behaviour '{name}': {difference}.")
        # Teammates with one seed would explore in step with each other.
        own_seed = derived_seed(seed, name) if len(policies) > 1 else seed
        return make_actor(policy, own_seed, deterministic)

    return make


def random_players(seed: int) -> PlayerFactory:
    names: dict[str, int] = {}
    return lambda name, spec: RandomPlayer(spec, seed + names.setdefault(name, len(names)))


def evaluate(
    envs: EvalEnvFactory, ours: PlayerFactory, seed: int, episodes: int, competitive: bool
) -> Evaluation:
    """A `competitive` game is played against a random player: against itself, any policy draws."""
    if competitive:
        scores = envs.play_against(ours, random_players(seed), seed, episodes)
    else:
        scores = envs.play(ours, seed, episodes)
    return Evaluation({name: part for name, part in scores.items() if part.score}, competitive)
