"""Settings that name the class or function that they are for."""

import inspect
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, TypeVar

from pydantic import Field

from pipeline.errors import PipelineError, choices
from pipeline.settings.base import Fixed, Settings, invalid
from pipeline.settings.names import checked_maker, locate
from pipeline.settings.nested import Block

#: Runs store the short names, so the code that they stand for can move.
BUILT_IN = {
    "ppo": "pipeline.algos.ppo.PPO",
    "sac": "pipeline.algos.sac.SAC",
    "offline": "pipeline.algos.offline.Offline",
    "masac": "pipeline.algos.masac.MASAC",
    "qmix": "pipeline.algos.qmix.QMIX",
    "coma_2018": "pipeline.algos.coma_2018.COMA",
    "bc": "pipeline.algos.bc.make",
    "auto": "pipeline.training.auto.placeholder",
    "extrinsic": "pipeline.rewards.signal.Extrinsic",
    "gail": "pipeline.rewards.gail.GAIL",
    "curiosity": "pipeline.rewards.curiosity.Curiosity",
    "rnd": "pipeline.rewards.rnd.RND",
    "dungeon": "pipeline.envs.games.dungeon.Dungeon",
    "baton": "pipeline.envs.games.baton.Baton",
    "soccer": "pipeline.envs.games.soccer.Soccer",
    "gym": "pipeline.envs.gym.making.make",
    "pettingzoo": "pipeline.envs.gym.pettingzoo.make",
    "vmas": "pipeline.envs.vmas.Vmas",
    "unity": "pipeline.envs.unity.worker.make",
}


def locate_target(target: str) -> Any:
    """What a `_target_` names: a built-in part by its short name, or any other by its path."""
    return locate(BUILT_IN.get(target, target))


def subclass_of(base: type, name: str) -> str:
    """For a validator: `name`, if it names a subclass of `base`."""
    try:
        found = locate(name)
    except PipelineError as error:
        raise invalid("", str(error)) from None
    if not (isinstance(found, type) and issubclass(found, base)):
        raise invalid("", f"'{name}' should be a subclass of {base.__module__}.{base.__name__}.")
    return name


def built_in_or_subclass(built_in: Collection[str], base: type, name: str) -> str:
    """For a validator: `name`, if it is one of the short names or names a subclass of `base`."""
    if name not in built_in and "." not in name:
        hint = choices(name, [*built_in, f"my.{base.__name__}"])
        raise invalid("", f"there is no '{name}'. {hint}")
    return name if name in built_in else subclass_of(base, name)


def check_keywords(key: str, part: type, positional: int, keywords: Block | None) -> None:
    """For a validator: `part` must take so many arguments, and then the `keywords` of `key`."""
    try:
        inspect.signature(part).bind(*[None] * positional, **keywords or {})
    except TypeError as error:
        raise invalid(key, f"should fit the arguments of {part.__name__}: {error}.") from None


class Component(Settings):
    """Settings that name, in `_target_`, the class or function that they are for.

    The target takes them as its first argument, `settings`. That argument's annotation says
    which subclass they are checked against.
    """

    #: What the target makes: its description, and then the methods that it is known by.
    makes: ClassVar[tuple[str, ...]]

    target: Fixed[str] = Field(alias="_target_")

    def build(self, *arguments: Any) -> Any:
        return locate_target(self.target)(self, *arguments)


C = TypeVar("C", bound=Component)


def as_declared_by_target(base: type[C]) -> Callable[[Any], Any]:
    """A validator that reads a block as the subclass of `base` that its target asks for."""

    def validate(given: Any) -> Any:
        if not isinstance(given, Mapping) or "_target_" not in given:
            return given
        try:
            target = locate_target(name := str(given["_target_"]))
            if BUILT_IN.get(name, name) not in BUILT_IN.values():
                checked_maker(name, target, *base.makes)
        except PipelineError as error:
            raise invalid("_target_", str(error)) from None
        function = (
            inspect.getattr_static(target, "__init__") if isinstance(target, type) else target
        )
        return typing.get_type_hints(function).get("settings", base).model_validate(given)

    return validate
