"""Gymnasium's spaces as sensors and actions."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from pipeline.data.arrays import Array
from pipeline.data.specs import ActionSpec, BehaviorSpec, Sensor
from pipeline.data.step import Actions
from pipeline.errors import PipelineError, choices

Path = tuple[str | int, ...]
MASK = "action_mask"
_MOST_CHANNELS = 4
_LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Spaces:
    """Converts between one kind of agent's spaces and the trainer's arrays.

    `entities` and `goals` name the parts of the observation to treat as such.
    """

    def __init__(
        self,
        observation: spaces.Space[Any],
        action: spaces.Space[Any],
        entities: Sequence[str] = (),
        goals: Sequence[str] = (),
    ) -> None:
        self._action_space = action
        self._parts = [(path, leaf) for path, leaf in _leaves(observation) if path != (MASK,)]
        sensors = tuple(_sensor(path, leaf, entities, goals) for path, leaf in self._parts)
        self.spec = BehaviorSpec(sensors, _action_spec(action))

    def observe(self, batched: Any) -> list[Array]:
        """A vector environment's observation, whose arrays have the copies first."""
        return self._as_sensors([_at(batched, path) for path, _ in self._parts])

    def stack(self, observations: Sequence[Any]) -> list[Array]:
        """The same for a list of single observations."""
        return self._as_sensors([[_at(o, path) for o in observations] for path, _ in self._parts])

    def _as_sensors(self, parts: list[Any]) -> list[Array]:
        arrays = []
        for sensor, (_, leaf), part in zip(self.spec.sensors, self._parts, parts, strict=True):
            try:
                values = np.array(part, sensor.dtype)
                if sensor.kind == "image" and _channels_last(leaf):
                    values = np.ascontiguousarray(values.transpose(0, 3, 1, 2))
                arrays.append(values.reshape(len(values), *sensor.shape))
            except ValueError:
                raise PipelineError(
                    f"Observation '{sensor.name}' does not have the shape of its space, {leaf}. "
                    "An observation must keep its shape."
                ) from None
        return arrays

    def act(self, actions: Actions) -> Any:
        """The actions as a vector environment takes them."""
        columns = {"continuous": 0, "discrete": 0}

        def take(kind: str, leaf: spaces.Space[Any]) -> Array:
            shape, start = leaf.shape or (), columns[kind]
            columns[kind] += int(np.prod(shape))
            values: Array = getattr(actions, kind)[:, start : columns[kind]]
            return values.reshape(len(values), *shape)

        def build(space: spaces.Space[Any]) -> Any:
            if isinstance(space, spaces.Dict):
                return {key: build(part) for key, part in space.items()}
            if isinstance(space, spaces.Tuple):
                return tuple(map(build, space))
            if isinstance(space, spaces.Box):
                values = take("continuous", space)
                whole = np.issubdtype(space.dtype, np.integer)
                values = (values.round() if whole else values).clip(space.low, space.high)
                return values.astype(space.dtype)
            return (take("discrete", space) + getattr(space, "start", 0)).astype(space.dtype)

        return build(self._action_space)

    def unstack(self, actions: Actions) -> list[Any]:
        """The actions one at a time."""

        def split(batched: Any) -> list[Any]:
            if isinstance(batched, dict):
                return [
                    dict(zip(batched, parts, strict=True)) for parts in split((*batched.values(),))
                ]
            if isinstance(batched, tuple):
                return list(zip(*map(split, batched), strict=True))
            return list(batched) if batched.ndim > 1 else batched.tolist()

        return split(self.act(actions))

    def masks(self, given: Sequence[Any]) -> Array | None:
        """[N, choices] from each agent's mask, which is None, an array, or one for each branch."""
        width = self.spec.actions.choices
        if not width or all(mask is None for mask in given):
            return None
        masks = np.ones((len(given), width), bool)
        for index, mask in enumerate(given):
            if mask is not None:
                flat = np.concatenate(mask, axis=None) if isinstance(mask, tuple) else mask
                if np.size(flat) != width:
                    raise PipelineError(
                        f"An action mask has {np.size(flat)} entries, but there are {width} "
                        "discrete choices. Give one for each, with 1 where it is allowed."
                    )
                masks[index] = np.ravel(flat)
        return masks


