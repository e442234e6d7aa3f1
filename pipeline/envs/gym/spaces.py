"""Between one kind of agent's Gymnasium spaces and the trainer's arrays."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from pipeline.data.arrays import Array
from pipeline.data.specs import ActionSpec, BehaviorSpec, rounded
from pipeline.data.step import Actions, Step
from pipeline.envs.gym.checks import BoxCheck, CodeCheck
from pipeline.envs.gym.masks import MASK, flat_mask
from pipeline.envs.gym.observations import Reading, Space, leaves, ranges_of, read_part
from pipeline.errors import PipelineError, choices
from pipeline.settings.defaults import conf_file

#: A bound as large as this stands for none, as float32's largest number often does.
_OPEN = 1e9
_ACTIONS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)

#: For spaces that no setting is about, such as a global state's: nothing is detected or assumed.
_AS_DECLARED = Reading(
    entities=(),
    goals=(),
    images=(),
    vectors=(),
    ignore=(),
    most_entities=conf_file("env/shared/third_party")["most_entities"],
    action_limit=None,
    detect=False,
)


class Spaces:
    """`example` gives a first observation, should the spaces leave doubt."""

    def __init__(
        self,
        observation: Space,
        action: Space,
        how: Reading = _AS_DECLARED,
        example: Callable[[], Any] | None = None,
    ) -> None:
        self._action_space = action
        found = [(path, leaf) for path, leaf in leaves(observation) if path != (MASK,)]
        parts = [read_part(path, leaf, how, example) for path, leaf in found]
        self.names = [part.name for part in parts]
        self._parts = [part for part in parts if part.sensor]
        actions, notes = _action_spec(action, how.action_limit)
        notes = [f"{part.name} {part.note}." for part in parts if part.note] + notes
        if not self._parts:
            raise PipelineError(" ".join(["Nothing is left to observe.", *notes]))
        sensors = tuple(part.sensor for part in parts if part.sensor)
        self.spec = BehaviorSpec(sensors, actions, notes=tuple(notes))
        self._boxes = [BoxCheck(*pair) for pair in zip(self._parts, sensors, strict=True)]
        self._codes = {i: CodeCheck(s) for i, s in enumerate(sensors) if s.kind == "categories"}
        #: Gives actions as a vector environment takes them.
        self.act = _action_reader(action, {"continuous": 0, "discrete": 0})

    def observe(self, batched: Any) -> list[Array]:
        """A vector environment's observation, whose arrays have the copies first."""
        return self._as_sensors(lambda part: part.of(batched))

    def stack(self, observations: Sequence[Any]) -> list[Array]:
        """The same for a list of single observations."""
        return self._as_sensors(lambda part: [part.of(each) for each in observations])

    def _as_sensors(self, values_of: Callable[[Any], Any]) -> list[Array]:
        arrays = []
        for sensor, part, box in zip(self.spec.sensors, self._parts, self._boxes, strict=True):
            try:
                given = values_of(part)
                if box.ticks_left:
                    box.check(given)
                values = np.array(part.convert(given), sensor.dtype, order="C")
                arrays.append(values.reshape(len(values), *sensor.shape))
            except (ValueError, TypeError, LookupError) as error:
                raise PipelineError(
                    f"Observation '{sensor.name}' does not have the shape of its space, "
                    f"{part.space} ({error!r}). An observation must keep its shape."
                ) from None
        return arrays

    def check_codes(self, step: Step) -> None:
        """A final observation is spared, since many games end by leaving their space."""
        for index, check in self._codes.items():
            check.check(step.obs[index][step.ended :])

    def unstack(self, actions: Actions) -> list[Any]:
        """The actions one at a time."""
        return _split(self.act(actions))

    def masks(self, given: Sequence[Any]) -> Array | None:
        """[N, choices] from each agent's mask, which may be None."""
        width = self.spec.actions.choices
        if not width or all(mask is None for mask in given):
            return None
        usual = all(isinstance(mask, np.ndarray) and mask.shape == (width,) for mask in given)
        if usual and (masks := np.array(given)).dtype != object and masks.min() >= 0:
            return np.asarray(masks != 0)
        return np.array([flat_mask(mask, self._action_space) for mask in given])


