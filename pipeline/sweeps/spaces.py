"""Search spaces: the ready ones in `conf/spaces.yaml`, and drawing values from any."""

import math
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from hydra.core.override_parser.types import IntervalSweep, Transformer

from pipeline.errors import PipelineError
from pipeline.mlagents.trainer_file import TrainerFile
from pipeline.settings.defaults import conf_file
from pipeline.settings.nested import Block
from pipeline.settings.overrides import Override

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution


def ready_space(values: Block, given: Collection[str], file: TrainerFile | None) -> list[Override]:
    """Each learner's ready space, without the keys that the user has `given`."""
    space = []
    # A behaviour with no `_target_` follows `algo`.
    learners = {f"behaviors.{name}": block for name, block in values["behaviors"].items()}
    for prefix, algo in ({"algo": values["algo"]} | learners).items():
        if not algo or "_target_" not in algo:
            continue
        if prefix.count(".") > 1:
            raise PipelineError(
                f"{prefix}: an override cannot name a behaviour that has a dot. Search this "
                "behaviour in a file of its own, or name the keys to search."
            )
        if algo["name"] not in conf_file("spaces"):
            raise PipelineError(
                f"There is no ready search space for {algo['name']}. Give one, as in "
                f'"{prefix}.learning_rate=tag(log,interval(1e-4,1e-2))".'
            )
        fixed = {key: value for key, value in algo.items() if f"{prefix}.{key}" in given}
        for key, sweep in conf_file("spaces")[algo["name"]].items():
            full_key = f"{prefix}.{key}"
            if isinstance(sweep, list):
                fitting = [value for value in sweep if _batch_fits(fixed | {key: value})]
                # If none fits, the fixed size does.
                fitting = fitting or [fixed.get("batch_size") or fixed["buffer_size"]]
                sweep = f"choice({','.join(map(str, fitting))})"
            if full_key not in given and (file is None or full_key in file.places):
                space.append(Override(full_key, sweep))
    return space


def _batch_fits(algo: Block) -> bool:
    return float(algo.get("batch_size", 0)) <= float(algo.get("buffer_size", math.inf))


class Dimension:
    """One searched key, between the values that a job takes and the points that Optuna draws."""

    def __init__(self, override: Override) -> None:
        self.key, self._override, sweep = override.key, override, override.parsed.value()
        self.is_logarithmic = isinstance(sweep, IntervalSweep) and "log" in sweep.tags
        self._is_interval = isinstance(sweep, IntervalSweep)
        self._values: list[Any] = corners(override)
        if not self._is_interval:
            self._values = list(override.parsed.sweep_iterator(Transformer.encode))
        if override.parsed.is_range_sweep():
            self._values.sort()

    @property
    def distribution(self) -> "BaseDistribution":
        from optuna import distributions

        if self._override.parsed.is_range_sweep():  # Its values have an order, which helps.
            return distributions.IntDistribution(0, len(self._values) - 1)
        if not self._is_interval:
            return distributions.CategoricalDistribution(self._values)
        low, high = self._values
        if isinstance(low, int) and isinstance(high, int):
            return distributions.IntDistribution(low, high, log=self.is_logarithmic)
        return distributions.FloatDistribution(low, high, log=self.is_logarithmic)

    def value_at(self, point: Any) -> Any:
        if self._override.parsed.is_range_sweep():
            return self._values[point]
        if not (self._is_interval and isinstance(point, float)):
            return point
        # People read and copy these values, so each is rounded to about 1% of the width or less.
        low, high = self._values
        digits = 3 + round(math.log10(max(abs(low), abs(high)) / (high - low)))
        return min(max(float(f"{point:.{digits}g}"), low), high)

    def point_of(self, value: Any) -> Any:
        return self._values.index(value) if self._override.parsed.is_range_sweep() else value


def corners(override: Override) -> list[Any]:
    """An interval's two ends, or else the first and the last of its values."""
    sweep = override.parsed.value()
    if not isinstance(sweep, IntervalSweep):
        options = override.options()
        return [options[0].text, options[-1].text]
    assert sweep.start is not None and sweep.end is not None
    if sweep.start >= sweep.end:
        raise PipelineError(f"{override.key}: give an interval's lower end first.")
    if "log" in sweep.tags and sweep.start <= 0:
        raise PipelineError(f"{override.key}: a log interval must start above 0.")
    return [sweep.start, sweep.end]
