"""Which task and which settings each run stands for, and how its score counts."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipeline.errors import PipelineError
from pipeline.report import fairness, labels
from pipeline.runs.tasks import Params, game_name
from pipeline.settings.nested import within
from pipeline.tracking.history import FAILED, STOPPED, RunHistory
from pipeline.training.settings import RunSettings

WON = "it won the search, so only the fresh seeds count"
#: These change how closely a score is known, but not what it is of.
_OF_NO_BEARING = (
    *("seed", "evaluation.interval", "evaluation.episodes", "evaluation.final_episodes"),
    *("evaluation.max_ticks", "env.extra_copies", "env.restarts"),
)


@dataclass(frozen=True)
class LabelledRun:
    """Runs with the same task and label differ only in their seeds."""

    run: RunHistory
    task: str
    label: str
    left_out: str  # why its score does not count; empty if it does
    counted: RunHistory  # with the curve that it is compared by

    @property
    def note(self) -> str:
        """What a reader should know about the run, if anything."""
        run = self.run
        if self.left_out:
            return self.left_out
        if run.status == FAILED:
            return f"FAILED, so it counts as the worst score. {run.error}".strip()
        keys = [key for key in run.changed if _has_bearing(key)]
        if changes := ", ".join(f"{key}={run.params[key]}" for key in keys):
            return f"resumed ({changes}), so not pooled with fresh runs"
        return f"stopped at step {run.x['steps'][-1]:,.0f}" if run.status == STOPPED else ""


def label_runs(
    runs: Sequence[RunHistory],
    swept: Mapping[str, Params],
    names: Mapping[str, str] | None = None,
    is_search: bool = False,
) -> list[LabelledRun]:
    """`runs` are oldest first. `swept` gives, by run id, the values that a sweep chose for it.

    `names` are the user's labels, each with a choice of its runs. A search compares all its scores,
    even if it varies the environment's settings.
    """
    titles = [game_name(run.params) for run in runs] if is_search else labels.task_titles(runs)
    groups: dict[tuple[str, frozenset[tuple[str, str]]], list[RunHistory]] = defaultdict(list)
    for run, title, code in zip(runs, titles, labels.code_of(runs), strict=True):
        params = {key: v for key, v in run.params.items() if _has_bearing(key) and v != "None"}
        if "max_ticks" in params:  # That was its budget.
            params.pop("max_steps", None)
        if run.build:  # The same build may lie in two places.
            params.pop("env.path", None)
        params |= {key: run.params[key] for key in swept.get(run.run_id, ()) if key in run.params}
        groups[title, frozenset((params | code).items())].append(run)

    tasks, members = [task for task, _ in groups], list(groups.values())
    settings = [dict(sorted(key, key=lambda item: (len(item[0]), item))) for _, key in groups]
    chosen = [
        swept.get(group[0].run_id, {}) | _algo(each, swept.get(group[0].run_id, {}))
        for group, each in zip(members, settings, strict=True)
    ]
    given = ["" if swept else labels.given_names(group) for group in members]
    automatic = labels.labels_of(settings, chosen, tasks, given)
    found = _renamed(automatic, members, tasks, names or {})
    labelled = [
        LabelledRun(run, task, label, _why_left_out(run, group), run)
        for group, task, label in zip(members, tasks, found, strict=True)
        for run in group
    ]
    fair = [each for task in dict.fromkeys(tasks) for each in _made_fair(labelled, task)]
    # In a fixed order, so that a bootstrap does not depend on which job began first.
    return sorted(fair, key=lambda x: (x.task, x.label, len(x.run.seed), x.run.seed))


def _has_bearing(key: str) -> bool:
    return not (RunSettings.is_incidental(key) or within(key, _OF_NO_BEARING))


def _algo(settings: Params, swept: Params) -> Params:
    """Unless the sweep's own choice has told the algorithms apart already."""
    is_told = "algo" in swept or "preset" in swept or "algo.name" not in settings
    return {} if is_told else {"algo": settings["algo.name"]}


def _renamed(
    automatic: list[str], groups: list[list[RunHistory]], tasks: list[str], names: Mapping[str, str]
) -> list[str]:
    result = []
    owners: dict[tuple[str, str], str] = {}
    for label, group, task in zip(automatic, groups, tasks, strict=True):
        own = (n for n, choice in names.items() if any(labels.is_chosen(r, choice) for r in group))
        name = next(own, label)
        if owners.setdefault((task, name), label) != label:
            raise PipelineError(
                f"report.labels.{name}: it fits both '{owners[task, name]}' and '{label}', whose "
                "settings differ. Choose its runs more narrowly."
            )
        result.append(name)
    return result


def _why_left_out(run: RunHistory, group: list[RunHistory]) -> str:
    def has_ended(each: RunHistory) -> bool:
        return each.status == FAILED or (
            each.status in ("FINISHED", STOPPED) and len(each.values) > 0
        )

    ended = list(filter(has_ended, group))
    if run not in ended:
        return run.status if run.status != "FINISHED" else "it logged no such metric"
    if not run.confirmation and any(each.confirmation for each in ended):
        return WON
    # Of the runs with one seed, the latest that finished counts, or else the latest.
    twins = [each for each in reversed(ended) if each.seed == run.seed]
    counted = next((each for each in twins if each.status == "FINISHED"), twins[0])
    if counted is not run:
        is_later = ended.index(counted) > ended.index(run)
        how = "a later run repeated it" if is_later else "an earlier run of it finished"
        return f"{how}, and that one counts"
    return ""


def _made_fair(labelled: Sequence[LabelledRun], task: str) -> Iterator[LabelledRun]:
    own = [each for each in labelled if each.task == task]
    scored = [each.run for each in own if not each.left_out and each.run.status != FAILED]
    if not scored:  # There is nothing for a failure to be worse than.
        yield from (replace(each, left_out=each.left_out or FAILED) for each in own)
        return
    tries = [run for run in scored if fairness.was_only_a_try(run, scored)]
    step = fairness.shared_step([run for run in scored if run not in tries])
    worst = float(np.concatenate([each.run.values for each in own if not each.left_out]).min())
    for each in own:
        if each.run in tries:
            yield replace(each, left_out="it was stopped too early to compare")
        elif each.left_out:
            yield each
        else:
            yield replace(each, counted=fairness.as_counted(each.run, worst, step))
