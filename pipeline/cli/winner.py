"""A search's winner, trained again on fresh seeds, since the best of many scores is partly luck."""

import logging
from collections.abc import Sequence
from typing import Any

from pipeline import shell
from pipeline.cli.command import Command
from pipeline.cli.composing import compose, plain, typed_by_user
from pipeline.cli.jobs import FAILED_SCORE, train_seeds
from pipeline.cli.overrides import command_for, key_of, without_sweep_keys
from pipeline.cli.trainer_file import TrainerFile
from pipeline.errors import PipelineError
from pipeline.files import write_yaml
from pipeline.nested import flattened, within
from pipeline.tracking.run import Identity, Run

log = logging.getLogger(__name__)
#: Seeds this far from the search's own are fresh.
_FRESH = 100_000


def confirm(
    run: Run,
    parent: Identity,
    fixed: Sequence[str],
    values: dict[str, Any],
    best: float,
    config_dir: str | None,
) -> float:
    """Return the mean score on fresh seeds of the `values` that scored `best` in the search."""
    results = {"name": "optuna", "best_params": values, "best_value": best}
    write_yaml(run.folder / "optimization_results.yaml", results)
    overrides = [*fixed, *(f"{key}={value}" for key, value in values.items())]
    config = compose(overrides, config_dir)
    command = Command.of(plain(config), overrides)
    link, tags = {"uid": parent.uid, "name": parent.name}, {"search": "confirmation"}
    identity = Identity("best, on fresh seeds", parent.experiment, "", link, tags)
    first, seeds = command.settings.seed + _FRESH, command.stage.confirmations
    fresh = range(first, first + seeds)
    confirmed = train_seeds(command, identity, run.folder / "best", fresh, overrides, config_dir)

    repeat = command_for(overrides, config_dir)
    run.tags({f"best.{key_of(key)}": v for key, v in values.items()} | {"best.command": repeat})
    if confirmed == FAILED_SCORE:
        raise PipelineError("The search's winner got no score on its fresh seeds.")
    run.summarise(eval_return=confirmed, search_score=best, best_command=repeat)
    log.info(
        "The best trial scored %.4g, and %.4g on %s. To repeat it:\n%s",
        *(best, confirmed, f"{seeds} fresh seed{'s' * (seeds > 1)}", repeat),
    )
    if file := TrainerFile.of_preset(config_dir, config.hydra.runtime.choices.preset):
        # The file gets the searched values and the learners' fixed ones, but not the budget.
        typed = typed_by_user(plain(config), without_sweep_keys(overrides))
        kept = ("algo", "behaviors", *map(key_of, values))
        changes = flattened({key: value for key, value in typed.items() if within(key, kept)})
        run.artifact(path := file.write(run.folder / "winner", changes))
        again = shell.command(path, f"--run-id={run.folder.name}", program="pipeline-learn")
        log.info("The winner as an ML-Agents file. Add your other flags to train it: %s", again)
    return confirmed
