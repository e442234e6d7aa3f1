"""Running jobs through Hydra's launchers, so that one job's end never ends the rest."""

import copy
import logging
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

from pipeline.errors import PipelineError, StoppedError
from pipeline.settings.interpolation import escaped
from pipeline.settings.nested import value_at
from pipeline.sweeps.jobs import Job, record_failure, run_job
from pipeline.system.console import show_log
from pipeline.system.files import remove
from pipeline.tracking.store import worker_variables

log = logging.getLogger(__name__)

OmegaConf.register_new_resolver("mlflow_variables", worker_variables)  # For launcher=ray.


class _JobConfigs:
    """A launcher asks this to compose each job. Ours are in their files, so it only names one."""

    def load_sweep_config(self, sweep: DictConfig, job: Sequence[str]) -> DictConfig:
        config = copy.deepcopy(sweep)
        (config.hydra.sweep.subdir,) = job
        return config


def _task(_config: DictConfig) -> None:
    """Hydra's task function, which runs wherever the launcher has put it."""
    show_log()
    state = HydraConfig.get()
    folder = Path(state.runtime.output_dir)
    if Path(state.runtime.cwd).is_dir():  # Undo hydra.job.chdir: paths are as the user typed them.
        os.chdir(state.runtime.cwd)
    run_job(folder.parent, folder.name)


def check_launcher(config: DictConfig, jobs: Sequence[Job]) -> None:
    name = config.hydra.launcher._target_.lower()
    if "slurm" in name and not shutil.which("srun"):
        raise PipelineError(
            "launcher: Slurm's srun is not on the PATH. Run this on the cluster's login node, or "
            "use launcher=joblib."
        )
    ports = (value_at(run.settings, ("env", "base_port")) for job in jobs for run in job.runs)
    if "basic" not in name and any(ports):
        raise PipelineError(
            "env.base_port: parallel jobs would share it. Leave it out for free ports."
        )
    if OmegaConf.to_container(config.hydra.sweep)["subdir"] != "${hydra.job.num}":  # type: ignore[index,call-overload]
        raise PipelineError("hydra.sweep.subdir: a sweep finds its jobs by number. Leave it out.")


def is_local(config: DictConfig) -> bool:
    """Whether the jobs run on this machine, which can therefore run their game."""
    return str(config.hydra.launcher._target_).endswith(("BasicLauncher", "JoblibLauncher"))


class Launcher:
    """The one that `config`, with Hydra's own part in it, names."""

    def __init__(
        self, config: DictConfig, sweep: Path, parent: dict[str, str], offline: bool
    ) -> None:
        self._config, self._sweep, self._parent = copy.deepcopy(config), sweep, parent
        self._offline = offline
        with open_dict(self._config):
            self._config.hydra.sweep.dir = escaped(str(sweep))
            self._config.hydra.runtime.cwd = escaped(os.getcwd())
        self._callbacks = Callbacks(self._config)  # Hydra's, which are not a run's.
        context = HydraContext(_JobConfigs(), self._callbacks)  # type: ignore[arg-type]
        self._launcher = Plugins.instance().instantiate_launcher(context, _task, self._config)

    def __enter__(self) -> None:
        self._callbacks.on_multirun_start(config=self._config, config_name="config")

    def __exit__(self, *_: object) -> None:
        self._callbacks.on_multirun_end(config=self._config, config_name="config")

    def launch(self, jobs: Sequence[Job]) -> None:
        """Returns once each of them is done, or has failed."""
        sweep = self._sweep
        for job in jobs:
            job.parent, job.offline = self._parent, self._offline
            job.write(sweep)
            remove(job.running_mark(sweep))
        earlier = self._slurm_jobs()
        try:
            for result in self._launcher.launch([[job.key] for job in jobs], 0):
                _ = result.return_value  # It raises what went wrong outside a job's training.
        except (KeyboardInterrupt, StoppedError):
            if queued := sorted(self._slurm_jobs() - earlier):
                log.info("Cancelling Slurm's job %s.", ", ".join(queued))
                subprocess.run(["scancel", *queued], check=False)
            raise
        except Exception as error:  # Each launcher has its own for a process that has died.
            cut_short = [job for job in jobs if job.running_mark(sweep).exists()]
            if not cut_short:
                raise PipelineError(f"The launcher failed: {error}") from error
            if len(jobs) == 1:
                remove(jobs[0].running_mark(sweep))
                record_failure(jobs[0], sweep, f"Its process died. {error}")
                return
            log.warning("A job's process died. Those that were running go on one at a time.")
            for job in cut_short:
                self.launch([job])
            if rest := [job for job in jobs if job not in cut_short and not job.is_done(sweep)]:
                self.launch(rest)

    def _slurm_jobs(self) -> set[str]:
        """The ids of those that were submitted, by the files that submitit keeps for them.

        A task of an array is ARRAY_INDEX, and the array's own id stands for all its tasks.
        """
        launcher = self._config.hydra.launcher
        if "slurm" not in launcher._target_.lower():
            return set()
        folder = Path(launcher.submitit_folder.partition("%")[0])
        names = (path.name for path in folder.rglob("*_submitted.pkl"))
        return {match[0] for name in names if (match := re.match(r"\d+", name))}
