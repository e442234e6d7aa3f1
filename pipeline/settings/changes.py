"""One change to nested settings. It means the same for a new run and for a stored one."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pipeline.settings.defaults import conf_file
from pipeline.settings.nested import Block, Place, delete, put, value_at


@dataclass(frozen=True)
class Change:
    """As in Hydra, a block is merged into the one that is there, unless `how` says otherwise."""

    place: Place
    value: Any = None
    how: Literal["merge", "replace", "delete"] = "merge"

    @property
    def key(self) -> str:
        return ".".join(self.place)

    def parts(self, values: Block) -> Iterator["Change"]:
        """The changes of single keys that this comes to in `values`."""
        old = value_at(values, self.place)
        if self.how != "merge" or not isinstance(old, dict):
            yield self
        elif isinstance(self.value, dict) and not _is_another_sampler(old, self.value):
            for key, inner in self.value.items():
                yield from Change((*self.place, str(key)), inner).parts(values)
        elif self.value is not True or not _is_optional_block(self.place):  # Or it is on already.
            yield self

    def apply(self, values: Block) -> None:
        for part in list(self.parts(values)):
            if part.how == "delete":
                delete(values, part.place)
            else:
                put(values, part.place, copy.deepcopy(part.value))


def differences(before: Block, after: Block, place: Place = ()) -> Iterator[Change]:
    """The changes that turn `before` into `after`."""
    for key in before | after:
        old, new = before.get(key), after.get(key)
        if key not in after:
            yield Change((*place, key), how="delete")
        elif isinstance(old, dict) and isinstance(new, dict):
            yield from differences(old, new, (*place, key))
        elif key not in before or old != new:
            yield Change((*place, key), new, "replace")


def _is_another_sampler(old: Block, new: Block) -> bool:
    """Each kind of sampler has keys of its own."""
    kind = old.get("sampler_type")
    return kind is not None and new.get("sampler_type", kind) != kind


def _is_optional_block(place: Place) -> bool:
    return place[-1] in conf_file("blocks") or place[-2:-1] == ("reward_signals",)
