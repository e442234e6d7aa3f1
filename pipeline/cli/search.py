"""What a search adds to a sweep: a ready space before it, and a confirmation after."""

import logging
from collections.abc import Sequence
from typing import Any

from omegaconf import OmegaConf

from pipeline.cli.command import Command
from pipeline.cli.jobs import FAILED_SCORE, score
from pipeline.cli.overrides import (
    command_for,
    compose,
    key_of,
    normalised,
    parsed,
    plain,
    without_sweep_keys,
)
from pipeline.errors import PipelineError
from pipeline.settings import conf_file
from pipeline.tracking.run import Identity, Run

log = logging.getLogger(__name__)

#: Seeds this far from the search's own are fresh.
_FRESH = 100_000


def ready_space(overrides: Sequence[str], config_dir: str | None) -> list[str]:
    """The algorithm's search space, for a search that was given none."""
    if any(override.is_sweep_override() for override in parsed(overrides)):
        return []
    config = compose(overrides, config_dir)
    sweeper, given = config.hydra.sweeper, {key_of(override) for override in overrides}
    if "optuna" not in sweeper._target_.lower() or sweeper.params:
        return []
    space = conf_file("spaces").get(config.algo.name)
    if space is None:
        raise PipelineError(
            f"There is no ready search space for {config.algo.name}. Give one, as in "
            "'algo.learning_rate=tag(log,interval(1e-4,1e-2))'."
        )
    return [f"++{key}={values}" for key, values in space.items() if key not in given]


def confirm(
    run: Run, parent: Identity, fixed: list[str], config_dir: str | None, seeds: int
) -> None:
    """Train the winner again on fresh seeds: the best of many scores is partly luck."""
    results: Any = OmegaConf.load(run.folder / "optimization_results.yaml")
    if results.best_value <= FAILED_SCORE / 1e6:
        raise PipelineError("Every trial of the search failed.")
    best = [normalised(f"{key}={value}") for key, value in results.best_params.items()]
    own = without_sweep_keys(fixed) + best
    repeat = command_for(own, config_dir)
    command = Command.of(plain(compose(own, config_dir)), own)
    link = {"uid": parent.uid, "name": parent.name}
    identity = Identity(
        "best, on fresh seeds", parent.experiment, "", link, {"search": "confirmation"}
    )
    fresh = range(command.settings.seed + _FRESH, command.settings.seed + _FRESH + seeds)
    confirmed = score(command, identity, run.folder / "best", fresh, own, config_dir)
    run.tags(
        {f"best.{key_of(key)}": value for key, value in results.best_params.items()}
        | {"best.command": repeat}
    )
    run.metrics({"Search/Best Score": results.best_value, "Search/Confirmed Score": confirmed}, 0)
    run.summarise(eval_return=confirmed, search_score=results.best_value, best_command=repeat)
    log.info(
        "The best trial scored %.4g, and %.4g on %s. To repeat it:\n%s",
        *(results.best_value, confirmed, f"{seeds} fresh seed{'s' * (seeds > 1)}", repeat),
    )
