"""Environments in the many forms that people write them, and some that are broken on purpose.

Each shows one of three cues for ten steps, and pays 1 for the action that matches it.
"""

import gymnasium
import numpy as np
import pettingzoo
from gymnasium import spaces

ONE_HOT = np.eye(3, dtype=np.float32)


class Match(gymnasium.Env):
    """Its arguments change one thing each. `show`, `mask` and `pay` name entries of the tables."""

    def __init__(self, show="cue", act="choice", mask=None, pay="match", length=10, fade=2500):
        self.observation_space, self.show = SHOWN[show]
        self.action_space, self.matches = ACTED[act]
        self.pay, self.length, self.steps, self.level = PAID[pay], length, 0, 0.0
        self.fade = fade
        self.where, self.form = MASKED[mask] if mask else (None, None)
        if self.where == "method":
            self.action_masks = lambda: self.form(self.forbidden)

    def draw(self):
        self.cue = int(self.np_random.integers(3))
        self.forbidden = (self.cue + 1) % 3
        info = {self.where: self.form(self.forbidden)} if self.where not in (None, "method") else {}
        return self.show(self.cue), info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.length
        return self.draw()

    def step(self, action):
        if self.where:
            choices = action.values() if isinstance(action, dict) else np.ravel(action)
            assert not any(np.ndim(each) == 0 and each == self.forbidden for each in choices)
        reward = self.pay(self, self.matches(action, self.cue))
        self.left, self.steps = self.left - 1, self.steps + 1
        seen, info = self.draw()
        return seen, reward, self.left == 0, False, info


def picture(shape, top, dtype):
    """Lit all over in one channel, which is the last axis."""
    return spaces.Box(0, top, shape, dtype), lambda cue: (
        np.ones(shape) * ONE_HOT[cue] * top
    ).astype(dtype)


def allowed(size, forbidden):
    return (np.arange(size) != forbidden).astype(np.int8)


NOISE = np.random.default_rng(0)
CUE = spaces.Box(0, 1, (3,))
SHOWN = {
    "cue": (CUE, ONE_HOT.__getitem__),
    "zeros": (CUE, lambda cue: np.zeros(3)),
    "noisy": (spaces.Box(0, 1, (13,)), lambda cue: np.append(ONE_HOT[cue], NOISE.random(10))),
    "huge": (CUE, lambda cue: 1e5 * ONE_HOT[cue]),
    "floats": picture((20, 24, 3), 1, np.float32),
    "floats255": picture((20, 24, 3), 255, np.float64),
    "dim": (spaces.Box(0, 255, (40, 40, 3)), picture((40, 40, 3), 0.7, np.float32)[1]),
    "masked": (
        spaces.Dict(cue=CUE, action_mask=spaces.MultiBinary(3)),
        lambda cue: {"cue": ONE_HOT[cue], "action_mask": allowed(3, (cue + 1) % 3)},
    ),
    "empty": (
        spaces.Dict(cue=CUE, none=spaces.Box(0, 1, (0,))),
        lambda cue: {"cue": ONE_HOT[cue], "none": np.zeros(0)},
    ),
    "stack": picture((2, 20, 24, 3), 255, np.uint8),
    "tiny": picture((4, 4, 3), 255, np.uint8),
    "codes": (spaces.Box(0, 255, (4, 4, 3), np.uint8), picture((4, 4, 3), 9, np.uint8)[1]),
    "board": picture((6, 7, 3), 1, np.int8),
    "list": (spaces.Sequence(CUE, stack=True), lambda cue: np.zeros((cue, 3), np.float32)),
    "records": (
        spaces.Sequence(spaces.Dict(kind=spaces.Discrete(3))),
        lambda cue: ({"kind": cue},) * 2,
    ),
    "graph": (
        spaces.Graph(CUE, None),
        lambda cue: spaces.GraphInstance(ONE_HOT[[cue]], None, None),
    ),
    "word": (spaces.Text(2, charset="abc"), lambda cue: "abc"[cue]),
    "essay": (
        spaces.Dict(cue=CUE, text=spaces.Text(900)),
        lambda cue: {"cue": ONE_HOT[cue], "text": "a"},
    ),
}
FLOAT_MAX = np.finfo(np.float32).max


def near(scale):
    return lambda action, cue: 1 - abs(float(action[0]) - scale * (cue - 1)) / scale


