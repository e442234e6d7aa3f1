"""One job of a sweep, wherever a launcher runs it. It does whatever its folder still needs."""

import json
import logging
import os
import statistics
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig

from pipeline.cli.command import Command
from pipeline.cli.composing import compose, own_hydra, plain, typed_by_user
from pipeline.cli.overrides import as_typed, command_for, key_of
from pipeline.cli.pruning import Pruner, TrialPrunedError
from pipeline.errors import PipelineError, StoppedError
from pipeline.files import read_json, write_json
from pipeline.settings import conf_file
from pipeline.stages.train import train
from pipeline.tracking.console import show_log
from pipeline.tracking.description import short_name
from pipeline.tracking.folder import SUMMARY, saved_config, update_summary
from pipeline.tracking.run import Identity

log = logging.getLogger(__name__)

#: What a failed job scores. It is finite, since samplers refuse or ignore a NaN.
FAILED_SCORE = -1e30
#: How a job learns of its parent run, the keys that the sweep varies, --config-dir, and the format
#: that the sweep began in.
VARIABLES = (
    *("PIPELINE_PARENT_UID", "PIPELINE_PARENT_NAME", "PIPELINE_VARIED", "PIPELINE_CONFIGS"),
    "PIPELINE_SWEEP_FORMAT",
)
#: How a search's trial learns the score that it needs at each step, as JSON.
THRESHOLDS = "PIPELINE_THRESHOLDS"
_FORMAT_1_SAC = {
    "init_entcoef": 0.2,
    "policy_delay": 1,
    "target_entropy": -1.0,
    "scale_rewards": False,
}


def launch(jobs: Sequence[Sequence[str]], first_number: int, config_dir: str | None) -> list[float]:
    """Run jobs, each given as its overrides, with the launcher that they name. Returns scores."""
    config = compose(jobs[0], config_dir)
    with own_hydra():
        context = HydraContext(GlobalHydra.instance().config_loader(), Callbacks(config))
        launcher = Plugins.instance().instantiate_launcher(context, job, config)
        # A launcher adds Hydra's own overrides to each job by itself.
        tasks = [[each for each in own if each not in config.hydra.overrides.hydra] for own in jobs]
        return [result.return_value for result in launcher.launch(tasks, first_number)]


def label_of(overrides: Sequence[str], varied: Sequence[str]) -> str:
    return " ".join(as_typed(override) for override in overrides if key_of(override) in varied)


def job(config: DictConfig) -> float:
    """Hydra's task function: train one job, wherever it runs, and return its score."""
    show_log()
    state = HydraConfig.get()
    uid, parent, varied, config_dir, first_format = (os.environ[name] for name in VARIABLES)
    folder, label = Path(state.runtime.output_dir), label_of(state.overrides.task, varied.split())
    title = f"Job {state.job.num} ({label})"
    if Path(state.runtime.cwd).is_dir():  # Undo hydra.job.chdir: paths are as the user typed them.
        os.chdir(state.runtime.cwd)
    if "pruned_at" in (summary := read_json(folder / SUMMARY)):
        return float(summary["best_return"])
    thresholds = {int(k): v for k, v in json.loads(os.environ.get(THRESHOLDS, "{}")).items()}
    try:
        values = plain(config)
        if first_format == "1":
            _restore_format_1_defaults(values, state.overrides.task)
        command = Command.of(values, state.overrides.task)
        log.info("%s", title)
        differing = [as_typed(o) for o in state.overrides.task if key_of(o) in varied.split()]
        name, link = short_name(differing) or command.settings.name, {"uid": uid, "name": parent}
        identity = Identity(name, command.settings.experiment, parent=link)
        seeds = range(command.settings.seed, command.settings.seed + command.stage.repeats)
        return train_seeds(
            command, identity, folder, seeds, state.overrides.task, config_dir, thresholds
        )
    except TrialPrunedError as stop:
        log.info("%s", stop)
        update_summary(folder, status="KILLED", pruned_at=stop.step, best_return=stop.score)
        return stop.score
    except StoppedError:
        raise KeyboardInterrupt from None  # Hydra would go on to the next job after any other.
    except Exception as error:
        problem = str(error) if isinstance(error, PipelineError) else traceback.format_exc()
        log.error("%s failed: %s", title, problem)
        update_summary(folder, status="FAILED", error=problem, job=label)
        return FAILED_SCORE


def _restore_format_1_defaults(values: dict[str, Any], overrides: Sequence[str]) -> None:
    """A job is composed from today's `conf/`, but must compare with those that have finished."""
    typed = typed_by_user(values, overrides)
    named = {f"behaviors.{name}": block for name, block in (values["behaviors"] or {}).items()}
    for where, block in (named | {"algo": values["algo"]}).items():
        if not block or block.get("name") != "sac":
            continue
        for key, old in _FORMAT_1_SAC.items():
            if f"{where}.{key}" not in typed and block.get(key) == conf_file("algo/sac")[key]:
                block[key] = old


def train_seeds(
    command: Command,
    identity: Identity,
    folder: Path,
    seeds: range,
    overrides: Sequence[str],
    config_dir: str | None,
    thresholds: dict[int, float] | None = None,
) -> float:
    """Train each of the seeds that has not finished, and return their mean score.

    The first seed is stopped if it falls below `thresholds`. If it does not, all run to the end.
    """
    scores = []
    for seed in seeds:
        place = folder if len(seeds) == 1 else folder / f"seed-{seed}"
        summary = read_json(place / SUMMARY)
        finished = summary.get("status") == "FINISHED"
        key = command.settings.budget_key
        if finished and (saved_config(place).get(key) or 0) >= dict(command.settings)[key]:
            log.info("%s has finished already.", place)
        else:
            name = identity.name if len(seeds) == 1 else f"{identity.name[:230]} seed={seed}"
            seeded = [*(o for o in overrides if key_of(o) != "seed"), f"seed={seed}"]
            typed = command_for(seeded, config_dir)
            own = Identity(name, identity.experiment, typed, identity.parent, identity.tags)
            pruners = [Pruner(place, thresholds)] if thresholds and seed == seeds[0] else []
            summary = train(command.settings.model_copy(update={"seed": seed}), own, place, pruners)
        scores.append(summary["eval_return"])
    mean = None if None in scores else statistics.fmean(scores)
    if len(seeds) > 1:
        write_json(folder / SUMMARY, {"status": "FINISHED", "eval_return": mean})
    return FAILED_SCORE if mean is None else mean
