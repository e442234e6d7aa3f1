"""A search: Optuna proposes each trial from the scores of those before it.

The jobs in the search's folder are its whole state, so one that was stopped goes on where it was.
Hydra's own Optuna sweeper is not used, since it can neither resume nor stop a trial early.
"""

import contextlib
import importlib.metadata
import json
import logging
import random
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.data.seeds import derived_seed
from pipeline.errors import PipelineError
from pipeline.mlagents.trainer_file import TrainerFile
from pipeline.runs.run import Run
from pipeline.settings.base import Count, Settings
from pipeline.settings.load import load
from pipeline.settings.names import locate_maker
from pipeline.settings.overrides import Override
from pipeline.sweeps import winner
from pipeline.sweeps.jobs import JOBS, Job
from pipeline.sweeps.plan import Plan, Values
from pipeline.sweeps.pruning import PrunerSettings, evaluations
from pipeline.sweeps.spaces import Dimension, ready_space
from pipeline.system import shell
from pipeline.system.files import patiently, remove, write_json
from pipeline.tracking.history import PRUNED, SEARCH

log = logging.getLogger(__name__)

#: The pruner needs evaluations to judge a trial by.
_FEWEST_EVALUATIONS = 5
#: What the sampler is told of a failed trial. It is finite, since samplers refuse or ignore a NaN.
_FAILED_SCORE = -1e30


class SearchSettings(Settings):
    """The block `hydra.sweeper` of a search. `conf/hydra/sweeper/optuna.yaml` explains it."""

    n_trials: Count
    n_jobs: Count
    sampler: dict[str, Any]
    pruner: PrunerSettings | None


def with_a_space(plan: Plan, settings: SearchSettings, file: TrainerFile | None) -> Plan:
    """The ready space if the user gave none, and enough evaluations for the pruner to go by."""
    keys = {each.key for each in plan.overrides}
    if not plan.varied:
        space = ready_space(load(plan.groups, plan.overrides), keys, file)
        plan = replace(plan, overrides=[*plan.overrides, *space])
    if settings.pruner and "evaluation.interval" not in keys:
        run = plan.command(next(plan.samples())).settings
        interval = (run.max_ticks or run.max_steps) // _FEWEST_EVALUATIONS
        if 0 < interval < run.evaluation.interval:
            more = Override.of("evaluation.interval", interval)
            plan = replace(plan, overrides=[*plan.overrides, more])
    return plan


