"""One job of a sweep, wherever a launcher runs it. It does whatever its folder still needs."""

import logging
import os
import statistics
import traceback
from collections.abc import Sequence
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from pipeline.cli.command import Command
from pipeline.cli.overrides import as_typed, command_for, key_of, plain
from pipeline.errors import PipelineError, StoppedError
from pipeline.files import read_json, write_json
from pipeline.stages.train import train
from pipeline.tracking.console import show_log
from pipeline.tracking.folder import SUMMARY, saved_config, update_summary
from pipeline.tracking.run import Identity

log = logging.getLogger(__name__)

#: What a failed trial scores. Optuna's sweeper stops at a NaN or an infinity.
FAILED_SCORE = -1e30
#: How a job learns of its parent run, of the keys that the sweep varies, and of --config-dir.
VARIABLES = ("PIPELINE_PARENT_UID", "PIPELINE_PARENT_NAME", "PIPELINE_VARIED", "PIPELINE_CONFIGS")


def label_of(overrides: Sequence[str], varied: Sequence[str]) -> str:
    return " ".join(as_typed(override) for override in overrides if key_of(override) in varied)


def job(config: DictConfig) -> float:
    """Hydra's task function: train one job, wherever it runs, and return its score."""
    show_log()
    state = HydraConfig.get()
    uid, parent, varied, config_dir = (os.environ[variable] for variable in VARIABLES)
    folder, label = Path(state.runtime.output_dir), label_of(state.overrides.task, varied.split())
    title = f"Job {state.job.num} ({label})"
    if Path(state.runtime.cwd).is_dir():  # Undo hydra.job.chdir: paths are as the user typed them.
        os.chdir(state.runtime.cwd)
    try:
        command = Command.of(plain(config), state.overrides.task)
        log.info("%s", title)
        name, link = label[:250] or command.settings.name, {"uid": uid, "name": parent}
        identity = Identity(name, command.settings.experiment, parent=link)
        seeds = range(command.settings.seed, command.settings.seed + command.stage.repeats)
        return score(command, identity, folder, seeds, state.overrides.task, config_dir)
    except StoppedError:
        raise KeyboardInterrupt from None  # Hydra would go on to the next job after any other.
    except Exception as error:
        problem = str(error) if isinstance(error, PipelineError) else traceback.format_exc()
        log.error("%s failed: %s", title, problem)
        update_summary(folder, status="FAILED", error=problem, job=label)
        return FAILED_SCORE


def score(
    command: Command,
    identity: Identity,
    folder: Path,
    seeds: range,
    overrides: Sequence[str],
    config_dir: str | None,
) -> float:
    """Train each of the seeds that has not finished, and return their mean score."""
    scores = []
    for seed in seeds:
        place = folder if len(seeds) == 1 else folder / f"seed-{seed}"
        summary = read_json(place / SUMMARY)
        finished = summary.get("status") == "FINISHED"
        key = command.settings.budget_key
        if finished and (saved_config(place).get(key) or 0) >= getattr(command.settings, key):
            log.info("%s has finished already.", place)
        else:
            name = identity.name if len(seeds) == 1 else f"{identity.name[:230]} seed={seed}"
            seeded = [*(o for o in overrides if key_of(o) != "seed"), f"seed={seed}"]
            typed = command_for(seeded, config_dir)
            own = Identity(name, identity.experiment, typed, identity.parent, identity.tags)
            summary = train(command.settings.model_copy(update={"seed": seed}), own, place)
        scores.append(FAILED_SCORE if summary["eval_return"] is None else summary["eval_return"])
    if len(seeds) > 1:
        write_json(
            folder / SUMMARY, {"status": "FINISHED", "eval_return": statistics.fmean(scores)}
        )
    return statistics.fmean(scores)
