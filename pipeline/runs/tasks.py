"""What a score is a score of: the game, its arguments, and its hardest lesson's parameters."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import PureWindowsPath
from typing import Self

from pipeline.runs.code import digest, game_build
from pipeline.settings.defaults import conf_file
from pipeline.settings.nested import Block, flattened, within

#: Settings by their dotted keys, as text, which is how MLflow keeps them.
Params = dict[str, str]

_KEYS = (
    "env.id",
    "env.name",
    "env.kwargs",
    "env.args",
    "env.options",
    "env.groups",  # A score adds up a group's rewards.
    "env.shared_reward",
)
#: What the keys that are not always there mean when they are absent.
_PLAIN = {"env.groups": "auto", "env.shared_reward": "none", "env.args": "[]"}
_OF_A_LESSON = re.compile(r"curriculum\.lessons\..+?\.(\d+)\.parameters\.(.+)\.(\w+)")
_CONSTANT = re.compile(r"curriculum\.(parameters)\.(.+)\.(\w+)")
_AUTOMATIC = re.compile(r"curriculum\.auto\.parameters\.(.+)\.target")
_SCHEDULED = re.compile(r"schedules\.curriculum\.parameters\.(.+)\.\w+")
#: Wrappers with such names change only what the learner gets. A score keeps the game's own rewards.
_OF_THE_LEARNER = re.compile(
    "observation|_obs|reward|stack|resize|color|dtype|flatten|reshape|indicator", re.IGNORECASE
)
_BUILT_IN_GAMES, _LONGEST_NAME = ("dungeon", "baton", "soccer"), 60


@dataclass(frozen=True)
class Task:
    """Scores compete only within one of these."""

    key: str
    name: str  # for people, and as distinct as the key
    build: str | None  # the fingerprint of the game itself

    @classmethod
    def of(cls, config: Block) -> Self:
        return cls("", "", game_build(config)).under(config)

    def under(self, config: Block) -> Self:
        """The same build with other settings. A running game does not change with its files."""
        params = {key: str(value) for key, value in flattened(config).items()}
        settings, build = task_settings(params), self.build
        key, usual = digest([sorted(settings.items()), build]), _usual_settings(params)
        words = [
            f"{name.rpartition('.')[2]} {_unquoted(value)}"
            for name, value in settings.items()
            if name not in ("env.id", "env.name") and usual.get(name) != value
        ]
        name = ", ".join([game_name(params), *words])
        if len(name) > _LONGEST_NAME:
            name = f"{name[:_LONGEST_NAME]}, variant {key[:4]}"
        if build:
            name += f", build {build[:4]}"
        return replace(self, key=key, name=name)


def plain_name(name: str) -> str:
    """A task's name in the characters that MLflow allows in a metric's."""
    return " ".join(re.sub(r"[^\w\-. ]+", " ", name.replace(", ", " - ")).split())


def game_name(params: Params) -> str:
    given = {key: value for key, value in params.items() if value != "None"}
    build = PureWindowsPath(given.get("env.path", "")).stem  # It reads both kinds of slash.
    return given.get("env.id") or build or given.get("env.name", "demonstrations")


def task_settings(params: Params) -> Params:
    """A parameter counts as the game's argument of that name, whichever way it is set."""
    settings = {
        key: _canonical(value)
        for key, value in params.items()
        if within(key, _KEYS) and value not in ("None", _PLAIN.get(key))
    }
    settings |= _wrappers(params) | _parameters(params, _CONSTANT) | last_lessons(params)
    for key, value in params.items():
        if key.startswith("evaluation.kwargs."):
            settings[key.replace("evaluation", "env", 1)] = _canonical(value)
    return settings


def last_lessons(params: Params) -> Params:
    """The parameters that the curriculum ends at, which are those of an evaluation."""
    parameters = _parameters(params, _OF_A_LESSON)
    for key, value in params.items():
        if found := _AUTOMATIC.fullmatch(key):
            parameters[f"env.kwargs.{found[1]}"] = _canonical(value)
        elif (found := _SCHEDULED.fullmatch(key)) and value != "None":
            last = value.rstrip("]").rpartition(" ")[2]  # Of a list of points, or the one number.
            parameters[f"env.kwargs.{found[1]}"] = _canonical(last)
    return parameters


def _wrappers(params: Params) -> Params:
    """Those that may change an episode, as a time limit does, each with its arguments."""
    listed = {str(n): [name] for n, name in enumerate(_words(params.get("env.wrappers", "")))}
    for key, value in sorted(params.items()):
        if found := re.fullmatch(r"env\.wrappers\.(\d+)(\..+)?", key):
            parts = listed.setdefault(found[1], [])
            parts.insert(0 if found[2] in (None, "._target_") else len(parts), value)
    names = [" ".join([name.rpartition(".")[2], *rest]) for name, *rest in listed.values()]
    kept = [name for name in names if not _OF_THE_LEARNER.search(name.partition(" ")[0])]
    return {"env.wrappers": " ".join(kept)} if kept else {}


def _parameters(params: Params, pattern: re.Pattern[str]) -> Params:
    """`pattern` matches a lesson, a parameter and a key of its sampler. The last lesson wins."""
    samplers: dict[str, dict[str, Params]] = defaultdict(lambda: defaultdict(dict))
    for key, value in params.items():
        if (found := pattern.fullmatch(key)) and found[3] != "seed":
            samplers[found[2]][found[1].zfill(9)][found[3]] = _canonical(value)
    return {f"env.kwargs.{name}": _as_text(each[max(each)]) for name, each in samplers.items()}


def _as_text(sampler: Params) -> str:
    if "value" in sampler:
        return sampler["value"]
    if sampler.keys() >= {"min_value", "max_value"}:
        return f"[{sampler['min_value']}, {sampler['max_value']}]"
    return " ".join(f"{key} {value}" for key, value in sorted(sampler.items()))


def _canonical(text: str) -> str:
    """So that 9 and 9.0 are one value."""
    is_numbers = re.fullmatch(r"[-\d., \[\]]+", text)
    return re.sub(r"(?<=\d)\.0\b", "", text) if is_numbers else text


def _unquoted(value: str) -> str:
    """A list of words, such as a build's arguments, as they would be typed."""
    return " ".join(_words(value)) or value


def _words(value: str) -> list[str]:
    return re.findall(r"'([^']*)'", value) if value.startswith("['") else []


def _usual_settings(params: Params) -> Params:
    """A built-in game's own arguments, which its name need not repeat."""
    if (name := params.get("env._target_")) not in _BUILT_IN_GAMES:
        return {}
    usual = flattened({"env": {"kwargs": conf_file(f"env/{name}")["kwargs"]}})
    return {key: _canonical(str(value)) for key, value in usual.items()}
