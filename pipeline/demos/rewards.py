"""Whether recorded rewards could have come from the game that is being played.

People play far better than a new policy does, so only signs that skill cannot explain count.
"""

import numpy as np

from pipeline.data.arrays import Array

_OTHER_UNITS = 8.0  # times as large


def reward_mismatch(recorded: Array, played: Array) -> str | None:
    """How the rewards of some recorded transitions are unlike those of the game's own, if so."""
    if not recorded.any():
        may_be_faultless = played.max() == 0  # The game has only penalties, which can be avoided.
        return None if may_be_faultless else "they are all 0, and the game's are not"
    # Both begin their episodes in the same states, so some rewards should be alike.
    if recorded.min() > played.max() or recorded.max() < played.min():
        return f"they are {_span(recorded)}, and the game's are {_span(played)}"
    theirs, ours = _usual(recorded), _usual(played)
    is_known = theirs is not None and ours is not None
    if is_known and not (_occurs(theirs, played) or _occurs(ours, recorded)):
        return f"most of them are {theirs:.4g}, and most of the game's are {ours:.4g}"
    # Other units keep a reward's sign. Players' prizes say nothing about a new policy's penalties.
    if any((sign * recorded > 0).any() and (sign * played > 0).any() for sign in (1, -1)):
        ratios = _sizes(recorded) / _sizes(played)
        if (ratios > _OTHER_UNITS).all() or (ratios < 1 / _OTHER_UNITS).all():
            return f"they are about {np.median(ratios):.3g} times the game's in size"
    return None


def _span(rewards: Array) -> str:
    return f"from {rewards.min():.4g} to {rewards.max():.4g}"


def _usual(rewards: Array) -> float | None:
    """The value that most of them have, such as the cost of a step."""
    middle = float(np.median(rewards))
    return middle if np.isclose(rewards, middle, 1e-3).mean() > 0.5 else None


def _occurs(value: float | None, rewards: Array) -> bool:
    return value is not None and bool(np.isclose(rewards, value, 1e-3).any())


def _sizes(rewards: Array) -> Array:
    """A small, a middling and the largest size among those that are not 0."""
    return np.asarray(np.quantile(np.abs(rewards[rewards != 0]), [0.02, 0.5, 1]))
