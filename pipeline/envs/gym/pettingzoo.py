"""PettingZoo environments, parallel or turn-based."""

import inspect
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium
import pettingzoo
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper

from pipeline.data.step import ACTIVE, TERMINATED
from pipeline.envs.gym.arenas import Arenas
from pipeline.envs.gym.masks import is_nested, mask_in, mask_method
from pipeline.envs.gym.spaces import allowed_action
from pipeline.envs.gym.third_party import (
    MISTAKEN,
    PAID_LATE,
    ArenaSettings,
    Game,
    Report,
    explaining_kwargs,
    kind_of,
    status_of,
)
from pipeline.envs.gym.turns import TurnPayments
from pipeline.envs.gym.wrappers import OwnRewards, Wrapping, wrapped
from pipeline.envs.protocol import EnvContext, Environment
from pipeline.errors import PipelineError
from pipeline.settings.names import checked_maker, locate


def make(settings: ArenaSettings, context: EnvContext) -> Environment:
    create = _creator(settings.id)

    def unwrapped(kwargs: dict[str, Any]) -> Any:
        with explaining_kwargs(kwargs):
            env = create(**deepcopy(kwargs))
        if isinstance(env, gymnasium.Env) and not hasattr(env, "possible_agents"):
            raise PipelineError(f"env.id: '{settings.id}' is for Gymnasium. Set env=gym.")
        return env

    def new(**more: Any) -> Game:
        env, own = unwrapped(settings.kwargs | more), None
        if settings.wrappers:
            inner = _TurnRewards if isinstance(env, pettingzoo.AECEnv) else _ParallelRewards
            own = OwnRewards()
            env = wrapped(inner(env, own), settings.wrappers)
        return (TurnBased if isinstance(env, pettingzoo.AECEnv) else Parallel)(env, own)

    first = new()
    if context.render and "rgb_array" in first.env.metadata.get("render_modes", ()):
        first.env.close()
        new = partial(new, render_mode="rgb_array")
        first = new()
    wrapping = Wrapping.of(first.env, settings.wrappers or (), take_normalizer=False)
    return Arenas(first, new, create, settings, context, wrapping)


def _creator(name: str) -> Callable[..., Any]:
    """`name` is a module, a class or function in one, or an id in PettingZoo's registry."""
    try:
        if re.search(r"/|-v\d+$", name):
            module, _, name = name.rpartition(":")
            if module:
                locate(module)  # Which registers its environments.
            turn_based = name.startswith("classic/") or name not in pettingzoo.parallel_registry
            api = "aec" if turn_based else "parallel"
            pettingzoo.spec(api, name)  # Which refuses an unknown id.
            return partial(pettingzoo.make, api, name)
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
    return checked_maker(name, creator, "an environment", "reset", "step")  # type: ignore[no-any-return]


class _ParallelRewards(BaseParallelWrapper):  # type: ignore[misc]
    def __init__(self, env: Any, own: OwnRewards) -> None:
        super().__init__(env)
        self._own = own

    def step(self, actions: Any) -> Any:
        result = super().step(actions)
        self._own.add(result[1])
        return result


class _TurnRewards(BaseWrapper):  # type: ignore[misc]
    def __init__(self, env: Any, own: OwnRewards) -> None:
        super().__init__(env)
        self._own, self._payments = own, TurnPayments()

    def reset(self, *arguments: Any, **keywords: Any) -> None:
        super().reset(*arguments, **keywords)
        self._payments.begin()
        self._add_unlisted()

    def step(self, action: Any) -> None:
        mover = self.env.agent_selection
        super().step(action)
        if action is not None:  # None only takes an ended agent out.
            self._own.add(self._payments.after_move(mover, self.env.rewards))
        self._add_unlisted()

    def _add_unlisted(self) -> None:
        if self.env.agents:
            agent, total = self.env.agent_selection, self.env.last(observe=False)[1]
            self._own.add({agent: self._payments.unlisted(agent, total)})


