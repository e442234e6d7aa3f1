"""A sweep or a search: one parent run, a child run for each job, and a report at the end.

Hydra's launchers do the scheduling. Each job has a folder of its own, and does whatever that
folder still needs, so running the same sweep again is how it resumes.
"""

import itertools
import logging
import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import hydra
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig, OmegaConf

from pipeline import shell
from pipeline.cli.command import Command, home_of
from pipeline.cli.composing import compose, plain
from pipeline.cli.config_files import checked_files
from pipeline.cli.jobs import VARIABLES, job, label_of
from pipeline.cli.overrides import as_typed, key_of, literal, normalised, overridden, parsed
from pipeline.cli.search import Search, is_search
from pipeline.cli.spaces import interval_ends
from pipeline.errors import PipelineError, StoppedError
from pipeline.files import read_json
from pipeline.interrupts import SweepInterrupts
from pipeline.nested import within
from pipeline.persistence import checkpoints
from pipeline.settings import CONF
from pipeline.stages.report import report_on_sweep
from pipeline.stages.ui import how_to_open
from pipeline.tracking.folder import LOG, SUMMARY, new_folder, saved_config
from pipeline.tracking.lookup import find_run
from pipeline.tracking.run import Identity, Run, open_run
from pipeline.tracking.store import worker_variables
from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)
OmegaConf.register_new_resolver("mlflow_variables", worker_variables)  # For launcher=ray.


def to_resume(overrides: Sequence[str]) -> Path | None:
    """The folder that `resume` names, if it is a sweep's."""
    if "resume" not in map(key_of, overrides):
        return None
    # The other overrides may make sense only on top of the sweep's own.
    config = plain(compose([o for o in overrides if key_of(o) in ("resume", "output_dir")]))
    if not config["resume"]:
        return None
    folder = find_run(str(config["resume"]), Path(str(config["output_dir"])))
    return folder if "sweep" in saved_config(folder) else None


def resume(folder: Path, overrides: Sequence[str], typed: str) -> None:
    saved = saved_config(folder)["sweep"]
    changes = [override for override in overrides if key_of(override) != "resume"]
    changed = {key_of(override) for override in changes}
    if "output_dir" not in changed:
        changes.append(f"++output_dir={literal(str(home_of(folder, folder.parent)))}")
    for key in changed & set(saved["varied"]):
        raise PipelineError(f"{key}: the sweep runs over this, so a resume cannot change it.")
    if saved.get("search"):
        harmless = (*RunSettings.incidental, "hydra", "hydra/launcher", "launcher", "report")
        for key in changed:
            if not within(key, harmless):
                raise PipelineError(
                    f"{key}: a search cannot change this when it resumes, since its trials would "
                    "no longer compare. Start a new search."
                )
    elif not saved["jobs"]:
        raise PipelineError(
            "This search was made by a release that did not store its trials, so it cannot "
            "resume. Start a new one."
        )
    overrides = overridden(saved["overrides"], changes)
    start(overrides, saved["config_dir"], typed, folder, saved["uid"], saved.get("format", 1))


