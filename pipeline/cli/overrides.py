"""From what the user typed to a composed configuration."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline import shell
from pipeline.cli.config_files import checked_files
from pipeline.errors import PipelineError, choices
from pipeline.settings import CONF

GROUPS = ("algo", "env", "curriculum", "preset", "launcher", "search")
_ABSENT = ("null", "None")
#: Keys whose value is one piece of text, whatever is in it.
_TEXT = re.compile(r"output_dir|resume|run|experiment|run_name|hydra\.sweep\.dir")
#: Keys whose value is a path, a list of paths, or a sweep over paths.
_PATHS = re.compile(
    r"demos|players|env\.path|(.+\.)?(init_from|demo_path|teacher|opponents|anchors)"
)
#: Keys that say how a sweep runs, and not what one of its jobs does.
_OF_A_SWEEP = re.compile(r"search|launcher|repeats|confirmations|hydra[./](?!searchpath).*")


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def normalised(override: str) -> str:
    """Make a leading `+` optional everywhere.

    Hydra wants it for a new key and refuses it for a group that has a default. Its check of
    keys is not needed, since the typed settings check them all, with or without a `+`.
    """
    key, _, value = override.partition("=")
    name = key.lstrip("+")
    if "=" not in override and not key.startswith("~"):
        raise PipelineError(f"'{override}' is not a setting. Write key=value, as in max_steps=1e6.")
    if name == "hydra.sweep.dir":
        return f"{name}={_as_text(name, value)}"
    if key.startswith("~") or name.startswith(("hydra.", "hydra/")):
        return override
    if name in GROUPS:
        return f"{name}={'none' if name == 'env' and value == 'null' else value}"
    if "@" in name or "/" in name:
        return f"+{name}={value}"
    return f"++{name}={_as_text(name, value)}"


def _as_text(key: str, value: str) -> str:
    """Quote paths and names, which Hydra's grammar would refuse, split, unescape or convert."""
    if value in ("", "null") or re.match(r"""(['"]).*\1$""", value):
        return value
    if _TEXT.fullmatch(key):
        return literal(value)
    if _PATHS.fullmatch(key) or re.match(r"\\\\|[A-Za-z]:[\\/]|[.~]*/", value):
        if re.match(r"""(choice|sort|shuffle)\(|['"]|\[(.*,)? *['"\[]""", value):
            return value
        if value.startswith("[") and value.endswith("]"):
            lists = re.split(r"\],\[", value[1:-1])
            return ",".join(f"[{_quoted_paths(paths)}]" for paths in lists)
        return _quoted_paths(value)
    try:
        parsed([f"key={value}"])
    except PipelineError:
        if not value.startswith(("[", "{", "'", '"')):
            return literal(value)
    return value


def _quoted_paths(text: str) -> str:
    """A comma separates two paths, unless it is in the name of a file or a folder that exists."""
    paths, start = [], 0
    ends = [mark.start() for mark in re.finditer(r"[,/\\@]|$", text)]
    for comma in (mark.start() for mark in re.finditer(r",(?![^{]*\})|$", text)):
        longer = (os.path.expanduser(text[start:end].strip()) for end in ends if end > comma)
        if not any(map(os.path.exists, longer)):
            paths.append(text[start:comma].strip())
            start = comma + 1
    return ",".join(path if path == "null" else literal(path) for path in paths if path)


def as_typed(override: str) -> str:
    """The plainest way to type a normalised override."""
    key, _, value = override.partition("=")
    if key.startswith("~") or key_of(key).startswith(("hydra.", "hydra/")):
        return override
    key, (read,) = key.lstrip("+"), parsed([override])
    if isinstance(text := read.value(), str) and _as_text(key, text) == literal(text):
        value = text
    return f"{key}={value}"


def command_for(overrides: Sequence[str], config_dir: str | None) -> str:
    """The command that trains one run with these normalised overrides, outside any sweep."""
    own = map(as_typed, without_sweep_keys(overrides))
    return shell.command(*(["--config-dir", config_dir] if config_dir else []), *own)


def without_sweep_keys(overrides: Sequence[str]) -> list[str]:
    return [override for override in overrides if not _OF_A_SWEEP.fullmatch(key_of(override))]


