"""The text within plain values, such as settings."""

from collections.abc import Callable
from typing import Any


def map_texts(change: Callable[[str], str], value: Any) -> Any:
    """A copy of nested dicts and lists, with `change` made to each text that is not a key."""
    if isinstance(value, dict):
        return {key: map_texts(change, inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [map_texts(change, inner) for inner in value]
    return change(value) if isinstance(value, str) else value
