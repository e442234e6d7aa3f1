"""`python -m pipeline.learn`, also installed as `pipeline-learn`."""

import argparse
import contextlib
import logging
import os
import random
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from pipeline import shell
from pipeline.documents import block_at, read_document
from pipeline.errors import PipelineError
from pipeline.mlagents import flags
from pipeline.mlagents.legacy import modernised
from pipeline.mlagents.resolving import resolve, trainers_in
from pipeline.mlagents.run_ids import (
    continuation,
    require_continuation,
    require_run,
    run_folder,
    set_aside,
    source_folder,
)
from pipeline.nested import merged
from pipeline.processes import collect_garbage_seldom
from pipeline.tracking.console import exit_code, show_log
from pipeline.tracking.folder import is_run, saved_config
from pipeline.tracking.run import Identity

if TYPE_CHECKING:
    from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)


def main() -> None:
    sys.path.append(os.getcwd())  # As `python -m` does, so that a user's own classes are found.
    collect_garbage_seldom()
    show_log()
    sys.exit(exit_code(lambda: run(sys.argv[1:]), if_cancelled=0))  # As ML-Agents exits.


def run(arguments: Sequence[str]) -> None:
    options, given = flags.parse(arguments)
    if not options.dry_run:
        _run(arguments, options, given)
        return
    with contextlib.redirect_stdout(sys.stderr):  # So that stdout holds nothing but YAML.
        settings = _run(arguments, options, given)
    # As bytes, since a redirected stdout on Windows is not UTF-8.
    sys.stdout.buffer.write(
        yaml.safe_dump(settings.plain(), sort_keys=False, allow_unicode=True, encoding="utf-8")
    )


def _run(
    arguments: Sequence[str], options: argparse.Namespace, given: dict[str, Any]
) -> "RunSettings":
    document = _read_files(options)
    resolved = _with_flags(document, options, given)

    # Only now, since they import torch, which a mistake in a flag should not wait for.
    from pipeline.mlagents.converting import Checkpointing, convert
    from pipeline.mlagents.inference import play_until_stopped
    from pipeline.mlagents.layout import ResultsFolder, edited_lessons
    from pipeline.mlagents.to_hydra import write_hydra
    from pipeline.persistence import checkpoints
    from pipeline.persistence.sources import is_from_mlagents
    from pipeline.stages.train import train
    from pipeline.stages.ui import how_to_open
    from pipeline.training.auto import as_chosen
    from pipeline.training.steering import with_steered

    where = Checkpointing.parse(resolved["checkpoint_settings"], "checkpoint_settings")
    folder, resuming = run_folder(where.results_dir, where.run_id), where.resume or where.load_model
    changes: dict[str, Any] = {"tracking": {"mode": "offline"}} if options.offline else {}
    changes |= {"experiment": options.experiment} if options.experiment else {}
    if where.initialize_from:
        changes["init_from"] = _initial_run(where.results_dir, where.initialize_from, resolved)
    source = folder
    if options.resume_from or (resuming and is_from_mlagents(folder)):
        source = (options.resume_from or folder).expanduser().absolute()
        if not is_from_mlagents(source):
            raise PipelineError(f"--resume: {source} is not a .pt file or a run of ML-Agents.")
        changes["continue_from"] = str(source)
        folder = continuation(folder) if is_from_mlagents(folder) else folder
        require_continuation(folder, source)
        log.info("ML-Agents wrote %s. It is left as it is, and goes on in %s.", source, folder)
        if checkpoints.listed(folder):
            log.info("That has checkpoints of its own, so no later change to %s counts.", source)
            source = folder
    seed = resolved["env_settings"]["seed"]
    if resuming and is_run(folder):
        stored = saved_config(folder)
        seed, changes = (
            stored["seed"] if seed == -1 else seed,
            {key: stored.get(key) for key in ("experiment", "continue_from")} | changes,
        )
    checking = options.dry_run or options.to_hydra
    settings = convert(
        resolved,
        where,
        (0 if checking else random.randrange(10_000)) if seed == -1 else seed,
        changes,
    )
    if options.to_hydra:
        stem = options.files[0].stem if options.files else "defaults"
        force = given.get("checkpoint_settings", {}).get("force", False)
        write_hydra(settings, document, resolved, stem, options.to_hydra, force)
    if checking:
        return settings

    if settings.init_from:
        require_run(Path(settings.init_from), "--initialize-from")
    if resuming:
        require_run(source, "--resume")
    if resuming and is_run(folder):
        settings = as_chosen(settings, saved_config(folder))
    if where.inference:
        play_until_stopped(as_chosen(settings, None), str(source) if resuming else None)
        return settings
    aside = None if resuming else set_aside(folder, where.force)
    if aside and settings.init_from == str(folder):  # It starts again from its own weights.
        settings = settings.model_copy(update={"init_from": str(aside)})
    lessons = {}
    if resuming:
        settings, edited = with_steered(settings, folder), edited_lessons(folder)
        # The status keeps the lessons of parameters that the user's file no longer has.
        lessons = {name: edited[name] for name in edited.keys() & settings.curriculum.lessons}
    lessons |= dict(options.lesson)
    typed = shell.command(*arguments, program="pipeline-learn")
    # In front, since all that follows --env-args goes to the build.
    again = shell.command(
        *["--resume"] * (not resuming), *_without_lessons(arguments), program="pipeline-learn"
    )
    with contextlib.closing(ResultsFolder(folder, resolved)) as results:
        train(
            settings,
            Identity(where.run_id, settings.experiment, typed),
            folder,
            [results],
            again,
            lessons,
        )
    log.info(how_to_open(folder, settings.output_dir))
    return settings


