"""Fitting trained weights to a game whose sensors or actions have changed.

New inputs get zero weight and new actions start unlikely, so the policy first acts as it did.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.data.arrays import NONE, Array
from pipeline.data.specs import ActionSpec, BehaviorSpec, Sensor
from pipeline.nets.encoders import Body, Encoder, EntityEncoder
from pipeline.nets.policy import Policy

Weights = dict[str, Tensor]
#: How far a new choice's logit starts below the others: it is 400 times less likely.
_UNLIKELY = 6.0
_NEW_LOG_STD = -2.0
#: The first layers that read an encoder's features, apart from a `Body`'s.
_READERS = ("obs_embed.layers.0", "obs_action_embed.layers.0", "embed.layers.0")


@dataclass(frozen=True)
class _Columns:
    """How a layer's old inputs follow from its new ones: old[source] = new * scale + offset."""

    source: Array  # [new inputs] NONE for one that is new
    scale: Tensor
    offset: Tensor
    old_width: int

    def followed_by(self, old: int, new: int) -> "_Columns":
        """With a block of inputs after them, which is kept as far as it was there."""
        more = np.where(np.arange(new) < old, self.old_width + np.arange(new), NONE)
        scale, offset = (
            torch.cat([self.scale, torch.ones(new)]),
            torch.cat([self.offset, torch.zeros(new)]),
        )
        return _Columns(np.append(self.source, more), scale, offset, self.old_width + old)

    def taken(self, weight: Tensor) -> Tensor:
        return weight[..., self.source] * torch.tensor(self.source != NONE)

    def rewrite(
        self, weights: Weights, own: Weights, layer: str, weight: str = "weight", bias: str = "bias"
    ) -> None:
        """Inputs beyond these are an action's, and are kept if they have not changed."""
        weight, bias = f"{layer}.{weight}", f"{layer}.{bias}"
        if weight not in weights:
            return
        rest = weights[weight].shape[-1] - self.old_width
        wanted = own[weight].shape[-1] - len(self.source) if weight in own else 0
        if rest == wanted and self.old_width:
            columns = self.followed_by(rest, rest)
            taken = columns.taken(weights[weight])
            weights[bias] = weights[bias] + (taken @ columns.offset).view_as(weights[bias])
            weights[weight] = taken * columns.scale


