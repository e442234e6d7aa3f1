"""Naming runs by what tells them apart: their task, their settings and their code."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from pipeline.errors import PipelineError
from pipeline.runs.code import digest
from pipeline.runs.tasks import Params, game_name, last_lessons, task_settings
from pipeline.tracking.history import RunHistory

_MOST_KEYS, _MOST_NAMES = 4, 3


def task_titles(runs: Sequence[RunHistory]) -> list[str]:
    """The game, and whatever else that its runs' scores are of, where that differs."""
    games = [game_name(run.params) for run in runs]
    tasks = [task_settings(run.params) for run in runs]
    for run, task in zip(runs, tasks, strict=True):
        task |= {"build": run.build} if run.build else {}
        if run.params.get("evaluation.deterministic") == "True":
            task["actions"] = "greedy"
        if any(key.endswith(".self_play.window") for key in run.params):
            task["opponent"] = "random"
    # What a run does not say, it is taken to share with those that do, if they all agree. So a run
    # with no lessons compares with those whose lessons end at the game's own values.
    for key in {"build", *(key for run in runs for key in last_lessons(run.params))}:
        for game in set(games):
            own = [task for task, its in zip(tasks, games, strict=True) if its == game]
            if len({task[key] for task in own if key in task}) == 1:
                for task in own:
                    task.pop(key, None)
    details = differences(tasks, games)
    return [f"{game} {detail}".strip() for game, detail in zip(games, details, strict=True)]


def code_of(runs: Sequence[RunHistory]) -> list[Params]:
    """For each run, a `code` if a module that it ran was different in another."""
    versions = defaultdict(set)
    for run in runs:
        for module, checksum in (run.code or {}).items():
            versions[module].add(checksum)
    commits = {run.commit for run in runs if run.code is None}
    result: list[Params] = []
    for run in runs:
        if run.code is None:  # Formats 1 and 2 kept only the commit.
            result.append({"commit": run.commit[:7]} if run.commit and len(commits) > 1 else {})
        else:
            own = sorted(item for item in run.code.items() if len(versions[item[0]]) > 1)
            result.append({"code": digest(own)[:4]} if own else {})
    return result


def labels_of(
    settings: Sequence[Params], chosen: Sequence[Params], tasks: Sequence[str], names: Sequence[str]
) -> list[str]:
    """`chosen` are the algorithm and a sweep's values. `names` are those that the user gave.

    Other keys appear only where they differ within one choice on one task. So an algorithm keeps
    one label across tasks, even if it was tuned for each.
    """
    first = differences(chosen, tasks)
    rest = differences(settings, list(zip(tasks, first, strict=True)))
    labels = [f"{a} {b}".strip() for a, b in zip(first, rest, strict=True)]
    if len(set(tasks)) < len(set(zip(tasks, names, strict=True))):
        labels = [f"{n} ({b})" if n and b else n or b for n, b in zip(names, labels, strict=True)]
    algos = [f"algo={each['algo']}" if "algo" in each else "" for each in chosen]
    if not any(labels):
        return [algo or "all runs" for algo in algos]
    for index, task in enumerate(tasks):
        if not labels[index] and tasks.count(task) == 1:
            labels[index] = algos[index]
    return [label or "the rest" for label in labels]


def given_names(runs: Sequence[RunHistory]) -> str:
    """Those of some seeds of one setting, as `--run-id` or `run_name` gave them."""
    names = sorted({run.params.get("run_name", "None") for run in runs} - {"None"})
    return ", ".join(names) if len(names) <= _MOST_NAMES else f"{names[0]} to {names[-1]}"


def differences(settings: Sequence[Params], scopes: Sequence[Hashable]) -> list[str]:
    """Each as key=value, with the keys that differ among those in its scope."""
    by_scope = defaultdict(list)
    for each, scope in zip(settings, scopes, strict=True):
        by_scope[scope].append(each)
    keys = {scope: _telling_keys(alike) for scope, alike in by_scope.items()}
    return [
        " ".join(f"{key}={each[key]}" for key in keys[scope] if key in each)
        for each, scope in zip(settings, scopes, strict=True)
    ]


def _telling_keys(alike: Sequence[Params]) -> list[str]:
    """All that differ. If those are many, the shortest few, and any that are needed besides."""

    def distinct(keys: list[str]) -> int:
        return len({tuple(map(each.get, keys)) for each in alike})

    every = dict.fromkeys(key for each in alike for key in each)
    keys: list[str] = []
    for key in (key for key in every if distinct([key]) > 1):
        if len(keys) < _MOST_KEYS or distinct([*keys, key]) > distinct(keys):
            keys.append(key)
    return keys


def is_chosen(run: RunHistory, choice: str) -> bool:
    """By its id, its name, or settings as in `algo.name=ppo seed=0`."""
    if choice in (run.run_id, run.name, run.params.get("run_name")):
        return True
    pairs = [word.partition("=") for word in choice.split()]
    params = run.params | {"algo": run.params.get("algo.name", "")}
    return bool(pairs) and all(_is_same(params.get(key), value) for key, _, value in pairs)


def require_a_match(runs: Sequence[RunHistory], choices: Mapping[str, Sequence[str]]) -> None:
    for key, listed in choices.items():
        for choice in listed:
            if not any(is_chosen(run, choice) for run in runs):
                raise PipelineError(
                    f"report.{key}: no run is '{choice}'. Give a run's id, its name, or settings "
                    "that it has, as in 'algo.name=ppo seed=0'."
                )


def _is_same(stored: str | None, typed: str) -> bool:
    try:
        return float(stored or "") == float(typed)
    except ValueError:
        return stored is not None and stored.lower() == typed.lower()
