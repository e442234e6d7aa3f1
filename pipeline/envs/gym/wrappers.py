"""`env.wrappers`, and what they do to the game's own rewards."""

import inspect
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from pipeline.errors import PipelineError
from pipeline.settings.components import locate

Wrapper = str | dict[str, Any]


def wrapped(env: Any, wrappers: Sequence[Wrapper]) -> Any:
    """Each is called with the environment as its first argument. The last ends up outermost."""
    for number, wrapper in enumerate(wrappers):
        block = {"_target_": wrapper} if isinstance(wrapper, str) else wrapper
        try:
            env = _built(block | {"_partial_": True})(env)
        except PipelineError as error:
            raise PipelineError(f"env.wrappers.{number}: {error}") from None
        except Exception as error:  # A wrapper can refuse its arguments with any error.
            problem = f"{block['_target_']} refused the environment or its arguments: {error!r}"
            raise PipelineError(f"env.wrappers.{number}: {problem}") from error
        if not hasattr(env, "step") or inspect.isclass(env):
            raise PipelineError(
                f"env.wrappers.{number}: {block['_target_']} must return an environment."
            )
    return env


def _built(value: Any) -> Any:
    """As in Hydra, a block with a `_target_` is a call, or with `_partial_` a function."""
    if isinstance(value, list):
        return tuple(map(_built, value))  # Shapes must be tuples, which YAML lacks.
    if not isinstance(value, Mapping):
        return value
    arguments = {key: _built(item) for key, item in value.items()}
    if "_target_" not in arguments:
        return arguments
    target, later = locate(arguments.pop("_target_")), arguments.pop("_partial_", False)
    return partial(target, **arguments) if later else target(**arguments)


def notes_on(env: Any) -> list[str]:
    """What the user should know of the wrappers around this environment."""
    while env is not None:
        if "obs_rms" in vars(env):
            return [
                f"{type(env).__name__} starts afresh in each copy and each evaluation, and no "
                "exported model has it. Remove it: algo.network.normalize does that job."
            ]
        env = vars(env).get("env")
    return []


class OwnRewards:
    """Stands inside the wrappers, and adds up what the game itself pays."""

    def __init__(self) -> None:
        self.earned: dict[Hashable, float] = defaultdict(float)
        self.resets, self.over = 0, False
        self.game: Any = None
        self.observation: Any = None  # the game's latest

    def add(self, rewards: Mapping[Hashable, Any]) -> None:
        for agent, reward in rewards.items():
            self.earned[agent] += float(np.sum(reward))


class GymRewards(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gymnasium.Env[Any, Any], own: OwnRewards) -> None:
        super().__init__(env)
        self._own, own.game = own, env

    def reset(self, **options: Any) -> Any:
        self._own.resets += 1
        self._own.earned.clear()
        first = self.env.reset(**options)
        self._own.observation = first[0]
        return first

    def step(self, action: Any) -> Any:
        result = self._own.observation, _, _, _, _ = self.env.step(action)
        self._own.over = bool(np.all(np.logical_or(result[2], result[3])))
        if result[1] is not None:
            self._own.add(dict(enumerate(np.ravel(result[1]))))  # type: ignore[call-overload]
        return result
