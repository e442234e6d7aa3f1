"""Environment parameters: constants, or samplers that are drawn from for each episode."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Any, Literal, Self, TypeAlias

import numpy as np
from pydantic import BeforeValidator, model_validator

from pipeline.data.arrays import Array
from pipeline.settings.base import NonNegative, Settings, invalid


class Sampler(Settings):
    #: Only Unity uses this: it does its own sampling. -1 derives one from the run's seed.
    seed: int

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        raise NotImplementedError

    def mean_value(self) -> float:
        raise NotImplementedError

    @property
    def is_a_fraction(self) -> bool:
        """Whether it gives values from -1 to 1 that are not whole, as for a rate or a chance.

        Those are not rounded, since games often write such a value's default as `0`.
        """
        return _outline(self)[0]

    def mean_given(self, to_an_integer: bool) -> float:
        """The mean of what the game gets."""
        return _outline(self)[1] if to_an_integer and not self.is_a_fraction else self.mean_value()


@lru_cache(256)
def _outline(sampler: Sampler) -> tuple[bool, float]:
    """Whether it gives fractions, and the mean of its values once they are rounded."""
    values = sampler.draw(np.random.default_rng(0), 4096)
    return bool(abs(values).max() <= 1 and (values % 1).any()), float(values.round().mean())


class Constant(Sampler):
    block = "constant"
    sampler_type: Literal["constant"]
    value: float

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        return np.full(count, self.value)

    def mean_value(self) -> float:
        return self.value


class Uniform(Sampler):
    block = "uniform"
    sampler_type: Literal["uniform"]
    min_value: float
    max_value: float

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_value > self.max_value:
            raise invalid("min_value", f"should be at most max_value ({self.max_value:g}).")
        return self

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        return rng.uniform(self.min_value, self.max_value, count)

    def mean_value(self) -> float:
        return (self.min_value + self.max_value) / 2


class Gaussian(Sampler):
    block = "gaussian"
    sampler_type: Literal["gaussian"]
    mean: float
    st_dev: NonNegative

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        return rng.normal(self.mean, self.st_dev, count)

    def mean_value(self) -> float:
        return self.mean


class MultiRange(Sampler):
    """Uniform over several intervals, so each is chosen in proportion to its length."""

    block = "multirangeuniform"
    sampler_type: Literal["multirangeuniform"]
    intervals: tuple[tuple[float, float], ...]

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if not self.intervals or any(low > high for low, high in self.intervals):
            raise invalid("intervals", "should be one or more pairs [low, high], with low <= high.")
        return self

    def _shares(self) -> Array:
        lengths = np.diff(self.intervals)[:, 0] + 1e-12  # Even if all are single points.
        return np.asarray(lengths / lengths.sum())

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        low, high = rng.choice(self.intervals, count, p=self._shares()).T
        return np.asarray(rng.uniform(low, high))

    def mean_value(self) -> float:
        return float(np.mean(self.intervals, axis=1) @ self._shares())


class Span(Settings):
    """A parameter's easy value, and the value or range that is the real task."""

    easy: float
    target: float | tuple[float, float]


_SAMPLERS = {kind.block: kind for kind in (Constant, Uniform, Gaussian, MultiRange)}


def sampler_of(given: Any) -> Any:
    """Read a number, or a block whose arguments are flat or under `sampler_parameters`."""
    if isinstance(given, Sampler):
        return given
    if not isinstance(given, Mapping):
        return Constant.model_validate({"value": given})
    flat = dict(given)
    nested = flat.pop("sampler_parameters", None) or {}
    if not isinstance(nested, Mapping):
        raise invalid("sampler_parameters", f"should be a block of settings, not {nested!r:.80}.")
    kind = str(flat.get("sampler_type"))
    if kind not in _SAMPLERS:
        raise invalid("sampler_type", f"should be one of {', '.join(map(str, _SAMPLERS))}.")
    return _SAMPLERS[kind].model_validate({**flat, **nested})


AnySampler = Annotated[Sampler, BeforeValidator(sampler_of)]
Parameters: TypeAlias = Mapping[str, Sampler]
