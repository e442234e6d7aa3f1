"""The Python values that a function read while it was recorded.

A graph holds them as constants, and runs none of the Python. So it is right only while they stay
as they were, and only if the function itself changes none of them.
"""

import copy
import gc
import operator
import random
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

_LIBRARIES = {"numpy", "pydantic", "torch", *sys.stdlib_module_names}
_CONTAINERS = (list, dict, set, deque, np.ndarray)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_ABSENT = object()


class _Guard(NamedTuple):
    space: Mapping[str, Any]  # an object's attributes, or a module's globals
    name: str
    value: Any


class Guards:
    """Each function that runs names the attributes and globals that it may read or write.

    Those are looked up in the objects that outlive the call: `owner`, the globals, torch modules,
    and whatever is reached from them.
    """

    def __init__(self, owner: object) -> None:
        self._guards: dict[tuple[int, str], _Guard] = {}
        self._contents: dict[int, tuple[str, Any, Any]] = {}  # a name, a mutable value, its copy
        self._lasting: dict[int, object] = {id(owner): owner}
        self._inner: set[CodeType] = set()  # functions that the call itself defines
        self._handlers: set[FrameType] = set()  # of a signal that came meanwhile, and their callees

    @contextmanager
    def watching(self) -> Iterator[None]:
        before, collects = sys.gettrace(), gc.isenabled()
        gc.disable()  # A collection runs code that is not the function's.
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(before)
            self._handlers.clear()
            if collects:
                gc.enable()

    def changed(self) -> str | None:
        """The name of a value that is no longer as it was."""
        for space, name, value in self._guards.values():
            if space.get(name, _ABSENT) is not value and not _same(space.get(name), value):
                return name
        for name, value, contents in self._contents.values():
            is_list = type(value) is list and len(value) == len(contents)
            if is_list and all(map(operator.is_, value, contents)):  # The usual case, made cheap.
                continue
            if not _same_contents(_contents_of(value), contents):
                return name
        return None

    def _on_call(self, frame: FrameType, event: str, argument: object) -> None:
        if frame.f_back in self._handlers:
            self._handlers.add(frame)
            return
        if _is_library(frame.f_globals.get("__name__", "")):
            return
        if any(value is frame.f_back for value in frame.f_locals.values()):
            self._handlers.add(frame)  # A handler is given the frame that it interrupts.
            return
        code, seen = frame.f_code, set[int]()
        self._inner.update(each for each in code.co_consts if isinstance(each, CodeType))
        self._guard(frame.f_globals, code.co_names, seen)
        for name, value in frame.f_locals.items():
            is_enclosed = name in code.co_freevars and code not in self._inner
            if is_enclosed or id(value) in self._lasting or isinstance(value, nn.Module):
                self._follow(name, value, code.co_names, seen)

    def _guard(self, space: Mapping[str, Any], names: tuple[str, ...], seen: set[int]) -> None:
        for name in names:
            if name not in space or name.startswith("__"):
                continue
            value = space[name]
            if not (isinstance(value, ModuleType | property) or callable(value)):
                self._guards.setdefault((id(space), name), _Guard(space, name, value))
            self._follow(name, value, names, seen)

    def _follow(self, name: str, value: Any, names: tuple[str, ...], seen: set[int]) -> None:
        if id(value) in seen or isinstance(value, Tensor):
            return
        seen.add(id(value))
        self._lasting[id(value)] = value
        if isinstance(value, _CONTAINERS + _GENERATORS):
            self._contents.setdefault(id(value), (name, value, copy.copy(_contents_of(value))))
        if isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                self._follow(name, item, names, seen)
        for space in _spaces_of(value):
            self._guard(space, names, seen)
        if hasattr(value, "__dict__") and not isinstance(value, type | ModuleType):
            own = vars(value)  # A class's default may be given a value of the object's own later.
            for each in names:
                if each not in own and _is_default(type(value), each):
                    self._guards.setdefault((id(own), each), _Guard(own, each, _ABSENT))


@cache
def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES or module.startswith(__package__)


def _is_default(kind: type, name: str) -> bool:
    value = getattr(kind, name, len)
    return not (callable(value) or hasattr(value, "__get__") or name.startswith("__"))


def _spaces_of(value: Any) -> list[Mapping[str, Any]]:
    """Where its attributes are kept."""
    if isinstance(value, ModuleType):
        return [] if _is_library(value.__name__) else [vars(value)]
    kinds = (value if isinstance(value, type) else type(value)).__mro__
    spaces: list[Mapping[str, Any]] = [vars(k) for k in kinds if not _is_library(k.__module__)]
    if hasattr(value, "__dict__") and not isinstance(value, type):
        spaces.append(vars(value))
    if isinstance(value, nn.Module):
        spaces += [value._parameters, value._buffers, value._modules]
    return spaces


def _contents_of(value: Any) -> Any:
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return hash(str(value.get_state()))
    return value.getstate() if isinstance(value, random.Random) else value


def _same(now: Any, before: Any) -> bool:
    return now is before or (isinstance(before, int | float | str) and now == before)


def _same_contents(now: Any, before: Any) -> bool:
    if isinstance(now, np.ndarray):
        return bool(now.tobytes() == before.tobytes())
    if isinstance(now, dict):
        return now.keys() == before.keys() and all(map(_same, now.values(), before.values()))
    if isinstance(now, list | deque):
        return len(now) == len(before) and all(map(_same, now, before))
    return bool(now == before)
