"""The run that a `pipeline-learn` command starts or resumes: its folder, source and settings."""

import contextlib
import logging
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from pipeline.errors import PipelineError
from pipeline.mlagents import run_ids
from pipeline.mlagents.converting import Checkpointing, convert
from pipeline.mlagents.invocation import Invocation
from pipeline.mlagents.pt_files import is_from_mlagents
from pipeline.mlagents.results import edited_lessons
from pipeline.runs import checkpoints
from pipeline.runs.folder import is_run, saved_config
from pipeline.runs.run import Identity
from pipeline.runs.sources import split_source
from pipeline.settings.amend import amend
from pipeline.settings.changes import Change, differences
from pipeline.settings.groups import Groups
from pipeline.settings.interpolation import escaped
from pipeline.settings.load import changes_in
from pipeline.settings.nested import Block, value_at
from pipeline.settings.overrides import Override
from pipeline.training.auto import keep_typed
from pipeline.training.callbacks import classes_of
from pipeline.training.settings import RunSettings, refuse_renaming
from pipeline.training.steering import Lessons, shown, steered

log = logging.getLogger(__name__)


class Launch:
    """Making one writes nothing."""

    def __init__(self, invocation: Invocation, resolved: Block) -> None:
        self._invocation, options = invocation, invocation.options
        where = Checkpointing.parse(resolved["checkpoint_settings"], "checkpoint_settings")
        self.where, self.resuming = where, where.resume or where.load_model
        #: Where the run goes, and what a resume takes its weights from.
        self.folder = self.source = run_ids.run_folder(where.results_dir, where.run_id)

        more: Block = {"tracking": {"mode": "offline" if options.offline else "live"}}
        if where.initialize_from:
            more["init_from"] = _initial_run(where.results_dir, where.initialize_from, resolved)
        if options.resume_from or (self.resuming and is_from_mlagents(self.folder)):
            more["continue_from"] = self._continue(options.resume_from or self.folder)
        stored = saved_config(self.folder) if self.resuming and is_run(self.folder) else None
        only_checking = options.dry_run or options.to_hydra
        if resolved["env_settings"]["seed"] == -1 and not (stored or only_checking):
            more["seed"] = random.randrange(10_000)

        settings = convert(resolved, [Change((key,), value) for key, value in more.items()], stored)
        self.settings = self._with_overrides(settings)
        if stored:
            values = self.settings.plain()
            typed = {change.key for change in differences(settings.plain(), values)}
            refuse_renaming(typed & {change.key for change in differences(stored, values)})
            self.settings = amend(RunSettings, values, self._steering_to_keep(stored, values))
        classes_of(self.settings)

    def identity(self) -> Identity:
        return Identity(self.settings.name, self.settings.experiment, str(self._invocation))

    def lessons(self) -> Lessons:
        """Those that the user has asked to start from."""
        edited = edited_lessons(self.folder) if self.resuming else {}
        # The status keeps the lessons of parameters that the user's file no longer has.
        known = edited.keys() & self.settings.curriculum.lessons
        return {name: edited[name] for name in known} | dict(self._invocation.options.lesson)

    def require_sources(self) -> None:
        if self.resuming:
            run_ids.require_run(self.source, "--resume")
        elif self.where.initialize_from and self.settings.init_from:
            source = split_source(self.settings.init_from)[0]
            run_ids.require_run(Path(source), "--initialize-from")

    @contextlib.contextmanager
    def making_room(self) -> Iterator[RunSettings]:
        """For a new run, sets aside any earlier one of its id. Gives the settings to train with."""
        if self.resuming:
            yield self.settings
            return
        with run_ids.set_aside(self.folder, self.where.force) as aside:
            source = self.settings.init_from or ""
            if aside and source.partition("@")[0] == str(self.folder):  # Its own earlier weights.
                moved = Change(("init_from",), source.replace(str(self.folder), str(aside), 1))
                yield amend(RunSettings, self.settings.plain(), [moved])
            else:
                yield self.settings

    def _with_overrides(self, settings: RunSettings) -> RunSettings:
        """What is typed as KEY=VALUE beats the file."""
        options, values = self._invocation.options, settings.plain()
        overrides = list(map(Override.read, options.overrides))
        if options.experiment:
            overrides.append(Override.of("experiment", escaped(options.experiment)))
        keep_typed(values, [each.key for each in overrides])
        changes = changes_in(Groups(), overrides, values)
        return amend(RunSettings, values, [*_for_each_learner(changes, values), *changes])

    def _continue(self, theirs: Path) -> str:
        """One of ML-Agents' runs goes on in a folder beside its own."""
        source = self.source = theirs.expanduser().absolute()
        if not is_from_mlagents(source):
            raise PipelineError(f"--resume: {source} is not a .pt file or a run of ML-Agents.")
        if is_from_mlagents(self.folder):
            self.folder = run_ids.continuation(self.folder)
        run_ids.require_continuation(self.folder, source)
        log.info("ML-Agents wrote %s. It is left as it is, and goes on in %s.", source, self.folder)
        if checkpoints.listed(self.folder):
            log.info("That has checkpoints of its own, so no later change to %s counts.", source)
            self.source = self.folder
        return str(source)

    def _steering_to_keep(self, stored: Block, given: Block) -> Iterator[Change]:
        """A value that the file or the command has changed since it was steered wins."""
        for place, was in steered(self.folder, stored).items():
            if value_at(given, place) == was:
                now = value_at(stored, place)
                log.info("%s stays %s, as it was steered.", ".".join(place), shown(now))
                yield Change(place, now, "replace")


def _for_each_learner(changes: Sequence[Change], values: Block) -> Iterator[Change]:
    """In a file each behaviour has values of its own, which would not follow those for all."""
    behaviors = [("behaviors", name) for name in values["behaviors"]]
    for change in changes:
        if change.place[0] == "algo" and change.how != "delete":
            yield from (replace(change, place=(*at, *change.place[1:])) for at in behaviors)
        elif change.place in (("max_steps",), ("summary_freq",)):
            learners = [*behaviors, ("algo",)] if values["algo"] else behaviors
            yield from (replace(change, place=(*at, *change.place)) for at in learners)


def _initial_run(results: Path, run_id: str, resolved: Block) -> str:
    """As in ML-Agents, an `init_path` that is a bare name becomes a file of that run."""
    source = run_ids.source_folder(results, run_id)
    run, which = split_source(run_id)
    if which and not source.exists():
        return f"{run_ids.source_folder(results, run)}@{which}"
    if is_run(later := run_ids.continuation(source)):
        log.warning(
            "%s has newer weights. For those, give --initialize-from=%s.", later, later.name
        )
    for name, trainer in resolved["behaviors"].items():
        inside = source / name / str(trainer["init_path"])
        if inside.is_file():
            trainer["init_path"] = str(inside)
    return str(source)
