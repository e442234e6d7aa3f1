"""One command: from its overrides to a stage and the checked settings that it runs with."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from pipeline.errors import PipelineError, choices
from pipeline.report.writing import ReportSettings
from pipeline.runs import checkpoints, trust
from pipeline.runs.description import short_name
from pipeline.runs.folder import saved_config
from pipeline.runs.run import Identity
from pipeline.settings.amend import amend, keys_set_by, refuse_unread
from pipeline.settings.base import Count, Settings, Share, invalid
from pipeline.settings.changes import Change, differences
from pipeline.settings.defaults import conf_file
from pipeline.settings.groups import Groups
from pipeline.settings.load import changes_in, load, typed_changes
from pipeline.settings.migrate import FORMAT, with_defaults_of
from pipeline.settings.nested import Block, flattened, within
from pipeline.settings.overrides import Override
from pipeline.stages.evaluate import OF_THE_GAME, for_evaluation, refuse_for_evaluation
from pipeline.stages.sources import Sources
from pipeline.system import shell
from pipeline.tracking.lookup import home_of
from pipeline.tracking.registry import is_address
from pipeline.training.auto import keep_typed
from pipeline.training.callbacks import classes_of
from pipeline.training.settings import RunSettings, refuse_renaming

Stage = Literal[
    "train", "steer", "evaluate", "explain", "export", "bots", "record", "tournament", "import",
    "inspect", "report", "sync", "ui", "runs", "prune",
]  # fmt: skip
_NEEDING_A_RUN = ("steer", "evaluate", "explain", "export", "bots", "record", "import")
#: These take only its place from a run that they are given, and not its settings.
_OF_THE_STORE = ("report", "sync", "ui", "runs", "prune")
#: These play the evaluation's game, so there a typed parameter beats the last lesson's.
_PLAYING = ("evaluate", "explain", "record", "bots", "tournament")
#: Those of a run's settings that an import takes from the command, and not from the old run.
IMPORT_KEYS = ("output_dir", "experiment", "tracking", "device", "run_name")
#: The keys that only some stages read.
_READ_BY = {
    "resume": ("train",),
    "repeat": ("train",),
    "run": (*_NEEDING_A_RUN, "tournament", "inspect", *_OF_THE_STORE),
    "teammates": ("evaluate",),
    "players": ("tournament",),
    "lesson": ("train", "steer"),
    "levels": ("bots",),
    "delete": ("prune",),
    "episodes": _PLAYING,
}


class StageSettings(Settings):
    """The keys of `conf/config.yaml` that belong to the command, and are not kept with a run."""

    stage: Stage
    resume: str | None
    repeat: str | None
    run: str | None
    teammates: str | None
    trust: bool
    delete: bool
    episodes: Count | None
    lesson: dict[str, int | str]
    levels: dict[str, Share]
    players: tuple[str, ...]
    port: Annotated[int, Field(ge=1, le=65535)] | None
    repeats: Count
    confirmations: Count
    report: ReportSettings

    @classmethod
    def of(cls, groups: Groups, overrides: Sequence[Override]) -> Self:
        return cls.parse(load(groups, overrides, only=_STAGE_KEYS))

    @property
    def episode_count(self) -> int:
        """An explanation draws its episodes, so it plays fewer."""
        return self.episodes or (20 if self.stage == "explain" else 100)

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        for key, stages in _READ_BY.items():
            is_set = self.plain()[key] != conf_file("config")[key]
            if is_set and self.stage not in stages:
                raise invalid(key, f"only these stages read this: {', '.join(stages)}.")
        if self.repeat and self.lesson:
            raise invalid("lesson", "a repeat goes to its run's own lessons. Use fork=RUN@STEP.")
        if self.stage in _NEEDING_A_RUN and not self.run:
            raise invalid(
                "run", f"stage={self.stage} needs run=RUN: a run's folder or its MLflow id."
            )
        if self.stage == "tournament" and not (self.run or self.players):
            raise invalid("run", "stage=tournament needs run=RUN, players=[A,B], or both.")
        return self


@dataclass(frozen=True)
class Command:
    """A command line, composed and checked: the stage to run, and the settings to run it with."""

    stage: StageSettings
    settings: RunSettings
    overrides: Sequence[Override]
    folder: Path | None = None  # of the run that it resumes or uses
    changes: Sequence[Change] = ()  # to that run's settings
    demos: str | None = None  # for stage=inspect

    @classmethod
    def of(cls, groups: Groups, overrides: Sequence[Override], as_of: int = FORMAT) -> Self:
        """A command about an earlier run takes that run's settings, with the overrides on top.

        A new run gets the defaults that it would have got in the format `as_of`.
        """
        named = load(groups, overrides, only=("stage", *_NAMING_A_RUN))
        if named["repeat"] and (named["resume"] or named["fork"]):
            raise PipelineError("repeat: it starts a new run, so it takes no resume or fork.")
        if named["fork"] and (named["stage"] != "train" or named["resume"]):
            raise PipelineError("fork: it starts a new run, so it takes no resume or other stage.")
        names_a_run = any(named[key] for key in _NAMING_A_RUN)
        if named["stage"] in ("import", "inspect", *_OF_THE_STORE) or not names_a_run:
            command = cls._composed(groups, overrides, as_of)
        elif named["stage"] == "evaluate" and _brings_its_game(groups, overrides, named["run"]):
            command = cls._for_a_model(groups, overrides)
        else:
            command = cls._amended(groups, overrides, named["fork"])
        if command.stage.stage == "train":
            classes_of(command.settings)
        is_steadied = any(each.key == "steady_steering" for each in overrides)
        if is_steadied and command.stage.stage not in ("train", "export"):
            raise PipelineError(
                "steady_steering: only stage=train and stage=export read this. Export the model "
                "with it, and give that file to stage=evaluate."
            )
        if command.stage.trust:
            stage = command.stage
            others = filter(None, (*stage.players, stage.teammates, stage.run))
            for source in (*command.settings.sources, *others):
                Sources.of(command.settings).trust(source)
        return command

    @classmethod
    def _composed(cls, groups: Groups, overrides: Sequence[Override], as_of: int) -> Self:
        typed = typed_changes(groups, overrides)
        values = load(groups, overrides)
        if as_of < FORMAT:
            given = [*keys_set_by(typed, {}), *flattened(groups.users_values(overrides))]
            preset = groups.compose(overrides).hydra.runtime.choices.get("preset")
            values = with_defaults_of(as_of, values, given, preset)
        _refuse_unknown(list(values))
        stage = StageSettings.parse({key: values.pop(key, None) for key in _STAGE_KEYS})
        keys, folder, demos = [each.key for each in overrides], None, None
        if stage.stage == "inspect":
            demos, values["demos"] = values["demos"], None
            if bool(demos) == bool(stage.run):
                raise PipelineError(
                    "demos: stage=inspect needs demos=PATH, a file or a folder, or else "
                    "run=FILE.onnx."
                )
        elif stage.stage == "import":
            _refuse_changes_to_an_import(overrides)
        elif stage.run and stage.stage in _OF_THE_STORE:
            output_dir = _absolute(values["output_dir"])
            folder = Sources(output_dir).folder(stage.run)
            if "output_dir" not in keys:
                values["output_dir"] = str(home_of(folder, output_dir))
        keep_typed(values, keys)

        try:
            settings = RunSettings.parse(values)
        except PipelineError as error:
            if {"preset", "algo"} <= set(keys) and "algo." in str(error):
                raise PipelineError(f"{error}\nA preset's settings are for its own algo.") from None
            raise
        # Keys of the root that a file has changed count as much as those that were typed. But
        # max_ticks may take the place of a preset's max_steps.
        defaults = conf_file("config")
        in_files = (values.keys() & defaults) - {"max_steps"}
        changed = [Change((key,), values[key]) for key in in_files]
        refuse_unread(settings, keys_set_by([*typed, *changed], defaults))
        return cls(stage, settings, overrides, folder, demos=demos)

    @classmethod
    def _for_a_model(cls, groups: Groups, overrides: Sequence[Override]) -> Self:
        """One that stands alone, in the game that the command describes."""
        own = [each for each in overrides if each.key.rpartition(".")[0] in OF_THE_GAME]
        plain = cls._composed(groups, [each for each in overrides if each not in own], FORMAT)
        stored = plain.settings.plain()
        changes = for_evaluation(changes_in(groups, own, stored), stored)
        refuse_for_evaluation(typed_changes(groups, overrides))
        folder = Sources.of(plain.settings).nearby(str(plain.stage.run))
        return cls(plain.stage, amend(RunSettings, stored, changes), overrides, folder, changes)

    @classmethod
    def _amended(cls, groups: Groups, overrides: Sequence[Override], fork: object) -> Self:
        stage = StageSettings.of(groups, overrides)
        sources, whole = _sources_of(groups, overrides), stage.resume or stage.repeat
        folder = sources.folder(str(fork or whole or stage.run), bool(whole))
        if stage.trust:
            trust.grant(folder)
        trust.require(folder, "all")
        stored = _at_fork(sources, str(fork), folder) if fork else saved_config(folder)
        if "algo" not in stored:
            raise PipelineError(f"{folder} is not a training run. Name one that is.")
        stored["output_dir"] = str(home_of(folder, sources.output_dir))

        changes = changes_to_a_run(groups, overrides, stored)
        if stage.stage == "steer":  # There it only says where the run is.
            changes = [change for change in changes if change.key != "output_dir"]
        if stage.stage in _PLAYING:
            changes = for_evaluation(changes, stored)
        settings = amend(RunSettings, stored, changes, steering=stage.stage == "steer")
        changed = {change.key for change in differences(stored, settings.plain())}
        if stage.resume:
            refuse_renaming(changed)
        if fork:  # Now, so that a sweep of forks does not start with a job that cannot run.
            settings.refuse_conflicts(stored)
        if "continue_from" in changed and settings.continue_from and checkpoints.listed(folder):
            raise PipelineError("continue_from: the run has weights of its own by now.")
        if stage.stage == "evaluate":
            refuse_for_evaluation(changes)
        return cls(stage, settings, overrides, None if fork else folder, changes)

    def identity(self, command: str) -> Identity:
        """A new run's name has the overrides that bear on learning: `ppo lr=0.01 dungeon`."""
        settings, name = self.settings, self.settings.name
        unnamed = (
            *RunSettings.incidental,
            "env.id",
            "env.path",
            "evaluation",
            "fork",
            "trust",
            "repeat",
        )
        named = [o for o in self.overrides if not (o.is_hydras or within(o.key, unnamed))]
        named = [each for each in named if each.key not in ("algo", "env", "stage")]
        named.sort(key=lambda each: not within(each.key, ("algo", "seed")))
        words = [short_name([each.label for each in named])] if named else []
        if settings.fork:
            words.insert(0, "fork")
        if settings.algo and words and not (settings.run_name or self.folder):
            algo = settings.algo.name
            name = " ".join([algo, *words, name.removeprefix(f"{algo}-")])[:240]
        return Identity(name, settings.experiment, command)


