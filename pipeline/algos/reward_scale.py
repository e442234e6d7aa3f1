"""Scaling rewards, so that one temperature and one learning rate suit every game."""

import numpy as np

from pipeline.data.arrays import NONE, Array
from pipeline.data.sequences import follow
from pipeline.data.state import Stateful
from pipeline.data.table import Table
from pipeline.nets.preprocessing import Normalizer
from pipeline.rewards.signal import SignalSettings

_MOST_ROWS, _MOST_STEPS_BACK = 256, 256


class RewardScale(Stateful):
    """The standard deviation of the running discounted return (Engstrom et al. 2020).

    It is at least 1: a rare reward has a tiny deviation, and dividing by that would blow it up.
    """

    saved = ("returns", "divisor")

    def __init__(self) -> None:
        self.returns, self.divisor = Normalizer(1), 1.0

    def update(self, table: Table, rows: Array, extrinsic: SignalSettings) -> None:
        rows = rows[:: len(rows) // _MOST_ROWS + 1]  # Evenly: a tick's ended agents stand first.
        past = follow(table["previous"], rows, _MOST_STEPS_BACK)  # [rows, steps back]
        rewards = (table["reward"][past] + table["group_reward"][past]) * (past != NONE)
        discounts = extrinsic.gamma ** np.arange(past.shape[1])
        self.returns.update(extrinsic.strength * rewards @ discounts[:, None])
        self.divisor = max(float(self.returns.std), 1.0)
