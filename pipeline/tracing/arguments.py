"""A traced function's arguments: the values that a graph is fed, and what it is built for."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

from pipeline.data.arrays import Array
from pipeline.tracing.views import UntraceableError

Leaf: TypeAlias = Tensor | Array | float
_STATIC = (bool, int, str, type(None))
_FIELDS: dict[Any, tuple[str, ...]] = {}


class Arguments:
    """Tensors, arrays and floats are fed to a graph. Whole numbers and strings are built into it.

    They may lie in tuples, lists and dataclasses, and in the attributes that another class names
    in `traced_fields`. A dataclass that sets `any_length` promises that only some rows of its own
    tensors are read, so one graph serves whatever their length.
    """

    def __init__(self, args: tuple[Any, ...]) -> None:
        self.args = args
        self.leaves: list[Leaf] = []
        self.any_length: list[int] = []  # places among the leaves
        self._key: list[Any] = []
        self._visit(args, False)
        #: Arguments with the same key can use the same graph.
        self.key = tuple(self._key)

    def _visit(self, values: Any, any_length: bool) -> None:
        leaves, key = self.leaves, self._key
        for value in values:
            if isinstance(value, Tensor | np.ndarray):
                if any_length and value.ndim:
                    self.any_length.append(len(leaves))
                leaves.append(value)
                key += (value.shape[1:] if any_length else value.shape, value.dtype)
            elif isinstance(value, float):
                leaves.append(value)
                key.append("float")
            elif isinstance(value, _STATIC):
                key.append(value)
            elif isinstance(value, tuple | list):
                key.append(len(value))
                self._visit(value, any_length)
            else:
                fields = [getattr(value, name) for name in _fields_of(type(value))]
                self._visit(fields, getattr(value, "any_length", False))

    def rebuilt(self, leaves: list[Any]) -> tuple[Any, ...]:
        """The arguments, with these in place of their leaves."""
        return tuple(_rebuilt(self.args, iter(leaves).__next__))


def _rebuilt(value: Any, next_leaf: Callable[[], Any]) -> Any:
    if isinstance(value, Tensor | np.ndarray | float):
        return next_leaf()
    if isinstance(value, tuple | list):
        items = [_rebuilt(item, next_leaf) for item in value]
        return getattr(value, "_make", type(value))(items)
    if not isinstance(value, _STATIC) and (fields := _fields_of(type(value))):
        value = copy.copy(value)
        for name in fields:  # Not setattr, which a frozen dataclass refuses.
            object.__setattr__(value, name, _rebuilt(getattr(value, name), next_leaf))
    return value


def _fields_of(kind: Any) -> tuple[str, ...]:
    if kind not in _FIELDS:
        if dataclasses.is_dataclass(kind):
            _FIELDS[kind] = tuple(field.name for field in dataclasses.fields(kind))
        elif hasattr(kind, "traced_fields"):
            _FIELDS[kind] = kind.traced_fields
        else:
            raise UntraceableError(f"it is given a {kind.__name__}")
    return _FIELDS[kind]