def _action_reader(space: Space, used: dict[str, int]) -> Callable[[Actions], Any]:
    """`used` counts the columns of each kind that earlier parts of the space have taken."""
    if isinstance(space, spaces.Dict):
        named = {key: _action_reader(part, used) for key, part in space.items()}
        return lambda actions: {key: read(actions) for key, read in named.items()}
    if isinstance(space, spaces.Tuple):
        parts = [_action_reader(part, used) for part in space]
        return lambda actions: tuple(read(actions) for read in parts)
    kind, shape = "continuous" if isinstance(space, spaces.Box) else "discrete", space.shape or ()
    columns = slice(used[kind], used[kind] + math.prod(shape))
    used[kind] = columns.stop

    def take(values: Array) -> Array:
        return values[:, columns].reshape(len(values), *shape)

    if not isinstance(space, spaces.Box):
        first = getattr(space, "start", 0)
        return lambda actions: (take(actions.discrete) + first).astype(space.dtype)
    whole = np.issubdtype(space.dtype, np.integer)

    def read_box(actions: Actions) -> Any:
        values = take(actions.continuous)
        if whole:
            values = rounded(values)
        return values.clip(space.low, space.high).astype(space.dtype)

    return read_box


def _split(batched: Any) -> list[Any]:
    if isinstance(batched, dict):
        return [dict(zip(batched, parts, strict=True)) for parts in _split((*batched.values(),))]
    if isinstance(batched, tuple):
        return list(zip(*map(_split, batched), strict=True))
    return list(batched) if batched.ndim > 1 else batched.tolist()


def allowed_action(space: Space, mask: Any) -> Any:
    """The middle of each range, and each branch's first choice that the mask allows."""
    converter, allowed = Spaces(spaces.Discrete(1), space), flat_mask(mask, space)
    spec = converter.spec.actions
    discrete = np.array([[allowed[span].argmax() for span in spec.spans]], np.int64)
    return converter.unstack(Actions(spec.middle[None], discrete))[0]


def check_names(how: Reading, kinds: Sequence[Spaces]) -> None:
    found = {name for kind in kinds for name in kind.names}
    for key in ("entities", "goals", "images", "vectors", "ignore"):
        for name in set(getattr(how, key)) - found:
            hint = choices(name, found)
            raise PipelineError(f"env.{key}: there is no observation '{name}'. {hint}")


def _action_spec(space: Space, limit: float | None) -> tuple[ActionSpec, list[str]]:
    """Also returns what was assumed."""
    low: list[float] = []
    high: list[float] = []
    ranges: list[tuple[int, int]] = []
    assumed: list[tuple[bool, bool]] = []
    whole: list[bool] = []
    continuous: list[str] = []  # the names
    discrete: list[str] = []
    notes = []
    for path, leaf in leaves(space):
        name = ".".join(["action", *map(str, path)])
        if not isinstance(leaf, _ACTIONS):
            raise PipelineError(
                f"{name} is a {type(leaf).__name__}. With env.wrappers, make the actions of only "
                "Box, Discrete, MultiDiscrete, MultiBinary, Dict and Tuple."
            )
        places = list(np.ndindex(leaf.shape or ()))
        names = [f"{name}{list(place)}" for place in places] if len(places) != 1 else [name]
        if not isinstance(leaf, spaces.Box):
            ranges, discrete = ranges + ranges_of(leaf), discrete + names
            continue
        continuous += names
        whole += [bool(np.issubdtype(leaf.dtype, np.integer))] * len(names)
        bottom, top = _closed(leaf, limit)
        low, high = low + bottom.ravel().tolist(), high + top.ravel().tolist()
        span = f"from {bottom.min():.4g} to {top.max():.4g}"
        sides = np.stack([bottom != leaf.low, top != leaf.high], -1).reshape(-1, 2)
        assumed += map(tuple, sides.tolist())
        if sides.any():
            notes.append(f"{name} lacks a bound, so it is kept {span}. env.action_limit sets that.")
        elif np.issubdtype(leaf.dtype, np.integer):
            notes.append(f"{name} is continuous {span}, and then rounded.")
        else:
            notes.append(f"{name} is continuous {span}.")
    starts = tuple(first for first, _ in ranges)
    branches = tuple(count for _, count in ranges)
    spec = ActionSpec(
        len(low),
        branches,
        tuple(low),
        tuple(high),
        starts if any(starts) else (),
        tuple(assumed) if np.any(assumed) else (),
        whole=tuple(whole) if any(whole) else (),
        names=(*continuous, *discrete),
    )
    return spec, notes


def _closed(box: spaces.Box, limit: float | None) -> tuple[Array, Array]:
    """The policy needs a range. With no `limit`, an open side gets one of width 2."""
    low, high = box.low.astype(float), box.high.astype(float)
    if limit is None:
        top = np.where(np.isfinite(high), high, np.where(np.isfinite(low), low + 2, 1))
        return np.where(np.isfinite(low), low, top - 2), top
    bottom = np.where(low > -_OPEN, low, high.clip(max=0) - limit)
    return bottom, np.where(high < _OPEN, high, low.clip(min=0) + limit)
