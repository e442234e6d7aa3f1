"""Search spaces: the ready ones in `conf/spaces.yaml`, and drawing values from any."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hydra.core.override_parser.types import IntervalSweep, Override, Transformer
from omegaconf import DictConfig

from pipeline.cli.composing import plain
from pipeline.cli.overrides import can_be_typed, key_of
from pipeline.cli.trainer_file import TrainerFile
from pipeline.errors import PipelineError
from pipeline.settings import conf_file

if TYPE_CHECKING:
    from optuna import Trial


def ready_space(
    config: DictConfig, overrides: Sequence[str], file: TrainerFile | None
) -> list[str]:
    """Sweep overrides for each learner's ready space, without the keys that `overrides` fix."""
    values, given, space = plain(config), set(map(key_of, overrides)), []
    # A behaviour with no `_target_` follows `algo`.
    learners = {f"behaviors.{name}": block for name, block in values["behaviors"].items()}
    for prefix, algo in ({"algo": values.get("algo")} | learners).items():
        if not algo or "_target_" not in algo:
            continue
        if not can_be_typed(prefix):
            raise PipelineError(
                f"{prefix}: Hydra cannot override a name with a space or a leading digit. Search "
                "this behaviour in a file of its own, or name the keys to search."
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
                space.append(f"++{full_key}={sweep}")
    return space


def _batch_fits(algo: dict[str, Any]) -> bool:
    return float(algo.get("batch_size", 0)) <= float(algo.get("buffer_size", math.inf))


def suggest(trial: "Trial", override: Override) -> Any:
    """A value for a sweep override. Asked again, a trial gives the value that it gave before."""
    key = override.key_or_group
    if override.is_interval_sweep():
        (low, high), log = interval_ends(override), is_logarithmic(override)
        if isinstance(low, int) and isinstance(high, int):
            return trial.suggest_int(key, low, high, log=log)
        # People read and copy these values, so each is rounded to about 1% of the width or less.
        digits = 3 + round(math.log10(max(abs(low), abs(high)) / (high - low)))
        value = float(f"{trial.suggest_float(key, low, high, log=log):.{digits}g}")
        return min(max(value, low), high)
    values: list[Any] = list(override.sweep_iterator(Transformer.encode))
    if override.is_range_sweep():  # Its values have an order, which the sampler can use.
        return sorted(values)[trial.suggest_int(key, 0, len(values) - 1)]
    return trial.suggest_categorical(key, values)


def is_logarithmic(override: Override) -> bool:
    return isinstance(sweep := override.value(), IntervalSweep) and "log" in sweep.tags


def interval_ends(override: Override) -> tuple[float, float]:
    sweep = override.value()
    assert isinstance(sweep, IntervalSweep) and sweep.start is not None and sweep.end is not None
    if sweep.start >= sweep.end:
        raise PipelineError(f"{override.key_or_group}: give an interval's lower end first.")
    if is_logarithmic(override) and sweep.start <= 0:
        raise PipelineError(f"{override.key_or_group}: a log interval must start above 0.")
    return sweep.start, sweep.end
