"""Games with large observations, which themselves take next to no time."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Pictures(gymnasium.Env):
    """Four frames of noise, with a bright square in one of four columns. Its number earns 1."""

    observation_space = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = spaces.Discrete(4)

    def __init__(self):
        self.noise = np.random.default_rng(0).integers(64, size=(16, 4, 84, 84), dtype=np.uint8)

    def seen(self):
        self.column, row, noise = self.np_random.integers((4, 72, 16))
        picture, left = self.noise[noise].copy(), 21 * self.column + 4
        picture[:, row : row + 12, left : left + 12] = 255
        return picture

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.seen(), {}

    def step(self, action):
        reward, self.time = float(action == self.column), self.time + 1
        return self.seen(), reward, self.time == 10, False, {}


class Floats(gymnasium.Env):
    observation_space = spaces.Box(-1, 1, (100_000,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.np_random.random(100_000, np.float32), {}

    def step(self, action):
        self.time += 1
        return self.np_random.random(100_000, np.float32), float(action), self.time == 50, False, {}
