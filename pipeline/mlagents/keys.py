"""Where each key of a trainer file is among our settings, by the table in `conf/mlagents.yaml`."""

from collections.abc import Iterator
from typing import Any

from pipeline.settings.defaults import conf_file
from pipeline.settings.nested import Block, Place


class Keys:
    """The places of one resolved trainer file, each with ours. It reads both ways."""

    def __init__(self, resolved: Block) -> None:
        #: By our place, the value that the file gives it.
        self.values: dict[Place, Any] = {}
        #: By our dotted key, its place in the file. Blocks are here too.
        self.places: dict[str, Place] = {}
        for theirs, value, is_leaf in _walk(resolved, ()):
            if ours := our_place(theirs):
                self.places.setdefault(".".join(ours), theirs)
                if is_leaf:
                    self.values[ours] = value

    def in_their_words(self, message: str) -> str:
        """With the key that begins each line named as it stands in the user's file."""
        return "\n".join(map(self._line_in_their_words, message.splitlines()))

    def _line_in_their_words(self, line: str) -> str:
        starts = (
            ours for ours in self.places if line.startswith((f"{ours}.", f"{ours}:", f"{ours} "))
        )
        if ours := max(starts, key=len, default=None):
            return ".".join(self.places[ours]) + line.removeprefix(ours)
        return line


def our_place(theirs: Place) -> Place | None:
    """None for a key that is no setting of a run."""
    table = conf_file("mlagents")
    if theirs[0] == "default_settings":
        learner, inner = ["algo"], theirs[1:]
    elif theirs[0] == "behaviors":
        learner, inner = list(theirs[:2]), theirs[2:]
    else:
        return _translated(theirs, table["keys"])
    within_it = _translated(inner, table["trainer_keys"])
    return None if within_it is None else (*learner, *within_it)


def _translated(place: Place, table: dict[str, str | None]) -> Place | None:
    """By the first row that `place` begins with. With none, it keeps its name."""
    for theirs, ours in table.items():
        pattern = theirs.split(".")
        pairs = list(zip(pattern, place, strict=False))
        if len(pairs) == len(pattern) and all(a == b or a.isupper() for a, b in pairs):
            if ours is None:
                return None
            names = dict(pairs)
            start = [names[part] if part.isupper() else part for part in ours.split(".") if part]
            return (*start, *place[len(pattern) :])
    return place


def _walk(block: Any, place: Place) -> Iterator[tuple[Place, Any, bool]]:
    """Each place below this one, with its value, and whether that is a value and not a block."""
    entries = enumerate(block) if isinstance(block, list) else block.items()
    for key, value in entries:
        inner = (*place, str(key))
        is_block = bool(value) and (isinstance(value, dict) or key == "curriculum")
        yield inner, value, not is_block
        if is_block:
            yield from _walk(value, inner)
