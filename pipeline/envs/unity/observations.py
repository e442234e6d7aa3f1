"""Agents' observations and masks, decoded for a whole list at once."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from PIL import PngImagePlugin

from pipeline.data.arrays import Array
from pipeline.data.specs import Sensor
from pipeline.envs.unity.messages import MergedAgents
from pipeline.errors import PipelineError

Order = Literal["auto", "chw", "hwc"]
PNG_END = b"IEND\xaeB`\x82"
#: These declare [C, H, W], but their sensors write uncompressed floats in H, W, C order.
_SCRAMBLING_PACKAGES = ("3.0.0", "3.0.0-exp.1", "4.0.0")
_MOST_VALUES = 2**26
#: Unity encodes a grid wrongly if it is not square, or is stacked and has more than three tags.
_UNCOMPRESS = "If it is a grid sensor, set its Compression Type to None."


@dataclass(frozen=True)
class _Format:
    """How one sensor is written on the wire."""

    sensor: Sensor
    declared: tuple[int, ...]
    compressed: bool
    mapping: tuple[int, ...]

    @property
    def floats(self) -> int:
        return 0 if self.compressed else math.prod(self.declared)


class ObservationDecoder:
    """Sensors are not declared, so they are taken from a behaviour's `first` agent record."""

    def __init__(self, first: Any, package: str, order: Order) -> None:
        self._formats = [
            _format(index, observation, package, order)
            for index, observation in enumerate(first.observations)
        ]
        self.sensors = tuple(form.sensor for form in self._formats)
        self._shapes = np.array([n for form in self._formats for n in form.declared], np.int32)
        self._floats = sum(form.floats for form in self._formats)
        self._pictures = sum(form.compressed for form in self._formats)

    def decode(self, data: bytes, agents: Any, choices: int) -> tuple[list[Array], Array | None]:
        """[N, ...] for each sensor and the allowed choices, from a list's bytes and its records."""
        merged, count = MergedAgents.FromString(data).value, len(agents)
        floats = np.asarray(merged.observations.float_data.data, np.float32)
        pictures = merged.observations.compressed_data
        shapes = np.asarray(merged.observations.shape, np.int32)
        if (
            len(floats) != count * self._floats
            or len(pictures) != count * self._pictures
            or shapes.tobytes() != self._shapes.tobytes() * count
        ):
            raise PipelineError(self._what_changed(agents))

        floats, obs, column, picture = floats.reshape(count, self._floats), [], 0, 0
        for form in self._formats:
            shape = form.sensor.shape
            if form.compressed:
                obs.append(_pictures(form, pictures[picture :: self._pictures]))
                picture += 1
                continue
            values = floats[:, column : column + form.floats]
            column += form.floats
            if form.sensor.kind == "image" and form.sensor.channels_last:
                values = values.reshape(count, *shape[1:], shape[0]).transpose(0, 3, 1, 2)
            obs.append(values.copy().reshape(count, *shape))
        return obs, _allowed(merged.action_mask, agents, choices)

    def _what_changed(self, agents: Any) -> str:
        for agent in agents:
            if len(agent.observations) != len(self._formats):
                return f"{len(agent.observations)} observations came, not {len(self._formats)}."
            for form, now in zip(self._formats, agent.observations, strict=True):
                floats, compressed = len(now.float_data.data), now.HasField("compressed_data")
                found = (tuple(now.shape), floats, compressed)
                if found != (form.declared, form.floats, form.compressed):
                    content = "a PNG" if compressed else f"{floats} floats"
                    return (
                        f"sensor '{form.sensor.name}' has shape {list(form.declared)}, but "
                        f"{list(now.shape)} came, with {content}. "
                        "An observation must keep its shape."
                    )
        return "its observations are malformed."


def _allowed(forbidden: Any, agents: Any, choices: int) -> Array | None:
    if not choices or not forbidden:
        return None
    if len(forbidden) == len(agents) * choices:
        return ~np.asarray(forbidden, bool).reshape(len(agents), choices)
    # A mask that is empty, or of the wrong length, forbids nothing.
    nothing = [False] * choices
    masks = [a.action_mask[:] if len(a.action_mask) == choices else nothing for a in agents]
    return ~np.array(masks, bool)


