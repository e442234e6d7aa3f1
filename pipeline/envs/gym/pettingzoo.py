"""PettingZoo environments, parallel or turn-based."""

import inspect
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import gymnasium
import pettingzoo
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper

from pipeline.envs.gym.arenas import Arenas
from pipeline.envs.gym.masks import is_nested, mask_in, mask_method
from pipeline.envs.gym.third_party import (
    ArenaSettings,
    Game,
    Report,
    explaining_kwargs,
    kind_of,
    number,
    status_of,
)
from pipeline.envs.gym.wrappers import OwnRewards, wrapped
from pipeline.envs.protocol import EnvContext, Environment
from pipeline.errors import PipelineError
from pipeline.settings.components import locate


def make(settings: ArenaSettings, context: EnvContext) -> Environment:
    create = _creator(settings.id)

    def new(**more: Any) -> Game:
        with explaining_kwargs(settings.kwargs):
            env, own = create(**settings.kwargs | more), None
        if isinstance(env, gymnasium.Env) and not hasattr(env, "possible_agents"):
            raise PipelineError(f"env.id: '{settings.id}' is for Gymnasium. Set env=gym.")
        if settings.wrappers:
            inner = _TurnRewards if isinstance(env, pettingzoo.AECEnv) else _ParallelRewards
            env = wrapped(inner(env, own := OwnRewards()), settings.wrappers)
        return (TurnBased if isinstance(env, pettingzoo.AECEnv) else Parallel)(env, own)

    games = [new() for _ in range(settings.num_envs)]
    if context.render and "rgb_array" in games[0].env.metadata.get("render_modes", ()):
        games[0].env.close()
        games[0] = new(render_mode="rgb_array")
    return Arenas(games, settings, context)


def _creator(name: str) -> Callable[..., Any]:
    """`name` is a module, a class or function in one, or an id in PettingZoo's registry."""
    try:
        if re.search(r"/|-v\d+$", name):
            module, _, name = name.rpartition(":")
            if module:
                locate(module)  # Which registers its environments.
            turn_based = name.startswith("classic/") or name not in pettingzoo.parallel_registry
            pettingzoo.spec("aec" if turn_based else "parallel", name)
            return partial(pettingzoo.make, "aec" if turn_based else "parallel", name)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            found = locate(name)
    except (PipelineError, pettingzoo.env_registry.exceptions.PettingZooRegistryError) as error:
        raise PipelineError(f"env.id: {error}") from None
    creator = getattr(found, "parallel_env", None) or getattr(found, "env", found)
    if not callable(creator):
        raise PipelineError(
            f"env.id: '{name}' has neither parallel_env() nor env(). Name an environment's "
            "module, such as mpe2.simple_spread_v4."
        )
    return creator  # type: ignore[no-any-return]


class _ParallelRewards(BaseParallelWrapper):  # type: ignore[misc]
    def __init__(self, env: Any, own: OwnRewards) -> None:
        super().__init__(env)
        self._own = own

    def step(self, actions: Any) -> Any:
        self._own.add((result := super().step(actions))[1])
        return result


class _TurnRewards(BaseWrapper):  # type: ignore[misc]
    def __init__(self, env: Any, own: OwnRewards) -> None:
        super().__init__(env)
        self._own = own

    def step(self, action: Any) -> None:
        super().step(action)
        if action is not None:  # None only takes an ended agent out.
            self._own.add(self.env.rewards)


class _Agents:
    one_reward = takes_turns = False

    def __init__(self, env: Any, own: OwnRewards | None) -> None:
        self.env, self.own_rewards, self._mask_method = env, own, mask_method(env)
        self._by_name = bool(self._mask_method and inspect.signature(self._mask_method).parameters)

    def _reset(self, seed: int) -> Any:
        if self.own_rewards:
            self.own_rewards.earned.clear()
        return self.env.reset(seed=seed)

    def _report(self, agent: Hashable, seen: Any, info: Any, reward: Any, status: int) -> Report:
        if (mask := mask_in(seen, info)) is None and not status:
            mask = self._asked_mask(agent)
        own = self.own_rewards.earned.pop(agent, 0.0) if self.own_rewards else None
        return Report(agent, seen, info, number(reward), status, mask, own)

    def _asked_mask(self, agent: Hashable) -> Any:
        """The method gives one agent's, or everyone's, or that of the agent whose turn it is."""
        if self._mask_method is None:
            return None
        if self._by_name:
            return self._mask_method(agent)
        mask, agents = self._mask_method(), self.env.possible_agents
        if isinstance(mask, dict):
            return mask.get(agent, mask)
        one_branch = isinstance(self.env.action_space(agent), gymnasium.spaces.Discrete)
        listed = is_nested(mask) and len(mask) == len(agents)
        listed = listed and (one_branch or not self.takes_turns)
        return mask[agents.index(agent)] if listed else mask

    def spaces(self, agent: Hashable) -> tuple[Any, Any]:
        return self.env.observation_space(agent), self.env.action_space(agent)

    def behaviors(self) -> dict[Hashable, str]:
        """Agents of one kind share a behaviour, unless their spaces differ."""
        game, kinds = self.env.unwrapped, defaultdict(list)
        for agent in [*getattr(game, "possible_agents", ()), *getattr(game, "agents", ())]:
            kinds[kind_of(agent)].append(agent)
        behaviors: dict[Hashable, str] = {}
        for kind, agents in kinds.items():
            alike = all(self.spaces(agent) == self.spaces(agents[0]) for agent in agents)
            behaviors |= {agent: kind if alike else str(agent) for agent in agents}
        return behaviors


class Parallel(_Agents):
    def reset(self, seed: int) -> list[Report]:
        observations, infos = self._reset(seed)
        self._seen = {agent: observations[agent] for agent in self.env.agents}
        return [self._report(a, seen, infos.get(a), 0.0, 0) for a, seen in self._seen.items()]

    def step(self, actions: dict[Hashable, Any]) -> list[Report]:
        observations, rewards, terminations, truncations, infos = self.env.step(actions)
        present, reports = dict.fromkeys(self.env.agents), []
        for agent in self._seen | present:
            truncated = truncations.get(agent, False)
            # Some environments just drop a dead agent, with no flag and no final observation.
            terminated = terminations.get(agent, False) or not (truncated or agent in present)
            seen = observations[agent] if agent in observations else self._seen[agent]
            reward, status = rewards.get(agent, 0.0), status_of(terminated, truncated)
            reports.append(self._report(agent, seen, infos.get(agent), reward, status))
        self._seen = {report.agent: report.observation for report in reports if not report.status}
        return reports


class TurnBased(_Agents):
    takes_turns = True

    def reset(self, seed: int) -> list[Report]:
        self._reset(seed)
        self._earned: dict[Hashable, float] = defaultdict(float)
        return self._until_a_decision()

    def step(self, actions: dict[Hashable, Any]) -> list[Report]:
        (action,) = actions.values()
        self.env.step(action)
        # Not the total from last(): many games forget to clear it when a player moves.
        for agent, reward in self.env.rewards.items():
            self._earned[agent] += number(reward)
        return self._until_a_decision()

    def _until_a_decision(self) -> list[Report]:
        env, reports = self.env, []
        while env.agents:
            agent = env.agent_selection
            observation, _, terminated, truncated, info = env.last()
            status = status_of(terminated, truncated)
            reward = self._earned.pop(agent, 0.0)
            reports.append(self._report(agent, observation, info, reward, status))
            if not status:
                break
            env.step(None)
        return reports
