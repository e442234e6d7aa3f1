"""The base of all typed settings. Classes hold types and bounds; `conf/` holds the defaults."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from pipeline.errors import PipelineError, choices
from pipeline.settings.defaults import conf_file
from pipeline.settings.nested import Block, Place, merged
from pipeline.system import secrets

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]

T = TypeVar("T")
#: A checkpoint's contents depend on it, so a resume or a fork cannot change it. For a block, that
#: is whether it is on.
Fixed = Annotated[T, "fixed"]
#: Only the start of a run reads it, so a new value on a resume or a fork would have no effect.
Initial = Annotated[T, "initial"]
#: It can change while the run trains.
Steerable = Annotated[T, "steerable"]


@dataclass(frozen=True)
class Conflict:
    """A setting that is `Fixed` or `Initial`, and differs from a checkpoint's."""

    key: str
    before: Any
    now: Any
    initial: bool = False

    def __str__(self) -> str:
        before, now = ("on" if isinstance(v, dict) else v for v in (self.before, self.now))
        if self.initial:
            why = "Only the start of a run reads it. Leave it out, or start a new run."
        else:
            why = (
                "That changes what the networks mean or who plays, so the run cannot go on from "
                "its checkpoint. Start a new one with init_from=RUN."
            )
        return f"{self.key} was {before} and is now {now}. {why}"


def invalid(key: str, problem: str) -> PydanticCustomError:
    """An error for a validator to raise about one of its own keys."""
    return PydanticCustomError("wrong", "{problem}", {"key": key, "problem": problem})


class Settings(BaseModel):
    """An immutable, checked block of the configuration."""

    model_config = ConfigDict(
        frozen=True,
        defer_build=True,  # A command uses few of the classes.
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        serialize_by_alias=True,
    )

    #: For a block that is off until it is `true` or has a key set: its name in `conf/blocks.yaml`.
    block: ClassVar[str | None] = None

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        given = {} if cls.block and given is True else given
        if not isinstance(given, Mapping):
            return given
        valid = cls.valid_keys()
        for key in given:
            if key not in valid:
                raise invalid(str(key), f"there is no such setting. {choices(str(key), valid)}")
        return merged(conf_file("blocks")[cls.block], given) if cls.block else given

    @classmethod
    def valid_keys(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @classmethod
    def parse(cls, given: Any, where: str = "") -> Self:
        """Check `given`, and explain every fault by its full key."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            lines = dict.fromkeys(_explain(fault, where) for fault in error.errors())
            raise PipelineError("\n".join(lines)) from None

    def plain(self) -> Block:
        """As JSON or YAML would hold it. `parse` reads it back."""
        return self.model_dump(mode="json", serialize_as_any=True)

    def revealed(self) -> Self:
        """With the values of its secrets. That is for the part that it builds, and never kept."""
        plain = self.plain()
        shown = secrets.revealed(plain)
        return self if shown == plain else self.parse(shown)

    def why_unread(self, key: str) -> str | None:
        """If the other settings leave nothing to read this dotted key: why, and the remedy."""
        return None

    def can_steer(self, place: Place) -> bool:
        """Whether the setting there is `Steerable`, or lies inside one that is."""
        value: Any = self
        for part in place:
            if isinstance(value, Settings):
                field = type(value).model_fields.get(part)
                if field and "steerable" in field.metadata:
                    return True
                value = dict(value)
            value = value.get(part) if isinstance(value, dict) else None
        return False

    def conflicts(self, earlier: Mapping[str, Any], prefix: str = "") -> Iterator[Conflict]:
        """What keeps these settings from going on from a checkpoint that had the `earlier` ones."""
        plain = self.plain()
        for name, field in type(self).model_fields.items():
            key, value = field.alias or name, getattr(self, name)
            if key not in earlier:  # It was another class's block.
                continue
            before, now = earlier[key], plain[key]
            if "initial" in field.metadata and now not in (before, None):
                yield Conflict(prefix + key, before, now, initial=True)
            yield from _conflicts(prefix + key, value, before, now, "fixed" in field.metadata)


def _conflicts(key: str, value: Any, before: Any, now: Any, fixed: bool) -> Iterator[Conflict]:
    if isinstance(value, Settings) and before is not None:
        yield from value.conflicts(before, f"{key}.")
    elif isinstance(value, dict) and before is not None:
        for name in now | before:
            inner = (value.get(name), before.get(name), now.get(name))
            yield from _conflicts(f"{key}.{name}", *inner, fixed)
    elif fixed and before != now:
        yield Conflict(key, before, now)


def _explain(fault: Any, where: str) -> str:
    path = [where, *map(str, fault["loc"])]
    if fault["type"] == "wrong":
        path, problem = [*path, fault["ctx"]["key"]], fault["msg"]
    elif fault["type"] == "missing":
        problem = "this setting is required."
    elif fault["type"] == "tuple_type":
        problem = f"should be a list in brackets, as [a,b], not {fault['input']!r:.80}."
    elif fault["type"] == "model_type":
        problem = f"should be a block of settings, not {fault['input']!r:.80}."
        problem += " null turns one off." if fault["input"] is False else ""
    else:
        problem = f"{fault['msg'].removeprefix('Input ')}, not {fault['input']!r:.80}."
    return f"{'.'.join(filter(None, path))}: {problem}"
