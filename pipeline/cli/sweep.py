"""A multirun: one parent run, a child for each job, and a report at the end.

Hydra's launchers and sweepers do the scheduling. Each job has a folder of its own, and does
whatever that folder still needs, so running the same sweep again is how it resumes.
"""

import itertools
import logging
import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig

from pipeline import shell
from pipeline.cli.command import Command, home_of
from pipeline.cli.config_files import checked_files
from pipeline.cli.jobs import VARIABLES, job, label_of
from pipeline.cli.overrides import as_typed, compose, key_of, literal, parsed, plain
from pipeline.cli.search import confirm, ready_space
from pipeline.errors import PipelineError, StoppedError
from pipeline.files import read_json
from pipeline.interrupts import SweepInterrupts
from pipeline.settings import CONF
from pipeline.stages.ui import how_to_open
from pipeline.tracking.folder import LOG, SUMMARY, new_folder, saved_config
from pipeline.tracking.lookup import find_run
from pipeline.tracking.run import Identity, Run, open_run

log = logging.getLogger(__name__)


def refuse_sweep_keys(command: Command) -> None:
    if command.stage.repeats > 1:
        raise PipelineError("repeats: only a sweep's jobs repeat. Use -m seed=0,1,2.")


def to_resume(config: dict[str, Any]) -> Path | None:
    """The folder that `resume` names, if it is a sweep's."""
    if not config.get("resume"):
        return None
    folder = find_run(str(config["resume"]), Path(str(config["output_dir"])).absolute())
    return folder if "sweep" in saved_config(folder) else None


def resume(folder: Path, overrides: Sequence[str], typed: str) -> None:
    saved = saved_config(folder)["sweep"]
    changes = [override for override in overrides if key_of(override) != "resume"]
    changed = {key_of(override) for override in changes}
    if "output_dir" not in changed:
        changes.append(f"++output_dir={literal(str(home_of(folder, folder.parent)))}")
        changed.add("output_dir")
    for key in changed & set(saved["varied"]):
        raise PipelineError(f"{key}: the sweep runs over this, so a resume cannot change it.")
    kept = [override for override in saved["overrides"] if key_of(override) not in changed]
    start([*kept, *changes], saved["config_dir"], typed, folder, saved["uid"])


def start(
    overrides: Sequence[str],
    config_dir: str | None,
    typed: str,
    folder: Path | None = None,
    uid: str | None = None,
) -> None:
    config_dir = config_dir and os.path.abspath(config_dir)
    overrides = [*overrides, *ready_space(overrides, config_dir)]
    options = _options(overrides)
    first = compose([values[0] for values in options], config_dir)
    searching = "optuna" in (sweeper := first.hydra.sweeper)._target_.lower()
    jobs = [list(job) for job in itertools.product(*options)]
    if searching:  # Its trials are not known yet, so each key is checked at its extremes.
        jobs = [[values[end] for values in options] for end in (0, -1)]
    commands = [_checked(compose(job, config_dir), job) for job in jobs]
    settings = commands[0].settings
    varied = [o.key_or_group for o in parsed(overrides) if o.is_sweep_override()]
    given = {key_of(override) for override in overrides}
    varied += [key for key in map(key_of, sweeper.get("params") or {}) if key not in given]
    if searching and "hydra.sweeper.direction" not in given:
        overrides.append("hydra.sweeper.direction=maximize")  # The sweeper's default is not.
    elif searching and "maximize" not in str(sweeper.direction):
        raise PipelineError("hydra.sweeper.direction: the score is a return, so use maximize.")
    if searching and folder is not None:
        raise PipelineError("A search cannot resume: its sweeper keeps its trials in memory.")

    name = (
        settings.run_name
        or f"{'search' if searching else 'sweep'} over {', '.join(varied) or 'one job'}"
    )
    identity = Identity(name[:250], settings.experiment, typed, tags={"stage": "sweep"})
    identity = replace(identity, uid=uid or identity.uid)
    if "hydra.sweep.dir" in given:
        folder = Path(first.hydra.sweep.dir).absolute()
    folder = folder or new_folder(settings.output_dir, "search" if searching else "sweep")
    labels = [] if searching else [label_of(each, varied) for each in jobs]
    record = {"overrides": list(overrides), "config_dir": config_dir, "varied": varied}
    record |= {"uid": identity.uid, "jobs": labels}
    config = {"sweep": record, "output_dir": str(settings.output_dir)}

    with open_run(folder, identity, config, settings.output_dir, settings.tracking) as run:
        log.info("Sweep folder: %s", folder)
        own = [
            override
            for override in overrides
            if key_of(override) not in ("output_dir", "hydra.sweep.dir")
        ]
        own.append(f"++output_dir={literal(str(settings.output_dir))}")
        own.append(f"hydra.sweep.dir={literal(str(folder))}")
        told = (identity.uid, identity.name, " ".join(varied), config_dir or "")
        for variable, value in zip(VARIABLES, told, strict=True):
            own.append(f"++hydra.job.env_set.{variable}={literal(value)}")
        try:
            with SweepInterrupts(folder, LOG):
                _launch(own, config_dir)
        except KeyboardInterrupt:
            how = f"start again: {typed}" if searching else f"go on: {shell.command(resume=folder)}"
            raise StoppedError(f"Stopped. To {how}") from None
        if searching:
            fixed = [override for override in jobs[0] if key_of(override) not in varied]
            confirm(run, identity, fixed, config_dir, commands[0].stage.confirmations)
        _conclude(run, commands[0], 0 if searching else len(jobs))
    log.info(how_to_open(folder, settings.output_dir, settings.experiment))


