"""One command: its checked settings, and the stage that it runs."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from pipeline import shell
from pipeline.cli.changes import apply_changes
from pipeline.cli.composing import typed_by_user
from pipeline.cli.overrides import as_typed, key_of
from pipeline.errors import PipelineError, choices
from pipeline.nested import within
from pipeline.persistence.sources import is_from_mlagents, read_source, split_source
from pipeline.report.writing import ReportSettings
from pipeline.seeds import derived_seed
from pipeline.settings import Count, Settings, Share, invalid
from pipeline.stages import inspection, trained, ui
from pipeline.stages.bots import export_bots
from pipeline.stages.report import report
from pipeline.stages.sync import sync
from pipeline.stages.tournament import play_round_robin, players_of, publish_ratings
from pipeline.stages.train import train
from pipeline.tracking.description import short_name
from pipeline.tracking.folder import is_run, new_folder, run_folders, saved_config
from pipeline.tracking.lookup import find_run
from pipeline.tracking.run import Identity, open_run
from pipeline.tracking.store import STORE
from pipeline.training import steering
from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)

Stage = Literal[
    "train", "steer", "evaluate", "export", "bots", "record", "tournament", "import",
    "inspect", "report", "sync", "ui",
]  # fmt: skip
_NEEDING_A_RUN = ("steer", "evaluate", "export", "bots", "record", "import")
#: Those of a run's settings that an import takes from the command, and not from the old run.
IMPORT_KEYS = ("output_dir", "experiment", "tracking", "device")
#: The keys that only some stages read.
_READ_BY = {
    "resume": ("train",),
    "run": (*_NEEDING_A_RUN, "tournament", "report", "sync", "ui"),
    "players": ("tournament",),
    "lesson": ("train", "steer"),
    "levels": ("bots",),
}


class StageSettings(Settings):
    """The keys of `conf/config.yaml` that belong to the command, and are not kept with a run."""

    stage: Stage
    resume: str | None
    run: str | None
    episodes: Count
    lesson: dict[str, int | str]
    levels: dict[str, Share]
    players: tuple[str, ...]
    port: Annotated[int, Field(ge=1, le=65535)]
    repeats: Count
    confirmations: Count
    report: ReportSettings

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        for key, stages in _READ_BY.items():
            if getattr(self, key) and self.stage not in stages:
                raise invalid(key, f"only these stages read this: {', '.join(stages)}.")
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
    folder: Path | None  # of the run that it resumes or uses
    demos: str | None
    overrides: Sequence[str]

    @classmethod
    def of(cls, config: dict[str, Any], overrides: Sequence[str]) -> Self:
        """A command about an earlier run takes that run's settings, with the overrides on top."""
        valid = [*StageSettings.model_fields, *RunSettings.model_fields]
        for key in config.keys() - set(valid):
            raise PipelineError(f"{key}: there is no such setting. {choices(key, valid)}")
        stage = StageSettings.parse({key: config.get(key) for key in StageSettings.model_fields})
        values = {key: value for key, value in config.items() if key in RunSettings.model_fields}
        values = {"algo": None} | values  # A group set to null leaves no key.
        demos, folder = values.get("demos"), None
        if stage.stage == "inspect":
            if not demos:
                raise PipelineError("demos: stage=inspect needs demos=PATH, a file or a folder.")
            values["demos"] = None
        if stage.stage == "import":
            for key in typed_by_user(config, overrides):
                if not within(key, ("stage", "run", "run_name", *IMPORT_KEYS)):
                    raise PipelineError(
                        f"{key}: stage=import keeps the old run's settings. Import it first, and "
                        "then give this to resume=RUN."
                    )
        elif source := stage.resume or stage.run:
            output_dir = Path(str(values["output_dir"])).expanduser().absolute()
            folder = _folder_of(source, output_dir, whole_run=bool(stage.resume))
            typed = typed_by_user(config, overrides)
            for key in typed if stage.stage == "steer" else ():
                if key not in ("stage", "run", "output_dir") and not re.fullmatch(
                    steering.KEYS, key
                ):
                    raise PipelineError(
                        f"{key}: stage=steer changes only algo.learning_rate, algo.beta, the same "
                        "under behaviors.NAME, curriculum.parameters.NAME and lesson.NAME. For "
                        "anything else, stop the run and resume it."
                    )
            if stage.stage not in ("report", "sync", "ui"):
                values = _with_changes(folder, typed, output_dir)
            elif "output_dir" not in typed:
                values["output_dir"] = home_of(folder, output_dir)
            counts = typed.keys() & {"evaluation.episodes", "evaluation.final_episodes"}
            if stage.stage == "evaluate" and counts:
                raise PipelineError(f"{min(counts)}: stage=evaluate takes episodes=N instead.")
        if "rollout" in map(key_of, overrides):  # Or `auto` would take lockstep for the default.
            for block in (values["algo"], *(values.get("behaviors") or {}).values()):
                if isinstance(block, dict) and block.get("name") == "auto":
                    block["overlap"] = False
        try:
            return cls(stage, RunSettings.parse(values), folder, demos, overrides)
        except PipelineError as error:
            if {"preset", "algo"} <= set(map(key_of, overrides)) and "algo." in str(error):
                raise PipelineError(f"{error}\nA preset's settings are for its own algo.") from None
            raise

    def run(self, identity: Identity) -> dict[str, Any]:
        """Returns a summary, which has `eval_return` where the stage scores a policy."""
        settings, stage, folder = self.settings, self.stage, self.folder
        if stage.repeats > 1:
            raise PipelineError("repeats: only a sweep's jobs repeat. Use -m seed=0,1,2.")
        match stage.stage:
            case "train":
                return train(settings, identity, folder, lessons=stage.lesson)
            case "import":
                from pipeline.mlagents.importing import import_run

                kept = settings.model_dump(mode="json", include={"run_name", *IMPORT_KEYS})
                return import_run(Path(str(stage.run)), kept, identity.command)
            case "inspect":
                inspection.inspect(str(self.demos))
            case "ui":
                ui.serve(settings.output_dir, settings.experiment, stage.port, folder)
            case "sync":
                everything = (
                    [folder, *run_folders(folder)] if folder else run_folders(settings.output_dir)
                )
                sync(everything, settings.output_dir)
            case "report":
                report(settings, stage.report, stage.port, folder)
            case "tournament":
                return self._tournament(identity)
            case _:
                return self._use_checkpoint(identity.command)
        return {}

    def identity(self, command: str) -> Identity:
        """A new run's name has the overrides that bear on learning: `ppo lr=0.01 dungeon`."""
        name, algo = self.settings.name, self.settings.algo
        unnamed = (*RunSettings.incidental, "hydra", "env.id", "env.path", "evaluation")
        typed = [as_typed(each) for each in self.overrides if not within(key_of(each), unnamed)]
        typed = [each for each in typed if key_of(each) not in ("algo", "env", "stage")]
        if algo and typed and not (self.settings.run_name or self.folder):
            typed.sort(key=lambda each: not within(key_of(each), ("algo", "seed")))
            name = f"{algo.name} {short_name(typed)} {name.removeprefix(f'{algo.name}-')}"[:240]
        return Identity(name, self.settings.experiment, command)

    def _use_checkpoint(self, command: str) -> dict[str, Any]:
        settings, stage, folder = self.settings, self.stage, self.folder
        assert folder is not None and stage.run is not None
        if stage.stage == "bots":
            export_bots(settings, folder, stage.levels, stage.episodes)
            return {}
        if stage.stage == "steer":
            changes = steering.differences(saved_config(folder), settings.plain())
            steering.ask(folder, changes, stage.lesson, command)
        checkpoint = read_source(stage.run, settings.output_dir)
        if stage.stage == "evaluate":
            return {
                "eval_return": trained.evaluate_run(settings, checkpoint, folder, stage.episodes)
            }
        if stage.stage in ("export", "steer"):
            trained.export_run(checkpoint, folder)
            return {}
        seed = derived_seed(settings.seed, "record")
        players = trained.players_in(checkpoint, seed, settings.evaluation.deterministic)
        eval_envs = trained.eval_envs_of(settings, folder)
        trained.record(eval_envs, players, seed, stage.episodes, folder / "demos")
        return {}

    def _tournament(self, identity: Identity) -> dict[str, Any]:
        settings, stage = self.settings, self.stage
        players = players_of(self.folder) if self.folder else {}
        players |= {player: player for player in stage.players}
        identity = replace(
            identity, name=f"tournament-{settings.name}", tags={"stage": "tournament"}
        )
        folder = new_folder(settings.output_dir, identity.name)
        try:  # Before the run opens, so that a mistake leaves nothing in the store.
            results = play_round_robin(settings, players, stage.episodes, folder)
        except BaseException:
            if not any(folder.iterdir()):
                folder.rmdir()
            raise
        config = {"players": players, "games": stage.episodes, "env": settings.plain()["env"]}
        with open_run(folder, identity, config, settings.output_dir, settings.tracking) as run:
            publish_ratings(list(players), results, settings.seed, run)
        return {"folder": str(folder)}


def _folder_of(source: str, output_dir: Path, whole_run: bool) -> Path:
    if is_from_mlagents(source):
        how = shell.command(stage="import", run=source)
        raise PipelineError(f"{source} was written by ML-Agents. First import it: {how}")
    if not whole_run and (file := Path(source).expanduser()).is_file():
        parents = file.absolute().parents
        return find_run(str(next((p for p in parents if is_run(p)), source)), output_dir)
    return find_run(source if whole_run else split_source(source)[0], output_dir)


def home_of(folder: Path, otherwise: Path) -> Path:
    """The output folder whose store a run belongs to, even after either has been moved."""
    stored = saved_config(folder).get("output_dir")
    nearby = [*folder.parents[:3], *([Path(stored)] if stored else [])]
    fallback = Path(stored) if stored and Path(stored) in folder.parents else otherwise
    return next((place for place in nearby if (place / STORE).exists()), fallback)


def _with_changes(folder: Path, changes: dict[str, Any], output_dir: Path) -> dict[str, Any]:
    values = saved_config(folder)
    if "algo" not in values:
        raise PipelineError(f"{folder} is not a training run. Name one that is.")
    values["output_dir"] = home_of(folder, output_dir)
    apply_changes(values, changes)
    return values
