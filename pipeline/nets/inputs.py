"""From raw observations and actions to what a network takes. Nothing here has a gradient."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.data.arrays import Array
from pipeline.data.specs import ActionSpec, Sensor


class Normaliser(nn.Module):
    """clip((x - mean) / std, -5, 5). The statistics start at mean 0, variance 1 and count 1."""

    mean: Tensor
    std: Tensor
    totals: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("std", torch.ones(size))
        # Count, mean and sum of squared deviations, in doubles: a run adds millions of rows.
        self.register_buffer("totals", torch.tensor([[1.0], [0.0], [1.0]]).double().repeat(1, size))

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.std).clamp(-5.0, 5.0)

    def learn(self, rows: Array) -> None:
        x = torch.from_numpy(rows).to(self.totals)
        count, mean, squares = self.totals
        before = x - mean
        count += len(x)
        mean += before.sum(0) / count
        squares += (before * (x - mean)).sum(0)
        self.mean.copy_(mean)
        self.std.copy_((squares / count).sqrt())


class OneHot(nn.Module):
    """[N, n] whole numbers, as floats, to their one-hot codes side by side."""

    spread: Tensor
    values: Tensor

    def __init__(self, ranges: Sequence[tuple[int, int]]) -> None:
        super().__init__()
        owner = np.repeat(np.arange(len(ranges)), [stop - start for start, stop in ranges])
        values = [float(value) for start, stop in ranges for value in range(start, stop)]
        self.register_buffer("spread", torch.eye(len(ranges))[:, owner], persistent=False)
        self.register_buffer("values", torch.tensor(values), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        gap = x @ self.spread - self.values  # Spelled with operators that Unity has.
        return (gap * gap < 0.25).float()


class Inputs(nn.Module):
    """Normalises vectors, if asked to, and makes categories one-hot. Images stay as they are."""

    def __init__(self, sensors: Sequence[Sensor], normalize: bool) -> None:
        super().__init__()

        def part(sensor: Sensor) -> nn.Module:
            if sensor.kind == "categories":
                return OneHot(sensor.choices)
            # A goal keeps its own scale, so that a one-hot goal stays one.
            scaled = normalize and sensor.kind == "vector" and not sensor.goal
            return Normaliser(sensor.shape[0]) if scaled else nn.Identity()

        self.parts = nn.ModuleList(map(part, sensors))

    def forward(self, obs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(part.forward(x) for part, x in zip(self.parts, obs, strict=True))

    def learn(self, obs: Sequence[Array], rows: Array) -> None:
        for part, values in zip(self.parts, obs, strict=True):
            if isinstance(part, Normaliser):
                part.learn(values[rows])


class ActionInputs(nn.Module):
    """An action as a vector: its continuous part scaled to -1..1, then its branches one-hot."""

    middle: Tensor
    reach: Tensor

    def __init__(self, spec: ActionSpec) -> None:
        super().__init__()
        self.width = spec.continuous + spec.choices
        self.one_hot = OneHot([(0, size) for size in spec.branches])
        self.register_buffer("middle", torch.tensor(spec.middle), persistent=False)
        self.register_buffer("reach", torch.tensor(spec.reach).clamp(min=1e-9), persistent=False)

    def unit(self, continuous: Tensor) -> Tensor:
        return (continuous - self.middle) / self.reach

    def forward(self, continuous: Tensor, discrete: Tensor) -> Tensor:
        return torch.cat([self.unit(continuous), self.one_hot(discrete.float())], 1)
