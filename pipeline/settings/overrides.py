"""An override as the user typed it, such as `algo.learning_rate=3e-4` or `seed=0,1,2`."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Self

from hydra.core.override_parser import types
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, OverrideParseException

from pipeline.errors import PipelineError
from pipeline.settings.changes import Change

#: Keys whose value is one piece of text, whatever is in it.
_TEXT = ("output_dir", "resume", "repeat", "run", "experiment", "run_name", "hydra.sweep.dir")
#: The ends of keys whose value is a path, a list of paths, or a sweep over paths.
_PATHS = re.compile(
    r"fork|demos|players|teammates|env\.path|(.*\.)?(init_from|demo_path|teacher|opponents|anchors)"
)
#: How a path begins under any other key. Hydra's grammar would take its backslashes for escapes.
_ROOT = re.compile(r"\\\\|[A-Za-z]:[\\/]|[.~]*/")


@dataclass(frozen=True)
class Override:
    """A leading `+` is optional, since the typed settings check every key anyway."""

    key: str
    text: str = ""  # the value
    prefix: str = ""  # +, ++, or ~ to delete the key
    of_a_group: bool = False  # Set by `Groups.expanded`, since a group can have a setting's name.

    @classmethod
    def read(cls, typed: str) -> Self:
        name, equals, text = typed.partition("=")
        key = name.lstrip("+~")
        prefix = name.removesuffix(key)
        if not key or not (equals or prefix == "~"):
            raise PipelineError(
                f"'{typed}' is not a setting. Write key=value, as in max_steps=1e6."
            )
        return cls(key, text, prefix)

    @classmethod
    def of(cls, key: str, value: Any) -> Self:
        """The override that gives a Python value."""
        return cls(key, _written(value))

    @property
    def subject(self) -> tuple[str, bool]:
        """A later override of the same subject takes this one's place."""
        return self.key, self.of_a_group

    @property
    def is_hydras(self) -> bool:
        return self.key.startswith(("hydra.", "hydra/"))

    @property
    def value(self) -> Any:
        if self.is_sweep:
            raise PipelineError(
                f"'{self}' has several values. Add -m to sweep over them, write a list as [a,b], "
                "or put a name that has a comma in quotes."
            )
        return self.parsed.value()

    @property
    def change(self) -> Change:
        place = tuple(self.key.split("."))
        return Change(place, how="delete") if self.prefix == "~" else Change(place, self.value)

    @property
    def is_sweep(self) -> bool:
        return self.parsed.is_sweep_override()

    def options(self) -> list[Self]:
        """One for each of the values that it sweeps over."""
        if not self.is_sweep:
            return [self]
        if self.parsed.is_interval_sweep():
            raise PipelineError(f"{self.key}: an interval needs a search. Add search=optuna.")
        return [self.giving(text) for text in self.parsed.sweep_string_iterator()]

    def giving(self, text: object) -> Self:
        return replace(self, text=str(text))

    @cached_property
    def parsed(self) -> types.Override:
        """Its value, in Hydra's grammar. The key is left out, so it can hold any name."""
        try:
            return _parse(self.quoted)
        except PipelineError as error:
            raise PipelineError(f"Cannot read '{self.key}={self.text:.200}': {error}") from None

    @property
    def quoted(self) -> str:
        """Its value, with quotes around the paths and names that Hydra would split or convert."""
        text = self.text
        if text in ("", "null") or re.fullmatch(r"""(['"]).*\1""", text):
            return text
        if self.key in _TEXT and not self.of_a_group:
            return literal(text)
        if self.is_hydras:
            return text
        if _PATHS.fullmatch(self.key) or _ROOT.match(text):
            return _quoted_paths(text)
        try:
            _parse(text)
        except PipelineError:
            if not text.startswith(("[", "{", "'", '"')):
                return literal(text)
        return text

    @property
    def label(self) -> str:
        """The plainest way to write it."""
        if self.prefix == "~":
            return f"~{self.key}"
        value = self.parsed.value()
        is_plain = isinstance(value, str) and self.giving(value).quoted == literal(value)
        return f"{self.key}={value if is_plain else self.text}"

    def __str__(self) -> str:
        """As it can be typed again. One `+` stays, since it can say that the key is a group's."""
        kept = self.prefix if self.prefix == "+" or self.is_hydras else ""
        return self.label if self.prefix == "~" else kept + self.label


def overridden(overrides: Iterable[Override], changes: Sequence[Override]) -> list[Override]:
    """`overrides` without the keys that `changes` set, and then `changes`."""
    changed = {change.subject for change in changes}
    return [*(each for each in overrides if each.subject not in changed), *changes]


def literal(text: str) -> str:
    """`text` as a quoted value in Hydra's grammar."""
    return types.QuotedString(text, types.Quote.single).with_quotes()


def _quoted_paths(text: str) -> str:
    """A comma separates two paths. Outside a list, one before a space is part of the name."""

    def quoted(paths: Iterable[str]) -> str:
        return ",".join(path if path == "null" else literal(path) for path in paths if path)

    if re.match(r"""(choice|sort|shuffle)\(|['"]|\[(.*,)? *['"\[]""", text):
        return text  # It is written in Hydra's grammar already.
    if text.startswith("[") and text.endswith("]"):
        lists = text[1:-1].split("],[")
        return ",".join(f"[{quoted(map(str.strip, paths.split(',')))}]" for paths in lists)
    return quoted(re.split(r",(?! |[^{]*\})", text))  # Nor does one inside ${...} separate.


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_written, value)) + "]"
    if isinstance(value, str | os.PathLike):
        return literal(os.fspath(value))
    return "null" if value is None else str(value)


@lru_cache(1024)  # A sweep reads the same overrides for each job, at about 1 ms each.
def _parse(text: str) -> types.Override:
    try:
        return OverridesParser.create().parse_overrides([f"key={text}"])[0]
    except RecursionError:
        raise PipelineError("A value has too many brackets inside one another.") from None
    except OverrideParseException as error:
        raise PipelineError(
            f"{str(error).splitlines()[0]}. Close every bracket and quote, or put the value in "
            "quotes."
        ) from None
    except HydraException as error:
        raise PipelineError(str(error)) from None
