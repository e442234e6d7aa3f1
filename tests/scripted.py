"""Awkward games that keep the API, and the plain loops that say what happens in them.

A script decides all but the actions. Each observation is (copy, episode, tick, agent), and so names
its moment. The last episode never ends, and pays nothing.
"""

import itertools
from collections import defaultdict

import gymnasium
import numpy as np
import pettingzoo
from gymnasium import spaces

from pipeline.data.step import ACTIVE, TERMINATED, TRUNCATED

EPISODES = 6
MOMENT, CHOICE = spaces.Box(0, 1e6, (4,)), spaces.Discrete(3)
AGENTS = [f"agent_{number}" for number in range(3)]
copies = itertools.count()


class Scripted:
    metadata, render_mode = {"name": "scripted", "render_modes": []}, None
    shared = np.zeros(4, np.float32)  # by all copies

    def __init__(self, script, copy=None):
        self.script, self.episode = script, -1
        self.copy = next(copies) if copy is None else copy
        habits = np.random.default_rng(script).random(3) < 0.5
        self.reuses, self.pays_late, self.respawns = habits.tolist()

    def begin(self):
        self.episode, self.tick = self.episode + 1, 0
        self.rng = np.random.default_rng([self.script, self.copy, self.episode])
        self.length = int(self.rng.integers(1, 7)) if self.episode < EPISODES else -1

    def chance(self, share):
        return self.length > 0 and self.rng.random() < share

    def pay(self, action=0):
        return float(self.rng.integers(-2, 3) + 8 * action) if self.length > 0 else 0.0

    def see(self, agent=0, into=None):
        seen = np.zeros(4, np.float32) if into is None or not self.reuses else into
        seen[:] = self.copy, self.episode, self.tick, agent
        return seen


class Single(Scripted, gymnasium.Env):
    observation_space, action_space = MOMENT, CHOICE

    def __init__(self, script, copy=None, in_a_batch=False):
        super().__init__(script, copy)
        self.reuses &= not in_a_batch  # There the batch reuses its own arrays.

    def reset(self, *, seed=None, options=None):
        self.begin()
        return self.see(into=self.shared), {}

    def step(self, action):
        self.tick += 1
        over, by_time = self.tick == self.length, self.chance(0.5)
        return (
            self.see(into=self.shared),
            self.pay(action),
            over and not by_time,
            over and by_time,
            {},
        )


def batch(script, mode, num_envs):
    makers = [lambda: Single(script, in_a_batch=True)] * num_envs
    return gymnasium.vector.SyncVectorEnv(makers, copy=False, autoreset_mode=mode)


class Several(Scripted):
    possible_agents = AGENTS

    def observation_space(self, agent):
        return MOMENT

    def action_space(self, agent):
        return CHOICE


class Together(Several, pettingzoo.ParallelEnv):
    """The first agent lasts. The others come late, die, come back, and may be paid when dead."""

    def __init__(self, script, copy=None):
        super().__init__(script, copy)
        self.arrays = {agent: np.zeros(4, np.float32) for agent in AGENTS}

    def seen(self, agents):
        return {a: self.see(AGENTS.index(a), self.arrays[a]) for a in agents}

    def reset(self, seed=None, options=None):
        self.begin()
        self.length += 3 * (self.episode == 0)
        self.agents, self.dead, self.reborn = AGENTS[: 2 + self.chance(0.5)], [], set()
        return self.seen(self.agents), {}

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        self.tick += 1
        over, first = self.tick == self.length, self.episode == 0
        rewards = {agent: self.pay(actions[agent]) for agent in self.agents}
        rewards |= {agent: 0.5 for agent in self.dead if self.pays_late}
        ended = dict.fromkeys(self.agents, over)
        for agent in self.agents[1:]:
            # The first episode shows whether the game pays late, with one death that is for good.
            dies = (agent, self.tick) == (AGENTS[1], 1) if first else self.chance(0.3)
            if dies and agent not in self.reborn and not over:
                ended[agent] = True
                if self.respawns and not first and self.tick < self.length - 1:
                    self.reborn.add(agent)
                else:
                    self.agents.remove(agent)
                    self.dead.append(agent)
        for agent in AGENTS[1:]:
            if agent not in ended and not (over or first) and self.chance(0.3):
                self.dead = [each for each in self.dead if each != agent]
                self.agents.append(agent)
                ended[agent], rewards[agent] = False, self.pay()
        self.agents = [] if over else self.agents
        return self.seen(ended), rewards, ended, dict.fromkeys(ended, False), {}