def overridden(overrides: Sequence[str], changes: Sequence[str]) -> list[str]:
    """`overrides` without the keys that `changes` set, and then `changes`."""
    changed = set(map(key_of, changes))
    return [*(override for override in overrides if key_of(override) not in changed), *changes]


def can_be_typed(key: str) -> bool:
    """Hydra's grammar has no way to write a key with a part such as 3DBall or My Agent."""
    return all(re.fullmatch(r"[A-Za-z_][\w-]*", part, re.ASCII) for part in key.split("."))


def literal(text: str) -> str:
    """`text` as a quoted value in Hydra's grammar."""
    return QuotedString(text, Quote.single).with_quotes()


def parsed(overrides: Sequence[str]) -> list[Override]:
    try:
        return OverridesParser.create().parse_overrides(list(overrides))
    except RecursionError:
        raise PipelineError("A value has too many brackets inside one another.") from None
    except OverrideParseException as error:
        raise PipelineError(
            f"Cannot read '{error.override.lstrip('+')}': {str(error).splitlines()[0]}. "
            "Close every bracket and quote, or put the value in quotes."
        ) from None
    except HydraException as error:
        raise PipelineError(str(error)) from None


def compose(overrides: Sequence[str], config_dir: str | None = None) -> DictConfig:
    """The configuration for normalised `overrides`, with Hydra's own part."""
    for override in parsed(overrides):
        if override.is_sweep_override():
            raise PipelineError(
                f"'{override.input_line.lstrip('+')}' has several values. Add -m to sweep over "  # type: ignore[union-attr]
                "them, or write a list as [a,b]."
            )
    search = (
        [f"hydra.searchpath=[{literal('file://' + os.path.abspath(config_dir))}]"]
        if config_dir
        else []
    )
    with own_hydra():
        try:
            _check_choices(overrides, config_dir)
            return hydra.compose("config", [*overrides, *search], return_hydra_config=True)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
            text = str(error).partition("Config search path")[0].strip()
            cause = f"\n{error.__cause__}" if error.__cause__ else ""
            raise PipelineError(text + cause) from None
        except RecursionError:
            raise PipelineError("A defaults list includes itself. Remove that entry.") from None


@contextlib.contextmanager
def own_hydra() -> Iterator[None]:
    """A Hydra instance for the block, even inside a program that has its own."""
    outer = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with checked_files(), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = outer


def _check_choices(overrides: Sequence[str], config_dir: str | None) -> None:
    """Hydra silently ignores a misspelt choice in a group that is optional."""
    roots = [CONF, *([Path(config_dir)] if config_dir else [])]
    if not roots[-1].is_dir():
        raise PipelineError(f"--config-dir: there is no folder '{config_dir}'.")
    for override in overrides:
        group, choice = key_of(override).partition("@")[0], override.partition("=")[2]
        if group in GROUPS and not override.startswith("~") and choice not in _ABSENT:
            valid = {path.stem for root in roots for path in (root / group).glob("*.yaml")}
            searching = any(key_of(other) == "hydra.searchpath" for other in overrides)
            if choice.strip("'\"") not in valid and not searching:
                raise PipelineError(f"{group}: there is no '{choice}'. {choices(choice, valid)}")


def plain(config: DictConfig) -> dict[str, Any]:
    """As Python values, without Hydra's own part."""
    try:
        keys = [key for key in config if key != "hydra"]
        values = OmegaConf.to_container(OmegaConf.masked_copy(config, keys), resolve=True)  # type: ignore[arg-type]
    except OmegaConfBaseException as error:
        raise PipelineError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    assert isinstance(values, dict)
    return {str(key): value for key, value in values.items()}


def typed_by_user(config: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """The values that `overrides` set, by dotted key."""
    values = {}
    for override in overrides:
        key = key_of(override).rpartition("@")[2]
        if key in ("launcher", "search") or key.startswith(("hydra.", "hydra/")):
            continue
        value: Any = config
        for part in key.split("."):
            value = value[int(part)] if isinstance(value, list) else (value or {}).get(part)
        values[key] = value
    return values
