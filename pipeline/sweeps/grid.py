"""A sweep over every combination of some values."""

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
    def jobs_of(plan: Plan, planned: dict[str, Job]) -> dict[str, Job]:
        """Those that are `planned` already, and any that were to come after them."""
        grid = {str(number): values for number, values in enumerate(plan.grid())}
        missing = [] if len(planned) >= len(grid) else [key for key in grid if key not in planned]
        return planned | {key: plan.job(key, grid[key]) for key in missing}

    def grow(self) -> None:
        """Add a job for each combination that has none. The others keep their numbers."""

        def settings_of(values: Values) -> str:
            return json.dumps(self.plan.command(values).settings.plain(), sort_keys=True)

        known = {settings_of(job.values): job for job in self.jobs.values()}
        for values in self.plan.grid():
            if job := known.get(settings_of(values)):
                job.values = dict(values)  # It may have had one of them as a default.
            else:
                key = str(len(self.jobs))
                self.jobs[key] = self.plan.job(key, values)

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
