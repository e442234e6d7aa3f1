"""Gymnasium's observation spaces as sensors."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import iterate

from pipeline.data.arrays import Array
from pipeline.data.specs import Sensor
from pipeline.errors import PipelineError
from pipeline.settings.base import Count, Fixed, Positive, Settings

log = logging.getLogger(__name__)
Space = spaces.Space[Any]
Path = tuple[str | int, ...]
_MOST_CHANNELS = 4
#: With a shorter side, an array that is not of bytes is more often a board than a picture.
_LEAST_SIDE = 20
#: A small grid of bytes that are all below this holds codes, as MiniGrid's does, and not colours.
_CODES = 16
_LARGE = 128 * 128
_MOST_LETTERS = 4096  # a text's length times its alphabet's


class Reading(Settings):
    """How spaces are read. A policy keeps the sensors and the actions that it began with."""

    entities: Fixed[tuple[str, ...]]
    goals: Fixed[tuple[str, ...]]
    images: Fixed[tuple[str, ...]]
    vectors: Fixed[tuple[str, ...]]
    ignore: Fixed[tuple[str, ...]]
    most_entities: Fixed[Count]
    action_limit: Fixed[Positive | None]
    detect: Fixed[bool]


@dataclass(frozen=True)
class Part:
    """One leaf of an observation. With no sensor, it is left out."""

    name: str
    path: Path
    space: Space
    sensor: Sensor | None = None
    convert: Callable[[Any], Any] = np.asarray  # N values to what reshapes to [N, *sensor.shape]
    note: str = ""  # what was assumed, and the setting that changes it

    def of(self, observation: Any) -> Any:
        return reduce(getitem, self.path, observation)


def leaves(space: Space, path: Path = ()) -> Iterator[tuple[Path, Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves(part, (*path, key))
    elif isinstance(space, spaces.Space):
        yield path, space
    else:
        raise PipelineError(
            f"The space {space!r:.80} is not one of Gymnasium's. For an environment of the older "
            "Gym, name in env.id a function that wraps it in shimmy.GymV26CompatibilityV0."
        )


def ranges_of(leaf: Space) -> list[tuple[int, int]]:
    """(first, number of choices) for each entry of a discrete space."""
    if isinstance(leaf, spaces.Discrete):
        return [(int(leaf.start), int(leaf.n))]
    if isinstance(leaf, spaces.MultiDiscrete):
        return list(zip(leaf.start.ravel().tolist(), leaf.nvec.ravel().tolist(), strict=True))
    return [(0, 2)] * math.prod(leaf.shape or ())


def read_part(path: Path, leaf: Space, how: Reading, example: Callable[[], Any] | None) -> Part:
    """`example` gives a whole first observation. It is called only where the space leaves doubt."""
    name, shape = ".".join(map(str, path)) or "observation", tuple(map(int, leaf.shape or ()))

    def part(note: str, convert: Any, *fields: Any, **more: Any) -> Part:
        sensor = replace(Sensor(name, *fields, **more), goal=name in how.goals)
        return Part(name, path, leaf, sensor, convert, note)

    own = Part(name, path, leaf)
    if name in how.ignore:
        return Part(name, path, leaf, note="is left out, as env.ignore says")
    if isinstance(leaf, spaces.Sequence | spaces.Graph):
        item = leaf.feature_space if isinstance(leaf, spaces.Sequence) else leaf.node_space
        if item.is_np_flattenable:
            note = f"is a list of up to {how.most_entities} entities, which is env.most_entities"
            if isinstance(leaf, spaces.Graph):
                note += ". Its edges are left out"
            size = (how.most_entities, spaces.flatdim(item) + 2)
            return part(
                note, lambda lists: _padded(name, leaf, item, lists, size), size, "entities"
            )
    elif isinstance(leaf, spaces.Text):
        letters = len(leaf.character_list) + 1  # The last is padding.
        if leaf.max_length * letters <= _MOST_LETTERS:
            note = "is text, read letter by letter. env.ignore leaves it out"
            choices = ((0, letters),) * leaf.max_length
            return part(note, _flattening(leaf), (leaf.max_length,), "categories", choices=choices)
    elif isinstance(leaf, spaces.OneOf) and leaf.is_np_flattenable:
        return part("is its choice, and then its value", _flattening(leaf), (spaces.flatdim(leaf),))
    if not isinstance(
        leaf, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
    ):
        remedy = "If it matters, turn it into numbers with env.wrappers"
        return Part(name, path, leaf, note=f"is left out, being a {type(leaf).__name__}. {remedy}")

    if name in how.entities:
        if len(shape) != 2:
            raise PipelineError(
                f"env.entities: '{name}' has shape {list(shape)}, not [most entities, features]."
            )
        return part("", np.asarray, shape, "entities")
    if name in how.vectors:
        return part("", np.asarray, (math.prod(shape),))
    if name in how.images and not 2 <= len(shape) <= 4:
        raise PipelineError(f"env.images: '{name}' has shape {list(shape)}, not 2 to 4 axes.")
    if name not in how.images and isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        ranges = tuple((first, first + count) for first, count in ranges_of(leaf))
        return part("", np.asarray, (len(ranges),), "categories", choices=ranges)

    note = ""
    if len(shape) > 1:
        note = f"is {list(shape)}, read as one vector. env.images makes it an image"
    if name in how.images or _looks_like_an_image(leaf, how.detect):
        last, layout = _channels_last(shape), _image_shape(shape)
        doubtful = how.detect and name not in how.images and min(layout[1:]) < 2 * _LEAST_SIDE
        if doubtful and example and _is_bytes(leaf) and 0 < np.max(own.of(example())) < _CODES:
            note = "holds small codes, so it is read as one vector. env.images makes it an image"
        else:
            axes = ["height", "width", "channels"] if last else ["channels", "height", "width"]
            order = ", ".join(["frames", *axes][-len(shape) :])
            note = f"is read as an image of [{order}]. env.vectors makes it one vector"
            if math.prod(layout[1:]) > _LARGE:
                note += ". It is large, and a wrapper that shrinks it would save time"
            convert = (lambda images: np.moveaxis(images, -1, -3)) if last else np.asarray
            dtype = "uint8" if _is_bytes(leaf) else "float32"
            floats = how.detect and dtype == "uint8" and np.issubdtype(leaf.dtype, np.floating)
            if floats and example and 0 < np.max(own.of(example())) <= 1:
                dtype = "float32"  # As bytes, it would be all zeros.
                note += ". Its space goes up to 255, but its values are taken to end at 1"
            return part(note, convert, layout, "image", dtype)
    return part(note, np.asarray, (math.prod(shape),))


def _is_bytes(leaf: Space) -> bool:
    """Whether it runs from 0 to 255, whatever its dtype."""
    return isinstance(leaf, spaces.Box) and leaf.high.max() == 255 and leaf.low.min() >= 0


def _looks_like_an_image(leaf: Space, detect: bool) -> bool:
    shape = leaf.shape or ()
    most_axes = 4 if detect else 3  # The fourth is a stack of frames.
    if not isinstance(leaf, spaces.Box) or not 2 <= len(shape) <= most_axes:
        return False
    if leaf.dtype == np.uint8 and _is_bytes(leaf):
        return True
    in_range = _is_bytes(leaf) or (leaf.high.max() == 1 and leaf.low.min() in (0, -1))
    return detect and in_range and min(_image_shape(shape)[1:]) >= _LEAST_SIDE


def _channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) >= 3 and (shape[-1] <= _MOST_CHANNELS or shape[-1] < shape[-3])


def _image_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """[C, H, W], where the frames of a stack count as more channels."""
    sides = shape[-3:-1] if _channels_last(shape) else shape[-2:]
    return (math.prod(shape) // math.prod(sides), *sides)


def _flattening(leaf: Space) -> Callable[[Any], Any]:
    return lambda values: [spaces.flatten(leaf, value) for value in values]


def _padded(name: str, leaf: Space, item: Space, lists: Any, size: tuple[int, int]) -> Array:
    """[N, most, features + 2].

    Each entity gets a 1, lest it be taken for padding, and its place in the list, since attention
    by itself can tell neither the order nor the count.
    """
    padded = np.zeros((len(lists), *size), np.float32)
    for rows, given in zip(padded, lists, strict=True):
        if isinstance(leaf, spaces.Graph):
            given = given.nodes
        elif isinstance(leaf, spaces.Sequence) and leaf.stack and not isinstance(given, np.ndarray):
            given = list(iterate(leaf.stacked_feature_space, given))
        if len(given) > len(rows):
            _warn_once(f"'{name}' has over {len(rows)} entities, and the rest are left out.")
        for place, (row, entity) in enumerate(zip(rows, given, strict=False)):
            row[:-2], row[-2:] = spaces.flatten(item, entity), (1.0, math.log1p(place))
    return padded


@cache
def _warn_once(problem: str) -> None:
    log.warning("%s Raise env.most_entities.", problem)
