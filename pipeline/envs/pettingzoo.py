"""PettingZoo environments, parallel or turn-based."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import pettingzoo

from pipeline.envs.arenas import Arenas
from pipeline.envs.protocol import EnvContext, Environment
from pipeline.envs.third_party import (
    ArenaSettings,
    Game,
    Report,
    explaining_kwargs,
    kind_of,
    status_of,
)
from pipeline.errors import PipelineError
from pipeline.settings import locate


def make(settings: ArenaSettings, context: EnvContext) -> Environment:
    create = _creator(settings.id)
    with explaining_kwargs(settings.kwargs):
        envs = [create(**settings.kwargs) for _ in range(settings.num_envs)]
    if context.render and "rgb_array" in envs[0].metadata.get("render_modes", ()):
        envs[0].close()
        envs[0] = create(**settings.kwargs | {"render_mode": "rgb_array"})
    kind = TurnBased if isinstance(envs[0], pettingzoo.AECEnv) else Parallel
    games: list[Game] = [kind(env) for env in envs]
    return Arenas(games, settings, context)


def _creator(name: str) -> Callable[..., Any]:
    """`name` is a module, a class or function in one, or an id in PettingZoo's registry."""
    try:
        if "/" in name:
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


class _Agents:
    def __init__(self, env: Any) -> None:
        self.env = env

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
    takes_turns = False

    def reset(self, seed: int) -> list[Report]:
        observations, infos = self.env.reset(seed=seed)
        self._seen = {agent: observations[agent] for agent in self.env.agents}
        return [Report(agent, seen, infos.get(agent)) for agent, seen in self._seen.items()]

    def step(self, actions: dict[Hashable, Any]) -> list[Report]:
        observations, rewards, terminations, truncations, infos = self.env.step(actions)
        present, reports = dict.fromkeys(self.env.agents), []
        for agent in self._seen | present:
            truncated = truncations.get(agent, False)
            # Some environments just drop a dead agent, with no flag and no final observation.
            terminated = terminations.get(agent, False) or not (truncated or agent in present)
            seen = observations[agent] if agent in observations else self._seen[agent]
            reward, status = float(rewards.get(agent, 0.0)), status_of(terminated, truncated)
            reports.append(Report(agent, seen, infos.get(agent), reward, status))
        self._seen = {report.agent: report.observation for report in reports if not report.status}
        return reports


class TurnBased(_Agents):
    takes_turns = True

    def reset(self, seed: int) -> list[Report]:
        self.env.reset(seed=seed)
        self._earned: dict[Hashable, float] = defaultdict(float)
        return self._until_a_decision()

    def step(self, actions: dict[Hashable, Any]) -> list[Report]:
        (action,) = actions.values()
        self.env.step(action)
        # Not the total from last(): many games forget to clear it when a player moves.
        for agent, reward in self.env.rewards.items():
            self._earned[agent] += float(reward)
        return self._until_a_decision()

    def _until_a_decision(self) -> list[Report]:
        env, reports = self.env, []
        while env.agents:
            agent = env.agent_selection
            observation, _, terminated, truncated, info = env.last()
            status = status_of(terminated, truncated)
            reports.append(Report(agent, observation, info, self._earned.pop(agent, 0.0), status))
            if not status:
                break
            env.step(None)
        return reports