class Search:
    """Proposes trials in batches of `n_jobs`, and at last the winner again on fresh seeds."""

    kind = "search"
    labels: list[str] = []

    def __init__(
        self, plan: Plan, jobs: dict[str, Job], settings: SearchSettings, file: TrainerFile | None
    ) -> None:
        _require_optuna()
        self.plan, self.jobs, self._settings, self._file = plan, jobs, settings, file
        self._space = list(map(Dimension, plan.varied))
        self._tried: set[str] = set()  # A trial that failed earlier gets one more try.
        self._sampler(0)  # So that a mistake in it is found before a folder is made.

    @staticmethod
    def jobs_of(plan: Plan, planned: dict[str, Job], sweep: Path) -> dict[str, Job]:
        """Those that are `planned`. A search of format 2 has its trials in Optuna's journal."""
        if planned or not (journal := sweep / "optuna.log").exists():
            return planned
        jobs: dict[str, Job] = {}
        for line in journal.read_bytes().splitlines():
            with contextlib.suppress(json.JSONDecodeError):  # A kill may have torn it.
                event = json.loads(line)
                attributes = event.get("user_attr", {})
                if "values" in attributes:
                    key = str(event["trial_id"])
                    values = {k.lstrip("+"): v for k, v in attributes["values"].items()}
                    jobs[key] = plan.job(key, values)
                elif "winner" in attributes:
                    jobs[winner.KEY] = winner.job(plan, jobs[str(attributes["winner"])].values)
        return jobs

    def to_check(self) -> list[Job]:
        """Its trials are not known yet, so each key is checked at its extremes."""
        return [self.plan.job("0", values) for values in self.plan.samples()]

    def propose(self, sweep: Path) -> list[Job]:
        settings, ended = self._settings, self._ended(sweep)
        batch = [job for job in self._trials if job not in ended][: settings.n_jobs]
        if not batch:
            first = len(self._trials)
            for number in range(first, min(first + settings.n_jobs, settings.n_trials)):
                batch.append(self.plan.job(str(number), self._draw(number, ended, sweep)))
            self.jobs |= {job.key: job for job in batch}
        if not batch:
            return self._confirmation(sweep)
        if ended:
            log.info("%d of %d trials are done.", len(ended), settings.n_trials)
        thresholds = self._thresholds(ended, sweep)
        for job in batch:
            job.thresholds = thresholds
        return batch

    def tell(self, sweep: Path, jobs: Iterable[Job]) -> None:
        self._tried.update(job.key for job in jobs)
        self._write_record(sweep)

    def conclude(self, run: Run) -> None:
        sweep, best = run.folder, self._best(run.folder)
        score, confirmed = best.score(sweep), self.jobs[winner.KEY].score(sweep)
        if score is None or confirmed is None:
            raise PipelineError("The search's winner got no score on its fresh seeds.")
        command = winner.announce(run, self.plan, best.values, score, confirmed, self._file)
        scores = {"Search/Best Score": score, "Search/Confirmed Score": confirmed}
        run.metrics(scores, len(self._trials))
        self._write_record(sweep, winner=int(best.key), confirmed=confirmed, command=command)

    def check_outcome(self, sweep: Path) -> None:
        """A trial that fails does not fail the search."""

    @property
    def _trials(self) -> list[Job]:
        trials = [job for job in self.jobs.values() if job.key != winner.KEY]
        return sorted(trials, key=lambda job: int(job.key))

    def _ended(self, sweep: Path) -> list[Job]:
        return [job for job in self._trials if job.key in self._tried or job.is_done(sweep)]

    def _best(self, sweep: Path) -> Job:
        finished = [job for job in self._trials if _outcome(job, sweep) == "finished"]
        if not finished:
            again = shell.command(resume=sweep)
            raise PipelineError(f"Every trial of the search failed. To try them again: {again}")
        return max(finished, key=lambda job: job.score(sweep) or 0.0)

    def _confirmation(self, sweep: Path) -> list[Job]:
        values, earlier = self._best(sweep).values, self.jobs.get(winner.KEY)
        if earlier and earlier.values != values:  # More trials have found another winner.
            number = next(job.key for job in self._trials if job.values == earlier.values)
            if (folder := sweep / winner.KEY).exists():
                patiently(lambda: folder.rename(sweep / f"best-was-trial-{number}"))
            remove(sweep / JOBS / f"{winner.KEY}.json")
            del self.jobs[winner.KEY]
        if winner.KEY not in self.jobs:
            self.jobs[winner.KEY] = winner.job(self.plan, values)
        job = self.jobs[winner.KEY]
        return [] if job.key in self._tried or job.is_done(sweep) else [job]

    def _draw(self, number: int, ended: list[Job], sweep: Path) -> Values:
        import optuna
        from optuna.trial import TrialState, create_trial

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        study = optuna.create_study(direction="maximize", sampler=self._sampler(number))
        distributions = {each.key: each.distribution for each in self._space}
        for job in ended:
            score, step = job.score(sweep), job.pruned_at(sweep)
            value = _FAILED_SCORE if score is None else score
            trial = create_trial(
                state=TrialState.PRUNED if step else TrialState.COMPLETE,
                value=value,
                intermediate_values={step: value} if step else {},
                params={each.key: each.point_of(job.values[each.key]) for each in self._space},
                distributions=distributions,
            )
            study.add_trial(trial)
        points = study.ask(distributions).params
        return {each.key: each.value_at(points[each.key]) for each in self._space}

    def _sampler(self, number: int) -> Any:
        """Each trial has a seed of its own, so a resumed search proposes what it would have."""
        arguments = dict(self._settings.sampler)
        seed = arguments.pop("seed", None)
        seed = random.randrange(2**31) if seed is None else seed
        try:
            sampler = locate_maker(arguments.pop("_target_"), "a sampler", "sample_independent")
            return sampler(seed=derived_seed(seed, number), **arguments)
        except (TypeError, ValueError) as error:
            raise PipelineError(f"hydra.sweeper.sampler: {error}") from None

    def _thresholds(self, ended: list[Job], sweep: Path) -> list[tuple[int, float]]:
        finished = [job for job in ended if _outcome(job, sweep) == "finished"]
        pruner = self._settings.pruner
        if pruner is None or len(finished) < pruner.n_startup_trials:
            return []
        curves = [evaluations(sweep / run.folder) for job in finished for run in job.runs]
        return list(pruner.thresholds(curves).items())

    def _write_record(self, sweep: Path, **result: float | str) -> None:
        """The trials so far, for the report."""
        trials = [
            {
                "number": int(job.key),
                "values": job.values,
                "outcome": _outcome(job, sweep),
                "score": job.score(sweep),
            }
            for job in self._ended(sweep)
        ]
        logarithmic = [each.key for each in self._space if each.is_logarithmic]
        write_json(sweep / SEARCH, {"logarithmic": logarithmic, "trials": trials, **result})


def _outcome(job: Job, sweep: Path) -> str:
    if job.pruned_at(sweep):
        return PRUNED
    return "failed" if job.score(sweep) is None else "finished"


def _require_optuna() -> None:
    try:
        major = int(importlib.metadata.version("optuna").partition(".")[0])
    except importlib.metadata.PackageNotFoundError:
        major = 0
    if major < 4:
        raise PipelineError('A search needs Optuna 4 or later: pip install ".[optuna]".')