class InTurns(Several, pettingzoo.AECEnv):
    """A game may end before a player's turn, or at the deal. Everyone is paid on every move."""

    def observe(self, agent):
        return self.see(AGENTS.index(agent), self.shared)

    def reset(self, seed=None, options=None):
        self.begin()
        self.agents, self.agent_selection = AGENTS[:], AGENTS[0]
        self.rewards = dict.fromkeys(AGENTS, 0.0)
        self._cumulative_rewards = {agent: self.pay() for agent in AGENTS}  # The blinds.
        self.terminations = dict.fromkeys(AGENTS, self.chance(0.15))
        self.truncations = dict.fromkeys(AGENTS, False)
        self.infos = {agent: {} for agent in AGENTS}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            self._was_dead_step(action)
            return
        self.tick += 1
        self._cumulative_rewards[agent] = 0.0
        self.rewards = {each: self.pay(action) for each in AGENTS}
        self._accumulate_rewards()
        if self.pays_late and self.length > 0:  # Only last() tells of this.
            self._cumulative_rewards[agent] += 0.01 * self.tick
        self.terminations = dict.fromkeys(AGENTS, self.tick == self.length)
        self.agent_selection = AGENTS[self.tick % 3]


class Log:
    """Each life as its moments, with all that its agent was paid until its next life."""

    def __init__(self, actions):
        self.actions, self.lives, self.latest = actions, [], {}

    def see(self, agent, seen, reward, status=ACTIVE):
        life = self.latest.get(agent)
        if life is None or life[-1][2]:
            self.lives.append(life := [])
            self.latest[agent] = life
        life.append([tuple(seen.tolist()), reward, status])

    def action(self, agent):
        return self.actions[self.latest[agent][-1][0]]

    def transitions(self):
        found = []
        for life in self.lives:
            for number, (before, after) in enumerate(itertools.pairwise(life)):
                early = before[1] if number == 0 else 0
                found.append((before[0], after[0], round(after[1] + early, 3), after[2]))
        return found

    def scores(self, by_episode):
        totals = defaultdict(float)
        for number, life in enumerate(self.lives):
            totals[life[0][0][:2] if by_episode else number] += sum(each[1] for each in life)
        return list(totals.values())


def play_single(game, log):
    for _ in range(EPISODES):
        log.see(0, game.reset()[0], 0.0)
        while not log.latest[0][-1][2]:
            seen, reward, terminated, truncated, _ = game.step(log.action(0))
            log.see(0, seen, reward, TERMINATED if terminated else TRUNCATED * truncated)


def play_together(game, log):
    for _ in range(EPISODES):
        for agent, seen in game.reset()[0].items():
            log.see(agent, seen, 0.0)
        while game.agents:
            seen, rewards, ended, _, _ = game.step({a: log.action(a) for a in game.agents})
            for agent, reward in rewards.items():
                if agent not in ended:
                    log.latest[agent][-1][1] += reward
                    continue
                log.see(agent, seen[agent], reward, TERMINATED * ended[agent])
                if ended[agent] and agent in game.agents:
                    log.see(agent, seen[agent], 0.0)


def play_in_turns(game, log):
    for _ in range(EPISODES):
        game.reset()
        for agent in game.agent_iter():
            seen, reward, terminated, _, _ = game.last()
            log.see(agent, seen, reward, TERMINATED * terminated)
            game.step(None if terminated else log.action(agent))
