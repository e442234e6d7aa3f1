"""An earlier run's settings, with the changes that a later command makes to them."""

import copy
import logging
from collections.abc import Iterator
from typing import Any

from pipeline.nested import put, value_at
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
                put(values, each, copy.deepcopy(value))


def _chosen_again(values: dict[str, Any], key: str, value: Any) -> bool:
    """Naming the run's own algorithm or environment must not bring back its defaults."""
    old = value_at(values, key.split("."))
    blocks = isinstance(old, dict) and isinstance(value, dict)
    return blocks and "_target_" in value and old.get("name") == value.get("name", "")


def _followers(values: dict[str, Any], place: Place) -> Iterator[Place]:
    """The places that took their value from this one when the run's settings were composed."""
    old, name = value_at(values, place), place[-1]
    if place[0] == "algo" or place in (("max_steps",), ("summary_freq",)):
        inner = place[1:] if place[0] == "algo" else place
        blocks: list[Place] = [("behaviors", behavior) for behavior in values["behaviors"]]
        for block in blocks + [("algo",)] * (place[0] != "algo"):
            no_leader = place[0] == "algo" and values["algo"] is None
            if inner and (no_leader or value_at(values, block + inner) == old):
                yield block + inner
    elif place[:-1] == ("env", "kwargs") and old is not None:
        hardest: list[Place] = [("curriculum", "auto", "parameters", name, "target")]
        for schedule in values["curriculum"]["lessons"]:
            hardest.append(("curriculum", "lessons", schedule, -1, "parameters", name, "value"))
        yield from (each for each in hardest if value_at(values, each) == old)
