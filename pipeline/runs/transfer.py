"""Fitting trained weights to a game whose sensors or actions have changed.

New inputs get zero weight and new actions start unlikely, so the policy first acts as it did.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.data.arrays import NONE, Array
from pipeline.data.specs import ActionSpec, BehaviorSpec, Sensor
from pipeline.nets.encoders import Body, Encoder, EntityEncoder
from pipeline.nets.policy import Policy
from pipeline.runs.game_changes import Changes, match_sensors, old_places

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

    def extended(self, source: Array, scale: Tensor, offset: Tensor) -> "_Columns":
        lines = torch.cat([self.scale, scale]), torch.cat([self.offset, offset])
        return _Columns(np.append(self.source, source), *lines, self.old_width)

    def followed_by(self, old: int, new: int) -> "_Columns":
        """With a block of inputs after them, which is kept as far as it was there."""
        source = np.where(np.arange(new) < old, self.old_width + np.arange(new), NONE)
        columns = self.extended(source, torch.ones(new), torch.zeros(new))
        return replace(columns, old_width=self.old_width + old)

    def taken(self, weight: Tensor) -> Tensor:
        return weight[..., self.source] * torch.tensor(self.source != NONE)


def load_weights(
    network: nn.Module,
    offered: Weights,
    old: BehaviorSpec,
    new: BehaviorSpec,
    changes: Changes | None = None,
) -> dict[str, bool]:
    """Load weights that were trained for `old` into a network for `new`.

    Returns, for each layer, whether it fitted once it was adapted. The others stay as they are.
    """
    own = {key: value.cpu() for key, value in network.state_dict().items()}
    adapter = _Adapter(offered, own, old.sensors, new.sensors, changes or {})
    for path, module in network.named_modules():
        for name, encoder in module.named_children():
            if isinstance(encoder, Encoder) and offered:
                adapter.adapt(module, f"{path}.".lstrip("."), name)
    weights = adapter.weights
    if isinstance(network, Policy):
        weights |= _action_heads(offered, old.actions, new.actions)
    layers: dict[str, bool] = {}
    for key, value in own.items():
        layer = key.rpartition(".")[0] or key
        fits = key in weights and weights[key].shape == value.shape
        layers[layer] = layers.get(layer, True) and fits
    fitting = {key: weights[key] for key in own if layers[key.rpartition(".")[0] or key]}
    network.load_state_dict(fitting, strict=False)
    return layers


class _Adapter:
    """Makes `weights` for the `new` sensors from those `offered`. `own` are the network's now."""

    def __init__(
        self,
        offered: Weights,
        own: Weights,
        old: Sequence[Sensor],
        new: Sequence[Sensor],
        changes: Changes,
    ) -> None:
        self.offered, self.own, self.old, self.new = offered, own, old, new
        self.changes = changes
        self.sources = match_sensors(old, new)
        self.weights = {k: value for k, value in offered.items() if not k.startswith("inputs.")}
        for index, source in self.sources.items():  # New values have no statistics yet.
            for name in ("mean", "std", "totals"):
                key, values = f"inputs.parts.{index}.{name}", self._statistic(source, name)
                if key in own and values is not None:
                    places = old_places(old[source], new[index], changes)
                    self.weights[key] = values[..., places].where(
                        torch.tensor(places != NONE), own[key]
                    )

    def adapt(self, owner: nn.Module, path: str, name: str) -> None:
        """Rewrite the layers of the encoder `owner.name`, and the first layers that read it."""
        encoder, inside = getattr(owner, name), f"{path}{name}."
        used = [i for i, sensor in enumerate(self.old) if all(sensor.shape)]
        had_attention = f"{inside}entities.out.bias" in self.offered
        old_lists = [i for i in used if self.old[i].kind == "entities" and had_attention]
        old_others = [i for i in used if i not in old_lists]
        self._move(f"{inside}parts.", old_others, encoder.others)
        self._move(f"{inside}entities.embeddings.", old_lists, encoder.lists)
        for place, index in enumerate(encoder.lists):
            if (key := f"{inside}entities.embeddings.{place}.weight") in self.weights:
                places = old_places(self.old[self.sources[index]], self.new[index], self.changes)
                self.weights[key] = self.weights[key][:, places] * torch.tensor(places != NONE)

        widths = {i: part.width for i, part in zip(encoder.others, encoder.parts, strict=True)}
        old_widths = {
            i: self._old_width(i, f"{inside}parts.{place}.", widths)
            for place, i in enumerate(old_others)
        }
        context = self._columns(old_widths, widths)
        features = context.followed_by(
            old=EntityEncoder.width if old_lists else 0,
            new=EntityEncoder.width if encoder.lists else 0,
        )
        self._rewrite(context, f"{inside}entities.context.layers.0")
        if isinstance(owner, Body):
            old_goals = {i: width for i, width in old_widths.items() if self.old[i].goal}
            goals = {i: width for i, width in widths.items() if self.new[i].goal}
            self._rewrite(features, f"{path}mlp.layers.0")
            self._rewrite(self._columns(old_goals, goals), f"{path}hyper.code.layers.0")
            if owner.hyper is not None:
                _adapt_hyper_layer(self.weights, self.own, path, len(owner.mlp.layers), features)
        else:
            for layer in _READERS:
                self._rewrite(features, path + layer)
            self._rewrite(features, f"{path}twins", "weights.0", "biases.0")

    def _statistic(self, source: int, name: str) -> Tensor | None:
        values = self.offered.get(f"inputs.parts.{source}.{name}")
        if values is None or values.shape[-1:] != self.old[source].shape:
            return None
        return values

    def _move(self, prefix: str, old: list[int], new: list[int]) -> None:
        """The layers under `prefix` are numbered as those sensors were listed, and now are."""
        moves = {self.sources.get(index): place for place, index in enumerate(new)}
        keys = [key for key in self.weights if key.startswith(prefix)]
        for key, value in [(key, self.weights.pop(key)) for key in keys]:
            number, _, rest = key.removeprefix(prefix).partition(".")
            if int(number) < len(old) and old[int(number)] in moves:
                self.weights[f"{prefix}{moves[old[int(number)]]}.{rest}"] = value

    def _old_width(self, source: int, part: str, widths: dict[int, int]) -> int:
        """How many features an old sensor's own layers, under `part`, gave."""
        if f"{part}dense.bias" in self.offered:
            return len(self.offered[f"{part}dense.bias"])
        if any(key.startswith(part) for key in self.offered):  # A user's encoder, as it is now.
            return next((w for i, w in widths.items() if self.sources.get(i) == source), 0)
        sensor = self.old[source]
        return sum(stop - start for start, stop in sensor.choices) or sensor.shape[0]

    def _columns(self, old_widths: dict[int, int], widths: dict[int, int]) -> _Columns:
        """For features that stand side by side. Both give each sensor's width, by its index."""
        starts = dict(zip(old_widths, np.cumsum([0, *old_widths.values()]), strict=False))
        columns = _Columns(
            np.zeros(0, int), torch.ones(0), torch.zeros(0), sum(old_widths.values())
        )
        for index, width in widths.items():
            source, places = self.sources.get(index, NONE), np.full(width, NONE)
            scale, offset = torch.ones(width), torch.zeros(width)
            if source in starts:
                places = np.arange(width)
                if (width,) == self.new[index].shape and self.new[index].kind == "vector":
                    places = old_places(self.old[source], self.new[index], self.changes)
                mean, std = self._statistic(source, "mean"), self._statistic(source, "std")
                # What was normalised and no longer is has that done by the layer itself.
                if (
                    mean is not None
                    and std is not None
                    and f"inputs.parts.{index}.mean" not in self.own
                ):
                    scale, offset = _as_a_line(mean[places], std[places])
                places = np.where(
                    (places >= 0) & (places < old_widths[source]), places + starts[source], NONE
                )
            columns = columns.extended(places, scale, offset)
        return columns

    def _rewrite(
        self, columns: _Columns, layer: str, weight: str = "weight", bias: str = "bias"
    ) -> None:
        """Inputs beyond `columns` are an action's. If those have changed, the layer is dropped."""
        weights, weight, bias = self.weights, f"{layer}.{weight}", f"{layer}.{bias}"
        if (old := weights.pop(weight, None)) is None:
            return
        rest = self.own[weight].shape[-1] - len(columns.source) if weight in self.own else 0
        if old.shape[-1] == columns.old_width + rest:
            columns = columns.followed_by(rest, rest)
            taken = columns.taken(old)
            weights[bias] = weights[bias] + (taken @ columns.offset).view_as(weights[bias])
            weights[weight] = taken * columns.scale


def _as_a_line(mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
    """A normaliser's scale and offset. Its clipping is kept only for values that are 0 or 1."""
    at_0, at_1 = (((x - mean) / std).clamp(-5, 5) for x in (0, 1))
    has_bernoulli_variance = torch.isclose(std.square(), mean * (1 - mean), rtol=0.05, atol=0.005)
    binary = has_bernoulli_variance & (mean >= 0) & (mean <= 1)
    return torch.where(binary, at_1 - at_0, 1 / std), torch.where(binary, at_0, -mean / std)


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
        ("mean.weight", (new.continuous, width), 0.0),
        ("log_std_head.weight", (new.continuous, width), 0.0),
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
