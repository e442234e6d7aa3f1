"""Changing a run's settings and lessons while it trains."""

import difflib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pipeline.data.teams import TeamSpec
from pipeline.envs.protocol import ChecksParameters
from pipeline.envs.wrappers import find
from pipeline.errors import PipelineError, choices
from pipeline.runs.run import Run
from pipeline.settings.amend import amend
from pipeline.settings.changes import Change, differences
from pipeline.settings.groups import Groups
from pipeline.settings.load import changes_in
from pipeline.settings.nested import Block, Place, by_place, value_at
from pipeline.settings.overrides import Override
from pipeline.system import shell
from pipeline.system.files import read_json, write_json
from pipeline.training.rollout import Rollout
from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)

#: By list of lessons, the number or the name of one.
Lessons = Mapping[str, int | str]
#: Each setting that was steered, with its place, and its value before and after.
_RECORD = "steered.json"


@dataclass(frozen=True)
class SteeringRequest:
    changes: Sequence[Change]
    lessons: Lessons
    command: str  # for the run's record

    @classmethod
    def of(cls, typed: Sequence[str], settings: RunSettings) -> Self:
        overrides = list(map(Override.read, typed))
        lessons = [each for each in overrides if each.key.startswith("lesson.")]
        others = [each for each in overrides if each not in lessons]
        return cls(
            changes_in(Groups(), others, settings.plain()),
            {each.key.removeprefix("lesson."): each.value for each in lessons},
            shell.command("stage=steer", *typed, program="a callback:"),
        )


def steer(rollout: Rollout, run: Run, request: SteeringRequest) -> str:
    """Make all of the changes or none. Returns a sentence that says what was done."""
    trainer, curriculum = rollout.trainer, rollout.trainer.curriculum
    before, known = trainer.settings.plain(), trainer.settings.curriculum.names
    settings = amend(RunSettings, before, request.changes, steering=True)
    _check(rollout, settings)
    levels = curriculum.levels_of(request.lessons)

    trainer.reconfigure(settings)
    rollout.go_to(levels)

    after, places = settings.plain(), _changed_places(before, settings)
    if places:
        _record(run.folder, places, before, after)
    if places or request.lessons:
        run.reconfigure(after, request.command, trainer.steps, request.lessons)
    said = [f"{'.'.join(place)} is {shown(value_at(after, place))}" for place in places]
    for *block, key in places:
        if block == ["algo"]:
            left = [name for name in settings.behaviors if ("behaviors", name, key) not in places]
            said += [f"{name} keeps its own, which is behaviors.{name}.{key}" for name in left]
    for name in set(settings.curriculum.names) - set(known):
        said.append(f"{name} is new to this run, and Unity does not say whether the game reads it")
    if any(place[-1] == "learning_rate" for place in places):
        rates = {f"{each.learner.learning_rate:.3g}" for each in trainer.behaviors.values()}
        said.append(f"by its schedule the learning rate is now {' and '.join(sorted(rates))}")
    if request.lessons:
        said += trainer.lessons()
    text = f"Step {trainer.steps:,}: {'; '.join(said) or 'saved, with no change'}."
    log.info("Steered. %s", text)
    return text


def steered(folder: Path, stored: Block) -> dict[Place, Any]:
    """The settings that still have the value that steering gave them, with their earlier values."""
    entries = read_json(folder / _RECORD, absent={}).values()
    return {
        tuple(entry["place"]): entry["was"]
        for entry in entries
        if value_at(stored, tuple(entry["place"])) == entry["now"]
    }


def shown(value: Any) -> Any:
    """A constant parameter as its number."""
    return value.get("value", value) if isinstance(value, dict) else value


def _changed_places(before: Block, settings: RunSettings) -> list[Place]:
    """A parameter counts as one setting, whichever of its sampler's keys have changed."""
    changes = differences(before, settings.plain())
    places = [place for change in changes for place in by_place(change.value, change.place)]
    return list(dict.fromkeys(place[:3] for place in places if settings.can_steer(place)))


def _record(folder: Path, places: list[Place], before: Block, after: Block) -> None:
    originals = {place: value_at(before, place) for place in places} | steered(folder, before)
    entries = {
        ".".join(place): {"place": place, "was": was, "now": value_at(after, place)}
        for place, was in originals.items()
    }
    write_json(folder / _RECORD, entries)


def _check(rollout: Rollout, settings: RunSettings) -> None:
    """What only the running game and its learners can tell."""
    trainer, earlier = rollout.trainer, rollout.trainer.settings
    behaviors = {*trainer.team_of, *earlier.behaviors}
    if unknown := settings.behaviors.keys() - behaviors:
        name = min(unknown)
        hint = choices(name, behaviors)
        raise PipelineError(f"behaviors.{name}: there is no such behaviour. {hint}")
    known = earlier.curriculum.names
    takes_any = settings.env is not None and settings.env.behaviors_may_come_late  # Unity.
    for name in set(settings.curriculum.names) - set(known):
        if not takes_any or difflib.get_close_matches(name, known, cutoff=0.75):
            raise PipelineError(
                f"curriculum.parameters.{name}: the run did not begin with this parameter. "
                f"{choices(name, known)} To add it, stop the run and resume it."
            )
    if checker := find(rollout.env, ChecksParameters):
        checker.check_parameters(settings.curriculum.parameters)
    for behavior in trainer.behaviors.values():
        if isinstance(behavior.spec, TeamSpec) and settings.obstacle_to_team(behavior.spec.names):
            raise PipelineError(f"{behavior.name} is one team. Give its members the same value.")