def _format(index: int, observation: Any, package: str, order: Order) -> _Format:
    name, declared = observation.name or f"obs_{index}", tuple(observation.shape)
    properties = list(observation.dimension_properties)
    compressed = observation.HasField("compressed_data")
    shape, old = declared, package.split(".")[0] in ("0", "1", "2")
    hwc: bool | None = None
    kind: Literal["vector", "image", "entities"]
    if min(declared, default=-1) < 0 or math.prod(max(n, 1) for n in declared) > _MOST_VALUES:
        raise PipelineError(f"sensor '{name}' has the impossible shape {list(declared)[:8]}.")
    if len(declared) == 1 and not compressed:
        kind = "vector"
    elif len(declared) == 2 and properties == [4, 1] and not compressed:
        kind, hwc = "entities", old
    elif len(declared) == 3:
        kind = "image"
        if properties in ([1, 2, 2], [2, 2, 1]):
            last = properties == [2, 2, 1]
        elif compressed:
            last = _open(name, observation.compressed_data).size == declared[1::-1]
        else:
            last = old or not package
        shape = (declared[2], *declared[:2]) if last else declared
        scrambled = package in (*_SCRAMBLING_PACKAGES, "") if order == "auto" else order == "hwc"
        hwc = last or scrambled
    else:
        raise PipelineError(
            f"sensor '{name}' has shape {list(declared)} and dimension properties {properties}. "
            "Only vectors, entity lists and images are supported."
        )
    goal = observation.observation_type == 1
    sensor = Sensor(
        name, shape, kind, "uint8" if compressed else "float32", goal, channels_last=hwc
    )
    return _Format(sensor, declared, compressed, tuple(observation.compressed_channel_mapping))


def _open(name: str, data: bytes) -> PngImagePlugin.PngImageFile:
    try:
        return PngImagePlugin.PngImageFile(io.BytesIO(data))
    except (SyntaxError, OSError, ValueError) as error:
        raise PipelineError(f"sensor '{name}' sent a broken PNG ({error}).") from None


def _pictures(form: _Format, each: Sequence[bytes]) -> Array:
    """[N, C, H, W] bytes. Each agent sends one or more PNG files, back to back."""
    name, (channels, height, width) = form.sensor.name, form.sensor.shape
    files = [data.split(PNG_END)[:-1][: len(form.mapping) or channels] for data in each]
    mapping = form.mapping or ((0, 0, 0) if channels == 1 else tuple(range(channels)))
    covers = set(mapping) - {-1} == set(range(channels))
    short = not form.mapping and 0 < 3 * len(files[0]) < len(mapping)
    mode = "RGBA" if short and _open(name, files[0][0] + PNG_END).mode == "RGBA" else "RGB"
    for planes in {len(mode) * len(own) for own in files}:
        if len(mapping) > planes or (form.mapping and len(mapping) < planes) or not covers:
            raise PipelineError(
                f"sensor '{name}' has {channels} channels, which its {planes} PNG planes and "
                f"channel mapping {list(form.mapping)} do not give. {_UNCOMPRESS}"
            )
    used = math.ceil(len(mapping) / len(mode))
    pixels = b"".join([_pixels(form, file + PNG_END, mode) for own in files for file in own[:used]])
    by_file = np.frombuffer(pixels, np.uint8).reshape(len(each), used, height, width, len(mode))
    stacked = by_file.transpose(0, 1, 4, 2, 3).reshape(len(each), -1, height, width)
    if mapping[:channels] == tuple(range(channels)) and max(mapping[channels:], default=-1) < 0:
        return stacked[:, :channels].copy()
    if name.endswith("-OneHot"):  # A grid with one tag fills only the red plane: it is not grey.
        return stacked[:, [mapping.index(channel) for channel in range(channels)]]
    means = [stacked[:, np.flatnonzero(np.equal(mapping, c))].mean(1) for c in range(channels)]
    return np.stack(means, 1).round().astype(np.uint8)


def _pixels(form: _Format, file: bytes, mode: str) -> bytes:
    name, (_, height, width) = form.sensor.name, form.sensor.shape
    image = _open(name, file)
    if image.size != (width, height):
        raise PipelineError(
            f"sensor '{name}' is {width} by {height}, but a PNG of {image.width} by "
            f"{image.height} came. An observation must keep its shape. {_UNCOMPRESS}"
        )
    try:
        return (image if image.mode == mode else image.convert(mode)).tobytes()
    except (SyntaxError, OSError, ValueError) as error:
        raise PipelineError(f"sensor '{name}' sent a broken PNG ({error}).") from None
