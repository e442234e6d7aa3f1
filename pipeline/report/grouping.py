"""Which task and which settings each run stands for, and whether its score counts."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PureWindowsPath

from pipeline.settings.nested import within
from pipeline.tracking.history import RunHistory
from pipeline.training.settings import RunSettings

Params = dict[str, str]


@dataclass(frozen=True)
class LabelledRun:
    """Runs with the same task and label differ only in their seeds."""

    run: RunHistory
    task: str
    label: str
    left_out: str  # why its score does not count; empty if it does

    @property
    def note(self) -> str:
        """What a reader should know about the run, if anything."""
        keys = [key for key in self.run.changed if not RunSettings.is_incidental(key)]
        changes = ", ".join(f"{key}={self.run.params[key]}" for key in keys)
        return self.left_out or (changes and f"resumed ({changes}), so not pooled with fresh runs")


def label_runs(
    runs: Sequence[RunHistory], swept: Mapping[str, Params], task_keys: Sequence[str]
) -> list[LabelledRun]:
    """`runs` are oldest first. `swept` gives, by run id, the values that a sweep chose for it.

    A label has only the keys that differ within a task. So an algorithm keeps one label across
    tasks, even if it was tuned for each.
    """
    groups: dict[frozenset[tuple[str, str]], list[RunHistory]] = defaultdict(list)
    for run in runs:
        params = {k: v for k, v in run.params.items() if not RunSettings.is_incidental(k)}
        if params.get("max_ticks", "None") != "None":  # That was its budget.
            params.pop("max_steps", None)
        params |= {k: run.params[k] for k in swept.get(run.run_id, ()) if k in run.params}
        groups[frozenset((k, v) for k, v in params.items() if k != "seed" and v != "None")].append(
            run
        )
    settings = [dict(sorted(key, key=lambda item: (len(item[0]), item))) for key in groups]

    tasks = [{k: v for k, v in each.items() if within(k, task_keys)} for each in settings]
    names = [_environment_name(each) for each in settings]
    details = _differences(tasks, names)
    names = [f"{name} {detail}".strip() for name, detail in zip(names, details, strict=True)]

    algos = [{"algo": each["algo.name"]} if "algo.name" in each else {} for each in settings]
    choices = [swept.get(group[0].run_id, {}) for group in groups.values()]
    described = [c | a | each | c for c, a, each in zip(choices, algos, settings, strict=True)]
    labels = _differences(described, names)
    if not any(labels):
        labels = [f"algo={algo['algo']}" if algo else "all runs" for algo in algos]
    labelled = [
        LabelledRun(run, name, label or "the rest", _why_left_out(run, group))
        for group, name, label in zip(groups.values(), names, labels, strict=True)
        for run in group
    ]
    # In a fixed order, so that a bootstrap does not depend on which job began first.
    return sorted(labelled, key=lambda x: (x.task, x.label, len(x.run.seed), x.run.seed))


def _environment_name(params: Params) -> str:
    build = PureWindowsPath(params.get("env.path", "")).stem  # It reads both kinds of slash.
    return params.get("env.id") or build or params.get("env.name", "demonstrations")


def _differences(settings: Sequence[Params], scopes: Sequence[str]) -> list[str]:
    """Each as key=value, with the earliest keys that tell apart those in the same scope."""

    def distinct(keys: list[str]) -> int:
        return len({(s, *map(each.get, keys)) for s, each in zip(scopes, settings, strict=True)})

    chosen: list[str] = []
    for key in dict.fromkeys(key for each in settings for key in each):
        if distinct([*chosen, key]) > distinct(chosen):
            chosen.append(key)
    return [" ".join(f"{key}={each[key]}" for key in chosen if key in each) for each in settings]


def _why_left_out(run: RunHistory, group: list[RunHistory]) -> str:
    scored = [each for each in group if each.status == "FINISHED" and len(each.values)]
    if run not in scored:
        return run.status if run.status != "FINISHED" else "it logged no such metric"
    if not run.confirmation and any(each.confirmation for each in scored):
        return "it won the search, so only the fresh seeds count"
    if any(later.seed == run.seed for later in scored[scored.index(run) + 1 :]):
        return "a later run repeated it, and that one counts"
    return ""
