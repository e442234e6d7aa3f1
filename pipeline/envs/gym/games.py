"""One copy of a Gymnasium environment: one agent, or several with tuple spaces."""

import inspect
from collections.abc import Hashable, Mapping
from typing import Any

import gymnasium
import numpy as np

from pipeline.data.step import ACTIVE
from pipeline.envs.gym.masks import is_nested, mask_in, mask_method, mask_space
from pipeline.envs.gym.spaces import allowed_action
from pipeline.envs.gym.third_party import PAID_LATE, Report, number, status_of, statuses_of
from pipeline.envs.gym.wrappers import OwnRewards
from pipeline.errors import PipelineError

_OLD_API = (
    "That is the API of Gym before 0.26. Change it, or name in env.id a function that wraps the "
    "environment in shimmy.GymV21CompatibilityV0."
)


class _Copy:
    takes_turns = one_reward = False

    def __init__(self, env: Any, own: OwnRewards | None, behavior: str) -> None:
        self.env, self.own_rewards, self._behavior = env, own, behavior
        self._mask_method, self._has_stepped = mask_method(env), False

    def _reset(self, **arguments: Any) -> tuple[Any, Any]:
        try:
            first = self.env.reset(**arguments)
        except TypeError as error:
            declared = inspect.getfullargspec(self.env.unwrapped.reset)
            if declared.varkw or {"seed", "options"} <= {*declared.args, *declared.kwonlyargs}:
                raise
            wanted = "reset() must be declared as reset(self, *, seed=None, options=None)"
            raise PipelineError(f"The environment's {wanted}. {_OLD_API}") from error
        if not (isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], dict | None)):
            raise PipelineError(
                f"The environment's reset() must return (observation, info), with a dict for the "
                f"info, and not the observation alone. {_OLD_API}"
            )
        return first

    def _step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        try:
            seen, reward, terminated, truncated, info = self.env.step(action)
        except ValueError as error:  # The unpacking here, or in a wrapper, may be what failed.
            if self._has_stepped or len(self.env.unwrapped.step(action)) != 4:
                raise
            raise PipelineError(
                "The environment's step() must return (observation, reward, terminated, "
                f"truncated, info), and it returns four values. {_OLD_API}"
            ) from error
        self._has_stepped = True
        return seen, reward, terminated, truncated, info

    def _mask(self, observation: Any, info: Any) -> Any:
        mask = mask_in(observation, info)
        return self._mask_method() if mask is None and self._mask_method else mask


class OneAgent(_Copy):
    """While it is scored, an episode goes on where a wrapper ends it and the game does not."""

    def __init__(self, env: Any, own: OwnRewards | None, behavior: str) -> None:
        super().__init__(env, own, behavior)
        self._whole_games = False
        # Wrappers flatten or stack a mask along with the rest of the observation.
        game = own.game if own else env
        inner, outer = (mask_space(each.observation_space) for each in (game, env))
        lost = inner is not None and inner != outer and game.action_space == env.action_space
        self._mask_is_the_games = lost

    def _mask(self, observation: Any, info: Any) -> Any:
        if self.own_rewards and self._mask_is_the_games:
            observation = self.own_rewards.observation
        return super()._mask(observation, info)

    def spaces(self, agent: Hashable) -> tuple[Any, Any]:
        return self.env.observation_space, self.env.action_space

    def behaviors(self) -> dict[Hashable, str]:
        return {0: self._behavior}

    def reset(self, scoring: bool = False, **arguments: Any) -> list[Report]:
        own, self._whole_games = self.own_rewards, scoring
        resets = own.resets if own else 0
        seen, info = self._reset(**arguments)
        if scoring and own and own.resets == resets:  # A wrapper would go on with training's game.
            own.game.reset(**arguments)
            seen, info = self._reset()
        return [Report.of(0, seen, info, mask=self._mask(seen, info))]

    def step(self, actions: dict[Hashable, Any]) -> list[Report]:
        seen, reward, terminated, truncated, info = self._step(actions[0])
        reward, status = number(reward), status_of(terminated, truncated)
        mask, score = self._mask(seen, info), None
        if own := self.own_rewards:
            # Of several objectives, only the wrapper can say what the score is.
            score = reward if len(own.earned) > 1 else own.earned[0]
            resets = own.resets
            own.earned.clear()
            if status and self._whole_games and not own.over:
                last = Report.of(0, seen, info, reward, status, mask, score)
                seen, info = self.env.reset()
                if own.resets != resets:
                    return [last]
                status, mask = ACTIVE, self._mask(seen, info)
        return [Report.of(0, seen, info, reward, status, mask, score)]


