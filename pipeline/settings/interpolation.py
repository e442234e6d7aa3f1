"""Resolving `${...}` in plain settings, with a limit on how far they can multiply."""

import re
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.errors import PipelineError
from pipeline.settings.documents import MOST_BYTES
from pipeline.settings.nested import Block, Place, value_at

_MOST_INTERPOLATIONS = 5_000
_REFERENCE = re.compile(r"(?<!\\)\$\{ *(?:oc\.select: *)?(\.*)([^${}:, ]+) *[,}]")


def resolved(values: Block, place: Place = ()) -> Any:
    """The value at `place`, with its interpolations resolved."""
    value = value_at(values, place)
    if "${" not in str(value):
        return value
    _Expansion(values).add(place, value, ())
    try:
        node = OmegaConf.select(OmegaConf.create(values), ".".join(place))
        return OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node
    except OmegaConfBaseException as error:
        raise PipelineError(f"{error.full_key}: {str(error).splitlines()[0]}") from None


def escaped(value: Any) -> Any:
    """A copy in which text that has `${` in it stays text."""
    if isinstance(value, dict):
        return {key: escaped(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [escaped(inner) for inner in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


class _Expansion:
    """Counts what OmegaConf would have to do, which resolves a key again at each use of it."""

    def __init__(self, values: Block) -> None:
        self._values = values
        self._interpolations = self._characters = 0

    def add(self, place: Place, value: Any, through: tuple[Place, ...]) -> None:
        """`through` are the interpolations that have led here."""
        if through:
            self._characters += len(value) if isinstance(value, str) else 8
        if self._interpolations > _MOST_INTERPOLATIONS or self._characters > MOST_BYTES:
            raise PipelineError(
                f"{'.'.join((*through, place)[0])}: written out, the settings would take more "
                f"than {_MOST_INTERPOLATIONS:,} interpolations or 1 MB. Use fewer of them."
            )
        if isinstance(value, dict | list):
            for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
                self.add((*place, str(key)), inner, through)
        elif isinstance(value, str) and place not in through:  # OmegaConf names a circle.
            for dots, key in _REFERENCE.findall(value):
                self._interpolations += 1
                start = place[: -len(dots)] if dots else ()
                target = (*start, *re.findall(r"[^.\[\]]+", key))
                self.add(target, value_at(self._values, target), (*through, place))
