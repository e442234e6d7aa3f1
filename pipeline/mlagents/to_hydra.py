"""`--to-hydra`: the settings as Hydra's groups, so that they can be swept."""

import logging
import re

from pipeline.errors import PipelineError
from pipeline.mlagents.converting import unity_defaults
from pipeline.mlagents.invocation import Invocation
from pipeline.mlagents.keys import Keys
from pipeline.mlagents.trainer_file import TrainerFile
from pipeline.settings.interpolation import escaped
from pipeline.settings.nested import Block
from pipeline.system import shell
from pipeline.system.files import write_text, yaml_text
from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)
#: These get files of their own, or name the one run that the command would have made.
_NOT_IN_THE_PRESET = ("algo", "env", "curriculum", "output_dir", "run_name", "continue_from")


def write_hydra(
    settings: RunSettings, document: Block, resolved: Block, invocation: Invocation
) -> None:
    """`document` is what the user's files say, and `resolved` is that with every default."""
    folder, given = invocation.options.to_hydra, invocation.options.files
    stem = given[0].stem if given else "defaults"
    force = invocation.flagged.get("checkpoint_settings", {}).get("force", False)
    name, values = "mlagents_" + re.sub(r"\W", "_", stem, flags=re.ASCII), settings.plain()
    algo, behaviors = values["algo"], values["behaviors"]
    if len(behaviors) + bool(algo) == 1:  # Then `algo.learning_rate=...` and `max_steps=...` work.
        algo = (algo or next(iter(behaviors.values()))) | {"max_steps": None, "summary_freq": None}
        behaviors = {}
    groups = {"env": values["env"], "algo": algo, "curriculum": values["curriculum"]}
    choices = [{f"override /{group}": name if block else None} for group, block in groups.items()]
    defaults = unity_defaults()
    own = {
        key: v for key, v in values.items() if key not in _NOT_IN_THE_PRESET and v != defaults[key]
    }
    preset = {"defaults": choices, **own, "behaviors": behaviors}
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
    can_be_typed = not any(re.search(r"[.=@/]", behavior) for behavior in behaviors)
    sweep = f"{learners[0]}.learning_rate=1e-4,3e-4" if can_be_typed else "seed=0,1"
    log.info("Wrote the settings to %s.", folder)
    if can_be_typed:
        log.info("To search for better ones: %s", shell.command(*start, "search=optuna"))
    log.info("To sweep them: %s", shell.command(*start, "-m", sweep))


def _trainer_file(
    stem: str, document: Block, resolved: Block, merged_into_algo: bool
) -> TrainerFile:
    """The user's file, with the place in it of each of a learner's settings."""
    if resolved["default_settings"]:
        # A search changes the default alone, so the behaviours must not inherit from it.
        document = document | {"behaviors": resolved["behaviors"]}
    keys, places = Keys(resolved), {}
    for ours in keys.values:
        if ours[0] in ("algo", "behaviors") and ours != ("behaviors",):
            moved = ours[0] == "behaviors" and merged_into_algo
            key = ".".join(("algo", *ours[2:]) if moved else ours)
            places[key] = list(keys.places[".".join(ours)])
    return TrainerFile(f"{stem}.yaml", document, places)


def _text(block: Block) -> str:
    """Hydra would take `${` in a name for the start of an interpolation."""
    return yaml_text(escaped(block))
