"""A sweep or a search: one parent run, a child run for each job, and a report at the end.

Both are one loop: a proposer names the next jobs, a launcher runs them, and the proposer is told.
"""

import copy
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from omegaconf import DictConfig, OmegaConf, open_dict

from pipeline.errors import PipelineError, StoppedError
from pipeline.mlagents.trainer_file import TrainerFile
from pipeline.runs import trust
from pipeline.runs.folder import LOG, is_run, new_folder, read_summary, saved_config
from pipeline.runs.journal import first_start
from pipeline.runs.run import Identity, Run
from pipeline.runs.tasks import Task
from pipeline.settings.groups import Groups
from pipeline.settings.interpolation import escaped
from pipeline.settings.load import load
from pipeline.settings.nested import Block, within
from pipeline.settings.overrides import Override, overridden
from pipeline.stages.command import StageSettings
from pipeline.stages.report import report_on_sweep
from pipeline.stages.sources import Sources
from pipeline.stages.ui import how_to_open
from pipeline.sweeps.grid import Grid
from pipeline.sweeps.jobs import JOBS, Job, try_changed_games
from pipeline.sweeps.launching import Launcher, check_launcher, is_local
from pipeline.sweeps.plan import Plan
from pipeline.sweeps.search import Search, SearchSettings, with_a_space
from pipeline.system import shell
from pipeline.system.interrupts import SweepInterrupts
from pipeline.tracking.live import tracked_run
from pipeline.tracking.lookup import home_of
from pipeline.tracking.store import store_file, store_uri
from pipeline.training.settings import RunSettings, refuse_renaming

log = logging.getLogger(__name__)

_SNAPSHOT = Path(JOBS, "conf")
#: On a resume, even one new value of these adds jobs, since a job with another is another job.
_ALWAYS_GROWING = ("algo", "seed")


class Proposer(Protocol):
    """Decides which jobs a sweep has: a `Grid` or a `Search`."""

    kind: str
    plan: Plan
    jobs: dict[str, Job]

    @property
    def labels(self) -> list[str]:
        """Of the jobs that are known in advance, in order."""

    def to_check(self) -> list[Job]:
        """Jobs whose settings stand for all of them."""

    def propose(self, sweep: Path) -> list[Job]:
        """The next ones to launch together. None means that the sweep is over."""

    def tell(self, sweep: Path, jobs: Iterable[Job]) -> None:
        """These have been launched, and have ended."""

    def conclude(self, run: Run) -> None:
        """Before the report."""

    def check_outcome(self, sweep: Path) -> None:
        """After the report, raise if the sweep has failed."""


def is_asked_for(groups: Groups, overrides: Sequence[Override]) -> bool:
    """Whether the configuration itself asks for a sweep, as a search's does."""
    fixed = [each for each in overrides if not each.is_sweep]
    return str(groups.compose(fixed).hydra.mode).endswith("MULTIRUN")


def to_resume(groups: Groups, overrides: Sequence[Override]) -> Path | None:
    """The folder that `resume` names, if it is a sweep's."""
    # The other overrides may make sense only on top of the sweep's own.
    own = [each for each in overrides if each.key in ("resume", "output_dir", "trust")]
    if not any(each.key == "resume" and each.value for each in own):
        return None
    named = load(groups, own, only=("resume", "output_dir", "trust"))
    folder = Sources(Path(str(named["output_dir"]))).folder(named["resume"], whole_run=True)
    if named["trust"] is True:
        trust.grant(folder)
    trust.require(folder, "all")
    return folder if "sweep" in saved_config(folder) else None


def start(groups: Groups, overrides: Sequence[Override], typed: str) -> None:
    """`typed` is the user's command."""
    plan = Plan(groups, list(map(groups.expanded, overrides)))
    if params := _config(plan).hydra.sweeper.get("params"):  # A file's, which typed ones beat.
        listed = [groups.expanded(Override.read(f"{key}={v}")) for key, v in params.items()]
        plan = replace(plan, overrides=overridden(listed, plan.overrides))
    config, folder = _config(plan), None
    if any(each.key == "hydra.sweep.dir" for each in overrides):
        folder = Path(config.hydra.sweep.dir).expanduser().absolute()
    if folder and is_run(folder):
        new = _new_in(plan.overrides, _stored_plan(folder, groups.config_dir))
        resume(folder, new, groups.config_dir, typed)
        return
    plan = plan.with_forks_pinned()
    if _is_search(config):
        plan = with_a_space(plan, _search_settings(config), _trainer_file(plan, config))
    _run(_proposer(plan, {}), folder, typed)


