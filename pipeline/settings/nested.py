"""Settings as plain nested dicts and lists, before they are checked or after they are saved."""

from collections.abc import Iterable, Mapping
from typing import Any

from pipeline.errors import PipelineError

Block = dict[str, Any]
#: Where a setting is: the parts of its key. A part may itself have a dot, as a name can.
Place = tuple[str, ...]


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Block:
    """`base` with `changes` laid over it, at every depth."""
    result = dict(base)
    for key, value in changes.items():
        both_blocks = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both_blocks else value
    return result


def by_place(value: Any, place: Place = ()) -> dict[Place, Any]:
    """Every value, by its place. A list of blocks is numbered; one of values is a value."""
    if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return {place: value}
    found: dict[Place, Any] = {}
    for key, inner in value.items():
        found |= by_place(inner, (*place, str(key)))
    return found


def flattened(config: Any) -> Block:
    """Every value, by its dotted key."""
    return {".".join(place): value for place, value in by_place(config).items()}


def within(key: str, blocks: Iterable[str]) -> bool:
    """Whether a dotted key is one of `blocks`, or lies inside one."""
    return any(f"{key}.".startswith(f"{block}.") for block in blocks)


def value_at(block: Any, place: Place) -> Any:
    """None where a key is missing. A list's entry that is missing is an error."""
    for part in place:
        if not isinstance(block, list | dict):
            return None
        block = block[_index(block, part, place)] if isinstance(block, list) else block.get(part)
    return block


def put(block: Any, place: Place, value: Any) -> None:
    """Makes the blocks on the way. One that takes a value's place is left for the checks."""
    for depth, part in enumerate(place, 1):
        key = _index(block, part, place) if isinstance(block, list) else part
        if depth == len(place):
            block[key] = value
        elif not isinstance(value_at(block, (part,)), list | dict):
            block[key] = {}
        block = block[key]


def delete(block: Any, place: Place) -> None:
    holder = value_at(block, place[:-1])
    if isinstance(holder, list):
        del holder[_index(holder, place[-1], place)]
    elif isinstance(holder, dict) and place[-1] in holder:
        del holder[place[-1]]
    else:
        raise PipelineError(f"~{'.'.join(place)}: there is no such key to delete.")


def _index(entries: list[Any], part: str, place: Place) -> int:
    if part not in map(str, range(-len(entries), len(entries))):
        raise PipelineError(
            f"{'.'.join(place)}: '{part}' is not among a list of {len(entries)}. Name an entry "
            "by its number, from 0."
        )
    return int(part)
