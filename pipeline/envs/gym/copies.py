"""One copy of a third-party game: how it is seeded, and how a lesson's parameters reach it."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal, TypeVar

import numpy as np

from pipeline.envs.gym.third_party import ArenaSettings, Game, Report
from pipeline.envs.parameters import Sampler
from pipeline.errors import PipelineError, choices

T = TypeVar("T")
GameFactory = Callable[..., Game]
"""Makes a copy, with its keywords on top of `env.kwargs`."""


@dataclass(frozen=True)
class Target:
    """Where a parameter goes, and the value that the game had there when it was made."""

    place: Literal["option", "argument", "attribute"]
    first: Any

    @property
    def is_whole(self) -> bool:
        return isinstance(self.first, int | np.integer)

    def given(self, value: float, sampler: Sampler) -> Any:
        """A value that was drawn from `sampler`, as the game gets it."""
        if self.is_whole and not sampler.is_a_fraction:
            return round(value)
        is_unknown = not isinstance(self.first, float | int | np.number)
        return int(value) if is_unknown and value.is_integer() else value


def targets_of(
    names: Iterable[str], game: Game, create: Callable[..., Any], settings: ArenaSettings
) -> dict[str, Target]:
    """An argument comes before an attribute of its name, since more may be derived from it."""
    arguments = _arguments_of(create, game) | settings.kwargs if settings.lessons_remake else {}
    targets = {}
    for name in names:
        if name in settings.options:
            targets[name] = Target("option", settings.options[name])
        elif name in arguments:
            first = arguments[name]
            if isinstance(getattr(*_attribute(game, name), None), float) and isinstance(first, int):
                first = float(first)  # The game makes a float of it, so it is not to be rounded.
            targets[name] = Target("argument", first)
        else:
            owner, attribute = _attribute(game, name)
            if not hasattr(owner, attribute):
                raise _no_such_parameter(name, owner, [*arguments, *settings.options])
            targets[name] = Target("attribute", getattr(owner, attribute))
    return targets


class Copy:
    """Its game is seeded once, and is made again when a lesson changes one of its arguments."""

    def __init__(
        self, game: Game, new: GameFactory, targets: Mapping[str, Target], settings: ArenaSettings
    ) -> None:
        self.game, self._new, self._targets, self._settings = game, new, targets, settings
        self._arguments = {n: t.first for n, t in targets.items() if t.place == "argument"}
        self._changed: dict[str, Any] = {}  # the arguments that lessons have set
        self.is_seeded = False

    def set(self, values: Mapping[str, Any]) -> bool:
        """Returns whether that took a new game."""
        arguments = {name: value for name, value in values.items() if name in self._arguments}
        differ = any(self._arguments[name] != value for name, value in arguments.items())
        if differ:
            self._arguments |= arguments
            self._changed |= arguments
            self.game.env.close()  # First, since it may exist only once.
            self.game, self.is_seeded = self._new(**self._changed), False
        for name, value in values.items():
            if self._targets[name].place == "attribute":
                setattr(*_attribute(self.game, name), value)
        return differ

    def reset(
        self, values: Mapping[str, Any], rng: np.random.Generator, scoring: bool
    ) -> list[Report]:
        arguments = options_of(self._settings, values)
        if self.is_seeded and not self._settings.seed_every_episode:
            try:
                return self.game.reset(scoring, **arguments)
            except TypeError as error:
                raise PipelineError(
                    f"The environment's reset() failed when it was given no seed ({error!r}). Only "
                    "the first gets one. If it always needs one, set env.seed_every_episode=true."
                ) from error
        self.is_seeded = True
        seed = int(rng.integers(self._settings.seed_limit))
        return seeded(lambda seed: self.game.reset(scoring, seed=seed, **arguments), seed)


def options_of(settings: ArenaSettings, values: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The keyword for `reset`, if there are any options. Some games take none."""
    if not settings.options:
        return {}
    drawn = {name: value for name, value in (values or {}).items() if name in settings.options}
    return {"options": deepcopy(settings.options) | drawn}


def seeded(reset: Callable[[int], T], seed: int) -> T:
    """A first reset. Some games take a seed for the number of one of their few scenarios."""
    try:
        return reset(seed)
    except PipelineError:
        raise
    except Exception as error:
        try:
            reset(0)
        except Exception:
            raise error from None
        raise PipelineError(
            f"The environment's reset() takes the seed 0, but not {seed} ({error!r}). If it has "
            "only N seeds, set env.seed_limit=N."
        ) from error


def _arguments_of(create: Callable[..., Any], game: Game) -> dict[str, Any]:
    """With their defaults. A function that takes any keyword is taken to pass it to the class."""
    declared = list(inspect.signature(create).parameters.values())
    if any(each.kind == each.VAR_KEYWORD for each in declared):
        declared += inspect.signature(type(game.env.unwrapped)).parameters.values()
    named = (each for each in declared if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL))
    return {each.name: each.default for each in named}


def _attribute(game: Game, name: str) -> tuple[Any, str]:
    """The object and attribute that a parameter, such as `length` or `world.damping`, sets."""
    *path, attribute = name.split(".")
    owner = reduce(lambda owner, part: getattr(owner, part, None), path, game.env.unwrapped)
    return owner, attribute


def _no_such_parameter(name: str, owner: Any, others: list[str]) -> PipelineError:
    numbers = [
        key
        for key, value in getattr(owner, "__dict__", {}).items()
        if isinstance(value, int | float) and not key.startswith("_")
    ]
    known = {*numbers, *others} if "." not in name else numbers
    return PipelineError(
        f"The curriculum sets '{name}', but the environment has no such attribute or argument. "
        f"{choices(name.rpartition('.')[2], known)} For an option of reset(), name it in "
        "env.options too, and for another keyword of the constructor in env.kwargs."
    )
