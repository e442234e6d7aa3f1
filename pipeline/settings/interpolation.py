"""Resolving `${...}` in plain settings, with a limit on how far they can multiply."""

import os
import re
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.errors import PipelineError
from pipeline.settings.defaults import conf_file
from pipeline.settings.documents import MOST_BYTES
from pipeline.settings.nested import Block, Place, value_at
from pipeline.system import secrets
from pipeline.system.texts import map_texts

_MOST_INTERPOLATIONS = 5_000
_REFERENCE = re.compile(r"(?<!\\)\$\{ *(?:oc\.select: *)?(\.*)([^${}:, ]+) *[,}]")
_VARIABLE = re.compile(r"\$\{ *oc\.env: *\W{0,2}(\w+)")

OmegaConf.register_new_resolver("secret", secrets.reference_to, replace=True)


def resolved(values: Block, place: Place = ()) -> Any:
    """The value at `place`, with its interpolations resolved, but for secrets."""
    value = value_at(values, place)
    if "${" not in str(value):
        return value
    _Expansion(values).add(place, value, ())
    try:
        node = OmegaConf.select(OmegaConf.create(values), ".".join(place))
        result = OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node
    except OmegaConfBaseException as error:
        raise PipelineError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    variables = list(filter(secrets.may_be_a_secret, set(_VARIABLE.findall(str(values)))))
    variables.sort(key=lambda name: (-len(os.environ[name]), name))  # One may lie within another.
    return _concealed(result, value, place, variables) if variables else result


def _concealed(result: Any, written: Any, place: Place, variables: list[str]) -> Any:
    """`result` with references in place of the values that `written` took from `variables`."""
    if "${" not in str(written):
        return result
    if isinstance(result, dict | list):
        parts = {}
        for key in result if isinstance(result, dict) else range(len(result)):
            inner = written if isinstance(written, str) else written[key]
            parts[key] = _concealed(result[key], inner, (*place, str(key)), variables)
        return parts if isinstance(result, dict) else list(parts.values())
    for name in variables:
        value, is_named = os.environ[name], secrets.is_named_as_a_secret(name)
        if value not in str(result):
            continue
        if isinstance(result, str) and _is_for_the_users_code(place, is_named):
            # One that only may be a secret may also say which game is played.
            check = None if is_named else secrets.check_of(value)
            result = result.replace(value, secrets.reference_to(name, check))
        elif (
            is_named
            and name in str(written)
            and place[0] in conf_file("config").keys() | {"env", "algo"}
        ):
            raise PipelineError(
                f"{'.'.join(place)}: runs show and store this setting, so it cannot hold {name}. "
                "A game or a learner can take a secret as text. If this is none, give the "
                "variable another name."
            )
    return result


def _is_for_the_users_code(place: Place, named_as_a_secret: bool) -> bool:
    """There a reference can stand, since it is revealed as the game or the learner is built."""
    if place[0] == "env":
        return named_as_a_secret or place[1] not in ("id", "path", "name", "_target_")
    if place[0] in ("algo", "behaviors") and "network" not in place:
        return named_as_a_secret or any(part.endswith("kwargs") for part in place)
    return False


def escaped(value: Any) -> Any:
    """A copy in which text that has `${` in it stays text."""
    return map_texts(lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text), value)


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
