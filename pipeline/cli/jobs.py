"""One job of a sweep, wherever a launcher runs it. It does whatever its folder still needs."""

import logging
import os
import statistics
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from pipeline.cli.command import Command
from pipeline.cli.overrides import key_of, plain
from pipeline.errors import PipelineError, StoppedError
from pipeline.files import read_json, write_json
from pipeline.stages.train import train
from pipeline.tracking.console import show_log
from pipeline.tracking.folder import CONFIG, SUMMARY, update_summary
from pipeline.tracking.run import Identity

log = logging.getLogger(__name__)

#: What a failed trial scores. Optuna's sweeper stops at a NaN or an infinity.
FAILED_SCORE = -1e30
#: How a job learns of its parent run, and of the keys that the sweep varies.
VARIABLES = ("PIPELINE_PARENT_UID", "PIPELINE_PARENT_NAME", "PIPELINE_VARIED")


def saved_config(folder: Path) -> Any:
    return yaml.safe_load((folder / CONFIG).read_bytes())


def label_of(overrides: Sequence[str], varied: Sequence[str]) -> str:
    return " ".join(override.lstrip("+") for override in overrides if key_of(override) in varied)


def job(config: DictConfig) -> float:
    """Hydra's task function: train one job, wherever it runs, and return its score."""
    show_log()
    state = HydraConfig.get()
    uid, parent, varied = (os.environ[variable] for variable in VARIABLES)
    folder, label = Path(state.runtime.output_dir), label_of(state.overrides.task, varied.split())
    title = f"Job {state.job.num} ({label})"
    if Path(state.runtime.cwd).is_dir():  # Undo hydra.job.chdir: paths are as the user typed them.
        os.chdir(state.runtime.cwd)
    try:
        command = Command.of(plain(config), state.overrides.task)
        log.info("%s", title)
        typed = f"python -m pipeline {' '.join(o.lstrip('+') for o in state.overrides.task)}"
        identity = Identity(
            label[:250] or command.settings.name, command.settings.experiment, typed
        )
        identity = replace(identity, parent={"uid": uid, "name": parent})
        return score(command, identity, folder, command.settings.seed, command.stage.repeats)
    except StoppedError:
        raise KeyboardInterrupt from None  # Hydra would go on to the next job after any other.
    except Exception as error:
        problem = str(error) if isinstance(error, PipelineError) else traceback.format_exc()
        log.error("%s failed: %s", title, problem)
        update_summary(folder, status="FAILED", error=problem, job=label)
        return FAILED_SCORE


def score(command: Command, identity: Identity, folder: Path, first_seed: int, seeds: int) -> float:
    scores = []
    for seed in range(first_seed, first_seed + seeds):
        place = folder if seeds == 1 else folder / f"seed-{seed}"
        summary = read_json(place / SUMMARY)
        finished = summary.get("status") == "FINISHED"
        if finished and saved_config(place)["max_steps"] >= command.settings.max_steps:
            log.info("%s has finished already.", place)
        else:
            name = identity.name if seeds == 1 else f"{identity.name[:230]} seed={seed}"
            own = Identity(
                name, identity.experiment, identity.command, identity.parent, identity.tags
            )
            summary = train(command.settings.model_copy(update={"seed": seed}), own, place)
        scores.append(FAILED_SCORE if summary["eval_return"] is None else summary["eval_return"])
    if seeds > 1:
        write_json(
            folder / SUMMARY, {"status": "FINISHED", "eval_return": statistics.fmean(scores)}
        )
    return statistics.fmean(scores)