_STAGE_KEYS = tuple(StageSettings.model_fields)
_NAMING_A_RUN = ("resume", "repeat", "run", "fork")


def changes_to_a_run(groups: Groups, overrides: Sequence[Override], stored: Block) -> list[Change]:
    """Those of `overrides` that are about the run, and not about the command."""
    changes = changes_in(groups, overrides, stored)
    _refuse_unknown([change.place[0] for change in changes])
    return [change for change in changes if change.place[0] not in (*_STAGE_KEYS, "fork")]


def _sources_of(groups: Groups, overrides: Sequence[Override]) -> Sources:
    return Sources(_absolute(load(groups, overrides, only=["output_dir"])["output_dir"]))


def _brings_its_game(groups: Groups, overrides: Sequence[Override], source: object) -> bool:
    """Whether a model that stands alone plays the command's game, and not its run's."""
    sources = _sources_of(groups, overrides)
    if not sources.stands_alone(source := str(source)):
        return False
    if any(each.key in ("env", "preset") for each in overrides):
        return True
    if not is_address(source) and sources.nearby(source) is None:
        raise PipelineError(
            f"The run of {source} is not under {sources.output_dir}, so say which game it plays, "
            "as in env=unity env.path=BUILD."
        )
    return False


def command_line(overrides: Sequence[Override], config_dir: str | None) -> str:
    flags = ["--config-dir", config_dir] if config_dir else []
    return shell.command(*flags, *overrides)


