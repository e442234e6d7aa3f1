"""What a turn-based PettingZoo game pays, which it says in two places."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

from pipeline.envs.gym.third_party import number


class TurnPayments:
    """`last()` gives an agent's total since its move, and `rewards` what the latest move paid.

    The first is the contract. The second stands in for it in a game that forgets to clear the
    total when a player moves, or never adds to it.
    """

    def __init__(self) -> None:
        self._keeps_totals = False
        self.begin()

    def begin(self) -> None:
        self._since_move: dict[Hashable, float] = defaultdict(float)
        self._in_all: dict[Hashable, float] = defaultdict(float)

    def after_move(self, mover: Hashable, rewards: Mapping[Hashable, Any]) -> dict[Hashable, float]:
        self._since_move[mover] = 0.0
        paid = {agent: number(reward) for agent, reward in rewards.items()}
        for agent, reward in paid.items():
            self._since_move[agent] += reward
            self._in_all[agent] += reward
        return paid

    def unlisted(self, agent: Hashable, total: Any) -> float:
        """What the `total` from `last()` holds beyond the `rewards` since the agent's move."""
        total, listed = number(total), self._since_move[agent]
        self._keeps_totals |= total != 0
        if not self._keeps_totals or _same(total, listed) or _same(total, self._in_all[agent]):
            return 0.0
        self._since_move[agent] = total
        return float(total - listed)


def _same(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=1e-5)  # A game may add up in float32.
