"""Small Gymnasium and PettingZoo environments, written as other people write them."""

import gymnasium
import numpy as np
import pettingzoo
from gymnasium import spaces


class Counting(gymnasium.Env):
    """Observes (episode, tick), and pays the tick. Episodes last 2, 3 or 4, and end either way."""

    observation_space, action_space = spaces.Box(0, 1e6, (2,)), spaces.Discrete(2)

    def __init__(self):
        self.episode, self.bonus = -1, 0.0

    def reset(self, seed=None, options=None):
        self.episode, self.tick, self.offered = self.episode + 1, 0, self.bonus
        return np.float32([self.episode, 0]), {}

    def step(self, action):
        self.tick += 1
        over, odd = self.tick == 2 + self.episode % 3, self.episode % 2 == 1
        seen, info = np.float32([self.episode, self.tick]), {"bonus": self.offered}
        return seen, self.tick + self.offered, over and odd, over and not odd, info


class Everything(gymnasium.Env):
    """Every kind of space. It checks each action that it is given."""

    observation_space = spaces.Dict(
        cell=spaces.Discrete(3, start=-1),
        dials=spaces.MultiDiscrete([2, 3]),
        eye=spaces.Box(0, 255, (20, 24, 3), np.uint8),
        goal=spaces.MultiBinary(2),
        others=spaces.Box(-1, 1, (3, 2)),
        pair=spaces.Tuple((spaces.Box(-1, 1, ()), spaces.Box(-1, 1, (2, 2)))),
    )
    action_space = spaces.Tuple(
        (
            spaces.Box(np.float32([0, -np.inf]), np.float32([5, np.inf])),
            spaces.Dict(a=spaces.Discrete(3, start=5), b=spaces.MultiBinary(2)),
            spaces.MultiDiscrete([2, 4]),
        )
    )

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observation_space.sample(), 1.0, action[1]["a"] == 5, False, {}


gymnasium.register("Counting-v0", Counting)
gymnasium.register("Everything-v0", Everything)


class Dropping(pettingzoo.ParallelEnv):
    """Agents vanish with no flag, and others come under new names. Choice 0 is masked."""

    metadata = {"name": "dropping"}
    possible_agents = ["unit_0", "unit_1"]
    joined = 0

    def observation_space(self, agent):
        return spaces.Dict(observation=spaces.Box(0, 9, (1,)), action_mask=spaces.MultiBinary(3))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def seen(self):
        seen = {"observation": np.float32([self.tick]), "action_mask": np.int8([0, 1, 1])}
        return dict.fromkeys(self.agents, seen)

    def reset(self, seed=None, options=None):
        self.tick, self.agents, self.joined = 0, self.possible_agents[:], self.joined + 2
        return self.seen(), {}

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents) and all(actions.values())
        self.tick += 1
        self.joined += self.tick < 3
        self.agents = self.agents[1:] + [f"unit_{self.joined}"] * (self.tick < 3)
        return self.seen(), {agent: action - 1 for agent, action in actions.items()}, {}, {}, {}


class Turns(pettingzoo.AECEnv):
    """The loser moves once. Then the winner moves twice, earning 0.25 and then the game."""

    metadata = {"name": "turns"}
    possible_agents = ["player_0", "player_1"]

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return np.float32([int(agent[-1]), self.moves])

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.moves = self.possible_agents[:], "player_0", 0
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        self.moves, self.agent_selection = self.moves + 1, "player_1"
        paid = {1: (0, 0), 2: (0, 0.25), 3: (-1, 1)}[self.moves]
        self.rewards = dict(zip(self.agents, paid, strict=True))
        self.terminations = dict.fromkeys(self.agents, self.moves == 3)
        self._accumulate_rewards()