def mask_in(observation: Any, info: Any) -> Any:
    """The action mask, from either of the two places where environments put it."""
    if isinstance(observation, dict) and MASK in observation:
        return observation[MASK]
    return info.get(MASK) if isinstance(info, dict) else None


def check_sensor_names(names: Sequence[str], kinds: Sequence[Spaces]) -> None:
    found = {sensor.name for kind in kinds for sensor in kind.spec.sensors}
    for name in set(names) - found:
        raise PipelineError(
            f"env.entities or env.goals: there is no observation '{name}'. {choices(name, found)}"
        )


def _leaves(space: spaces.Space[Any], path: Path = ()) -> Iterator[tuple[Path, spaces.Space[Any]]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(part, (*path, key))
    elif isinstance(space, _LEAVES):
        yield path, space
    else:
        raise PipelineError(
            f"The space {type(space).__name__} is not supported. Wrap the environment so that it "
            "uses only Box, Discrete, MultiDiscrete, MultiBinary, Dict and Tuple."
        )


def _at(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def _channels_last(leaf: spaces.Space[Any]) -> bool:
    shape = leaf.shape or ()
    return len(shape) == 3 and (shape[2] <= _MOST_CHANNELS or shape[2] < shape[0])


def _ranges(leaf: spaces.Space[Any]) -> list[tuple[int, int]]:
    """(first, number of choices) for each entry of a discrete space."""
    if isinstance(leaf, spaces.Discrete):
        return [(int(leaf.start), int(leaf.n))]
    if isinstance(leaf, spaces.MultiDiscrete):
        return list(zip(leaf.start.ravel().tolist(), leaf.nvec.ravel().tolist(), strict=True))
    return [(0, 2)] * int(np.prod(leaf.shape or ()))


def _sensor(
    path: Path, leaf: spaces.Space[Any], entities: Sequence[str], goals: Sequence[str]
) -> Sensor:
    name, shape = ".".join(map(str, path)) or "observation", tuple(map(int, leaf.shape or ()))
    goal = name in goals
    if name in entities:
        if len(shape) != 2:
            raise PipelineError(
                f"env.entities: '{name}' has shape {list(shape)}, not [most entities, features]."
            )
        return Sensor(name, shape, "entities", goal=goal)
    if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        ranges = tuple((first, first + count) for first, count in _ranges(leaf))
        return Sensor(name, (len(ranges),), "categories", goal=goal, choices=ranges)
    if isinstance(leaf, spaces.Box) and leaf.dtype == np.uint8 and leaf.high.max() == 255:
        if _channels_last(leaf):
            shape = (shape[2], *shape[:2])
        if len(shape) in (2, 3):
            return Sensor(name, (1, *shape)[-3:], "image", "uint8", goal)
    return Sensor(name, (int(np.prod(shape)),), goal=goal)


def _action_spec(space: spaces.Space[Any]) -> ActionSpec:
    low: list[float] = []
    high: list[float] = []
    ranges: list[tuple[int, int]] = []
    for _, leaf in _leaves(space):
        if isinstance(leaf, spaces.Box):
            # The policy needs a range. Where a side is open, it gets one of width 2.
            top = np.where(np.isfinite(leaf.low), leaf.low + 2, 1)
            top = np.where(np.isfinite(leaf.high), leaf.high, top)
            low += np.where(np.isfinite(leaf.low), leaf.low, top - 2).ravel().tolist()
            high += top.ravel().tolist()
        else:
            ranges += _ranges(leaf)
    first = tuple(first for first, _ in ranges)
    branches = tuple(count for _, count in ranges)
    return ActionSpec(len(low), branches, tuple(low), tuple(high), first if any(first) else ())
