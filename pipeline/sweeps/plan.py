"""Composing a sweep's jobs from its overrides."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pipeline.errors import PipelineError
from pipeline.runs.description import short_name
from pipeline.runs.sources import split_source
from pipeline.settings.amend import UnreadError, amend
from pipeline.settings.groups import Groups
from pipeline.settings.interpolation import escaped
from pipeline.settings.load import changes_in
from pipeline.settings.migrate import FORMAT, migrate
from pipeline.settings.nested import within
from pipeline.settings.overrides import Override, literal, overridden
from pipeline.stages.command import Command, command_line
from pipeline.sweeps.jobs import Job, PlannedRun
from pipeline.sweeps.spaces import corners
from pipeline.training.settings import RunSettings

#: Keys that say how a sweep runs, and not what one of its jobs does.
_OF_A_SWEEP = re.compile(
    r"search|launcher|repeats|confirmations|port|report(\..*)?|hydra[./](?!searchpath).*"
)

Values = Mapping[str, Any]
"""One job's value for each key that the sweep varies, as it would be typed."""


@dataclass(frozen=True)
class Plan:
    """What a sweep was asked to do."""

    groups: Groups
    overrides: Sequence[Override]
    began_in: int = FORMAT  # Its jobs get that format's defaults, so that they all compare.

    @property
    def varied(self) -> list[Override]:
        return [each for each in self.overrides if each.is_sweep]

    def grid(self, defaulted: Collection[str] = ()) -> Iterator[Values]:
        """Every combination. Each of the `defaulted` keys is also left out, before its values."""
        axes: list[Sequence[Override | None]] = [
            [None, *each.options()] if each.key in defaulted else each.options()
            for each in self.varied
        ]
        for chosen in itertools.product(*axes):
            yield {option.key: option.text for option in chosen if option}

    def samples(self) -> Iterator[Values]:
        """A few jobs that between them have each key's extremes, and each choice of a file."""
        first, last = ({each.key: corners(each)[end] for each in self.varied} for end in (0, -1))
        yield from (first, last)
        for each in filter(self.groups.is_choice, self.varied):
            yield from (first | {each.key: option.text} for option in each.options()[1:])

    def overrides_of(self, values: Values) -> list[Override]:
        """A key that came to be varied after the job was planned is left at its default."""
        known = [each for each in self.overrides if each.key in values or not each.is_sweep]
        return [each.giving(values[each.key]) if each.is_sweep else each for each in known]

    def command(self, values: Values) -> Command:
        """A key such as `env.difficulty` is left out of the jobs that would not read it."""
        overrides = self.overrides_of(values)
        while True:
            try:
                return Command.of(self.groups, overrides, self.began_in)
            except UnreadError as error:
                unread = [
                    o for o in overrides if within(error.key, [o.key]) and o.key not in values
                ]
                if not unread or not self._is_read_by_some_job(error.key):
                    raise _wrong(overrides, error) from None
                overrides = [each for each in overrides if each not in unread]
            except PipelineError as error:
                raise _wrong(overrides, error) from None

    def job(self, key: str, values: Values, seeds: range | None = None, name: str = "") -> Job:
        """By default it has `repeats` seeds, and is named after its values."""
        command = self.command(values)
        settings, stage = command.settings, command.stage
        if stage.stage != "train" or stage.resume or stage.repeat:
            raise PipelineError(
                "A sweep trains new runs, or evaluates. To resume one, give its folder."
            )
        job = Job(key, dict(values), [], stage.lesson)
        labels = [each.label for each in command.overrides if each.key in values]
        name = name or short_name(labels) or settings.name
        seeds = seeds or range(settings.seed, settings.seed + stage.repeats)
        for seed in seeds:
            alone = overridden(without_sweep_keys(command.overrides), [Override.of("seed", seed)])
            job.runs.append(
                PlannedRun(
                    key if len(seeds) == 1 else f"{key}/seed-{seed}",
                    name if len(seeds) == 1 else f"{name[:230]} seed={seed}",
                    command_line(alone, self.groups.config_dir),
                    settings.plain() | {"seed": seed},
                )
            )
        return job

    def with_forks_pinned(self) -> Self:
        """With RUN@STEP in place of RUN, which may have gone on by the time that a job is added."""
        where = [each for each in self.overrides if each.key == "output_dir"]

        def pinned(fork: Override) -> str:
            if fork.value is None or split_source(str(fork.value))[1]:
                return fork.text
            return literal(escaped(Command.of(self.groups, [fork, *where]).settings.fork))

        overrides = [
            each.giving(",".join(map(pinned, each.options()))) if each.key == "fork" else each
            for each in self.overrides
        ]
        return replace(self, overrides=overrides)

    def settings_of_the_parent(self, job: Job) -> RunSettings:
        """Where and how the sweep's own run is tracked: as a job's, with any later changes."""
        stored, overrides = migrate(job.runs[0].settings), self.overrides_of(job.values)
        incidental = [o for o in overrides if RunSettings.is_incidental(o.key) and not o.of_a_group]
        return amend(RunSettings, stored, changes_in(self.groups, incidental, stored))

    def save_files(self, jobs: Sequence[Values], snapshot: Path) -> None:
        """So that a later edit of one of the YAML files cannot reach a job."""
        choices = {
            tuple(each for each in self.overrides_of(values) if self.groups.is_choice(each))
            for values in jobs
        }
        hydras = [each for each in self.overrides if each.is_hydras]
        for each in choices:
            self.groups.save([*each, *hydras], snapshot)

    def _is_read_by_some_job(self, key: str) -> bool:
        if within(key, ["env.kwargs"]):  # Jobs that went without it would play another game.
            return False
        for values in self.samples():
            try:
                Command.of(self.groups, self.overrides_of(values), self.began_in)
            except PipelineError:
                continue
            return True
        return False


def without_sweep_keys(overrides: Sequence[Override]) -> list[Override]:
    return [each for each in overrides if not _OF_A_SWEEP.fullmatch(each.key)]


def _wrong(overrides: Sequence[Override], error: PipelineError) -> PipelineError:
    typed = " ".join(each.label for each in overrides)
    return PipelineError(f"No job was started, since `{typed}` is wrong.\n{error}")
