"""Games that do things which the first adapters did not expect. Most are `ordinary.Match` at heart."""

import random
from collections import Counter

import gymnasium
import numpy as np
import pettingzoo
from gymnasium import spaces

import third_party
from ordinary import CUE, ONE_HOT, Match

#: What the games have been through. A test clears it.
seen = Counter()


class Counted(Match):
    def __init__(self, length=10, act="choice"):
        super().__init__(length=length, act=act)
        seen.update(["made", "open"])
        seen["most open"] = max(seen["most open"], seen["open"])

    def close(self):
        seen["open"] -= 1


class Popping(Match):
    def __init__(self, extras):
        super().__init__()
        self.shift = extras.pop("shift", 0)


class Levels(Match):
    """Its episodes take the three cues in turn, and a seed starts that again."""

    def reset(self, *, seed=None, options=None):
        self.level = 0 if seed is not None else (self.level + 1) % 3
        return super().reset(seed=seed)

    def draw(self):
        self.cue = self.level
        return ONE_HOT[self.cue], {}


class FewSeeds(Match):
    def reset(self, *, seed=None, options=None):
        if seed is not None and seed >= 50:
            raise IndexError("no such map")
        return super().reset(seed=seed)


class NeedsSeeds(Match):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed + 1)


class GlobalDraws(Match):
    def draw(self):
        self.cue = (random.randrange(3) + np.random.randint(3)) % 3
        return ONE_HOT[self.cue], {}


class SameInfo(Match):
    info = {"steps": 0}

    def reset(self, **options):
        self.info["steps"] = 0
        return super().reset(**options)[0], self.info

    def step(self, action):
        self.info.update(steps=self.length - self.left + 1, outcome="timeout")
        return *super().step(action)[:4], self.info


class Codes(Match):
    def __init__(self, first):
        super().__init__()
        self.observation_space, self.show = spaces.Discrete(4), lambda cue: first + cue


class Declared(Match):
    def __init__(self, dtype, value):
        super().__init__()
        shape = (40, 40, 3) if dtype == "uint8" else (3,)
        self.observation_space = spaces.Box(0, 255, shape, np.dtype(dtype))
        self.show = lambda cue: np.full(shape, value, np.float32)


class Tunable(Match):
    """It shows its three kinds of parameter, and what its constructor derived from one."""

    def __init__(self, rooms=1):
        super().__init__(length=1)
        self.observation_space = spaces.Box(-99, 99, (4,))
        self.rooms, self.doors, self.need, self.slip = rooms, 2 * rooms, 1, 0
        seen["made"] += 1

    def reset(self, *, seed=None, options=None):
        self.show = lambda cue: np.float32(
            [self.doors, self.need, self.slip, (options or {}).get("map", 0)]
        )
        return super().reset(seed=seed)


class Slow(Match):
    """Its only reward comes after 10,500 steps."""

    def __init__(self):
        super().__init__(length=10_500)

    def step(self, action):
        observation, _, over, *rest = super().step(action)
        return observation, float(over), over, *rest


class Named(Match):
    def __init__(self):
        super().__init__()
        self.action_space = spaces.Dict(
            {
                "turn": spaces.Discrete(3, start=-1),
                "fire": spaces.Discrete(2),
                "gear": spaces.Box(0, 4, (1,), np.int64),
                "aim": spaces.Box(-1, 1, (2,)),
            }
        )
        self.matches = lambda action, cue: float(action["turn"] + 1 == cue)


def batch(num_envs=2):
    return gymnasium.vector.SyncVectorEnv([third_party.Counting] * num_envs)


def seeded_batch(num_envs, seed=42):
    made = batch(num_envs)
    made.made_with = seed
    return made


gymnasium.register("OnlyBatch-v0", vector_entry_point=batch)


class Race(gymnasium.Env):
    """Two agents with tuple spaces, who finish on the last step that is allowed."""

    observation_space, action_space = (
        spaces.Tuple([CUE] * 2),
        spaces.Tuple([spaces.Discrete(2)] * 2),
    )
    n_agents, max_steps = 2, 3

    def reset(self, *, seed=None, options=None):
        self.tick = 0
        return ONE_HOT[:2], {}

    def step(self, actions):
        self.tick += 1
        return ONE_HOT[:2], [0.0, 0.0], self.tick == 3, False, {}


class Crowd(pettingzoo.ParallelEnv):
    """Four steps, each worth 1. The first agent dies on the second, and `then` says what follows."""

    metadata = {"name": "crowd"}

    def __init__(self, size=2, then="lives", padded=True):
        self.possible_agents, self.then = [f"unit_{n}" for n in range(size)], then
        self.space = spaces.Box(0, 9, (1 if padded else size,))

    def observation_space(self, agent):
        return self.space

    def action_space(self, agent):
        return spaces.Discrete(2)

    def seen(self, agents):
        return dict.fromkeys(agents, np.full(self.space.shape, self.tick, np.float32))

    def reset(self, seed=None, options=None):
        self.tick, self.agents = 0, self.possible_agents[:]
        return self.seen(self.agents), {}

    def step(self, actions):
        assert sorted(actions) == self.agents
        self.tick += 1
        ended, rewards = dict.fromkeys(actions, self.tick == 4), dict.fromkeys(actions, 1.0)
        if self.then != "lives":
            ended["unit_0"] = self.tick in (2, 4) or (self.tick == 3 and self.then != "respawns")
        if self.tick > 2 and self.then in ("lingers", "paid"):  # As a "pensioner", it gets its 1.
            rewards["unit_0"] = 5.0 * (self.tick == 4 and self.then == "paid")
        if self.then == "paid":
            self.agents = [agent for agent in self.agents if not ended[agent]]
        infos = {agent: {"number": int(agent[-1])} for agent in ended}
        return self.seen(ended), rewards, ended, {}, infos


class Forfeit(third_party.Turns):
    """In every other game the opener loses at once. In the rest it wins, a move later."""

    games = 0

    def reset(self, seed=None, options=None):
        super().reset()
        self.games += 1

    def step(self, action):
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        self.moves, self.agent_selection = self.moves + 1, "player_1"
        opener = 1 if self.moves == 2 else -(self.games % 2)
        self.rewards = {"player_0": opener, "player_1": -opener}
        self.terminations = dict.fromkeys(self.agents, opener != 0)
        self._accumulate_rewards()


class NoTotals(third_party.Turns):
    def _accumulate_rewards(self):
        """So last() always gives 0."""


class Private(Match):
    """It needs a token, and says so in its errors."""

    def __init__(self, token, breaks=False):
        super().__init__()
        assert token == "Bearer plum-7f3a91", f"refused {token}"
        self.token, self.breaks = token, breaks

    def step(self, action):
        if self.breaks and self.steps > 20:
            raise ConnectionError(f"lost the session of {self.token}")
        return super().step(action)
