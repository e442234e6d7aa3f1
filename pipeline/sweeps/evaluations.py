"""`-m stage=evaluate`: several models in several settings, as one table."""

import logging
import re
import time
from collections.abc import Sequence
from pathlib import Path

from pipeline.errors import PipelineError
from pipeline.report import tables
from pipeline.settings.groups import Groups
from pipeline.settings.overrides import Override
from pipeline.stages.command import Command, command_line
from pipeline.stages.dispatch import evaluation_of
from pipeline.stages.evaluate import Evaluated, require_a_pass
from pipeline.sweeps.plan import Plan, without_sweep_keys

log = logging.getLogger(__name__)


def evaluate_all(groups: Groups, overrides: Sequence[Override]) -> None:
    """A row for each model, and a column for each combination of the other values."""
    for each in overrides:
        if each not in without_sweep_keys(overrides):
            raise PipelineError(f"{each.key}: evaluations run here, one by one. Leave it out.")
    named = [each.text for each in overrides if each.key == "run"]
    if not named:
        raise PipelineError("run: stage=evaluate needs run=RUN, or several as run=A,B.")
    exists = Path(named[-1]).expanduser().exists()  # A folder's name may have a comma.
    models = named[-1:] if exists else list(dict.fromkeys(re.split(r",(?! )", named[-1])))
    plan = Plan(groups, [groups.expanded(each) for each in overrides if each.key != "run"])

    commands: dict[tuple[str, str], Command] = {}  # All are checked before any plays.
    for model in models:
        for values in plan.grid():
            own = [*plan.overrides_of(values), Override("run", model)]
            label = " ".join(each.label for each in own if each.key in values) or "Score"
            commands[model, label] = Command.of(groups, own)
    results = {
        cell: evaluation_of(command, command_line(command.overrides, groups.config_dir))
        for cell, command in commands.items()
    }

    columns = list(dict.fromkeys(label for _, label in results))
    rows = [[model, *(_cell(results[model, label]) for label in columns)] for model in models]
    settings = next(iter(commands.values())).settings
    path = settings.output_dir / "reports" / f"evaluations_{time.strftime('%Y-%m-%d_%H-%M-%S')}.csv"
    path.parent.mkdir(parents=True, exist_ok=True)
    tables.write_csv(path, [_record(*cell, result) for cell, result in results.items()])
    log.info("%s\nTable: %s", tables.as_text([["Model", *columns], *rows]), path)
    for label in columns:
        if len(tasks := {results[model, label].task for model in models}) > 1:
            log.warning(
                "%s: these runs play different tasks (%s).", label, "; ".join(sorted(tasks))
            )
    require_a_pass(list(results.values()), settings.evaluation.pass_mark)


def _cell(result: Evaluated) -> str:
    low, high = result.interval or (0, 0)
    return f"{result.score:.4g} ({low:.4g} to {high:.4g})" if low < high else f"{result.score:.4g}"


def _record(model: str, label: str, result: Evaluated) -> tables.Record:
    low, high = result.interval or (None, None)
    scored = {"score": result.score, "low": low, "high": high, "episodes": result.episodes}
    return {"model": model, "settings": label, "task": result.task, **scored}
