"""From overrides to settings: all those of a new run, or the changes to a stored one."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache

from omegaconf import DictConfig, OmegaConf

from pipeline.errors import PipelineError
from pipeline.settings.changes import Change
from pipeline.settings.defaults import conf_file
from pipeline.settings.groups import BARE, Groups
from pipeline.settings.interpolation import escaped, resolved
from pipeline.settings.migrate import migrate
from pipeline.settings.nested import Block, Place, merged, put, value_at, within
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
    values = {
        k: v for k, v in resolved(values).items() if not _is_only_referred_to(k, groups, values)
    }
    return migrate({"algo": None, "env": None} | values)  # A group set to null leaves no key.


@cache
def defaults_of(group: str, choice: str) -> Block:
    """What a built-in choice such as `algo=ppo` sets. Callers must not change the result."""
    # An offline learner's file overrides the choice of env, so there must be one.
    chosen = {"env": "none", group: choice}
    return dict(_plain(Groups().compose([Override(*each) for each in chosen.items()], BARE))[group])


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


def _is_only_referred_to(key: str, groups: Groups, values: Block) -> bool:
    """A group of the user's own can hold values under its name, for other keys to refer to."""
    is_ours = key in ("algo", "env", *conf_file("config"))
    return not is_ours and bool(groups.options(key)) and f"${{{key}." in str(values)


def _chosen(groups: Groups, overrides: Sequence[Override], stored: Block) -> Iterator[Change]:
    """A file of `algo`, `env` or `curriculum` replaces its block. Any other adds to them.

    But the run's own algorithm or environment, however it comes to be chosen again, does not bring
    back its defaults. There only what the user's other files set is changed.
    """
    chosen = []
    for each in filter(groups.is_choice, overrides):
        if each.key == "preset":
            log.warning("preset has no effect here: the run keeps the settings that it had.")
        elif each.key in ("algo", "env", "curriculum") and _is_deletion(each):
            raise PipelineError(
                f"{each}: a run that exists cannot go without this. Name one of the group's files, "
                "such as curriculum=none."
            )
        elif not _is_the_runs_own(each.key, each.value, stored):
            chosen.append(each)
    if not chosen:
        return
    config = groups.compose(chosen, BARE)
    values = _plain(config)
    for key, choice in config.hydra.runtime.choices.items():
        group, place = _group_and_place(key)
        if group not in ("algo", "env", "curriculum") or choice is None:
            continue
        block, name = value_at(values, place), value_at(values, (*place, "name"))
        if _is_the_runs_own(key, name, stored):
            theirs = groups.users_values(chosen, but_for=f"{group}/{name}")
            put(values, place, value_at(theirs, place) or {})
            continue
        if group == "curriculum":
            block = merged(conf_file("config")["curriculum"], block)
        yield from (Change(at, block, "replace") for at in _blocks_at(place, stored))
        put(values, place, {})
    yield from (Change((key,), value) for key, value in values.items() if value != {})


def _is_deletion(choice: Override) -> bool:
    return choice.prefix == "~" or (choice.key == "algo" and choice.value in (None, "None"))


def _is_the_runs_own(key: str, name: object, stored: Block) -> bool:
    """Whether the run has the algorithm or the environment of this name, where `key` chooses."""
    group, place = _group_and_place(key)
    if group not in ("algo", "env"):
        return False
    blocks = [value_at(stored, at) for at in _blocks_at(place, stored)]
    # A run holds what `auto` chose, in its place.
    return all(block and name in (block.get("name"), "auto") for block in blocks)


def _group_and_place(key: str) -> tuple[str, Place]:
    """Of a choice's key, such as `algo@behaviors.Walker`."""
    group, _, package = key.partition("@")
    return group, tuple((package or group).split("."))


def _blocks_at(place: Place, stored: Block) -> list[Place]:
    """A run of pipeline-learn may have behaviours, and no `algo` for them to share."""
    if place == ("algo",) and stored.get("algo") is None:
        return [("behaviors", name) for name in stored["behaviors"]]
    return [place]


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
