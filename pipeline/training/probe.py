"""What a little random play shows about a game, for `algo=auto` to choose by."""

import math
import time
from dataclasses import dataclass, replace

import numpy as np
import torch

from pipeline.algos.soft import SoftSettings
from pipeline.curriculum.curriculum import Curriculum
from pipeline.data.reward_fits import ignores_the_state, lag_that_matters, suits_memory_test
from pipeline.data.specs import BehaviorSpec
from pipeline.data.step import TRUNCATED, Actions
from pipeline.data.table import Table
from pipeline.envs.protocol import Environment
from pipeline.envs.teams import Teams
from pipeline.nets.players import RandomPlayer
from pipeline.nets.q_critics import QCritics, joined
from pipeline.training.collector import Collector, Experience, Observed
from pipeline.training.settings import RunSettings

_LEAST_TICKS, _MOST_TICKS = 32, 1024
#: It stops at this many decisions once this many episodes have ended, or at a share of the budget.
_ENOUGH_DECISIONS, _ENOUGH_EPISODES, _SHARE_OF_BUDGET = 2048, 8, 0.02
_MOST_SECONDS = 5.0
_FOR_THE_MEMORY_TEST = 512  # decisions
#: A whole update of `sac` takes about this many times a plain gradient of its critics.
_UPDATE_IN_GRADIENTS = 1.8


@dataclass(frozen=True)
class Probe:
    members: float  # of a group, on average, when there were most
    continuous: bool  # whether any action is
    images: bool
    values: int  # in the largest behaviour's observation
    agents: float  # that decide in a tick of one copy
    seconds: float  # that a decision takes
    time_limit: int | None  # in decisions, if an episode met one
    can_end_early: bool  # whether an episode terminated
    is_blind: bool  # whether neither a reward nor an ending has told one state from another
    lag: int | None  # how many decisions back lies something that the reward depends on
    row_bytes: int  # of the largest behaviour's experience

    @property
    def grouped(self) -> bool:
        return self.members > 1


class _RandomPlay:
    def __init__(self, settings: RunSettings, env: Environment) -> None:
        assert settings.env is not None
        self._env, self._collector = env, Collector(Teams(env))
        self._shared = settings.env.groups_span_behaviors or not settings.env.share_policy
        self._groups: dict[tuple[str, int], tuple[str, int]] = {}  # of the living agents
        self.tables: dict[str, Table] = {}
        self.members, self.can_end_early = 1.0, False
        self.decisions = self.ticks = self.episodes = self.time_limit = 0
        self.seconds: list[float] = []  # of each call to the game
        self._tick = self._collector.advance()

    def play(self) -> None:
        """One tick of every copy."""
        experience = self._collector.observe(self._tick)
        self._note(experience)
        self._collector.act(experience, self._decide)
        began = time.perf_counter()
        self._tick = self._collector.advance()
        self.seconds.append(time.perf_counter() - began)
        self.ticks += self._tick.ticks

    def _note(self, experience: Experience) -> None:
        for name, observed in experience.behaviors.items():
            step, spec = observed.step, self._env.specs[name]
            ends = zip(step.slot[: step.ended], step.status, observed.info.age, strict=False)
            for slot, status, age in ends:
                self._groups.pop((name, int(slot)), None)
                self.episodes += 1
                if status == TRUNCATED:
                    self.time_limit = max(self.time_limit, int(age))
                else:
                    self.can_end_early = True
            asking = step.deciding
            for slot, group in zip(asking.slot.tolist(), asking.group.tolist(), strict=True):
                self._groups[name, slot] = ("" if self._shared else name, group)
            self.decisions += len(asking)
            if not suits_memory_test(spec):  # Its observations would only take room.
                spec, step = BehaviorSpec((), spec.actions), replace(step, obs=())
            if name not in self.tables:
                self.tables[name] = Table(spec)
            self.tables[name].add(step, observed.info)
        self.members = max(self.members, len(self._groups) / max(len({*self._groups.values()}), 1))

    def _decide(self, name: str, observed: Observed) -> Actions:
        asking, player = observed.step.deciding, RandomPlayer(self._env.specs[name], self.decisions)
        actions = player.act(asking, np.zeros(len(asking), int))
        self.tables[name].decide(asking.slot, actions)
        return actions

    @property
    def is_blind(self) -> bool:
        return not self.can_end_early and all(map(ignores_the_state, self.tables.values()))

    @property
    def seconds_a_decision(self) -> float:
        """By the median, since the first ticks are slow."""
        return float(np.median(self.seconds)) * len(self.seconds) / max(self.decisions, 1)


def probe(settings: RunSettings, env: Environment, steps: int, slow: float) -> Probe:
    """A game that takes `slow` seconds a decision, or longer, is played as little as will do."""
    env.set_parameters(Curriculum(settings.curriculum, 0).parameters())
    game, most = _RandomPlay(settings, env), max(_SHARE_OF_BUDGET * steps, _ENOUGH_DECISIONS)
    for _ in range(_LEAST_TICKS):
        game.play()
    if game.seconds_a_decision >= slow:
        in_a_second = min(_ENOUGH_DECISIONS, 1 / game.seconds_a_decision)
        for_memory = _FOR_THE_MEMORY_TEST if any(map(suits_memory_test, env.specs.values())) else 0
        most = _ENOUGH_DECISIONS if game.is_blind else max(in_a_second, for_memory)
    if any(map(settings.demos_of, settings.algos)):  # They have all but settled the choice.
        most = min(most, _FOR_THE_MEMORY_TEST)
    while len(game.seconds) < _MOST_TICKS and sum(game.seconds) < _MOST_SECONDS:
        has_enough = game.decisions >= _ENOUGH_DECISIONS and game.episodes >= _ENOUGH_EPISODES
        if has_enough or game.decisions >= most:
            break
        game.play()

    specs = env.specs.values()
    return Probe(
        game.members,
        any(spec.actions.continuous for spec in specs),
        any(sensor.kind == "image" for spec in specs for sensor in spec.sensors),
        max(sum(math.prod(sensor.shape) for sensor in spec.sensors) for spec in specs),
        max(game.decisions, 1) / max(game.ticks, 1),
        game.seconds_a_decision,
        game.time_limit or None,
        game.can_end_early,
        game.is_blind,
        max(filter(None, map(lag_that_matters, game.tables.values())), default=None),
        max(map(Table.row_bytes, specs)),
    )


def update_seconds(spec: BehaviorSpec, settings: SoftSettings) -> float:
    """About how long a replay learner's update takes on this machine's processor."""
    size = settings.batch_size
    with torch.random.fork_rng(devices=[]):
        critics = QCritics(spec, settings.network, 1, settings.twins)
        obs = critics.inputs([torch.ones(size, *sensor.shape) for sensor in spec.sensors])
        action = torch.rand(size, spec.actions.continuous)
    seconds = []
    for _ in range(6):
        began = time.perf_counter()
        state = critics.trunk(obs)
        if critics.memory is not None:
            state = critics.memory.step(state, torch.zeros(size, critics.memory.size))[0]
        critics(state, action, beside=joined(state, action).detach()).sum().backward()
        seconds.append(time.perf_counter() - began)
    return _UPDATE_IN_GRADIENTS * min(seconds)
