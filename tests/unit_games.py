"""Games whose units can be changed, and games with one glitch. The benchmarks play them too."""

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Marks(ParallelEnv):
    """Two agents each walk to a mark of their own, in 20 ticks.

    A tick pays each `unit * (level + closeness)`. The mean closeness is about 0.65 for random
    play, and 0.95 at best. Observations run from 0 to `size`.
    """

    metadata, render_mode, possible_agents = {}, None, ["runner_0", "runner_1"]

    def __init__(self, unit=1.0, level=0.0, size=1.0, continuous=False):
        self.unit, self.level, self.size, self.continuous = unit, level, size, continuous
        self.rng = np.random.default_rng(0)

    def observation_space(self, agent):
        return spaces.Box(0, self.size, (2,), np.float32)

    def action_space(self, agent):
        return spaces.Box(-1, 1, (1,), np.float32) if self.continuous else spaces.Discrete(3)

    def each(self, values):
        return dict(zip(self.possible_agents, values, strict=True))

    def seen(self):
        return self.each(np.float32(self.size * self.places))

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.time = list(self.possible_agents), 0
        self.places = self.rng.random((2, 2))  # For each agent, its own and its mark's.
        return self.seen(), self.each([{}, {}])

    def step(self, actions):
        moves = np.array([np.ravel(actions[agent])[0] for agent in self.agents], float)
        moves -= 0 if self.continuous else 1
        self.places[:, 0] = np.clip(self.places[:, 0] + 0.1 * moves, 0, 1)
        pay = self.unit * (self.level + 1 - abs(self.places[:, 0] - self.places[:, 1]))
        self.time += 1
        over = self.time == 20
        self.agents = [] if over else self.agents
        ends = self.each([False, False]), self.each([over, over])
        return self.seen(), self.each(pay.tolist()), *ends, self.each([{}, {}])


class Lamps(gymnasium.Env):
    """On each of ten steps one of three lamps is lit, and its button earns 1.

    With a `dial`, the action is a number that should be -0.5, 0 or 0.5. A `glitch` of the `sensor`
    or the `reward` is a million, and comes once: on the 500th step of all the copies together.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
    steps = 0

    def __init__(self, glitch=None, dial=False):
        self.glitch, self.dial, Lamps.steps = glitch, dial, 0
        self.action_space = spaces.Box(-1, 1, (1,), np.float32) if dial else spaces.Discrete(3)

    def seen(self):
        self.lit = int(self.np_random.integers(3))
        return np.eye(3, dtype=np.float32)[self.lit]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.seen(), {}

    def step(self, action):
        if self.dial:
            reward = 1 - 2 * abs(float(action[0]) - (self.lit - 1) / 2)
        else:
            reward = float(action == self.lit)
        self.time, Lamps.steps, seen = self.time + 1, Lamps.steps + 1, self.seen()
        if Lamps.steps == 500 and self.glitch == "sensor":
            seen = seen + np.float32(1e6)
        if Lamps.steps == 500 and self.glitch == "reward":
            reward = -1e6
        return seen, reward, self.time == 10, False, {}