class _Agents:
    one_reward = takes_turns = False

    def __init__(self, env: Any, own: OwnRewards | None) -> None:
        self.env, self.own_rewards, self._mask_method = env, own, mask_method(env)
        self._by_name = bool(self._mask_method and inspect.signature(self._mask_method).parameters)

    def _reset(self, **arguments: Any) -> Any:
        if self.own_rewards:
            self.own_rewards.earned.clear()
        return self.env.reset(**arguments)

    def _report(self, agent: Hashable, seen: Any, info: Any, reward: Any, status: int) -> Report:
        if (mask := mask_in(seen, info)) is None and not status:
            mask = self._asked_mask(agent)
        own = self.own_rewards.earned.pop(agent, 0.0) if self.own_rewards else None
        return Report.of(agent, seen, info, reward, status, mask, own)

    def _late_rewards(self, rewards: Mapping[Hashable, Any]) -> list[Report]:
        """`rewards` are those of agents that have ended."""
        reports = (self._report(a, None, None, r or 0.0, PAID_LATE) for a, r in rewards.items())
        return [report for report in reports if report.reward or report.own_reward]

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
    """An agent that has ended should leave `agents`. One that stays is taken to be back at once.

    If that new life is over at its first step, the game only lists its dead.
    """

    _respawns: bool | None = None

    def reset(self, scoring: bool = False, **arguments: Any) -> list[Report]:
        first = self._reset(**arguments)
        if not (isinstance(first, tuple) and len(first) == 2):
            raise PipelineError("The environment's reset() must return (observations, infos).")
        observations, infos = first[0], first[1] or {}
        self._reborn: set[Hashable] = set()
        self._dead: dict[Hashable, Any] = {}  # those that are still listed, each with an action
        reports = [self._report(a, observations[a], infos.get(a), 0.0, 0) for a in self.env.agents]
        self._seen = {report.agent: report.observation for report in reports}
        return reports

    def step(self, actions: dict[Hashable, Any]) -> list[Report]:
        given = deepcopy(self._dead) | actions if self._dead else actions
        observations, rewards, terminations, truncations, infos = self.env.step(given)
        listed, reports = dict.fromkeys(self.env.agents), []
        for agent in self._seen | listed:
            truncated = truncations.get(agent, False)
            # Some environments just drop a dead agent, with no flag and no final observation.
            terminated = terminations.get(agent, False) or not (truncated or agent in listed)
            status, is_seen = status_of(terminated, truncated), agent in observations
            if agent in self._dead and (status or not is_seen):
                continue
            if agent in self._reborn and not (status or is_seen):
                status = TERMINATED
            if is_seen or agent in self._seen:
                seen = observations[agent] if is_seen else self._seen[agent]
                reward = rewards.get(agent, 0.0)
                reports.append(self._report(agent, seen, infos.get(agent), reward, status))
        reported = {report.agent for report in reports}
        late = self._late_rewards({a: r for a, r in rewards.items() if a not in reported})
        stayed = any(report.status and report.agent in listed for report in reports)
        if (stayed or self._reborn or self._dead) and not all(r.status for r in reports):
            reports = self._with_those_that_stay(reports, listed)
        self._seen = {report.agent: report.observation for report in reports if not report.status}
        return late + reports

    def _with_those_that_stay(
        self, reports: list[Report], listed: Collection[Hashable]
    ) -> list[Report]:
        reborn, self._reborn, result = self._reborn, set(), []
        self._dead = {agent: action for agent, action in self._dead.items() if agent in listed}
        for report in reports:
            agent = report.agent
            if not report.status and (agent in reborn or agent in self._dead):
                self._respawns = True
                self._dead.pop(agent, None)
            elif report.status and agent in reborn and not self._respawns:
                if report.reward or report.own_reward:
                    result.append(report._replace(status=PAID_LATE))
                self._respawns, report = False, report.unpaid()._replace(status=MISTAKEN)
            result.append(report)
            if not (report.status and agent in listed):
                continue
            if self._respawns is False:
                self._dead[agent] = allowed_action(self.spaces(agent)[1], report.mask)
            else:
                self._reborn.add(agent)
                first = self._report(agent, report.observation, report.info, 0.0, ACTIVE)
                result.append(first)
        return result


class TurnBased(_Agents):
    takes_turns = True

    def __init__(self, env: Any, own: OwnRewards | None) -> None:
        super().__init__(env, own)
        self._payments = TurnPayments()

    def reset(self, scoring: bool = False, **arguments: Any) -> list[Report]:
        self._reset(**arguments)
        self._payments.begin()
        self._earned: dict[Hashable, float] = defaultdict(float)
        self._seen: dict[Hashable, Any] = {}  # of those that have had a turn, and have not ended
        return self._until_a_decision()

    def step(self, actions: dict[Hashable, Any]) -> list[Report]:
        ((mover, action),) = actions.items()
        self.env.step(action)
        for agent, reward in self._payments.after_move(mover, self.env.rewards).items():
            self._earned[agent] += reward
        return self._until_a_decision()

    def _until_a_decision(self) -> list[Report]:
        env, reports = self.env, list[Report]()
        while env.agents:
            agent = env.agent_selection
            observation, total, terminated, truncated, info = env.last()
            status = status_of(terminated, truncated)
            if status and any(report.agent == agent for report in reports):
                raise PipelineError(
                    f"'{agent}' has ended, and step(None) does not take it out of `agents`. "
                    "Begin step() with the call of _was_dead_step that PettingZoo asks for."
                )
            reward = self._earned.pop(agent, 0.0) + self._payments.unlisted(agent, total)
            reports.append(self._report(agent, observation, info, reward, status))
            if not status:
                self._seen[agent] = reports[-1].observation
                break
            self._seen.pop(agent, None)
            env.step(None)
        return self._left_without_a_turn() + reports

    def _left_without_a_turn(self) -> list[Report]:
        """Some environments just drop an agent, or pay one that has gone."""
        listed = self.env.agents
        gone = [agent for agent in self._seen | self._earned if agent not in listed]
        rewards = {agent: self._earned.pop(agent, 0.0) for agent in gone}
        ends = [
            self._report(agent, self._seen.pop(agent), None, rewards.pop(agent), TERMINATED)
            for agent in gone
            if agent in self._seen
        ]
        return self._late_rewards(rewards) + ends