def _at_fork(sources: Sources, fork: str, folder: Path) -> Block:
    """The settings that were in force at the checkpoint."""
    if "sweep" in saved_config(folder):
        raise PipelineError(f"fork: {folder} is a sweep. Name one of its jobs, as {folder / '0'}.")
    checkpoint = sources.read(fork)
    if "settings" not in checkpoint:
        steps = choices("", map(str, checkpoints.listed(folder)))
        raise PipelineError(
            f"fork: {fork} holds only policies. Use init_from for those, or name a checkpoint as "
            f"RUN@STEP. {steps}"
        )
    # The step is written out, since the parent may go on.
    source = f"{folder}@{checkpoint['steps']}"
    if checkpoint["steps"] not in checkpoints.listed(folder):  # A file that has another name.
        source = str(_absolute(fork) if _absolute(fork).is_file() else folder)
    return dict(checkpoint["settings"], fork=source)


def _refuse_unknown(keys: Sequence[str]) -> None:
    valid = [*_STAGE_KEYS, *RunSettings.model_fields]
    for key in keys:
        if key not in valid:
            raise PipelineError(f"{key}: there is no such setting. {choices(key, valid)}")


def _refuse_changes_to_an_import(overrides: Sequence[Override]) -> None:
    for each in overrides:
        if not (each.is_hydras or within(each.key, ("stage", "run", *IMPORT_KEYS))):
            raise PipelineError(
                f"{each.key}: stage=import keeps the old run's settings. Import it first, and "
                "then give this to resume=RUN."
            )


def _absolute(path: object) -> Path:
    return Path(str(path)).expanduser().absolute()
