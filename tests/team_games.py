"""Tiny PettingZoo games for teams, each of which needs one feature."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


def game(name, copies=8):
    """Overrides that choose one of these."""
    return f" env=pettingzoo env.id=team_games.{name} env.num_envs={copies} "


class Pair(ParallelEnv):
    """Two agents who see the same thing, for `length` ticks."""

    metadata, render_mode = {}, None
    possible_agents, length, states = ["agent_0", "agent_1"], 1, 1

    def observation_space(self, agent):
        return spaces.Box(0, 1, (self.states,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return np.eye(self.states, dtype=np.float32)[self.place]

    def info(self):
        return {}

    def each(self, function):
        return {agent: function(agent) for agent in self.possible_agents}

    def reset(self, seed=None, options=None):
        self.agents, self.clock, self.place = list(self.possible_agents), 0, 0
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.secret = self.rng.integers(2)
        return self.each(self.observe), self.each(lambda _: self.info())

    def step(self, actions):
        rewards = dict(zip(self.agents, self.pay(*map(actions.get, self.agents)), strict=True))
        self.clock += 1
        over = self.each(lambda _: self.clock == self.length)
        self.agents = [agent for agent in self.agents if not over[agent]]
        infos = self.each(lambda _: self.info())
        return self.each(self.observe), rewards, over, self.each(lambda _: False), infos


class Matrix(Pair):
    def __init__(self, payoff):
        self.payoff = payoff

    def pay(self, row, column):
        return self.payoff[row][column], 0.0


class TwoStep(Pair):
    """Rashid et al. 2018, section 5: the first agent chooses which matrix game the two play."""

    length, states = 2, 3

    def pay(self, first, second):
        if self.clock == 0:
            self.place = 1 + first
            return 0.0, 0.0
        return 7.0 if self.place == 1 else [[0.0, 1.0], [1.0, 8.0]][first][second], 0.0


class Doors(Pair):
    """The two must take different doors."""

    def pay(self, first, second):
        return [0.5 * (first != second)] * 2


class Toll(Pair):
    """A porter with two choices pays 0.1, so that a runner with a throttle can earn up to 1.

    The porter sees a bit, and its second branch shows the runner which way to go.
    """

    possible_agents, length = ["porter_0", "runner_0"], 2

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (1 if agent == "porter_0" else 2,), np.float32)

    def action_space(self, agent):
        if agent == "porter_0":
            return spaces.MultiDiscrete([2, 2])
        return spaces.Box(10, 20, (1,), np.float32)

    def observe(self, agent):
        seen = [self.secret] if agent == "porter_0" else [self.clock, self.place]
        return np.array(seen, np.float32)

    def pay(self, porter, runner):
        assert len(porter) == 2 and 10 <= runner[0] <= 20
        if self.clock == 0:
            self.open, self.place = porter[0], 2 * porter[1] - 1
            return -0.1 * self.open, 0.0
        return 0.0, self.open * (0.5 + 0.5 * ((runner[0] > 15) == self.secret))


class Gate(Pair):
    """As `Toll`, with one branch each: only the runner's third choice earns anything."""

    possible_agents = Toll.possible_agents

    def observation_space(self, agent):
        return Toll.observation_space(self, agent)

    def action_space(self, agent):
        return spaces.Discrete(2 if agent == "porter_0" else 3)

    def observe(self, agent):
        return Toll.observe(self, agent)

    def pay(self, porter, runner):
        assert porter < 2
        return -0.1 * porter, float(porter and runner == 2)


class Lottery(Pair):
    """Pays a bit that no agent sees, and that only `state` holds."""

    def state(self):
        return np.array([self.secret, 1 - self.secret], np.float32)

    def pay(self, first, second):
        return float(self.secret), 0.0


class LotteryInInfos(Lottery):
    state = ParallelEnv.state

    def info(self):
        return {"state": Lottery.state(self)}
