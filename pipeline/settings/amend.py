"""Changing a run's stored settings: for a resume, a fork, steering, a stage or a sweep's job."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from pipeline.errors import PipelineError
from pipeline.settings.base import Settings
from pipeline.settings.changes import Change
from pipeline.settings.migrate import migrate
from pipeline.settings.nested import Block, Place, by_place, value_at

S = TypeVar("S", bound=Settings)


class UnreadError(PipelineError):
    """A setting was given that nothing would read."""

    def __init__(self, key: str, why: str) -> None:
        super().__init__(f"{key}: {why}")
        self.key = key


def amend(kind: type[S], stored: Block, changes: Iterable[Change], steering: bool = False) -> S:
    """`stored` with `changes`, checked. Only the keys that they name change, and their followers.

    With `steering`, every one of those must be `Steerable`. Nothing is written.
    """
    values = copy.deepcopy(stored)
    made: list[Change] = []
    for change in changes:
        for part in list(change.parts(values)):
            for place in _places_of(part, values):
                made.append(replace(part, place=place))
                made[-1].apply(values)
    settings = kind.parse(migrate(values))

    for change in made:
        if steering and not settings.can_steer(change.place):
            raise PipelineError(
                f"{change.key}: stage=steer changes only algo.learning_rate, algo.beta, the same "
                "under behaviors.NAME, curriculum.parameters.NAME and lesson.NAME. For anything "
                "else, stop the run and resume it."
            )
    refuse_unread(settings, keys_set_by(made, stored))
    return settings


def keys_set_by(changes: Iterable[Change], unlike: Block) -> list[str]:
    """The dotted keys that `changes` name, and give another value than they have in `unlike`."""
    known, keys = by_place(unlike), []
    for change in changes:
        if change.how == "merge":
            given = by_place(change.value, change.place).items()
            keys += [".".join(at) for at, value in given if at not in known or known[at] != value]
    return keys


def refuse_unread(settings: Settings, keys: Iterable[str]) -> None:
    """No setting is accepted and then ignored."""
    for key in keys:
        if why := settings.why_unread(key):
            raise UnreadError(key, why)


def _places_of(change: Change, values: Block) -> list[Place]:
    if change.how != "merge":
        return [change.place]
    behaviors = [("behaviors", name) for name in values.get("behaviors") or {}]
    if change.place[0] == "algo" and values.get("algo") is None:
        # A run of pipeline-learn may have behaviours, and no `algo` for them to share.
        return [(*behavior, *change.place[1:]) for behavior in behaviors]
    old = value_at(values, change.place)
    followers = _may_follow(change.place, behaviors, values)
    return [change.place, *(place for place in followers if value_at(values, place) == old)]


def _may_follow(place: Place, behaviors: list[tuple[str, str]], values: Block) -> Iterator[Place]:
    """The places that can have taken their value from this one when the run was composed."""
    if place[0] == "algo":
        yield from ((*behavior, *place[1:]) for behavior in behaviors)
    elif place in (("max_steps",), ("summary_freq",)):
        yield from ((*block, *place) for block in (*behaviors, ("algo",)))
    elif place[:2] == ("env", "difficulty") and value_at(values, ("curriculum", "auto")):
        yield ("curriculum", "auto", "parameters", *place[2:])
    elif place[:-1] == ("env", "kwargs") and value_at(values, place) is not None:
        name = place[-1]
        yield ("curriculum", "auto", "parameters", name, "target")
        for schedule in value_at(values, ("curriculum", "lessons")) or {}:
            yield ("curriculum", "lessons", schedule, "-1", "parameters", name, "value")
