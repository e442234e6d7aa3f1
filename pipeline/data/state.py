"""How an object tells a checkpoint what it must hold."""

from collections import deque
from typing import Any, ClassVar

import numpy as np


class Stateful:
    """Gives `state_dict` and `load_state_dict`, as torch has them, for the attributes in `saved`.

    An attribute may be another object with those methods, a random generator, a deque, or plain
    data: arrays, tensors, numbers and strings, in any nest of lists and dicts.
    """

    saved: ClassVar[tuple[str, ...]] = ()

    def state_dict(self) -> dict[str, Any]:
        return {name: _state_of(getattr(self, name)) for name in self.saved}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self.saved:
            setattr(self, name, _restored(getattr(self, name), state[name]))


def _state_of(value: Any) -> Any:
    if hasattr(value, "state_dict"):
        return value.state_dict()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, deque):
        return list(value)
    if isinstance(value, dict):
        return {key: _state_of(item) for key, item in value.items()}
    return value


def _restored(value: Any, state: Any) -> Any:
    if hasattr(value, "load_state_dict"):
        if state is not None:  # A part that chose not to be saved starts fresh.
            value.load_state_dict(state)
        return value
    if isinstance(value, np.random.Generator):
        value.bit_generator.state = state
        return value
    if isinstance(value, deque):
        return deque(state, value.maxlen)
    if isinstance(value, dict) and any(hasattr(item, "state_dict") for item in value.values()):
        for key, item in value.items():
            _restored(item, state.get(key))
        return value
    return state
