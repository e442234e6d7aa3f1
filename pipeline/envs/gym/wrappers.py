"""`env.wrappers`, and what they do to the game's own rewards."""

import inspect
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import gymnasium
import numpy as np

from pipeline.data.specs import BehaviorSpec
from pipeline.envs.gym import atari
from pipeline.errors import PipelineError
from pipeline.settings.names import checked_maker, locate

Wrapper = str | dict[str, Any]
_OF_REWARDS = (gymnasium.RewardWrapper, gymnasium.vector.VectorRewardWrapper)
_ONLY_WATCHING = (
    *("TimeLimit", "NormalizeReward", "RecordEpisodeStatistics", "RecordVideo", "OrderEnforcing"),
    *("PassiveEnvChecker", "EpisodicLife", "GymRewards", "LinearReward"),
)


def wrapped(env: Any, wrappers: Sequence[Wrapper]) -> Any:
    """Each is called with the environment as its first argument. The last ends up outermost."""
    for number, wrapper in enumerate(wrappers):
        block = {"_target_": wrapper} if isinstance(wrapper, str) else wrapper
        try:
            if block["_target_"] != atari.PREPROCESS:
                checked_maker(block["_target_"], locate(block["_target_"]), "a wrapper", "step")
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


@dataclass(frozen=True)
class Wrapping:
    """What a game's wrappers mean for its policies and their models."""

    needed: tuple[str, ...] = ()  # by an exported model too
    normalized: bool = False  # by the policy, in place of a wrapper
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, env: Any, wrappers: Sequence[Wrapper], take_normalizer: bool) -> Self:
        """`env` is a copy with its `wrappers` on. With `take_normalizer`, that one is turned off.

        Its statistics would differ from copy to copy, and be in no checkpoint and no model.
        """
        needed = [each for each in wrappers if _bears_on_play(locate(_name_of(each)))]
        outer: Any = next((each for each in layers_of(env) if _bears_on_play(type(each))), None)
        normalizer = next((each for each in layers_of(env) if "obs_rms" in vars(each)), None)
        if normalizer is None:
            return cls(tuple(map(_written, needed)))
        name = type(normalizer).__name__
        if take_normalizer and normalizer is outer:
            normalizer.update_running_mean = False  # It starts at a mean of 0 and a variance of 1.
            needed = [each for each in needed if locate(_name_of(each)) is not type(normalizer)]
            note = f"The policy does the work of {name}. Leave that out wherever the model plays."
            return cls(tuple(map(_written, needed)), True, (note,))
        note = (
            f"{name} starts afresh in each copy, and no exported model has its statistics. Remove "
            "it: algo.network.normalize does that job."
        )
        return cls(tuple(dict.fromkeys([*map(_written, needed), name])), False, (note,))

    def spec(self, spec: BehaviorSpec) -> BehaviorSpec:
        sensors = tuple(replace(sensor, normalize=self.normalized) for sensor in spec.sensors)
        notes = (*self.notes, *spec.notes)
        return replace(spec, sensors=sensors, notes=notes, wrappers=self.needed)


def layers_of(env: Any) -> Iterator[Any]:
    """From the outermost of its library's wrappers to the game."""
    while env is not None:
        yield env
        env = vars(env).get("env")


def _name_of(wrapper: Wrapper) -> str:
    return wrapper if isinstance(wrapper, str) else str(wrapper["_target_"])


def _written(wrapper: Wrapper) -> str:
    """As a call. Only numbers are given, since other arguments can be large, or secret."""
    block = {} if isinstance(wrapper, str) else wrapper
    arguments = [f"{key}={v}" for key, v in block.items() if isinstance(v, int | float)]
    return f"{_name_of(wrapper)}({', '.join(arguments)})" if arguments else _name_of(wrapper)


def _bears_on_play(wrapper: Any) -> bool:
    """Whether it may change observations or actions, as any that is not known may."""
    if not isinstance(wrapper, type):
        return True
    return not (issubclass(wrapper, _OF_REWARDS) or wrapper.__name__ in _ONLY_WATCHING)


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
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._own.observation = observation
        self._own.over = bool(np.all(np.logical_or(terminated, truncated)))
        if reward is not None:
            self._own.add(dict(enumerate(np.ravel(reward))))  # type: ignore[call-overload]
        return observation, reward, terminated, truncated, info