class Transfer:
    """Carries the weights of networks for the `old` behaviour over to those for the `new`."""

    def __init__(self, old: BehaviorSpec, new: BehaviorSpec) -> None:
        self.old, self.new = old, new
        self.sources = _matches(old.sensors, new.sensors)  # by new sensor, the old one's index

    def assumptions(self) -> Iterator[str]:
        for index, sensor in enumerate(self.new.sensors):
            if index not in self.sources:
                shares = sensor.kind == "entities" and _lists(self.old.sensors)
                effect = "changes what attention sees" if shares else "starts with zero weight"
                yield f"{sensor} is new, and {effect}"
            elif (old := self.old.sensors[self.sources[index]]).shape != sensor.shape:
                change = "added" if sensor.shape[-1] >= old.shape[-1] else "removed"
                frames = " of each stacked frame" * (_frames(sensor) > 1)
                yield f"{sensor} is {old}, with values {change} at the end{frames}"
            elif old.name != sensor.name and not _is_unnamed(old):
                yield f"{sensor} is {old} under another name"
        for index, sensor in enumerate(self.old.sensors):
            if index not in self.sources.values():
                yield f"{sensor} is gone, so any skill that needed it is lost"
        if str(self.old.actions) != str(self.new.actions):
            yield (
                f"the actions were {self.old.actions}, and changed only at their ends. A new value "
                "starts near 0, a new choice is unlikely, and a new branch takes its first choice"
            )

    def load(self, network: nn.Module, offered: Weights) -> dict[str, bool]:
        """Load each layer that fits once it is adapted. Returns whether each did."""
        own: Weights = network.state_dict()
        weights = self._normalizers(offered, own)
        for path, module in network.named_modules():
            for name, encoder in module.named_children():
                if isinstance(encoder, Encoder) and offered:
                    self._adapt(f"{path}.".lstrip("."), module, name, weights, offered, own)
        if isinstance(network, Policy):
            weights |= _action_heads(offered, self.old.actions, self.new.actions)
        layers: dict[str, bool] = {}
        for key, value in own.items():
            layer = key.rpartition(".")[0] or key
            fits = key in weights and weights[key].shape == value.shape
            layers[layer] = layers.get(layer, True) and fits
        fitting = {key: weights[key] for key in own if layers[key.rpartition(".")[0] or key]}
        network.load_state_dict(fitting, strict=False)
        return layers

    def _normalizers(self, offered: Weights, own: Weights) -> Weights:
        """`offered`, with each sensor's statistics in its new place. New values have none yet."""
        weights = {key: value for key, value in offered.items() if not key.startswith("inputs.")}
        for new, old in self.sources.items():
            for name in ("mean", "std", "totals"):
                key, source = (
                    f"inputs.parts.{new}.{name}",
                    offered.get(f"inputs.parts.{old}.{name}"),
                )
                if (
                    key in own
                    and source is not None
                    and source.shape[-1:] == self.old.sensors[old].shape
                ):
                    places = _places(self.old.sensors[old], self.new.sensors[new])
                    weights[key] = source[..., places].where(
                        torch.tensor(places != NONE), own[key].cpu()
                    )
        return weights

    def _adapt(
        self,
        path: str,
        owner: nn.Module,
        name: str,
        weights: Weights,
        offered: Weights,
        own: Weights,
    ) -> None:
        """Rewrite, in `weights`, one encoder's layers and the first layers that read it."""
        encoder, inside = getattr(owner, name), f"{path}{name}."
        old_lists = [
            i
            for i in _lists(self.old.sensors)
            if encoder.lists or f"{inside}entities.out.bias" in offered
        ]
        old_parts = [
            i for i, s in enumerate(self.old.sensors) if math.prod(s.shape) and i not in old_lists
        ]
        for group, olds, news in (
            ("parts", old_parts, encoder.others),
            ("entities.embeddings", old_lists, encoder.lists),
        ):
            moves = {
                olds.index(self.sources[i]): place
                for place, i in enumerate(news)
                if self.sources.get(i) in olds
            }
            _renumber(weights, f"{inside}{group}.", moves)
        for place, index in enumerate(encoder.lists):
            if (key := f"{inside}entities.embeddings.{place}.weight") in weights:
                extra = self.new.sensors[index].shape[1] - weights[key].shape[1]
                weights[key] = nn.functional.pad(weights[key], (0, extra))

        widths = {i: part.width for i, part in zip(encoder.others, encoder.parts, strict=True)}
        old_widths = {i: _width(self.old.sensors[i]) for i in old_parts}
        for place, index in enumerate(old_parts):
            if (bias := offered.get(f"{inside}parts.{place}.dense.bias")) is not None:
                old_widths[index] = len(bias)
        old_widths |= {
            self.sources[i]: widths[i]
            for i, part in zip(widths, encoder.parts, strict=True)
            if part.state_dict() and i in self.sources
        }
        context = self._columns(old_widths, widths, offered, own)
        goals = self._columns(
            {i: width for i, width in old_widths.items() if self.old.sensors[i].goal},
            {i: width for i, width in widths.items() if self.new.sensors[i].goal},
            offered,
            own,
        )
        features = context.followed_by(
            *(EntityEncoder.width * bool(x) for x in (old_lists, encoder.lists))
        )
        context.rewrite(weights, own, f"{inside}entities.context.layers.0")
        if not isinstance(owner, Body):
            for layer in _READERS:
                features.rewrite(weights, own, path + layer)
            features.rewrite(weights, own, f"{path}twins", "weights.0", "biases.0")
            return
        features.rewrite(weights, own, f"{path}mlp.layers.0")
        goals.rewrite(weights, own, f"{path}hyper.code.layers.0")
        if owner.hyper is not None:
            _adapt_hyper_layer(weights, own, path, len(owner.mlp.layers), features)

    def _columns(
        self, old_widths: dict[int, int], widths: dict[int, int], offered: Weights, own: Weights
    ) -> "_Columns":
        starts = dict(zip(old_widths, np.cumsum([0, *old_widths.values()]), strict=False))
        sources, scales, offsets = [np.zeros(0, int)], [torch.ones(0)], [torch.zeros(0)]
        for index, width in widths.items():
            old, places = self.sources.get(index, NONE), np.full(width, NONE)
            scale, offset = torch.ones(width), torch.zeros(width)
            if old in starts:
                same = width == old_widths[old]
                places = (
                    np.arange(width)
                    if same
                    else _places(self.old.sensors[old], self.new.sensors[index])
                )
                mean, std = (offered.get(f"inputs.parts.{old}.{name}") for name in ("mean", "std"))
                if (
                    mean is not None
                    and std is not None
                    and len(mean) == old_widths[old]
                    and f"inputs.parts.{index}.mean" not in own
                ):
                    scale, offset = _as_a_line(mean[places], std[places])
                places = np.where(places == NONE, NONE, places + starts[old])
            sources, scales, offsets = [*sources, places], [*scales, scale], [*offsets, offset]
        return _Columns(
            np.concatenate(sources), torch.cat(scales), torch.cat(offsets), sum(old_widths.values())
        )


def _matches(old: Sequence[Sensor], new: Sequence[Sensor]) -> dict[int, int]:
    """By name, then by shape. Only a sensor with no name to go by is matched by its size."""

    def cost(was: Sensor, now: Sensor) -> tuple[int, ...] | None:
        resizes = now.kind in ("vector", "entities")
        if (was.kind, was.choices) != (now.kind, now.choices) or not (
            resizes or was.shape == now.shape
        ):
            return None
        # Unity puts a vector sensor's size in its name.
        named = (
            len({re.sub(r"StackingSensor_size\d+_|_size\d+", "", s.name) for s in (was, now)}) == 1
        )
        growth = now.shape[-1] - was.shape[-1]
        if (
            (named and not _is_unnamed(was))
            or was.shape == now.shape
            or _is_unnamed(was)
            or len(old) == len(new) == 1
        ):
            return not named or _is_unnamed(was), growth < 0, abs(growth), was.name != now.name
        return None

    costs = [
        (c, j, i) for j, was in enumerate(old) for i, now in enumerate(new) if (c := cost(was, now))
    ]
    sources: dict[int, int] = {}
    for _, j, i in sorted(costs):
        if i not in sources and j not in sources.values():
            sources[i] = j
    return sources


