"""How often a report names a winner or a loser among 12 settings, when none or one is better.

python benchmarks/false_winners.py
"""

from collections.abc import Callable

import numpy as np

from pipeline.data.arrays import Array
from pipeline.report.comparison import Comparison, Group
from pipeline.tracking.history import AXES, RunHistory

SWEEPS, SHAPE = 500, (12, 5)
Draw = Callable[[np.random.Generator], Array]
KINDS: dict[str, Draw] = {
    "identical, normal": lambda rng: rng.normal(size=SHAPE),
    "identical, skewed": lambda rng: rng.exponential(size=SHAPE),
    "identical, solved or not": lambda rng: (
        rng.integers(2, size=SHAPE) + rng.normal(0, 0.01, SHAPE)
    ),
    "one is better by 4 standard deviations": lambda rng: rng.normal(4 * np.eye(12, 1), 1, SHAPE),
}


def names_a_loser(scores: Array) -> bool:
    """A winner is a setting that all the others have lost to."""
    x = dict.fromkeys(AXES, np.ones(1))
    groups = [
        Group(str(number), [[RunHistory("", "", "FINISHED", {}, x, each[None]) for each in seeds]])
        for number, seeds in enumerate(scores)
    ]
    return any(challenge.lost for challenge in Comparison("", groups).challenges.values())


if __name__ == "__main__":
    for kind, draw in KINDS.items():
        rng = np.random.default_rng(0)
        print(
            f"{kind}: {np.mean([names_a_loser(draw(rng)) for _ in range(SWEEPS)]):.1%}", flush=True
        )
