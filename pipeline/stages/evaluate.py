"""`stage=evaluate`: an experiment of its own, which is tracked under the model that it scores."""

import contextlib
import itertools
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from pipeline.curriculum.settings import CurriculumSettings
from pipeline.errors import BelowMarkError, PipelineError
from pipeline.evaluation.final import say
from pipeline.evaluation.outcomes import Evaluation
from pipeline.evaluation.players import CrossPlay, onnx_players, players_in
from pipeline.evaluation.scoring import Model, why_no_score
from pipeline.nets.export import stamp_of
from pipeline.runs.folder import new_folder, unchanged_on_failure
from pipeline.runs.journal import first_start
from pipeline.runs.run import Identity, Run
from pipeline.runs.scores import Score, stored
from pipeline.runs.tasks import Task
from pipeline.settings.changes import Change
from pipeline.settings.nested import Block
from pipeline.stages.sources import Sources
from pipeline.stages.trained import scorer_of
from pipeline.system.files import patiently, write_json
from pipeline.system.interrupts import Interrupts
from pipeline.tracking.live import tracked_run
from pipeline.tracking.registry import fetch_model, is_address
from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)

#: The blocks that set the game's parameters.
OF_THE_GAME = ("env.kwargs", "curriculum.parameters")
_LATEST, _EARLIER = "evaluation.json", "evaluations"
_INSTEAD = {
    "evaluation.episodes": "episodes=N",
    "evaluation.final_episodes": "episodes=N",
    "evaluation.target": "evaluation.pass_mark",
}


@dataclass(frozen=True)
class Evaluated:
    """What `pipeline.evaluate` returns."""

    score: float
    interval: tuple[float, float] | None  # 95%
    episodes: int
    task: str
    eval_return: float | None
    statistics: dict[str, float]  # the game's
    passed: bool | None  # None without `evaluation.pass_mark`
    folder: Path


@dataclass(frozen=True)
class _Weights:
    """What a source comes to, whether it is a run, a checkpoint, an ONNX file or an address."""

    model: Model
    steps: int
    behaviors: list[str]
    facts: Block  # `competitive` and `endless_groups`, where those are known

    @classmethod
    def of(cls, source: str, sources: Sources) -> Self:
        if not source.endswith(".onnx"):
            saved = sources.read(source)
            return cls(partial(players_in, saved), saved["steps"], list(saved["policies"]), saved)
        about = stamp_of(path := Path(source).expanduser())
        try:
            facts, steps = dict(json.loads(about.get("play", "{}"))), int(about.get("step", 0))
        except (ValueError, TypeError):  # Another exporter uses those names.
            facts, steps = {}, 0
        behaviors = facts.get("behaviors", [])
        model = partial(onnx_players, path, about.get("behavior"), behaviors)
        return cls(model, steps, behaviors, facts)


def for_evaluation(changes: Sequence[Change], stored: Block) -> list[Change]:
    """A parameter that a lesson or `evaluation.kwargs` would set again gets the last word."""
    names = {*CurriculumSettings.parse(stored["curriculum"]).names, *stored["evaluation"]["kwargs"]}
    result = []
    for change in changes:
        parts = [change]
        if change.key in OF_THE_GAME and change.how == "merge" and isinstance(change.value, dict):
            parts = [Change((*change.place, key), value) for key, value in change.value.items()]
        for part in parts:
            *block, name = part.place
            is_set_again = ".".join(block) in OF_THE_GAME and name in names and part.how == "merge"
            moved = Change(("evaluation", "kwargs", name), part.value, "replace")
            result.append(moved if is_set_again else part)
    return result


def refuse_for_evaluation(changes: Sequence[Change]) -> None:
    for change in changes:
        if change.key in _INSTEAD and change.value is not None:
            raise PipelineError(
                f"{change.key}: stage=evaluate takes {_INSTEAD[change.key]} instead."
            )


