"""`--to-hydra`: the settings as Hydra's groups, so that they can be swept."""

import logging
import re
from pathlib import Path
from typing import Any

import yaml

from pipeline import shell
from pipeline.cli.overrides import can_be_typed
from pipeline.cli.trainer_file import TrainerFile
from pipeline.errors import PipelineError
from pipeline.files import write_text
from pipeline.nested import Block, flattened
from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)
_KEPT = (
    "seed",
    "max_steps",
    "summary_freq",
    "checkpoint_interval",
    "keep_checkpoints",
    "init_from",
    "device",
    "rollout",
)


def write_hydra(
    settings: RunSettings, document: Block, resolved: Block, stem: str, folder: Path, force: bool
) -> None:
    """`document` is what the user's files say, and `resolved` is that with every default."""
    name, values = "mlagents_" + re.sub(r"\W", "_", stem, flags=re.ASCII), settings.plain()
    algo, behaviors = values["algo"], values["behaviors"]
    if len(behaviors) + bool(algo) == 1:  # Then `algo.learning_rate=...` and `max_steps=...` work.
        algo = (algo or next(iter(behaviors.values()))) | {"max_steps": None, "summary_freq": None}
        behaviors = {}
    groups = {"env": values["env"], "algo": algo, "curriculum": values["curriculum"]}
    choices = [{f"override /{group}": name if block else None} for group, block in groups.items()]
    preset = {"defaults": choices, **{key: values[key] for key in _KEPT}, "behaviors": behaviors}
    files = {
        folder / group / f"{name}.yaml": _text(block) for group, block in groups.items() if block
    }
    files[folder / "preset" / f"{name}.yaml"] = "# @package _global_\n" + _text(preset)
    for path in files:
        if path.exists() and not force:
            raise PipelineError(f"{path} exists. Give another folder, or --force to overwrite it.")
    for path, text in files.items():
        write_text(path, text)
    _trainer_file(stem, document, resolved, merged_into_algo=not behaviors).save(folder, name)

    learners = [f"behaviors.{behavior}" for behavior in behaviors] or ["algo"]
    start = ("--config-dir", folder.absolute(), f"preset={name}")
    sweep = f"{learners[0]}.learning_rate=1e-4,3e-4" if can_be_typed(learners[0]) else "seed=0,1"
    log.info("Wrote the settings to %s.", folder)
    if all(map(can_be_typed, learners)):
        log.info("To search for better ones: %s", shell.command(*start, "search=optuna"))
    log.info("To sweep them: %s", shell.command(*start, "-m", sweep))


def _trainer_file(
    stem: str, document: Block, resolved: Block, merged_into_algo: bool
) -> TrainerFile:
    """The user's file, with the place in it of each of a learner's settings."""
    trainers = {f"behaviors.{name}": ["behaviors", name] for name in resolved["behaviors"]}
    if resolved["default_settings"]:
        trainers["algo"] = ["default_settings"]
        # A search changes the default alone, so the behaviours must not inherit from it.
        document = document | {"behaviors": resolved["behaviors"]}
    places = {}
    for prefix, path in trainers.items():
        block = resolved[path[0]] if len(path) == 1 else resolved[path[0]][path[1]]
        for key in flattened(block):
            ours = key.removeprefix("hyperparameters.").replace("network_settings", "network")
            places[f"{'algo' if merged_into_algo else prefix}.{ours}"] = [*path, *key.split(".")]
    return TrainerFile(f"{stem}.yaml", document, places)


def _text(block: dict[str, Any]) -> str:
    """Hydra would take `${` in a name for the start of an interpolation."""
    return yaml.safe_dump(block, sort_keys=False, allow_unicode=True).replace("${", r"\${")
