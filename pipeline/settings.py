"""The base of all typed settings. Classes hold types and bounds; `conf/` holds the defaults."""

import inspect
import pkgutil
import typing
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from pipeline.errors import PipelineError, choices
from pipeline.nested import merged

_PACKAGE = Path(__file__).resolve().parent
# A wheel has the folder inside the package; a checkout has it beside the package.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
T = TypeVar("T")
#: Marks a setting that a checkpoint's contents depend on, so that a resume cannot change it. For
#: a block, that is whether it is on.
Fixed = Annotated[T, "fixed"]


@cache
def conf_file(name: str) -> dict[str, Any]:
    """A file of defaults that is not a Hydra group. Callers must not change the result."""
    return dict(yaml.safe_load((CONF / f"{name}.yaml").read_bytes()))


def invalid(key: str, problem: str) -> PydanticCustomError:
    """An error for a validator to raise about one of its own keys."""
    return PydanticCustomError("wrong", "{problem}", {"key": key, "problem": problem})


class Settings(BaseModel):
    """An immutable, checked block of the configuration."""

    model_config = ConfigDict(
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        serialize_by_alias=True,
        defer_build=True,
    )

    #: For a block that is off until it is `true` or has a key set: its name in `conf/blocks.yaml`.
    block: ClassVar[str | None] = None

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        given = {} if cls.block and given is True else given
        if not isinstance(given, Mapping):
            return given
        valid = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given:
            if key not in valid:
                raise invalid(str(key), f"there is no such setting. {choices(str(key), valid)}")
        return merged(conf_file("blocks")[cls.block], given) if cls.block else given

    @classmethod
    def parse(cls, given: Any, where: str = "") -> Self:
        """Check `given`, and explain every fault by its full key."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            lines = dict.fromkeys(_explain(fault, where) for fault in error.errors())
            raise PipelineError("\n".join(lines)) from None

    def plain(self) -> dict[str, Any]:
        """As JSON or YAML would hold it. `parse` reads it back."""
        return self.model_dump(mode="json", serialize_as_any=True)

    def fixed_changes(self, earlier: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
        """(key, before, now) for each `Fixed` setting that differs from an earlier `plain()`."""
        plain = self.plain()
        for name, value in self:
            field = type(self).model_fields[name]
            key = field.alias or name
            # A setting that is newer than the run has the default that such runs get.
            is_plain = isinstance(field.default, int | float | str)
            old = earlier.get(key, field.default if is_plain else None)
            yield from _changes(key, value, old, plain[key], "fixed" in field.metadata)


def _changes(
    key: str, value: Any, old: Any, new: Any, fixed: bool
) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(value, Settings) and old is not None:
        yield from ((f"{key}.{inner}", a, b) for inner, a, b in value.fixed_changes(old))
    elif isinstance(value, dict) and old is not None:
        for name in new | old:
            yield from _changes(
                f"{key}.{name}", value.get(name), old.get(name), new.get(name), fixed
            )
    elif fixed and old != new:
        yield key, "on" if isinstance(old, dict) else old, "on" if isinstance(new, dict) else new


def _explain(fault: Any, where: str) -> str:
    path = [where, *map(str, fault["loc"])]
    if fault["type"] == "wrong":
        path, problem = [*path, fault["ctx"]["key"]], fault["msg"]
    elif fault["type"] == "missing":
        problem = "this setting is required."
    elif fault["type"] == "model_type":
        problem = f"should be a block of settings, not {fault['input']!r:.80}."
        problem += " null turns one off." if fault["input"] is False else ""
    else:
        problem = f"{fault['msg'].removeprefix('Input ')}, not {fault['input']!r:.80}."
    return f"{'.'.join(filter(None, path))}: {problem}"


def locate(target: str) -> Any:
    """The object that a name such as `package.module.Class` or `package.module:function` means."""
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise PipelineError(
            f"cannot import '{target}' ({error}). Check the name, and that its package is "
            "installed or in the working folder."
        ) from None


def subclass_of(base: type, target: str) -> str:
    """For a validator: `target`, if it names a subclass of `base`."""
    try:
        found = locate(target)
    except PipelineError as error:
        raise invalid("", str(error)) from None
    if not (isinstance(found, type) and issubclass(found, base)):
        raise invalid("", f"'{target}' should be a subclass of {base.__module__}.{base.__name__}.")
    return target


class Component(Settings):
    """Settings that name, in `_target_`, the class or function that they are for.

    The target takes them as its first argument, `settings`. That argument's annotation says
    which subclass they are checked against.
    """

    target: Fixed[str] = Field(alias="_target_")

    def build(self, *arguments: Any) -> Any:
        return locate(self.target)(self, *arguments)


C = TypeVar("C", bound=Component)


def as_declared_by_target(base: type[C]) -> Callable[[Any], Any]:
    """A validator that reads a block as the subclass of `base` that its target asks for."""

    def validate(given: Any) -> Any:
        if not isinstance(given, Mapping) or "_target_" not in given:
            return given
        try:
            target = locate(given["_target_"])
        except PipelineError as error:
            raise invalid("_target_", str(error)) from None
        function = (
            inspect.getattr_static(target, "__init__") if isinstance(target, type) else target
        )
        return typing.get_type_hints(function).get("settings", base).model_validate(given)

    return validate
