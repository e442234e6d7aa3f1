"""`--to-hydra`: the settings as Hydra's groups, so that they can be swept."""

import logging
import re
from pathlib import Path
from typing import Any

import yaml

from pipeline import shell
from pipeline.errors import PipelineError
from pipeline.files import write_text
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
)


def write_hydra(settings: RunSettings, folder: Path, stem: str, overwrite: bool) -> None:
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
        if path.exists() and not overwrite:
            raise PipelineError(f"{path} exists. Give another folder, or --force to overwrite it.")
    for path, text in files.items():
        write_text(path, text)
    key = f"behaviors.{next(iter(behaviors))}" if behaviors else "algo"
    # Hydra's grammar has no way to write a key such as 3DBall or My Agent.
    nameable = re.fullmatch(r"algo|behaviors\.[A-Za-z_][\w-]*", key, re.ASCII)
    sweep = f"{key}.learning_rate=1e-4,3e-4" if nameable else "seed=0,1"
    example = shell.command("--config-dir", folder.absolute(), "-m", f"preset={name}", sweep)
    log.info("Wrote %d files. To sweep them:\n%s", len(files), example)


def _text(block: dict[str, Any]) -> str:
    """Hydra would take `${` in a name for the start of an interpolation."""
    return yaml.safe_dump(block, sort_keys=False, allow_unicode=True).replace("${", r"\${")
