"""Gymnasium environments: one agent, or several with tuple spaces."""

import re
from collections.abc import Hashable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from pipeline.data.arrays import Array
from pipeline.data.step import ACTIVE, TERMINATED, TRUNCATED, Actions, Step
from pipeline.envs.arenas import Arenas
from pipeline.envs.parameters import Parameters
from pipeline.envs.protocol import EnvContext, Environment, Tick
from pipeline.envs.spaces import Spaces, check_sensor_names, mask_in
from pipeline.envs.third_party import ArenaSettings, Game, Report, explaining_kwargs, status_of
from pipeline.errors import PipelineError


def make(settings: ArenaSettings, context: EnvContext) -> Environment:
    behavior = re.sub(r"^.*[:/]|-v\d+$", "", settings.id)
    first = _make_one(settings)
    spec = first.spec
    # A vector form shares its attributes among its copies, so it cannot vary them by episode.
    one_by_one = any((context.parameters, context.render, settings.statistics))
    one_by_one |= settings.global_state or settings.agent_id
    if spec and spec.vector_entry_point and not one_by_one and settings.shared_reward == "none":
        first.close()
        vector = gymnasium.make_vec(spec.id, settings.num_envs, **settings.kwargs)
        check_sensor_names(settings.entities + settings.goals, [_spaces(vector, settings)])
        return GymVector(vector, _spaces(vector, settings), behavior, context.seed)
    if context.render and "rgb_array" in first.metadata.get("render_modes", ()):
        first.close()
        first = _make_one(settings, render_mode="rgb_array")
    envs = [first, *(_make_one(settings) for _ in range(settings.num_envs - 1))]
    kind = SeveralAgents if _has_several_agents(first) else OneAgent
    games: list[Game] = [kind(env, behavior) for env in envs]
    return Arenas(games, settings, context)


def _make_one(settings: ArenaSettings, **more: Any) -> gymnasium.Env[Any, Any]:
    with explaining_kwargs(settings.kwargs):
        try:
            # The checker refuses the list of rewards that several agents get.
            return gymnasium.make(settings.id, disable_env_checker=True, **settings.kwargs | more)
        except (gymnasium.error.Error, ImportError) as error:
            raise PipelineError(
                f"env.id: {error} An environment from another package is named as module:Id."
            ) from None


def _spaces(vector: VectorEnv[Any, Any, Any], settings: ArenaSettings) -> Spaces:
    observation, action = vector.single_observation_space, vector.single_action_space
    return Spaces(observation, action, settings.entities, settings.goals)


def _has_several_agents(env: gymnasium.Env[Any, Any]) -> bool:
    """One agent can have tuple spaces too. Only several get a list of rewards."""
    both = (env.observation_space, env.action_space)
    if not all(isinstance(space, gymnasium.spaces.Tuple) for space in both):
        return False
    env.reset(seed=0)
    env.action_space.seed(0)
    return bool(np.ndim(env.step(env.action_space.sample())[1]))  # type: ignore[arg-type]


class OneAgent:
    takes_turns = False

    def __init__(self, env: Any, behavior: str) -> None:
        self.env, self._behavior = env, behavior

    def spaces(self, agent: Hashable) -> tuple[Any, Any]:
        return self.env.observation_space, self.env.action_space

    def behaviors(self) -> dict[Hashable, str]:
        return {0: self._behavior}

    def reset(self, seed: int) -> list[Report]:
        return [Report(0, *self.env.reset(seed=seed))]

    def step(self, actions: dict[Hashable, Any]) -> list[Report]:
        observation, reward, terminated, truncated, info = self.env.step(actions[0])
        return [Report(0, observation, info, float(reward), status_of(terminated, truncated))]


