"""From an agent's sensors to one vector of features."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.data.specs import Sensor
from pipeline.errors import PipelineError, choices
from pipeline.nets.layers import (
    HEADS,
    MASKED,
    MLP,
    HyperLayer,
    concat,
    layer_norm,
    linear,
    may_take_shortcuts,
)
from pipeline.nets.precision import precision_for
from pipeline.nets.settings import BodySettings
from pipeline.settings.names import locate_maker

#: The smallest side that each takes, and its convolutions as (channels, kernel, stride).
_CONVOLUTIONS = {
    "fully_connected": (1, []),
    "match3": (5, [(35, 3, 1), (144, 3, 1)]),
    "resnet": (15, []),
    "simple": (20, [(16, 8, 4), (32, 4, 2)]),
    "nature_cnn": (36, [(32, 8, 4), (64, 4, 2), (64, 3, 1)]),
}
_ENTITY_WIDTH = 128


def encoder_that_fits(sensor: Sensor, chosen: str) -> str:
    kinds = (chosen, "simple", "fully_connected")
    return next(kind for kind in kinds if _CONVOLUTIONS[kind][0] <= min(sensor.shape[1:]))


def _as_floats(x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return x.to(dtype).div_(255.0) if x.dtype == torch.uint8 else x.to(dtype)


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.second(functional.silu(self.first(functional.silu(x))))
        return x + y


class ImageEncoder(nn.Module):
    """ML-Agents' convolutional networks: [N, C, H, W] to [N, width]."""

    slope: Tensor | None

    def __init__(self, sensor: Sensor, kind: str, width: int) -> None:
        super().__init__()
        kind = encoder_that_fits(sensor, kind)
        convolutions = _CONVOLUTIONS[kind][1]
        layers: list[nn.Module] = []
        channels = sensor.shape[0]
        for outputs, kernel, stride in convolutions:
            layers += [nn.Conv2d(channels, outputs, kernel, stride), nn.LeakyReLU(inplace=True)]
            channels = outputs
        if kind == "resnet":
            for outputs in (16, 32, 32):
                layers += [nn.Conv2d(channels, outputs, 3, padding=1), nn.MaxPool2d(3, 2)]
                layers += [_Residual(outputs), _Residual(outputs)]
                channels = outputs
            layers.append(nn.SiLU())
        self.convolutions = nn.Sequential(*layers)
        self.flat = self.convolutions(torch.zeros(1, *sensor.shape)).numel()
        self.dense = linear(self.flat, width, math.sqrt(2))
        self.width = width
        # ML-Agents' resnet alone ends in a plain ReLU, so weights from there bring a slope of 0.
        self.register_buffer("slope", torch.tensor(0.01) if kind == "resnet" else None)

    def forward(self, image: Tensor) -> Tensor:
        dtype = precision_for(image) if self.convolutions else torch.float32
        if self.convolutions and may_take_shortcuts(image):
            # In any other order, oneDNN would reorder it at every layer.
            image = image.contiguous(memory_format=torch.channels_last)
        with torch.autocast("cpu", torch.bfloat16, dtype == torch.bfloat16):
            features = self.convolutions(_as_floats(image, dtype)).reshape(-1, self.flat)
            x: Tensor = self.dense(features).float()
        if self.slope is None:
            return functional.leaky_relu(x)
        return x.relu() + self.slope * (x - x.relu())


