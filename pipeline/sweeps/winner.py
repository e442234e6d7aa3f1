"""A search's winner, trained again on fresh seeds, since the best of many scores is partly luck."""

import logging
from dataclasses import replace

from pipeline.mlagents.trainer_file import TrainerFile
from pipeline.runs.run import Run
from pipeline.settings.load import load, typed_changes
from pipeline.settings.nested import Block, by_place, value_at, within
from pipeline.stages.command import command_line
from pipeline.sweeps.jobs import Job
from pipeline.sweeps.plan import Plan, Values, without_sweep_keys
from pipeline.system import shell

log = logging.getLogger(__name__)

KEY = "best"
#: Seeds this far from the search's own are fresh.
_FRESH = 100_000


def job(plan: Plan, values: Values) -> Job:
    command = plan.command(values)
    first = command.settings.seed + _FRESH
    seeds = range(first, first + command.stage.confirmations)
    planned = plan.job(KEY, values, seeds, "best, on fresh seeds")
    return replace(planned, tags={"search": "confirmation"})


def announce(
    run: Run, plan: Plan, values: Values, score: float, confirmed: float, file: TrainerFile | None
) -> str:
    """The `values` scored `score` in the search, and `confirmed` on fresh seeds.

    Returns the command that trains them.
    """
    command = plan.command(values)
    repeat = command_line(without_sweep_keys(command.overrides), plan.groups.config_dir)
    run.tags({f"best.{key}": value for key, value in values.items()} | {"best.command": repeat})
    run.summarise(eval_return=confirmed, search_score=score, best_command=repeat)
    seeds = command.stage.confirmations
    log.info(
        "The best trial scored %.4g, and %.4g on %s. To repeat it:\n%s",
        score,
        confirmed,
        "1 fresh seed" if seeds == 1 else f"{seeds} fresh seeds",
        repeat,
    )
    if file:
        path = file.write(run.folder / "winner", _for_the_file(plan, values))
        run.artifact(path)
        again = shell.command(path, f"--run-id={run.folder.name}", program="pipeline-learn")
        log.info("The winner as an ML-Agents file. Add your other flags to train it: %s", again)
    return repeat


def _for_the_file(plan: Plan, values: Values) -> Block:
    """The searched values and the learners' fixed ones, but not the budget. By dotted key."""
    overrides = plan.overrides_of(values)
    composed = load(plan.groups, overrides)
    kept: Block = {}
    for change in typed_changes(plan.groups, overrides):
        if within(change.key, ("algo", "behaviors", *values)):
            places = by_place(change.value, change.place)
            kept |= {".".join(place): value_at(composed, place) for place in places}
    return kept