def start(
    overrides: Sequence[str],
    config_dir: str | None,
    typed: str,
    folder: Path | None = None,
    uid: str | None = None,
    first_format: int = checkpoints.FORMAT,
) -> None:
    """`typed` is the user's command. A sweep that resumes has a `folder` and a `uid` already."""
    config_dir = config_dir and os.path.abspath(config_dir)
    overrides = _with_sweeper_params(overrides, config_dir)
    first = compose([values[0] for values in _options(overrides)], config_dir)
    search = Search(first, overrides, config_dir) if is_search(first) else None
    if search:  # Its trials are not known yet, so each key is checked at its extremes.
        overrides = search.overrides
        jobs = [[values[end] for values in _options(overrides)] for end in (0, -1)]
    else:
        jobs = [list(job) for job in itertools.product(*_options(overrides))]
    command, *_ = [_checked(compose(job, config_dir), job) for job in jobs]
    settings, kind = command.settings, "search" if search else "sweep"
    varied = [each.key_or_group for each in parsed(overrides) if each.is_sweep_override()]

    name = settings.run_name or f"{kind} over {', '.join(varied) or 'one job'}"
    identity = Identity(name[:250], settings.experiment, typed, tags={"stage": "sweep"})
    identity = replace(identity, uid=uid or identity.uid)
    if "hydra.sweep.dir" in map(key_of, overrides) and folder is None:
        folder = Path(first.hydra.sweep.dir).absolute()
    folder = folder or new_folder(settings.output_dir, kind)
    labels = [] if search else [label_of(each, varied) for each in jobs]
    record = {
        "overrides": list(overrides),
        "config_dir": config_dir,
        "varied": varied,
        "uid": identity.uid,
        "jobs": labels,
        "search": bool(search),
        "format": first_format,
    }
    config = {"sweep": record, "output_dir": str(settings.output_dir)}

    # These overrides tie each job to the sweep's folder, store and parent run.
    placement = [f"++output_dir={literal(str(settings.output_dir))}"]
    placement.append(f"hydra.sweep.dir={literal(str(folder))}")
    told = (identity.uid, identity.name, " ".join(varied), config_dir or "", str(first_format))
    for variable, value in zip(VARIABLES, told, strict=True):
        placement.append(f"++hydra.job.env_set.{variable}={literal(value)}")

    with open_run(folder, identity, config, settings.output_dir, settings.tracking) as run:
        log.info("%s folder: %s", kind.capitalize(), folder)
        try:
            with SweepInterrupts(folder, LOG):
                if search:
                    search.run(run, identity, placement)
                else:
                    _run_grid(overridden(overrides, placement), config_dir)
        except (KeyboardInterrupt, StoppedError):
            raise StoppedError(f"Stopped. To go on: {shell.command(resume=folder)}") from None
        _conclude(run, command, len(labels))
    log.info(how_to_open(folder, settings.output_dir))


def _with_sweeper_params(overrides: Sequence[str], config_dir: str | None) -> list[str]:
    """Turn a config file's `hydra.sweeper.params` into overrides, which the typed ones beat."""
    config = compose([values[0] for values in _options(overrides)], config_dir)
    if not (params := config.hydra.sweeper.get("params")):
        return list(overrides)
    configured = [normalised(f"{key}={value}") for key, value in params.items()]
    return [*overridden(configured, overrides), "hydra.sweeper.params=null"]


def _options(overrides: Sequence[str]) -> list[list[str]]:
    """The values that each override takes. Of an interval, its ends."""
    options = []
    for text, override in zip(overrides, parsed(overrides), strict=True):
        key = override.get_key_element()
        if override.is_interval_sweep():
            options.append([f"{key}={end}" for end in interval_ends(override)])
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
    if OmegaConf.select(config, "env.base_port") and "basic" not in launcher:
        raise PipelineError(
            "env.base_port: parallel jobs would share it. Leave it out for free ports."
        )
    return command


def _run_grid(overrides: list[str], config_dir: str | None) -> None:
    """Hydra's multirun, which reads its overrides only from `sys.argv`."""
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
    """Write the report. A failed job fails a sweep of `expected` jobs, but not a search."""
    report_on_sweep(run, command.settings, command.stage.report, command.stage.port)
    summaries = [read_json(path) for path in run.folder.glob(f"*/{SUMMARY}")]
    run.summarise(steps=sum(summary.get("steps", 0) for summary in summaries))
    failed = [summary.get("job", "?") for summary in summaries if summary.get("status") == "FAILED"]
    if failed and expected:
        raise PipelineError(
            f"{len(failed)} of {expected} jobs failed: {'; '.join(sorted(failed))}. "
            f"To try them again: {shell.command(resume=run.folder)}"
        )