def _options(overrides: Sequence[str]) -> list[list[str]]:
    """The values that each override takes. Of an interval, its ends."""
    options = []
    for text, override in zip(overrides, parsed(overrides), strict=True):
        key, value = override.get_key_element(), override.value()
        if override.is_interval_sweep():
            options.append([f"{key}={value.start}", f"{key}={value.end}"])  # type: ignore[union-attr]
        elif override.is_sweep_override():
            options.append([f"{key}={item}" for item in override.sweep_string_iterator()])
        else:
            options.append([text])
    return options


def _checked(config: DictConfig, job: Sequence[str]) -> Command:
    try:
        command = Command.of(plain(config), job)
    except PipelineError as error:
        typed = " ".join(map(as_typed, job))
        raise PipelineError(f"No job was started, since `{typed}` is wrong.\n{error}") from None
    if command.stage.stage != "train" or command.stage.resume:
        raise PipelineError("A sweep runs only stage=train. To resume one, give its folder alone.")
    launcher = config.hydra.launcher._target_.lower()
    if "slurm" in launcher and not shutil.which("srun"):
        raise PipelineError(
            "launcher: Slurm's srun is not on the PATH. Run this on the cluster's login node, or "
            "use launcher=joblib."
        )
    if getattr(command.settings.env, "base_port", None) and "basic" not in launcher:
        raise PipelineError(
            "env.base_port: parallel jobs would share it. Leave it out for free ports."
        )
    return command


def _launch(overrides: list[str], config_dir: str | None) -> None:
    arguments = sys.argv[:]
    sys.argv[1:] = ["--multirun", *(["--config-dir", config_dir] if config_dir else []), *overrides]
    GlobalHydra.instance().clear()
    try:
        with checked_files():
            hydra.main(str(CONF), "config", "1.3")(job)()
    except SystemExit:
        raise PipelineError("The launcher or the sweeper failed, as it says above.") from None
    finally:
        sys.argv[:] = arguments


def _conclude(run: Run, command: Command, expected: int) -> None:
    from pipeline.stages.report import report_on_sweep  # SciPy is slow to import.

    report_on_sweep(run, command.settings, command.stage.report.metric, command.stage.report.target)
    summaries = [read_json(path) for path in run.folder.glob(f"*/{SUMMARY}")]
    run.summarise(steps=sum(summary.get("steps", 0) for summary in summaries))
    failed = [summary.get("job", "?") for summary in summaries if summary["status"] == "FAILED"]
    if failed and expected:
        raise PipelineError(
            f"{len(failed)} of {expected} jobs failed: {'; '.join(sorted(failed))}. "
            f"To try them again: {shell.command(resume=run.folder)}"
        )
