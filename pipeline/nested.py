"""Settings as plain nested dicts and lists, before they are checked or after they are saved."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pipeline.errors import PipelineError

Block = dict[str, Any]


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Block:
    """`base` with `changes` laid over it, at every depth."""
    result = dict(base)
    for key, value in changes.items():
        both_blocks = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both_blocks else value
    return result


def flattened(config: Any, prefix: str = "") -> Block:
    """Nested settings under dotted keys. A list of blocks is numbered; one of values is a value."""
    if isinstance(config, list) and any(isinstance(item, Mapping) for item in config):
        config = dict(enumerate(config))
    if not isinstance(config, Mapping):
        return {prefix.removesuffix("."): config}
    return {
        k: v for key, part in config.items() for k, v in flattened(part, f"{prefix}{key}.").items()
    }


def within(key: str, blocks: Iterable[str]) -> bool:
    """Whether a dotted key is one of `blocks`, or lies inside one."""
    return any(f"{key}.".startswith(f"{block}.") for block in blocks)


def value_at(block: Any, path: Sequence[str | int]) -> Any:
    """None where a key is missing. A list's entry that is missing is an error."""
    for part in path:
        if not isinstance(block, list | dict):
            return None
        block = block[_index(block, part, path)] if isinstance(block, list) else block.get(part)
    return block


def put(block: Any, path: Sequence[str | int], value: Any) -> None:
    """Makes the blocks on the way. One that takes a value's place is left for the checks."""
    for depth, part in enumerate(path, 1):
        key = _index(block, part, path) if isinstance(block, list) else part
        if depth == len(path):
            block[key] = value
        elif not isinstance(value_at(block, [key]), list | dict):
            block[key] = {}
        block = block[key]


def _index(entries: list[Any], part: str | int, path: Sequence[str | int]) -> int:
    if str(part) not in map(str, range(-len(entries), len(entries))):
        key = ".".join(map(str, path))
        raise PipelineError(f"{key}: '{part}' is not among a list of {len(entries)}. Count from 0.")
    return int(part)