ACTED = {
    "choice": (spaces.Discrete(3), lambda action, cue: float(action == cue)),
    "branches": (spaces.MultiDiscrete([5, 3]), lambda action, cue: float(action[1] == cue)),
    "named": (
        spaces.Dict(move=spaces.Discrete(5), push=spaces.Box(-1, 1), tool=spaces.Discrete(3)),
        lambda action, cue: float(action["tool"] == cue),
    ),
    "open": (spaces.Box(-np.inf, np.inf), near(3)),
    "widest": (spaces.Box(-FLOAT_MAX, FLOAT_MAX), near(3)),
    "far": (spaces.Box(-np.inf, np.inf), near(20)),
    "positive": (spaces.Box(2, np.inf), near(3)),
    "least": (spaces.Box(0, np.inf, (2,)), lambda action, cue: -action[0] - abs(action[1] - 2)),
}
MASKED = {
    "method": ("method", lambda no: allowed(3, no).astype(bool).tolist()),
    "plural": ("action_masks", lambda no: allowed(3, no)),
    "list": ("action_mask", lambda no: [allowed(5, no), allowed(3, no)]),
    "flat": ("method", lambda no: np.append(allowed(5, no), allowed(3, no))),
    "dict": (
        "action_mask",
        lambda no: {"tool": allowed(3, no), "push": None, "move": allowed(5, no)},
    ),
    "logits": ("action_mask", lambda no: np.where(allowed(3, no), 0, -np.inf)),
}
PAID = {
    "match": lambda game, match: match,
    "hundreds": lambda game, match: 100 * match,
    "crumbs": lambda game, match: match / 1000,
    "none": lambda game, match: None,
    "nothing": lambda game, match: 0.0,
    "always": lambda game, match: 1.0,
    "noise": lambda game, match: game.np_random.normal(),
    "fading": lambda game, match: match * (game.steps < game.fade),
}


class FourValues(Match):
    def step(self, action):
        return super().step(action)[:4]


class NoSeed(Match):
    def reset(self):
        return super().reset()


class NoInfo(Match):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0]


class Reusing(Match):
    """It returns the same array every time, which holds the steps that are left."""

    seen = np.zeros(3, np.float32)

    def draw(self):
        super().draw()
        self.seen[:] = self.left
        return self.seen, {}


def make_match(**kwargs):
    return Match(**kwargs)


def doubled_cartpole():
    return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda r: 2 * r)


class Pausing(gymnasium.Wrapper):
    """On every other step it pays 100, and leaves the game as it is."""

    last = None

    def step(self, action):
        if self.last is not None:
            seen, self.last = self.last, None
            return seen, 100.0, False, False, {}
        result = self.env.step(action)
        self.last = None if result[2] else result[0]
        return result


class Maze(Match):
    """Ends with a reward of 1 at the first match, so every episode has the same score."""

    def step(self, action):
        seen, reward, _, _, info = super().step(action)
        return seen, reward, reward == 1, False, info


class Squad(gymnasium.Env):
    """Two agents with tuple spaces. As `smac`, it has one reward, and methods for the rest."""

    observation_space = spaces.Tuple([CUE] * 2)
    action_space = spaces.Tuple([spaces.Discrete(3)] * 2)

    def __init__(self, smac=False):
        self.games, self.smac = [Match(mask="plural"), Match(mask="plural")], smac
        if smac:
            self.n_agents, self.get_avail_actions = 2, lambda: self.masks
            self.get_state = lambda: np.float32([game.cue for game in self.games])

    def told(self, infos):
        self.masks = [info["action_masks"] for info in infos]
        return {} if self.smac else {"action_mask": self.masks}

    def reset(self, *, seed=None, options=None):
        seen, infos = zip(
            *(g.reset(seed=seed and seed + i) for i, g in enumerate(self.games)), strict=True
        )
        return seen, self.told(infos)

    def step(self, actions):
        seen, rewards, over, _, infos = zip(*map(Match.step, self.games, actions), strict=True)
        return (
            seen,
            sum(rewards) if self.smac else list(rewards),
            all(over),
            False,
            self.told(infos),
        )


class Pair(pettingzoo.ParallelEnv):
    metadata, possible_agents, render_mode = {"name": "pair"}, ["agent_0", "agent_1"], None

    def __init__(self, masks="dict"):
        self.squad = Squad()
        if masks == "list":
            self.action_masks = lambda: self.squad.masks
        elif masks == "name":
            self.action_masks = lambda agent: self.squad.masks[int(agent[-1])]

    def observation_space(self, agent):
        return CUE

    def action_space(self, agent):
        return self.squad.action_space[0]

    def action_masks(self):
        return dict(zip(self.possible_agents, self.squad.masks, strict=True))

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents
        return dict(zip(self.agents, self.squad.reset(seed=seed)[0], strict=True)), {
            n: {} for n in self.agents
        }

    def step(self, actions):
        names, (seen, rewards, over, _, _) = self.agents, self.squad.step([*actions.values()])
        self.agents = [] if over else names
        by_name = [dict(zip(names, each, strict=True)) for each in (seen, rewards)]
        return (
            *by_name,
            dict.fromkeys(names, over),
            dict.fromkeys(names, False),
            {n: {} for n in names},
        )


def pair_in_turns():
    return pettingzoo.utils.conversions.parallel_to_aec(Pair())


class Tripled(pettingzoo.utils.BaseParallelWrapper):
    def step(self, actions):
        seen, rewards, *rest = super().step(actions)
        return seen, {agent: 3 * reward for agent, reward in rewards.items()}, *rest


gymnasium.register("Match-v0", Match)
gymnasium.register("LimitedFourValues-v0", FourValues, max_episode_steps=5)
pettingzoo.register("parallel", "pair-v0", entry_point=Pair)
