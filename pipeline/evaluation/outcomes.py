"""What came of some episodes: each behaviour's returns, and the game's statistics."""

from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np

from pipeline.runs.scores import RETURN, Conditions, Score, margin_of
from pipeline.self_play.sides import RESULTS


@dataclass
class Scores:
    """One behaviour's episodes, or one team's."""

    score: list[float] = field(default_factory=list)
    length: list[int] = field(default_factory=list)
    began: list[int] = field(default_factory=list)  # the tick of the match
    result: list[float] = field(default_factory=list)  # 1 won, 0.5 drawn, 0 lost
    team: tuple[str, ...] = ()  # the behaviours that these are the scores of
    cut_short: int = 0  # how many were scored before their end
    moves: list[float] = field(default_factory=list)  # each tick's mean change of the actions
    result_began: list[int] = field(default_factory=list)  # Results come in an order of their own.

    def extend(self, other: "Scores") -> None:
        self.score += other.score
        self.length += other.length
        self.began += other.began
        self.result += other.result
        self.team = self.team or other.team
        self.cut_short += other.cut_short
        self.moves += other.moves
        self.result_began += other.result_began

    def begun_before(self, tick: int) -> "Scores":
        kept = [began < tick for began in self.began]
        decided = [began < tick for began in self.result_began]
        return replace(
            self,
            score=list(compress(self.score, kept)),
            length=list(compress(self.length, kept)),
            began=list(compress(self.began, kept)),
            result=list(compress(self.result, decided)),
            result_began=list(compress(self.result_began, decided)),
        )


@dataclass(frozen=True)
class Evaluation:
    scores: dict[str, Scores]  # by behaviour or team; none is empty
    statistics: dict[str, list[float]] = field(default_factory=dict)
    ticks: int = 0  # that it took
    never_samples: bool = False  # as `Score` has it

    def __add__(self, other: "Evaluation") -> "Evaluation":
        scores: dict[str, Scores] = {}
        for name, part in (*self.scores.items(), *other.scores.items()):
            scores.setdefault(name, Scores()).extend(part)
        statistics = dict(self.statistics)
        for name, values in other.statistics.items():
            statistics[name] = statistics.get(name, []) + values
        return Evaluation(scores, statistics, self.ticks + other.ticks)

    @property
    def mean_return(self) -> float | None:
        """The mean over episodes, and then over behaviours and teams."""
        means = [np.mean(scores.score) for scores in self.scores.values()]
        return float(np.mean(means)) if means else None

    def score(
        self, conditions: Conditions, task: str, steps: int, level: float = 1
    ) -> Score | None:
        """None if no episode ended, or if the game never reported the statistic."""
        samples = [scores.score for scores in self.scores.values()]
        if not samples:
            return None
        episodes = min(map(len, samples))
        if conditions.metric != RETURN:
            samples = [self.statistics.get(conditions.metric, [])]
            if not samples[0]:
                return None
        # Behaviours that share a game rise and fall together, so their errors do not cancel.
        margins = [margin for margin in map(margin_of, samples) if margin is not None]
        margin = float(np.mean(margins)) if len(margins) == len(samples) else None
        value = float(np.mean([np.mean(sample) for sample in samples]))
        return Score(value, margin, episodes, steps, task, conditions, level)

    def metrics(self) -> dict[str, dict[str, float]]:
        """By behaviour. Each member of a team has the team's."""
        metrics: dict[str, dict[str, float]] = {}
        for name, scores in self.scores.items():
            values = {"Return": np.mean(scores.score), "Return Std": np.std(scores.score)}
            if scores.length:
                values["Episode Length"] = np.mean(scores.length)
            if scores.moves:
                values["Action Change"] = np.mean(scores.moves)
            if scores.result:
                values |= {word: np.mean(np.equal(scores.result, r)) for r, word in RESULTS.items()}
            named = {f"Evaluation/{key}": float(value) for key, value in values.items()}
            metrics |= {behavior: dict(named) for behavior in scores.team or (name,)}
        return metrics

    def games_metrics(self) -> dict[str, float]:
        """The game's statistics, but for one whose name would take a behaviour's curve."""
        means = {f"Evaluation/{name}": float(np.mean(v)) for name, v in self.statistics.items()}
        taken = {key for values in self.metrics().values() for key in values}
        return {key: mean for key, mean in means.items() if key not in taken}

    def details(self) -> list[str]:
        """What one score leaves out, as lines for the console."""
        lines = []
        for name, scores in self.scores.items():
            parts = []
            if len(self.scores) > 1:
                parts.append(f"{np.mean(scores.score):.4g} over {len(scores.score)} episodes")
            if scores.result:
                parts.append(f"{np.mean(np.equal(scores.result, 1)):.1%} won")
            if scores.moves:
                parts.append(f"an action change of {np.mean(scores.moves):.3f} a decision")
            if scores.cut_short:
                parts.append(f"{scores.cut_short} episodes were scored before their end")
            if parts:
                lines.append(f"  {name}: {', '.join(parts)}")
        if self.statistics:
            means = (f"{name} {np.mean(values):.4g}" for name, values in self.statistics.items())
            lines.append(f"  The game's statistics: {', '.join(means)}")
        return lines