def _initial_run(results: Path, run_id: str, resolved: dict[str, Any]) -> str:
    """As in ML-Agents, an `init_path` that is a bare name becomes a file of that run."""
    source = source_folder(results, run_id)
    if is_run(later := continuation(source)):
        log.warning(
            "%s has newer weights. For those, give --initialize-from=%s.", later, later.name
        )
    for name, trainer in resolved["behaviors"].items():
        inside = source / name / str(trainer["init_path"])
        trainer["init_path"] = str(inside) if inside.is_file() else trainer["init_path"]
    return str(source)


def _without_lessons(arguments: Sequence[str]) -> list[str]:
    """A run that is resumed must not go back to the lesson that it was started at."""
    pairs = zip(["", *arguments], arguments, strict=False)
    return [word for before, word in pairs if "--lesson" not in (before, word.partition("=")[0])]


def _read_files(options: argparse.Namespace) -> dict[str, Any]:
    """All the files as one document in the present format. A sampler beats a curriculum."""
    paths = list(options.files)
    for path in filter(None, (options.curriculum, options.sampler)):
        paths += sorted(path.glob("*.json")) or [path] if path.is_dir() else [path]
    document: dict[str, Any] = {}
    for path in paths:
        part = modernised(path, read_document(path))
        key = "environment_parameters"
        parameters = block_at(key, document.get(key)) | block_at(key, part.get(key))
        document = merged(document, part) | ({key: parameters} if parameters else {})
    return document


def _with_flags(
    document: dict[str, Any], options: argparse.Namespace, given: dict[str, Any]
) -> dict[str, Any]:
    """The document with every default filled in, and the flags on top."""
    resolved = merged(resolve(document), given)
    if options.debug or resolved["debug"]:
        show_log(logging.DEBUG)
    where, typed = resolved["checkpoint_settings"], given.get("checkpoint_settings", {})
    if options.torch or typed.get("train_model"):
        log.warning("--train, --torch and --tensorflow have no effect, as in ML-Agents.")
    if where["initialize_from"] and (where["resume"] or where["load_model"]):
        # As in ML-Agents, the command line beats the file, and otherwise resuming wins.
        fresh = "initialize_from" in typed and not typed.keys() & {"resume", "load_model"}
        where |= {"resume": False, "load_model": False} if fresh else {"initialize_from": None}
        log.warning(
            "Both resume and initialize_from are set. Using %s.",
            "initialize_from" if fresh else "resume",
        )
    if options.deterministic:
        for trainer in trainers_in(resolved).values():
            trainer["network_settings"]["deterministic"] = True
    return resolved
