"""Overrides as text: from what the user typed to Hydra's grammar, and back."""

import os
import re
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException, OverrideParseException

from pipeline import shell
from pipeline.errors import PipelineError

GROUPS = ("algo", "env", "curriculum", "preset", "launcher", "search")
#: Keys whose value is one piece of text, whatever is in it.
_TEXT = ("output_dir", "resume", "run", "experiment", "run_name", "hydra.sweep.dir")
#: Keys whose value is a path, a list of paths, or a sweep over paths.
_PATHS = ("demos", "players", "env.path")
#: Such keys that can be in any block.
_NESTED_PATHS = ("init_from", "demo_path", "teacher", "opponents", "anchors")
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
    if key in _TEXT:
        return literal(value)
    declared = key in _PATHS or key.rpartition(".")[2] in _NESTED_PATHS
    if declared or re.match(r"\\\\|[A-Za-z]:[\\/]|[.~]*/", value):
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