class SeveralAgents(_Copy):
    """The style of lbforaging, rware and SMAClite: entry i of each tuple belongs to agent i."""

    def __init__(self, env: Any, own: OwnRewards | None, behavior: str) -> None:
        super().__init__(env, own, behavior)
        self._agents = range(len(env.action_space))
        sizes = [getattr(space, "n", None) for space in env.action_space]
        self._longest = max(sizes) if all(map(np.isscalar, sizes)) else None  # type: ignore[type-var]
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

    def reset(self, scoring: bool = False, **arguments: Any) -> list[Report]:
        self._ticks, self._ended[:] = 0, False
        seen, info = self._reset(**arguments)
        masks = self._masks(seen, info)
        return [Report.of(agent, seen[agent], info, mask=masks[agent]) for agent in self._agents]

    def step(self, actions: dict[Hashable, Any]) -> list[Report]:
        self._moves |= actions
        moves = tuple(self._moves[agent] for agent in self._agents)
        seen, rewards, terminated, truncated, info = self._step(moves)
        self._ticks += 1
        if _only_ran_out_of_time(self.env.unwrapped, self._ticks):
            terminated, truncated = False, True
        status = np.broadcast_to(statuses_of(terminated, truncated), len(self._agents))
        status = np.where(self._ended, PAID_LATE, status)
        self._ended |= status != ACTIVE
        masks = self._masks(seen, info)
        for agent in np.flatnonzero(self._ended).tolist():  # It still has a place in the tuple.
            if masks[agent] is not None:
                self._moves[agent] = allowed_action(self.env.action_space[agent], masks[agent])
        self.one_reward = not np.ndim(rewards)
        rewards = [rewards] * len(self._agents) if self.one_reward else rewards
        scores = self._own_rewards()
        return [
            Report.of(a, seen[a], info, rewards[a], int(status[a]), masks[a], scores[a])
            for a in self._agents
            if status[a] != PAID_LATE or rewards[a] or scores[a]
        ]

    def _own_rewards(self) -> list[float | None]:
        if self.own_rewards is None:
            return [None] * len(self._agents)
        earned = list(self.own_rewards.earned.values())
        self.own_rewards.earned.clear()
        if self.one_reward:
            return [sum(earned)] * len(self._agents)
        count = len(self._agents)
        return [*earned] if len(earned) == count else [sum(earned) / count] * count

    def _masks(self, seen: Any, info: Any) -> list[Any]:
        """Each agent's own, or its entry of a list, or else one that all share."""
        common = self._mask(None, info)
        listed = is_nested(common) or (isinstance(common, Mapping) and 0 in common)
        listed = listed and len(common) == len(self._agents)
        masks = []
        for agent, space in enumerate(self.env.action_space):
            mask = mask_in(seen[agent], None)
            mask = (common[agent] if listed else common) if mask is None else mask
            if listed and self._longest and mask is not None and len(mask) == self._longest:
                mask = mask[: space.n]  # SMAC pads every agent's mask to the longest.
            masks.append(mask)
        return masks


def _only_ran_out_of_time(game: Any, ticks: int) -> bool:
    """These two packages report their time limit as a termination. Any other is believed."""
    if hasattr(game, "_max_episode_steps") and _is_from("lbforaging", type(game)):
        return bool(ticks == game._max_episode_steps and game.field.any())  # Food is left.
    return ticks == getattr(game, "max_steps", None) and _is_from("rware", type(game))


def _is_from(package: str, kind: type) -> bool:
    return any(base.__module__.startswith(f"{package}.") for base in kind.__mro__)


def has_several_agents(env: Any, detect: bool, **arguments: Any) -> bool:
    """One agent can have tuple spaces too. Several are declared, or get a list of rewards."""
    both = (env.observation_space, env.action_space)
    if not all(isinstance(space, gymnasium.spaces.Tuple) for space in both):
        return False
    if len(both[0]) != len(both[1]):
        return False
    if detect and getattr(env.unwrapped, "n_agents", None) == len(both[1]):
        return True
    probe = _Copy(env, None, "")
    seen, info = probe._reset(seed=0, **arguments)
    mask = probe._mask(None, info)
    if mask is None:
        mask = [mask_in(each, None) for each in seen]
    elif not is_nested(mask) and not isinstance(mask, Mapping):
        sizes = {getattr(space, "n", None) for space in both[1]}
        mask = [mask] * len(both[1]) if sizes == {len(mask)} else mask
    mask = list(mask.values()) if isinstance(mask, Mapping) else mask
    return bool(np.ndim(probe._step(allowed_action(both[1], mask))[1]))
