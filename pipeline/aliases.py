"""The names of the first release that have changed since. Programs that use them keep working."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)
Method = TypeVar("Method", bound=Callable[..., Any])

NAMES = {
    "pipeline.algos.learner.Context": "pipeline.algos.base.LearnerContext",
    "pipeline.data.credit.Alone": "pipeline.data.credit.AgentCredit",
    "pipeline.envs.protocol.Launch": "pipeline.envs.protocol.EnvContext",
    "pipeline.rewards.signal.Surroundings": "pipeline.rewards.signal.SignalContext",
}
METHODS = {"Preprocessor": {"learn": "update"}, "RewardSignal": {"notice": "update_normalizers"}}
KEYWORDS = {
    "AgentCredit.pooled": {"reward": "own"},
    "RewardSignal.__init__": {"surroundings": "context"},
    "Table.add": {"entry": "info"},
}


def released_names(module: str) -> Callable[[str], Any]:
    """A module's `__getattr__`."""

    def look_up(name: str) -> Any:
        if f"{module}.{name}" not in NAMES:
            raise AttributeError(f"module '{module}' has no attribute '{name}'")
        return pkgutil.resolve_name(NAMES[f"{module}.{name}"])

    return look_up


def with_released_methods(base: Class) -> Class:
    """Either name of a renamed method can be called, and either can be overridden."""

    def link(cls: type) -> None:
        for old, new in METHODS[base.__name__].items():
            if method := vars(cls).get(new) or vars(cls).get(old):
                setattr(cls, old, method)
                setattr(cls, new, method)

    link(base)
    base.__init_subclass__ = classmethod(link)  # type: ignore[assignment]
    return base


def with_released_keywords(method: Method) -> Method:
    """A renamed argument can be passed by either name."""
    renamed = KEYWORDS[method.__qualname__]

    @functools.wraps(method)
    def either(*arguments: Any, **keywords: Any) -> Any:
        return method(*arguments, **{renamed.get(k, k): value for k, value in keywords.items()})

    return either  # type: ignore[return-value]