def resume(folder: Path, overrides: Sequence[Override], config_dir: str | None, typed: str) -> None:
    """Jobs that are planned already are amended. New values of a key add jobs."""
    record = _record_in(folder)
    before = _stored_plan(folder, config_dir)
    groups = before.groups
    changes = [groups.expanded(each) for each in overrides if each.key not in ("resume", "trust")]
    new = _new_in(changes, before)
    _check_resume(new, record["search"])
    home = _home(folder, groups, new)

    growing = [each for each in new if _adds_jobs(each, before)]
    # One that the plan has already still counts, since a job may have finished without it.
    fixed = [each for each in changes if not _adds_jobs(each, before) and each.key != "output_dir"]
    if record["search"]:
        jobs = Search.jobs_of(before, Job.all_in(folder), folder)
    else:
        jobs = Job.all_in(folder) or Grid.jobs_of(before)
    left_as_they_were = [job.amend(folder, groups, fixed, home) for job in jobs.values()]

    plan = _changed(before, [*fixed, Override.of("output_dir", escaped(str(home)))], growing, jobs)
    proposer = _proposer(plan, jobs)
    if isinstance(proposer, Grid) and (growing or len(jobs) < len(record["jobs"])):
        proposer.grow()
    if any(left_as_they_were):
        kept = "The jobs that have finished keep their settings, unless max_steps grows too."
        if all(job.is_done(folder) for job in proposer.jobs.values()):
            raise PipelineError(f"No job would take this change. {kept}")
        log.warning("%s", kept)
    if is_local(_config(plan)):
        try_changed_games(folder, jobs.values())
    _run(proposer, folder, typed, record["uid"])


def _record_in(folder: Path) -> Block:
    """What a sweep's folder says of it."""
    record: Block | None = saved_config(folder).get("sweep")
    if record is None:
        raise PipelineError(f"hydra.sweep.dir: {folder} holds a run. Name another folder.")
    if record["search"] and record["format"] == 1:
        raise PipelineError(
            "This search was made by a release that did not store its trials, so it cannot "
            "resume. Start a new one."
        )
    return record


def _stored_plan(folder: Path, config_dir: str | None) -> Plan:
    record = _record_in(folder)
    groups = Groups(config_dir or record["config_dir"], folder / _SNAPSHOT)
    overrides = [groups.expanded(Override.read(each)) for each in record["overrides"]]
    if first := first_start(folder):  # Whatever MLFLOW_EXPERIMENT_NAME is by now.
        overrides = overridden(overrides, [Override.of("experiment", escaped(first["experiment"]))])
    return Plan(groups, overrides, record["format"])


def _new_in(overrides: Sequence[Override], plan: Plan) -> list[Override]:
    known = {each.label for each in plan.overrides}
    return [each for each in overrides if each.label not in known]


def _home(folder: Path, groups: Groups, overrides: Sequence[Override]) -> Path:
    """The `output_dir` of a sweep that resumes."""
    if not any(each.key == "output_dir" for each in overrides):
        return home_of(folder, folder.parent)
    typed = load(groups, overrides, only=["output_dir"])["output_dir"]
    return Path(typed).expanduser().absolute()


def _adds_jobs(override: Override, plan: Plan) -> bool:
    is_varied = override.subject in [each.subject for each in plan.varied]
    return is_varied or override.is_sweep or override.key in _ALWAYS_GROWING


def _check_resume(overrides: Sequence[Override], is_search: bool) -> None:
    refuse_renaming([each.key for each in overrides if not each.of_a_group])
    harmless = (*RunSettings.incidental, "hydra", "hydra/launcher", "report")
    for each in overrides:
        key = each.key
        if key in ("repeats", "fork", "search", "stage") or within(key, ["lesson"]):
            raise PipelineError(f"{key}: a sweep cannot change this when it resumes.")
        if is_search and not (key == "launcher" if each.of_a_group else within(key, harmless)):
            raise PipelineError(
                f"{key}: a search cannot change this when it resumes, since its trials would "
                "no longer compare. Start a new search."
            )


def _changed(
    plan: Plan, fixed: list[Override], growing: list[Override], jobs: dict[str, Job]
) -> Plan:
    """The plan for the jobs to come. A key that grows keeps the values that it had."""
    # Merging a block or deleting a key builds on an earlier override, which must therefore stay.
    on_top = [each for each in fixed if each.text.startswith("{") or each.prefix == "~"]
    overrides = [*overridden(plan.overrides, [o for o in fixed if o not in on_top]), *on_top]
    for new in growing:
        old = next((each for each in reversed(overrides) if each.subject == new.subject), None)
        earlier = old.options() if old else []
        texts = {option.label: option.text for option in (*earlier, *new.options())}
        grown = (old or new).giving(f"choice({','.join(texts.values())})")
        if old is None:
            overrides.append(grown)
            continue
        overrides = [grown if each is old else each for each in overrides]
        if not old.is_sweep:
            for job in jobs.values():
                job.values[old.key] = old.text
    return replace(plan, overrides=overrides)


