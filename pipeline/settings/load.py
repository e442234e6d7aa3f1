"""From overrides to settings: all those of a new run, or the changes to a stored one."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache

from omegaconf import DictConfig, OmegaConf

from pipeline.settings.changes import Change
from pipeline.settings.defaults import conf_file
from pipeline.settings.groups import BARE, Groups
from pipeline.settings.interpolation import escaped, resolved
from pipeline.settings.migrate import migrate
from pipeline.settings.nested import Block, merged, put, value_at, within
from pipeline.settings.overrides import Override

log = logging.getLogger(__name__)


def load(groups: Groups, overrides: Sequence[Override], only: Collection[str] = ()) -> Block:
    """The chosen files, with the other overrides on top. With `only`, just those root keys."""
    values = _plain(groups.compose(overrides))
    wanted = [each for each in overrides if not only or within(each.key, only)]
    for change in typed_changes(groups, wanted):
        _apply(change, values)
    if only:
        return {key: resolved(values, (key,)) for key in only}
    # A group of the user's own can hold values under its name, for other keys to refer to.
    text = str(values)
    referred_to = [key for key in values.keys() - conf_file("config") if f"${{{key}." in text]
    aside = [key for key in referred_to if key not in ("algo", "env") and groups.options(key)]
    values = {key: value for key, value in resolved(values).items() if key not in aside}
    return migrate({"algo": None, "env": None} | values)  # A group set to null leaves no key.


@cache
def defaults_of(group: str, choice: str) -> Block:
    """What a built-in choice such as `algo=ppo` sets. Callers must not change the result."""
    return dict(_plain(Groups().compose([Override(group, choice)], BARE))[group])


def typed_changes(groups: Groups, overrides: Sequence[Override]) -> list[Change]:
    """Those that set a key, and choose no file."""
    return [each.change for each in overrides if not (each.is_hydras or groups.is_choice(each))]


def changes_in(groups: Groups, overrides: Sequence[Override], stored: Block) -> list[Change]:
    """What these overrides change in a stored run. As in a new one, the choices come first."""
    changes = [*_chosen(groups, overrides, stored), *typed_changes(groups, overrides)]
    if not any("${" in str(change.value) for change in changes):
        return changes
    values = escaped(stored)
    for change in changes:
        _apply(change, values)
    return [
        replace(change, value=resolved(values, change.place))
        if "${" in str(change.value)
        else change
        for change in changes
    ]


def _chosen(groups: Groups, overrides: Sequence[Override], stored: Block) -> Iterator[Change]:
    """A file of `algo`, `env` or `curriculum` replaces its block. Any other adds to them."""
    chosen = []
    for each in overrides:
        if each.key == "preset":
            log.warning("preset has no effect here: the run keeps the settings that it had.")
        elif groups.is_choice(each) and not _is_the_runs_own(groups, each, stored):
            chosen.append(each)
    if not chosen:
        return
    config = groups.compose(chosen, BARE)
    values = _plain(config)
    for key, choice in config.hydra.runtime.choices.items():
        group, _, package = key.partition("@")
        if group in ("algo", "env", "curriculum") and choice is not None:
            place = tuple((package or group).split("."))
            block = value_at(values, place)
            if group == "curriculum":
                block = merged(conf_file("config")["curriculum"], block)
            if place != ("algo",) or stored.get("algo") is not None:
                yield Change(place, block, "replace")
            else:
                yield from (Change(("behaviors", n), block, "replace") for n in stored["behaviors"])
            put(values, place, {})
    yield from (Change((key,), value) for key, value in values.items() if value != {})


def _is_the_runs_own(groups: Groups, choice: Override, stored: Block) -> bool:
    """Naming a run's own algorithm or environment again must not bring back its defaults."""
    group, _, package = choice.key.partition("@")
    if group not in ("algo", "env"):
        return False
    place = tuple((package or group).split("."))
    name = value_at(_plain(groups.compose([choice], BARE)), (*place, "name"))
    blocks = [value_at(stored, place)]
    if place == ("algo",) and blocks == [None]:
        blocks = list(stored["behaviors"].values())
    # A run holds what `auto` chose, in its place.
    return all(block and name in (block.get("name"), "auto") for block in blocks)


def _apply(change: Change, values: Block) -> None:
    """A key inside an interpolated block, such as `${env.difficulty}`, changes a copy of that."""
    for depth in range(1, len(change.place)):
        if isinstance(value_at(values, outer := change.place[:depth]), str):
            put(values, outer, resolved(values, outer))
    change.apply(values)


def _plain(config: DictConfig) -> Block:
    """Without Hydra's own part, and with nothing resolved."""
    values = OmegaConf.to_container(config)
    assert isinstance(values, dict)
    return {str(key): value for key, value in values.items() if key != "hydra"}