class SeveralAgents:
    """The style of lbforaging and rware: entry i of each tuple belongs to agent i."""

    takes_turns = False

    def __init__(self, env: Any, behavior: str) -> None:
        self.env, self._behavior = env, behavior
        self._agents = range(len(env.action_space))
        self._ticks = 0
        self._moves: dict[Hashable, Any] = {}
        self._ended = np.zeros(len(self._agents), bool)

    def spaces(self, agent: Any) -> tuple[Any, Any]:
        return self.env.observation_space[agent], self.env.action_space[agent]

    def behaviors(self) -> dict[Hashable, str]:
        kinds = [self.spaces(agent) for agent in self._agents]
        if all(kind == kinds[0] for kind in kinds):
            return dict.fromkeys(self._agents, self._behavior)
        return {agent: f"{self._behavior}_{kinds.index(kinds[agent])}" for agent in self._agents}

    def reset(self, seed: int) -> list[Report]:
        self._ticks, self._ended[:] = 0, False
        observations, info = self.env.reset(seed=seed)
        return [Report(agent, observations[agent], info) for agent in self._agents]

    def step(self, actions: dict[Hashable, Any]) -> list[Report]:
        # An agent that has ended still has a place in the tuple.
        self._moves |= actions
        moves = tuple(self._moves[agent] for agent in self._agents)
        observations, rewards, terminated, truncated, info = self.env.step(moves)
        self._ticks += 1
        # Both of those packages report their time limit as a termination.
        game = self.env.unwrapped
        if self._ticks == getattr(game, "_max_episode_steps", getattr(game, "max_steps", None)):
            terminated, truncated = False, True
        status = np.where(terminated, TERMINATED, np.where(truncated, TRUNCATED, ACTIVE))
        status = np.broadcast_to(status, len(self._agents))
        living = np.flatnonzero(~self._ended).tolist()
        self._ended |= status != ACTIVE
        return [Report(a, observations[a], info, float(rewards[a]), int(status[a])) for a in living]


class GymVector:
    """A vector environment, under any of the three autoreset modes."""

    def __init__(
        self, vector: VectorEnv[Any, Any, Any], spaces: Spaces, behavior: str, seed: int
    ) -> None:
        self._vector, self._spaces, self._behavior = vector, spaces, behavior
        self._mode = AutoresetMode(vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._rng = np.random.default_rng(seed)
        self._slots = np.arange(vector.num_envs)
        self._asking = self._slots
        self.specs, self.teammates = {behavior: spaces.spec}, [[behavior]]

    def set_parameters(self, parameters: Parameters) -> None:
        if parameters:
            raise PipelineError("A Gymnasium vector environment cannot take parameters.")

    def reset(self) -> Tick:
        observation, info = self._vector.reset(seed=int(self._rng.integers(2**31)))
        self._asking = self._slots
        return Tick({self._behavior: self._step(observation, info)}, 0)

    def step(self, actions: Mapping[str, Actions]) -> Tick:
        ticks = len(self._asking)
        if ticks == len(self._slots):
            moves = actions[self._behavior]
        else:  # The other copies spend this call on their reset, and ignore their action.
            moves = Actions.zeros(len(self._slots), self._spaces.spec)
            if ticks:
                moves[self._asking] = actions[self._behavior]
        observation, reward, terminated, truncated, info = self._vector.step(
            self._spaces.act(moves)
        )
        status = np.where(terminated, TERMINATED, TRUNCATED * truncated)
        step = self._step(observation, info, reward, status)
        if step.ended and self._mode != AutoresetMode.NEXT_STEP:
            ended = step[: step.ended]
            if self._mode == AutoresetMode.SAME_STEP:
                ended.obs = tuple(self._spaces.stack(info["final_obs"][ended.slot]))
                ended.mask = self._final_masks(info, ended.slot)
            else:
                observation, info = self._vector.reset(options={"reset_mask": status != ACTIVE})
            step = Step.join([ended, self._step(observation, info, reward * (status == ACTIVE))])
        self._asking = step.slot[step.ended :]
        return Tick({self._behavior: step}, ticks)

    def _final_masks(self, info: Any, slots: Array) -> Array | None:
        """Where the copies reset in the same step, the usual masks are the new episodes'."""
        final = info.get("final_info", {})
        masks = [mask_in(info["final_obs"][slot], {}) for slot in slots]
        if masks[0] is None and (batched := mask_in(None, final)) is not None:
            masks = list((np.hstack(batched) if isinstance(batched, tuple) else batched)[slots])
        return None if masks[0] is None else self._spaces.masks(masks)

    def _step(
        self, observation: Any, info: Any, reward: Any = 0.0, status: Array | int = ACTIVE
    ) -> Step:
        mask = mask_in(observation, info)
        if mask is not None:
            mask = self._spaces.masks(list(np.hstack(mask) if isinstance(mask, tuple) else mask))
        return Step.of(self._slots, self._spaces.observe(observation), reward, status, mask=mask)

    def close(self) -> None:
        self._vector.close()