def evaluate(
    settings: RunSettings,
    source: str,
    origin: Path | None,
    episodes: int,
    teammates: str | None,
    command: str,
) -> Evaluated:
    """`origin` is the folder of the model's run, if that is at hand."""
    sources, task = Sources.of(settings), Task.of(settings.plain())
    weights = _Weights.of(source, sources)
    others = _Weights.of(teammates, sources) if teammates else None
    folder = new_folder(settings.output_dir, f"evaluate-{task.name}")
    # Before the run opens, so that a mistake leaves nothing in the store.
    with Interrupts(), unchanged_on_failure(folder, contextlib.ExitStack()):
        scorer = scorer_of(settings, task, weights.facts, folder)
        if others is None:
            evaluation = scorer.play(weights.model, episodes)
        else:
            scorer = replace(scorer, conditions=replace(scorer.conditions, teammates=teammates))
            greedy, seed = scorer.conditions.acting == "greedy", scorer.seed
            ours, theirs = weights.model(seed, greedy), others.model(seed + 1, greedy)
            team = CrossPlay(ours, theirs, weights.behaviors or others.behaviors)
            evaluation = scorer.play(lambda *_: team, episodes)
            team.check()
        if (score := scorer.score(evaluation, weights.steps)) is None:
            reason = why_no_score(evaluation, scorer.conditions.metric)
            raise PipelineError(f"There is no score, since {reason}")
    log.info("%s%s:", source, f", at step {weights.steps:,}" if weights.steps else "")
    say((evaluation, [score]), settings.evaluation.metric)

    mark, margin = settings.evaluation.pass_mark, score.margin
    result = Evaluated(
        score.value,
        None if margin is None else (score.value - margin, score.value + margin),
        score.episodes,
        task.name,
        evaluation.mean_return,
        {key.removeprefix("Evaluation/"): v for key, v in evaluation.games_metrics().items()},
        None if mark is None else score.value >= mark,
        folder,
    )
    whole = settings.plain()
    config = {key: whole[key] for key in ("seed", "env", "curriculum", "evaluation", "output_dir")}
    config |= {"model": source, "teammates": teammates, "episodes": episodes}
    record = {"steps": weights.steps, "eval_return": result.eval_return, **stored([score])}
    record |= {"evaluation": evaluation.metrics(), "statistics": result.statistics}
    record |= {"passed": result.passed, "build": task.build, "command": command, "settings": config}

    parent = first_start(origin) if origin else {}
    identity = Identity(
        f"evaluation on {task.name}"[:250],
        parent.get("experiment", settings.experiment),
        command,
        {key: parent[key] for key in ("uid", "name")} if parent else None,
        {"stage": "evaluate"},
    )
    with tracked_run(folder, identity, config, settings.output_dir, settings.tracking) as run:
        write_json(folder / _LATEST, record)
        run.artifact(folder / _LATEST)
        _log(run, task, evaluation, score, result.passed)
        model_id = fetch_model(source, settings.output_dir).model_id if is_address(source) else None
        run.tested(score, task, parent.get("uid"), model_id)
    if origin:
        _keep_with_the_run(origin, record)
    return result


def require_a_pass(results: Sequence[Evaluated], mark: float | None) -> None:
    if failed := [each for each in results if each.passed is False]:
        scores = ", ".join(f"{each.score:.4g} on {each.task}" for each in failed)
        raise BelowMarkError(f"Below the pass mark of {mark:g}: {scores}.")
    if mark is not None:
        log.info("Passed the mark of %g.", mark)


def _log(run: Run, task: Task, evaluation: Evaluation, score: Score, passed: bool | None) -> None:
    by_behavior, values = evaluation.metrics(), evaluation.games_metrics()
    for name, own in by_behavior.items():
        values |= {f"{name}/{key}" if len(by_behavior) > 1 else key: v for key, v in own.items()}
    if evaluation.mean_return is not None:
        values["Evaluation/Return"] = evaluation.mean_return
    run.task(task)
    run.metrics(values, score.steps)
    run.scored([score], steps=score.steps, eval_return=evaluation.mean_return)
    if passed is not None:
        run.tags({"passed": passed})


def _keep_with_the_run(origin: Path, record: Block) -> None:
    """The one before it moves into a folder, in which they are numbered."""
    if (latest := origin / _LATEST).exists():
        (origin / _EARLIER).mkdir(exist_ok=True)
        places = (origin / _EARLIER / f"{number}.json" for number in itertools.count(1))
        free = next(place for place in places if not place.exists())
        patiently(lambda: latest.rename(free))
    write_json(latest, record)