def _is_unnamed(sensor: Sensor) -> bool:
    return bool(re.fullmatch(r"obs_\d+", sensor.name))


def _lists(sensors: Sequence[Sensor]) -> list[int]:
    return [i for i, s in enumerate(sensors) if s.kind == "entities" and all(s.shape)]


def _width(sensor: Sensor) -> int:
    return sum(stop - start for start, stop in sensor.choices) or sensor.shape[0]


def _frames(sensor: Sensor) -> int:
    stacked = re.match(r"StackingSensor_size(\d+)_", sensor.name)
    return int(stacked[1]) if stacked else 1


def _places(old: Sensor, new: Sensor) -> Array:
    """For each value of a vector, its place in the old one. The newest frame comes last."""
    frames = _frames(new)
    before = frames if _is_unnamed(old) and old.shape[0] % frames == 0 else _frames(old)
    size = old.shape[0] // before
    frame, place = np.divmod(np.arange(new.shape[0]), new.shape[0] // frames)
    frame += before - frames
    return np.where((frame >= 0) & (place < size), frame * size + place, NONE)


def _as_a_line(mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
    """A normaliser's scale and offset. Its clipping is kept only for values that are 0 or 1."""
    at_0, at_1 = (((x - mean) / std).clamp(-5, 5) for x in (0, 1))
    binary = torch.isclose(std.square(), mean * (1 - mean), rtol=0.05, atol=0.005) & (
        abs(mean - 0.5) <= 0.5
    )
    return torch.where(binary, at_1 - at_0, 1 / std), torch.where(binary, at_0, -mean / std)


def _renumber(weights: Weights, prefix: str, moves: dict[int, int]) -> None:
    """Move the numbered layers under `prefix`, and drop those that have no new place."""
    for key, value in [(key, weights.pop(key)) for key in list(weights) if key.startswith(prefix)]:
        number, _, rest = key.removeprefix(prefix).partition(".")
        if int(number) in moves:
            weights[f"{prefix}{moves[int(number)]}.{rest}"] = value


def _adapt_hyper_layer(
    weights: Weights, own: Weights, path: str, depth: int, features: _Columns
) -> None:
    """A first goal makes the last layer a hypernetwork's, which at first ignores that goal."""
    maker, last = f"{path}hyper.weights", f"{path}mlp.layers.{depth}"
    if f"{last}.weight" in weights and f"{maker}.weight" not in weights:
        weights[f"{maker}.weight"] = torch.zeros(own[f"{maker}.weight"].shape)
        weights[f"{maker}.bias"] = weights[f"{last}.weight"].T.flatten()
        weights[f"{path}hyper.bias"] = weights[f"{last}.bias"]
    elif not depth and f"{maker}.weight" in weights:  # It reads the features itself.
        outputs = len(weights[f"{path}hyper.bias"])
        for key in (f"{maker}.weight", f"{maker}.bias"):
            if len(weights[key]) == features.old_width * outputs:
                by_input = weights[key].unflatten(0, (-1, outputs)).movedim(0, -1)
                weights[key] = (
                    (features.taken(by_input) * features.scale).movedim(-1, 0).flatten(0, 1)
                )


def _action_heads(offered: Weights, old: ActionSpec, new: ActionSpec) -> Weights:
    if str(old) == str(new):
        return {}
    heads: Weights = {}
    width = next(
        offered[key].shape[1] for key in ("mean.weight", "logits.weight") if key in offered
    )
    for key, shape, fill in (
        *((f"{head}.weight", (new.continuous, width), 0.0) for head in ("mean", "log_std_head")),
        ("mean.bias", (new.continuous,), 0.0),
        ("log_std_head.bias", (new.continuous,), _NEW_LOG_STD),
        ("log_std", (new.continuous,), _NEW_LOG_STD),
    ):
        heads[key], kept = torch.full(shape, fill), min(old.continuous, new.continuous)
        if key in offered:
            heads[key][:kept] = offered[key].view(-1, *shape[1:])[:kept]
    heads["log_std"] = heads["log_std"][None]

    rows = []  # for each branch, [choices, width + 1]: the weights, and then the bias
    for span, size in zip_longest(old.spans[: len(new.branches)], new.branches):
        known = torch.zeros(1, width + 1)
        if span:
            known = torch.cat(
                [offered["logits.weight"][span], offered["logits.bias"][span, None]], 1
            )
        unlikely = known.mean(0)  # The mean logit is never above the best, whatever the state.
        unlikely[-1] -= _UNLIKELY
        rows.append(torch.cat([known, unlikely.expand(size, -1)])[:size])
    if rows:
        heads |= {"logits.weight": torch.cat(rows)[:, :-1], "logits.bias": torch.cat(rows)[:, -1]}
    return heads
