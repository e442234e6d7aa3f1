"""A sweep over every combination of some values."""

import itertools
import json
import logging
from collections.abc import Iterable
from pathlib import Path

from pipeline.errors import PipelineError
from pipeline.runs.run import Run
from pipeline.sweeps.jobs import Job
from pipeline.sweeps.plan import Plan, Values
from pipeline.system import shell

log = logging.getLogger(__name__)


class Grid:
    """Proposes all of its jobs that are not done, in batches of `batch_size` if that is given."""

    kind = "sweep"

    def __init__(self, plan: Plan, jobs: dict[str, Job], batch_size: int | None) -> None:
        self.plan, self.jobs, self._batch_size = plan, jobs, batch_size
        self._tried: set[str] = set()

    @staticmethod
    def jobs_of(plan: Plan) -> dict[str, Job]:
        """One for each combination, numbered as Hydra would."""
        jobs = [plan.job(str(number), values) for number, values in enumerate(plan.grid())]
        return {job.key: job for job in jobs}

    def grow(self) -> None:
        """Add a job for each combination that has none. The others keep their numbers."""

        def settings_of(values: Values) -> str:
            return json.dumps(self.plan.command(values).settings.plain(), sort_keys=True)

        known = {settings_of(job.values): job for job in self.jobs.values()}
        # A key that came to be varied later has had its default as a value too.
        keys = [each.key for each in self.plan.varied]
        defaulted = {key for key in keys for job in self.jobs.values() if key not in job.values}
        for values in self.plan.grid(defaulted):
            settings = settings_of(values)
            if settings in known:
                known[settings].values = dict(values)  # It may now name what was a default.
            else:
                key = next(str(n) for n in itertools.count() if str(n) not in self.jobs)
                known[settings] = self.jobs[key] = self.plan.job(key, values)

    @property
    def labels(self) -> list[str]:
        return [job.label for job in self._in_order()]

    def to_check(self) -> list[Job]:
        return list(self.jobs.values())

    def propose(self, sweep: Path) -> list[Job]:
        waiting = []
        for job in self._in_order():
            if job.key in self._tried:
                continue
            if job.is_done(sweep):
                log.info("%s has finished already.", sweep / job.key)
                self._tried.add(job.key)
            else:
                waiting.append(job)
        return waiting[: self._batch_size]

    def tell(self, sweep: Path, jobs: Iterable[Job]) -> None:
        self._tried.update(job.key for job in jobs)

    def conclude(self, run: Run) -> None:
        """Nothing follows the last job, but for the report."""

    def check_outcome(self, sweep: Path) -> None:
        if failed := sorted(job.label for job in self.jobs.values() if not job.is_done(sweep)):
            raise PipelineError(
                f"{len(failed)} of {len(self.jobs)} jobs failed: {'; '.join(failed)}. "
                f"To try them again: {shell.command(resume=sweep)}"
            )

    def _in_order(self) -> list[Job]:
        return sorted(self.jobs.values(), key=lambda job: int(job.key))
