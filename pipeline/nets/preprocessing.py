"""From raw observations and actions to what a network takes. Nothing here has a gradient."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.data.arrays import Array, in_chunks
from pipeline.data.specs import ActionSpec, BehaviorSpec, Sensor
from pipeline.data.teams import TeamSpec

#: The least deviation, in itself and as a share of the mean. Below it, variation is taken for
#: rounding error, which must not be magnified to the size of a signal.
_LEAST_STD, _LEAST_RELATIVE_STD = 1e-4, 1e-6


class Normalizer(nn.Module):
    """clip((x - mean) / std, -5, 5), with the mean and deviation of all the rows seen so far.

    A feature that has never varied has no scale to learn, so its `std` is 1.
    """

    mean: Tensor
    std: Tensor
    totals: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("std", torch.ones(size))
        # Count, mean and sum of squared deviations, in doubles: a run adds millions of rows.
        self.register_buffer("totals", torch.zeros(3, size, dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean).div_(self.std).clamp_(-5.0, 5.0)

    def see(self, column: Array, rows: Array) -> None:
        """Those rows of a table's column, without a copy of them all."""
        for chunk in in_chunks(rows, self.totals[0].nbytes):
            self.update(column[chunk])

    def update(self, rows: Array) -> None:
        """Merge these rows' moments into the totals (Chan et al. 1979)."""
        if not len(rows):
            return
        x = torch.from_numpy(rows).to(self.totals)
        count, mean, squares = self.totals
        centre = x.mean(0)
        shift, share = centre - mean, len(x) / (count + len(x))
        squares += (x - centre).square().sum(0) + shift.square() * count * share
        mean += shift * share
        count += len(x)
        least = (mean.abs() * _LEAST_RELATIVE_STD).clamp(min=_LEAST_STD)
        self.mean.copy_(mean)
        self.std.copy_(torch.where(squares > 0, (squares / count).sqrt().maximum(least), 1.0))


class OneHot(nn.Module):
    """[N, n] whole numbers, as floats, to their one-hot codes side by side."""

    repeat: Tensor
    values: Tensor

    def __init__(self, ranges: Sequence[tuple[int, int]]) -> None:
        super().__init__()
        owner = np.repeat(np.arange(len(ranges)), [stop - start for start, stop in ranges])
        values = [float(value) for start, stop in ranges for value in range(start, stop)]
        self.register_buffer("repeat", torch.eye(len(ranges))[:, owner], persistent=False)
        self.register_buffer("values", torch.tensor(values), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        gap = x @ self.repeat - self.values  # Spelled with operators that Unity has.
        return (gap * gap < 0.25).float()


class Preprocessor(nn.Module):
    """Normalises vectors, if asked to, and makes categories one-hot. Images stay as they are.

    Observations beyond its sensors are dropped, which is how a policy never sees a critic's.
    """

    def __init__(self, sensors: Sequence[Sensor], normalize: bool) -> None:
        super().__init__()

        def part(sensor: Sensor) -> nn.Module:
            if sensor.kind == "categories":
                return OneHot(sensor.choices)
            return Normalizer(sensor.shape[0]) if sensor.is_normalized(normalize) else nn.Identity()

        self.parts = nn.ModuleList(map(part, sensors))

    def forward(self, obs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(part(x) for part, x in zip(self.parts, obs, strict=False))

    def beside(
        self, other: "Preprocessor", theirs: Sequence[Tensor], obs: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        """Its results, which share the memory of `other`'s wherever they would be the same."""
        if type(self) is not Preprocessor or type(other) is not Preprocessor:
            return tuple(self(obs))
        sensors = zip(self.parts, other.parts, theirs, obs, strict=False)
        return tuple(done if _alike(ours, its) else ours(x) for ours, its, done, x in sensors)

    def update(self, obs: Sequence[Array], rows: Array) -> None:
        for part, values in zip(self.parts, obs, strict=False):
            if isinstance(part, Normalizer):
                part.see(values, rows)


def _alike(first: nn.Module, second: nn.Module) -> bool:
    if not (isinstance(first, Normalizer) and isinstance(second, Normalizer) and first.mean.is_cpu):
        return False
    return torch.equal(first.mean, second.mean) and torch.equal(first.std, second.std)


class TeamPreprocessor(Preprocessor):
    """Keeps a team's padding out of the normalisers, and leaves it zero."""

    owned: Tensor

    def __init__(self, spec: TeamSpec, normalize: bool) -> None:
        super().__init__(spec.sensors, normalize)
        self._owned = spec.owned
        self.register_buffer("owned", torch.tensor(self._owned), persistent=False)

    def forward(self, obs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        owned = self.owned[obs[0][:, 0].long()]
        return tuple(
            x * owned[:, i, None] if isinstance(self.parts[i], Normalizer) else x
            for i, x in enumerate(super().forward(obs))
        )

    def update(self, obs: Sequence[Array], rows: Array) -> None:
        owned = self._owned[obs[0][rows, 0].astype(int)]
        for i, part in enumerate(self.parts):
            if isinstance(part, Normalizer):
                part.see(obs[i], rows[owned[:, i]])


def preprocessor_for(spec: BehaviorSpec, normalize: bool) -> Preprocessor:
    if isinstance(spec, TeamSpec):
        return TeamPreprocessor(spec, normalize)
    return Preprocessor(spec.sensors, normalize)


class ActionPreprocessor(nn.Module):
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