class EntityEncoder(nn.Module):
    """Self-attention over the entities of all lists, each joined to the agent's other senses."""

    width = _ENTITY_WIDTH

    def __init__(self, sensors: Sequence[Sensor], context: int) -> None:
        super().__init__()
        self.context = MLP(context, self.width, 1) if context else None
        # A linear layer on [context, entity] is the sum of two, and the first is the same for all.
        self.from_context = linear(self.width, self.width, 0.25) if context else None
        self.embeddings = nn.ModuleList(linear(sensor.shape[1], self.width) for sensor in sensors)
        self.query, self.key, self.value, self.out = (
            linear(self.width, self.width, math.sqrt(0.125)) for _ in range(4)
        )

    def forward(self, lists: Sequence[Tensor], context: Tensor | None) -> Tensor:
        if may_take_shortcuts(lists[0]):
            lists = [_without_padding(x) for x in lists]
        width, count = self.width, sum(int(x.shape[1]) for x in lists)
        tokens = torch.cat([embed(x) for embed, x in zip(self.embeddings, lists, strict=True)], 1)
        absent = torch.cat([((x * x).sum(2) < 0.01).float() for x in lists], 1)  # [N, count]
        if self.context is not None and self.from_context is not None:
            tokens = tokens + self.from_context(self.context(context)).reshape(-1, 1, width)
        tokens = layer_norm(functional.silu(tokens), width)

        def heads(layer: nn.Linear) -> Tensor:
            projected: Tensor = layer(tokens).reshape(-1, count, HEADS, width // HEADS)
            return projected.transpose(1, 2)

        # Scaled between its two transposes. Fused, Barracuda takes them for a change of layout.
        scores = heads(self.query) @ (heads(self.key) / math.sqrt(width)).transpose(2, 3)
        weights = (scores + MASKED * absent.reshape(-1, 1, 1, count)).softmax(3)
        mixed = (weights @ heads(self.value)).transpose(1, 2).reshape(-1, count, width)
        present = (1 - absent).reshape(-1, count, 1)
        total = (layer_norm(self.out(mixed) + tokens, width) * present).sum(1)
        return total / (present.sum(1) + 1e-7)


def _without_padding(entities: Tensor) -> Tensor:
    """Cut off the last places of [N, most, features], where no agent has an entity."""
    used = entities.any(2).any(0).nonzero()
    return entities[:, : int(used[-1]) + 1 if len(used) else 1]


class _Vector(nn.Module):
    def __init__(self, sensor: Sensor) -> None:
        super().__init__()
        self.width = sum(stop - start for start, stop in sensor.choices) or sensor.shape[0]

    def forward(self, x: Tensor) -> Tensor:
        return x


class _Custom(nn.Module):
    """A user's `Encoder(sensor, hidden_units)`, which has a `width`. It gets images in 0..1."""

    def __init__(self, target: str, sensor: Sensor, hidden_units: int) -> None:
        super().__init__()
        self.encoder = locate_maker(target, "a torch module", "forward")(sensor, hidden_units)
        self.width = self.encoder.width

    def forward(self, x: Tensor) -> Tensor:
        features: Tensor = self.encoder(_as_floats(x))
        return features


class Encoder(nn.Module):
    """All sensors, each encoded in its own way, side by side."""

    def __init__(self, sensors: Sequence[Sensor], settings: BodySettings) -> None:
        super().__init__()
        names = [sensor.name for sensor in sensors]
        for name in settings.encoders.keys() - set(names):
            raise PipelineError(f"encoders: there is no sensor '{name}'. {choices(name, names)}")

        def part(sensor: Sensor) -> _Custom | ImageEncoder | _Vector:
            if sensor.name in settings.encoders:
                return _Custom(settings.encoders[sensor.name], sensor, settings.hidden_units)
            if sensor.kind == "image":
                return ImageEncoder(sensor, settings.vis_encode_type, settings.hidden_units)
            return _Vector(sensor)

        used = {i: sensor for i, sensor in enumerate(sensors) if math.prod(sensor.shape)}
        if not used:
            raise PipelineError("The agent observes nothing. Give it at least one observation.")
        self.lists = [
            i for i, s in used.items() if s.kind == "entities" and s.name not in settings.encoders
        ]
        parts = {i: part(sensor) for i, sensor in used.items() if i not in self.lists}
        self.others, self.parts = list(parts), nn.ModuleList(parts.values())
        self.goals = [place for place, i in enumerate(parts) if sensors[i].goal]
        self.goal_width: int = sum(part.width for i, part in parts.items() if sensors[i].goal)
        self.width: int = sum(part.width for part in parts.values())
        self.entities = None
        if self.lists:
            self.entities = EntityEncoder([sensors[i] for i in self.lists], self.width)
            self.width += self.entities.width

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        return concat(self.encodings(inputs))

    def encodings(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        encodings = [part(inputs[i]) for i, part in zip(self.others, self.parts, strict=True)]
        if self.entities is not None:
            context = concat(encodings) if encodings else None
            encodings.append(self.entities([inputs[i] for i in self.lists], context))
        return encodings


class Body(nn.Module):
    """The encoder, then `num_layers` layers. With a goal and `hyper`, the goal makes the last."""

    def __init__(self, sensors: Sequence[Sensor], settings: BodySettings) -> None:
        super().__init__()
        self.encoder = Encoder(sensors, settings)
        self.width = settings.hidden_units
        hyper = bool(self.encoder.goals) and settings.goal_conditioning_type == "hyper"
        self.mlp = MLP(self.encoder.width, self.width, settings.num_layers - hyper)
        self.hyper = (
            HyperLayer(self.mlp.width, self.width, self.encoder.goal_width) if hyper else None
        )

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        encodings = self.encoder.encodings(inputs)
        features: Tensor = self.mlp(concat(encodings))
        if self.hyper is not None:
            features = self.hyper(features, concat([encodings[i] for i in self.encoder.goals]))
        return features
