"""A score, with all that says what it is a score of."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Self

import numpy as np

#: What is scored, unless `evaluation.metric` names one of the game's statistics.
RETURN = "Return"
Acting = Literal["sampled", "greedy"]


@dataclass(frozen=True)
class Conditions:
    """Two scores compete only if these are equal."""

    task: str  # the key of a `Task`
    metric: str
    acting: Acting
    source: Literal["evaluation", "training"]  # frozen weights, or weights that were learning
    opponent: str | None = None
    teammates: str | None = None

    def in_training(self) -> Self:
        """The same task and metric, by the episodes of training, which always samples."""
        return replace(self, source="training", acting="sampled")


@dataclass(frozen=True)
class Score:
    value: float
    margin: float | None  # half of the 95% interval; one episode gives none
    episodes: int
    steps: int  # of the weights
    task_name: str
    conditions: Conditions
    #: How far through its lessons the run was, from 0 to 1. An evaluation plays the last.
    level: float = 1.0
    never_samples: bool = False  # as a Q-learner's policy, whatever way of acting is asked for

    @classmethod
    def all_in(cls, saved: dict[str, Any]) -> list[Self]:
        """Those in a model's file or a summary, the one that stands for it first."""
        listed = saved.get("scores", ())
        return [cls(**each | {"conditions": Conditions(**each["conditions"])}) for each in listed]

    def beats(self, other: "Score") -> bool:
        """A harder lesson's score ranks higher. On a tie, the later weights win."""
        assert self.conditions == other.conditions
        return (self.level, self.value) >= (other.level, other.value)

    @property
    def interval(self) -> str:
        text = f"{self.value:.4g}"
        if not self.margin:  # No width would read as certainty.
            return text
        return f"{text} ({self.value - self.margin:.4g} to {self.value + self.margin:.4g})"

    def __str__(self) -> str:
        its = self.conditions
        text = self.interval if its.metric == RETURN else f"{self.interval} in {its.metric}"
        if its.source == "training":
            where = self.task_name if self.level == 1 else f"an easier lesson of {self.task_name}"
            return f"{text} over the last {self.episodes} training episodes of {where}"
        text += f" over {self.episodes} episode{'s' * (self.episodes != 1)} of {self.task_name}"
        text += f" against {its.opponent}" if its.opponent else ""
        text += f" beside {its.teammates}" if its.teammates else ""
        return f"{text}, with {'greedy' if self.never_samples else its.acting} actions"


def stored(scores: Sequence[Score]) -> dict[str, Any]:
    """As they go into a model's file or a summary. `Score.all_in` reads them."""
    return {"score": scores[0].value if scores else None, "scores": list(map(asdict, scores))}


def margin_of(values: Sequence[float]) -> float | None:
    """Half of the 95% interval of their mean, by Student's t."""
    if (freedom := len(values) - 1) < 1:
        return None
    # Within 2% of the true quantile, and SciPy is slow to import.
    quantile = 1.96 + 2.4 / freedom + 3 / freedom**2 + 5.3 / freedom**4
    return quantile * float(np.std(values, ddof=1)) / math.sqrt(len(values))
