"""The flags of `mlagents-learn`. Each is a key of the file, and overrides it."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.settings.defaults import conf_file

_RENAMED = {
    "env_path": "env",
    "load_model": "load",
    "train_model": "train",
    "device": "torch-device",
}
#: A word such as evaluation.target=5. One that ends as a file of settings does is such a file.
_OVERRIDE = re.compile(r"[+~]*[A-Za-z_][^=/\\]*=.*(?<!\.yaml)(?<!\.yml)(?<!\.json)", re.IGNORECASE)
_TYPES = {"base_port": int, "time_scale": float, "timeout_wait": float, "max_message_mb": float}
_HELP = {
    "env_path": "a Unity build; with none, wait for Play in the Editor",
    "env_args": "the rest of the line goes to the build",
    "base_port": "worker i gets this + i; by default free ports",
    "seed": "-1 picks one",
    "host": "the address to listen on; by default loopback",
    "float_image_order": "auto, chw or hwc",
    "side_channels": "your own classes, as package.module.Class",
    "max_message_mb": "the largest message that the game may send",
    "endless_groups": "true or false: whether a group's members end one at a time",
    "resume": "go on with this run id, even if ML-Agents began it; --resume=FILE.pt names its file",
    "force": "start this run id again; the old folder is kept under another name",
    "inference": "act without learning, until Ctrl-C",
    "initialize_from": "the run id or the .pt file to take weights from",
    "load_model": "the old name of --resume",
    "train_model": "has no effect",
}


def split_at_env_args(arguments: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """The command's own words, and `--env-args` with all that follows it, which is the build's."""
    end = arguments.index("--env-args") if "--env-args" in arguments else len(arguments)
    return arguments[:end], arguments[end:]


def parse(arguments: Sequence[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
    """The options of the command itself, and the settings that were given as flags."""
    parser = argparse.ArgumentParser(
        "pipeline-learn",
        description="Train a Unity game from an ML-Agents file, tracked in MLflow.",
    )
    add = parser.add_argument
    add(
        "files",
        nargs="*",
        help="a trainer file, any older curriculum or sampler files, and any of our own settings "
        "as key=value, such as stage=evaluate",
    )
    add("--curriculum", type=Path, help="an older curriculum file, or a folder of them")
    add("--sampler", type=Path, help="an older sampler file")
    add(
        "--dry-run",
        action="store_true",
        help="check the files and print the settings, with no game",
    )
    add(
        "--to-hydra", type=Path, metavar="DIR", help="write the settings as Hydra configs, and stop"
    )
    add(
        "--lesson",
        action="append",
        default=[],
        type=lambda text: text.partition("=")[::2],
        metavar="PARAMETER=LESSON",
        help="the lesson to start from, by its number or name",
    )
    add("--experiment", help="the MLflow experiment that the run is filed under")
    add("--offline", action="store_true", help="leave MLflow for `python -m pipeline stage=sync`")
    add("--deterministic", action="store_true", help="always take the likeliest action")
    add("--debug", action="store_true", help="show tracebacks")
    add("--torch", "--tensorflow", action="store_true", help="has no effect")
    for block, defaults in conf_file("mlagents")["run"].items():
        group = parser.add_argument_group(block)
        for key, default in defaults.items():
            options: dict[str, Any] = {"action": "store_true"}
            if not isinstance(default, bool):
                options = {"type": _TYPES.get(key, int if isinstance(default, int) else str)}
                options["metavar"] = key.rpartition("_")[2].upper()
                options["nargs"] = {"env_args": argparse.REMAINDER, "side_channels": "+"}.get(key)
            flag = "--" + _RENAMED.get(key, key).replace("_", "-")
            text = _HELP.get(key, f"default: {default}")
            group.add_argument(flag, dest=f"{block}.{key}", default=None, help=text, **options)
    # Only with an equals sign, since in `--resume config.yaml` the file is not the flag's.
    own, for_the_build = split_at_env_args(arguments)
    named = [word for word in own if word.startswith("--resume=")]
    own = ["--resume" if word in named else word for word in own]
    options_given = parser.parse_intermixed_args([*own, *for_the_build])
    options_given.resume_from = Path(named[-1].partition("=")[2]) if named else None
    words = options_given.files
    options_given.overrides = [word for word in words if _OVERRIDE.fullmatch(word)]
    options_given.files = [Path(word) for word in words if word not in options_given.overrides]
    given: dict[str, Any] = {}
    for name, value in vars(options_given).items():
        block, dotted, key = name.partition(".")
        if dotted and value is not None:
            given.setdefault(block, {})[key] = value
    return options_given, given
