"""A game in which an easy start is not enough, since nothing carries over to the next difficulty.

A thief crosses `rooms` rooms, each with one right door of four. Then she meets one of `locks`
locks, each with its own code of `presses` presses. Any mistake ends the episode, and only the open
vault pays.
"""

from typing import Any

import gymnasium
import numpy as np

ROOMS, LOCKS, PRESSES, DOORS = 24, 8, 3, 4
PLACES = ROOMS + LOCKS * PRESSES
_RIGHT = np.random.default_rng(0).integers(DOORS, size=PLACES)


class Vault(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (PLACES,))
    action_space = gymnasium.spaces.Discrete(DOORS)

    def __init__(self) -> None:
        self.rooms, self.locks, self.presses = ROOMS, LOCKS, PRESSES

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        lock = ROOMS + PRESSES * int(self.np_random.integers(self.locks))
        # The places from last to first, so that a new room is the first that she meets.
        self._ahead = [*range(lock, lock + self.presses), *range(self.rooms)]
        return self._seen(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        right = action == _RIGHT[self._ahead.pop()]
        opened = right and not self._ahead
        return self._seen(), float(opened), bool(opened or not right), False, {}

    def _seen(self) -> np.ndarray:
        seen = np.zeros(PLACES, np.float32)
        seen[self._ahead[-1:]] = 1
        return seen
