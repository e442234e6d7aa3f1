"""Changing a run while it trains.

`stage=steer` leaves a request in the run's folder, and the run leaves an answer. Files work on
every system, and between machines that share a disk.
"""

import copy
import logging
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pipeline import shell
from pipeline.data.teams import TeamSpec
from pipeline.envs.protocol import ChecksParameters
from pipeline.errors import PipelineError, choices
from pipeline.files import read_json, remove, write_json
from pipeline.nested import Block, put, value_at
from pipeline.tracking.folder import if_idle
from pipeline.training.rollout import Rollout
from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)
#: Where a setting is among the run's, and a value for it.
Change = tuple[list[str], Any]
Lessons = Mapping[str, int | str]
KEYS = r"(algo|behaviors\..+)\.(learning_rate|beta)|curriculum\.parameters\..+|lesson(\..+)?"
_REQUESTS = "steering"
#: Each setting that was steered, with its value before and after.
_RECORD = "steered.json"
_POLL_SECONDS = 0.25


def differences(before: Block, after: Block) -> list[Change]:
    """Of the settings that can be steered."""
    blocks = [["algo"], *(["behaviors", name] for name in after["behaviors"])]
    places = [[*block, key] for block in blocks for key in ("learning_rate", "beta")]
    places += [["curriculum", "parameters", name] for name in after["curriculum"]["parameters"]]
    values = [(at, value_at(after, at)) for at in places]
    return [(at, value) for at, value in values if value != value_at(before, at)]


def ask(folder: Path, changes: list[Change], lessons: Lessons, command: str) -> None:
    """Wait until the run has made these changes and a checkpoint, or has refused."""
    request = folder / _REQUESTS / f"{time.time_ns()}-{uuid.uuid4().hex[:6]}.request"
    answer = request.with_suffix(".answer")
    write_json(request, {"changes": changes, "lessons": dict(lessons), "command": command})
    log.info("Waiting for the run to finish its step.")
    try:
        while not answer.exists():
            with if_idle(folder) as idle:
                if idle and not answer.exists():
                    raise PipelineError(
                        f"{folder} is not training. Give the same changes to: "
                        f"{shell.command(resume=folder)}"
                    )
            time.sleep(_POLL_SECONDS)
        said = read_json(answer)
    finally:
        remove(request)
        remove(answer)
    if said["refused"]:
        raise PipelineError(f"{said['text']}\nThe run goes on as it was.")
    log.info("%s", said["text"])


class Steering:
    """The run's side: it finds requests, and applies each one whole or not at all."""

    def __init__(self, rollout: Rollout, folder: Path) -> None:
        self._rollout, self._folder, self._due = rollout, folder, 0.0

    def requests(self) -> Iterator[tuple[Path, Block]]:
        """Each with the path of its answer."""
        if (now := time.monotonic()) >= self._due:
            self._due = now + _POLL_SECONDS
            for path in sorted((self._folder / _REQUESTS).glob("*.request")):
                if request := read_json(path):
                    remove(path)
                    yield path.with_suffix(".answer"), request

    def apply(self, changes: list[Change], lessons: Lessons) -> str:
        """Returns a sentence that says what was done."""
        trainer, curriculum = self._rollout.trainer, self._rollout.trainer.curriculum
        before = trainer.settings.plain()
        settings = RunSettings.parse(_with(before, changes))
        self._check(settings, changes)
        levels = curriculum.levels_of(lessons)

        trainer.settings, curriculum.settings = settings, settings.curriculum
        for behavior in trainer.behaviors.values():
            behavior.learner.reconfigure(settings.algo_for(next(iter(behavior.members))))
        self._rollout.go_to(levels)
        record = read_json(self._folder / _RECORD)
        for place, value in changes:
            entry = record.setdefault(
                ".".join(place), {"place": place, "was": value_at(before, place)}
            )
            entry["now"] = value
        if changes:
            write_json(self._folder / _RECORD, record)

        said = [f"{'.'.join(place)} is {_shown(value)}" for place, value in changes]
        for key in (place[-1] for place, _ in changes if place[0] == "algo"):
            left = [
                n
                for n in settings.behaviors
                if ["behaviors", n, key] not in (p for p, _ in changes)
            ]
            said += [f"{name} keeps its own, which is behaviors.{name}.{key}" for name in left]
        if any(place[-1] == "learning_rate" for place, _ in changes):
            rates = {f"{each.learner.learning_rate:.3g}" for each in trainer.behaviors.values()}
            said.append(f"by its schedule the learning rate is now {' and '.join(sorted(rates))}")
        said += trainer.lessons() if lessons else []
        return f"Step {trainer.steps:,}: {'; '.join(said) or 'saved, with no change'}."

    def _check(self, settings: RunSettings, changes: list[Change]) -> None:
        trainer, env = self._rollout.trainer, self._rollout.env
        known = trainer.settings.curriculum.names
        behaviors = {*trainer.team_of, *trainer.settings.behaviors}
        takes_any = settings.env is not None and settings.env.behaviors_may_come_late  # Unity.
        for (block, *inner, name), _ in changes:
            if block == "behaviors" and inner[0] not in behaviors:
                hint = choices(inner[0], behaviors)
                raise PipelineError(f"behaviors.{inner[0]}: there is no such behaviour. {hint}")
            if block == "curriculum" and name not in known and not takes_any:
                raise PipelineError(
                    f"curriculum.parameters.{name}: only a parameter that the run began with can "
                    f"change. {choices(name, known)}"
                )
        if isinstance(env, ChecksParameters):
            env.check_parameters(settings.curriculum.parameters)
        for behavior in trainer.behaviors.values():
            if isinstance(behavior.spec, TeamSpec) and settings.obstacle_to_team(
                behavior.spec.names
            ):
                raise PipelineError(
                    f"{behavior.name} is one team. Give its members the same value."
                )


def with_steered(settings: RunSettings, folder: Path) -> RunSettings:
    """Settings that were read again from the user's file, with the changes that steering made.

    A value that has since been edited in the file wins.
    """
    values, record = settings.plain(), read_json(folder / _RECORD)
    kept = {
        key: each for key, each in record.items() if value_at(values, each["place"]) == each["was"]
    }
    for key, each in kept.items():
        log.info("%s stays %s, as it was steered.", key, _shown(each["now"]))
    if kept != record:
        write_json(folder / _RECORD, kept)
    return RunSettings.parse(
        _with(values, [(each["place"], each["now"]) for each in kept.values()])
    )


def _with(values: Block, changes: list[Change]) -> Block:
    values = copy.deepcopy(values)
    for place, value in changes:
        put(values, place, value)
    return values


def _shown(value: Any) -> Any:
    """A constant parameter as its number."""
    return value.get("value", value) if isinstance(value, dict) else value
