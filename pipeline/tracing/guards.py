"""The Python values that a function read while it was recorded.

A graph holds them as constants, and runs none of the Python. So it is right only while they stay
as they were, and only if the function itself changes none of them.
"""

import copy
import gc
import operator
import random
import sys
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from types import CodeType, FrameType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor, nn

_LIBRARIES = {"numpy", "pydantic", "torch", *sys.stdlib_module_names}
_CONTAINERS = (list, dict, set, deque, np.ndarray)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_WAYS_TO_CHANCE = {"numpy", "numpy.random", "random"}
_PLAIN = (int, float, str)
_ABSENT = object()


class Space(Protocol):
    """An object's attributes, or a module's globals."""

    def get(self, name: str, default: Any, /) -> Any: ...


class _Guard(NamedTuple):
    space: Space
    name: str
    value: Any


class Guards:
    """Each function that runs names the attributes and globals that it may read or write.

    Those are looked up in the objects that outlive the call: `owner`, the globals, torch modules,
    and whatever is reached from them.
    """

    def __init__(self, owner: object) -> None:
        self._guards: dict[tuple[int, str], _Guard] = {}  # by the space's id, and the name
        self._spaces: dict[int, list[Space]] = {}  # of each object, by its id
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
            if space.get(name, _ABSENT) is not value and not _same(space.get(name, _ABSENT), value):
                return name
        for name, value, contents in self._contents.values():
            is_list = type(value) is list and len(value) == len(contents)
            if is_list and all(map(operator.is_, value, contents)):  # The usual case, made cheap.
                continue
            if not _same_contents(_contents_of(value), contents):
                return name
        return None

    def digest(self) -> str:
        """Of the numbers and strings among them, so that it is the same in another process."""
        plain = [(g.name, g.value) for g in self._guards.values() if isinstance(g.value, _PLAIN)]
        return f"{zlib.crc32(repr(plain).encode()):x}"

    def _on_call(self, frame: FrameType, event: str, argument: object) -> None:
        code, seen = frame.f_code, set[int]()
        if frame.f_back in self._handlers:
            self._handlers.add(frame)
        elif code is nn.Module.__call__.__code__:
            self._guard(vars(frame.f_locals["self"]), ("training",), seen)
        elif not _is_library(frame.f_globals.get("__name__", "")):
            if any(value is frame.f_back for value in frame.f_locals.values()):
                self._handlers.add(frame)  # A handler is given the frame that it interrupts.
                return
            names = _names_in(code)
            self._inner.update(each for each in code.co_consts if isinstance(each, CodeType))
            self._guard(frame.f_globals, names, seen)
            for name, value in frame.f_locals.items():
                is_enclosed = name in code.co_freevars and code not in self._inner
                if is_enclosed or id(value) in self._lasting or isinstance(value, nn.Module):
                    self._follow(name, value, names, seen)

    def _guard(self, space: Space, names: tuple[str, ...], seen: set[int]) -> None:
        for name in names:
            if (value := space.get(name, _ABSENT)) is _ABSENT:
                continue
            if not isinstance(value, ModuleType | property | MemberDescriptorType):
                self._guards.setdefault((id(space), name), _Guard(space, name, value))
            self._follow(name, value, names, seen)

    def _follow(self, name: str, value: Any, names: tuple[str, ...], seen: set[int]) -> None:
        if id(value) in seen or isinstance(value, (Tensor, *_PLAIN)):
            return
        seen.add(id(value))
        self._lasting[id(value)] = value
        if callable(value) and isinstance(getattr(value, "__self__", None), _GENERATORS):
            value = value.__self__  # As `random.random` and `np.random.rand` are.
        if isinstance(value, (*_CONTAINERS, *_GENERATORS, Iterator)):
            self._contents.setdefault(id(value), (name, value, copy.copy(_contents_of(value))))
        if isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                self._follow(name, item, names, seen)
        if id(value) not in self._spaces:
            self._spaces[id(value)] = _spaces_of(value)
        for space in self._spaces[id(value)]:
            self._guard(space, names, seen)
        if hasattr(value, "__dict__") and not isinstance(value, type | ModuleType):
            own = vars(value)  # What its class supplies may be given a value of its own later.
            for each in names:
                is_asked_for = "getattr" in names or "hasattr" in names
                if isinstance(getattr(type(value), each, None), cached_property):
                    continue  # Its first reading stores it, which changes nothing.
                if each not in own and (is_asked_for or hasattr(type(value), each)):
                    self._guards.setdefault((id(own), each), _Guard(own, each, _ABSENT))


class _Slots:
    """The attributes of an object that has `__slots__`."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def get(self, name: str, default: Any, /) -> Any:
        is_slot = isinstance(getattr(type(self._owner), name, None), MemberDescriptorType)
        return getattr(self._owner, name, default) if is_slot else default


@cache
def _is_library(module: str) -> bool:
    """Python writes a named tuple's constructor in a module of its own."""
    return module.partition(".")[0] in _LIBRARIES or module.startswith((__package__, "namedtuple_"))


def _names_in(code: CodeType) -> tuple[str, ...]:
    """Its strings count too, since `getattr` may be given one."""
    strings = [each for each in code.co_consts if isinstance(each, str) and each.isidentifier()]
    return tuple(name for name in (*code.co_names, *strings) if not name.startswith("__"))


def _spaces_of(value: Any) -> list[Space]:
    """Where its attributes are kept."""
    if isinstance(value, ModuleType):
        is_opaque = _is_library(value.__name__) and value.__name__ not in _WAYS_TO_CHANCE
        return [] if is_opaque else [vars(value)]
    kinds = (value if isinstance(value, type) else type(value)).__mro__
    spaces: list[Space] = [vars(kind) for kind in kinds if not _is_library(kind.__module__)]
    if not isinstance(value, type):
        spaces += [vars(value)] if hasattr(value, "__dict__") else [_Slots(value)]
    if isinstance(value, nn.Module):
        spaces += [value._parameters, value._buffers, value._modules]
    return spaces


def _contents_of(value: Any) -> Any:
    if isinstance(value, Iterator):
        return object()  # There is no telling where it is, so it counts as changed.
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return repr(value.get_state(legacy=False))
    return value.getstate() if isinstance(value, random.Random) else value


def _same(now: Any, before: Any) -> bool:
    return now is before or (isinstance(before, _PLAIN) and now == before)


def _same_contents(now: Any, before: Any) -> bool:
    if isinstance(now, np.ndarray):
        return bool(now.tobytes() == before.tobytes())
    if isinstance(now, dict):
        return now.keys() == before.keys() and all(map(_same, now.values(), before.values()))
    if isinstance(now, list | deque):
        return len(now) == len(before) and all(map(_same, now, before))
    return bool(now == before)