def _proposer(plan: Plan, jobs: dict[str, Job]) -> Proposer:
    config = _config(plan)
    if _is_search(config):
        return Search(plan, jobs, _search_settings(config), _trainer_file(plan, config))
    if config.hydra.runtime.choices["hydra/sweeper"] != "basic":
        raise PipelineError("hydra/sweeper: the jobs come from a grid, or from search=optuna.")
    return Grid(plan, jobs or Grid.jobs_of(plan), config.hydra.sweeper.max_batch_size)


def _run(proposer: Proposer, folder: Path | None, typed: str, uid: str | None = None) -> None:
    plan, config, checked = proposer.plan, _config(proposer.plan), proposer.to_check()
    check_launcher(config, checked)
    settings, varied = plan.settings_of_the_parent(checked[0]), [each.key for each in plan.varied]
    stage = StageSettings.of(plan.groups, plan.overrides_of(checked[0].values))
    name = settings.run_name or f"{proposer.kind} over {', '.join(varied) or 'one job'}"
    identity = Identity(name[:250], settings.experiment, typed, tags={"stage": "sweep"})
    identity = replace(identity, uid=uid or identity.uid)
    record = {
        "overrides": list(map(str, plan.overrides)),
        "config_dir": plan.groups.config_dir,
        "varied": varied,
        "uid": identity.uid,
        "jobs": proposer.labels,
        "tasks": _tasks_of(checked),
        "search": proposer.kind == "search",
        "format": plan.began_in,
    }
    stored = {"sweep": record, "output_dir": str(settings.output_dir)}

    folder = folder or new_folder(settings.output_dir, proposer.kind)
    with tracked_run(folder, identity, stored, settings.output_dir, settings.tracking) as run:
        log.info("%s folder: %s", proposer.kind.capitalize(), folder)
        plan.save_files([job.values for job in checked], folder / _SNAPSHOT)
        proposer.plan = replace(plan, groups=Groups(plan.groups.config_dir, folder / _SNAPSHOT))
        for job in proposer.jobs.values():
            job.write(folder)
        # SQLite's locks cannot be relied on across machines, so there only this process writes.
        offline = not is_local(config) and bool(store_file(store_uri(settings.output_dir)))
        launcher = Launcher(config, folder, {"uid": identity.uid, "name": identity.name}, offline)
        try:
            with SweepInterrupts(folder, LOG), launcher:
                while jobs := proposer.propose(folder):
                    launcher.launch(jobs)
                    proposer.tell(folder, jobs)
        except (KeyboardInterrupt, StoppedError):
            raise StoppedError(f"Stopped. To go on: {shell.command(resume=folder)}") from None
        proposer.conclude(run)
        report_on_sweep(run, settings, stage.report, stage.port)
        places = [folder / each.folder for job in proposer.jobs.values() for each in job.runs]
        run.summarise(steps=sum(read_summary(place).get("steps", 0) for place in places))
        proposer.check_outcome(folder)
    log.info(how_to_open(folder, settings.output_dir))


def _tasks_of(jobs: Sequence[Job]) -> list[str]:
    """By name. A game's files are read once, however many jobs play it."""
    by_game: dict[str, Task] = {}
    names = []
    for settings in (job.runs[0].settings for job in jobs):
        if (game := repr(settings["env"])) not in by_game:
            by_game[game] = Task.of(settings)
        names.append(by_game[game].under(settings).name)
    return list(dict.fromkeys(names))


def _config(plan: Plan) -> DictConfig:
    """Hydra's own settings, beside the first job's, which they may refer to."""
    overrides = plan.overrides_of(next(plan.samples()))
    config = copy.deepcopy(plan.groups.compose(overrides))
    with open_dict(config):
        config.update(escaped(load(plan.groups, overrides)))
    return config


def _is_search(config: DictConfig) -> bool:
    return bool(config.hydra.runtime.choices["hydra/sweeper"] == "optuna")


def _search_settings(config: DictConfig) -> SearchSettings:
    block = OmegaConf.to_container(config.hydra.sweeper, resolve=True)
    assert isinstance(block, dict)
    del block["params"]  # They have become overrides by now.
    return SearchSettings.parse(block, "hydra.sweeper")


def _trainer_file(plan: Plan, config: DictConfig) -> TrainerFile | None:
    preset = config.hydra.runtime.choices.get("preset")
    return TrainerFile.of_preset(plan.groups.config_dir, preset)
