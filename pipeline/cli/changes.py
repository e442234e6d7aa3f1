"""An earlier run's settings, with the changes that a later command makes to them."""

import copy
import logging
from collections.abc import Iterator
from typing import Any

from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)
Place = tuple[str | int, ...]


def apply_changes(values: dict[str, Any], changes: dict[str, Any]) -> None:
    """`changes` are by dotted key. A whole block goes in before the keys inside it."""
    if "rollout" in changes:  # The settings that only the old one reads go with it.
        if changes["rollout"] != "ray":
            values.pop("ray", None)
        if changes["rollout"] == "lockstep":
            values.pop("max_lag", None)
    for key, value in sorted(changes.items(), key=lambda change: change[0].count(".")):
        place = tuple(key.split("."))
        if key == "preset":
            log.warning("preset has no effect here: the run keeps the settings that it had.")
        elif place[0] in RunSettings.model_fields and not _chosen_again(values, key, value):
            followers = list(_followers(values, place))
            # A run of pipeline-learn may have behaviours, and no `algo` for them to share.
            shared = place[0] != "algo" or values["algo"] is not None
            for each in [place] * shared + followers:
                _put(values, each, copy.deepcopy(value))


def _chosen_again(values: dict[str, Any], key: str, value: Any) -> bool:
    """Naming the run's own algorithm or environment must not bring back its defaults."""
    old = _get(values, tuple(key.split(".")))
    blocks = isinstance(old, dict) and isinstance(value, dict)
    return blocks and "_target_" in value and old.get("name") == value.get("name", "")


def _followers(values: dict[str, Any], place: Place) -> Iterator[Place]:
    """The places that took their value from this one when the run's settings were composed."""
    old, name = _get(values, place), place[-1]
    if place[0] == "algo" or place in (("max_steps",), ("summary_freq",)):
        inner = place[1:] if place[0] == "algo" else place
        blocks: list[Place] = [("behaviors", behavior) for behavior in values["behaviors"]]
        for block in blocks + [("algo",)] * (place[0] != "algo"):
            no_leader = place[0] == "algo" and values["algo"] is None
            if inner and (no_leader or _get(values, block + inner) == old):
                yield block + inner
    elif place[:-1] == ("env", "kwargs") and old is not None:
        hardest: list[Place] = [("curriculum", "auto", "parameters", name, "target")]
        for schedule in values["curriculum"]["lessons"]:
            hardest.append(("curriculum", "lessons", schedule, -1, "parameters", name, "value"))
        yield from (each for each in hardest if _get(values, each) == old)


def _get(block: Any, place: Place) -> Any:
    for part in place:
        if not isinstance(block, list | dict):
            return None
        block = block[int(part)] if isinstance(block, list) else block.get(part)
    return block


def _put(block: Any, place: Place, value: Any) -> None:
    for part in place[:-1]:
        if isinstance(block, dict) and not block.get(part):
            block[part] = {}
        block = _get(block, (part,))
    block[int(place[-1]) if isinstance(block, list) else place[-1]] = value
