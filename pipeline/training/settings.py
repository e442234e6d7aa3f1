"""The settings of a whole run. `conf/config.yaml` explains each."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from pipeline.algos.settings import AlgoSettings, AnyAlgoSettings
from pipeline.curriculum.curriculum import Curriculum
from pipeline.curriculum.settings import CurriculumSettings
from pipeline.envs.parameters import Parameters, sampler_of
from pipeline.envs.protocol import AnyEnvSettings, EnvSettings
from pipeline.errors import PipelineError
from pipeline.runs.scores import RETURN
from pipeline.settings.amend import amend
from pipeline.settings.base import (
    Conflict,
    Count,
    Fixed,
    Initial,
    Natural,
    NonNegative,
    Positive,
    Settings,
    invalid,
)
from pipeline.settings.changes import Change
from pipeline.settings.defaults import conf_file
from pipeline.settings.nested import Block, merged, value_at, within
from pipeline.settings.schedules import CHANGES, Schedule
from pipeline.tracking.live import TrackingSettings

log = logging.getLogger(__name__)


class EvaluationSettings(Settings):
    interval: Natural
    episodes: Count
    final_episodes: Natural
    deterministic: bool
    metric: Annotated[str, Field(min_length=1)] | None
    kwargs: dict[str, Any]
    target: float | None
    pass_mark: float | None
    stop_seconds: NonNegative
    max_ticks: Count
    gif: bool

    @property
    def most_episodes(self) -> int:
        return max(self.final_episodes, self.episodes)

    @property
    def curve(self) -> str:
        """The name that the score is logged under."""
        return f"Evaluation/{self.metric or RETURN}"

    @model_validator(mode="after")
    def _a_target_is_watched(self) -> Self:
        if self.target is not None and not self.interval:
            raise invalid("target", "it can only be reached if evaluation.interval is above 0.")
        return self


class RaySettings(Settings):
    address: str | None
    collectors: Count | None
    cpus: Positive


class RunSettings(Settings):
    #: Keys that change neither what is learnt nor its score. A report pools runs that differ there.
    incidental: ClassVar = (
        *("run_name", "experiment", "output_dir", "tracking", "device", "threads", "summary_freq"),
        *("checkpoint_interval", "checkpoint_minutes", "keep_checkpoints", "evaluation.gif"),
        *("ray.address", "ray.cpus", "evaluation.pass_mark", "evaluation.stop_seconds"),
    )

    seed: Annotated[int, Field(ge=0, lt=2**31)]
    max_steps: Count
    max_ticks: Count | None
    summary_freq: Count
    checkpoint_interval: Count
    checkpoint_minutes: Positive
    keep_checkpoints: Natural
    fork: str | None
    init_from: Initial[str | None]
    init_changes: Initial[dict[str, tuple[Natural, ...]]]
    continue_from: str | None
    demos: str | None
    steady_steering: Fixed[bool]
    experiment: Annotated[str, Field(min_length=1, max_length=250)]
    run_name: Annotated[str, Field(min_length=1, max_length=250)] | None
    output_dir: Path
    device: str
    threads: Count | None
    fast_paths: bool
    rollout: Literal["lockstep", "overlap", "ray"]
    max_lag: Positive
    ray: RaySettings
    callbacks: tuple[str, ...] | None
    schedules: Block
    evaluation: EvaluationSettings
    tracking: TrackingSettings
    algo: AnyAlgoSettings | None
    behaviors: dict[str, AnyAlgoSettings]
    env: AnyEnvSettings | None
    curriculum: CurriculumSettings

    @model_validator(mode="before")
    @classmethod
    def _behaviors_change_algo(cls, given: Any) -> Any:
        """An entry with no `_target_` holds only its differences from `algo`."""
        if not isinstance(given, Mapping) or not isinstance(given.get("behaviors"), Mapping):
            return given
        behaviors = dict(given["behaviors"])
        for name, block in behaviors.items():
            if isinstance(block, Mapping) and "_target_" not in block:
                behaviors[name] = merged(given.get("algo") or {}, block)
        return {**given, "behaviors": behaviors}

    @field_validator("device")
    @classmethod
    def _a_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|(cpu|cuda)(:(0|[1-9][0-9]*))?", device):
            raise invalid("", f"should be auto, cpu, cuda or cuda:N, not '{device}'.")
        return device

    @field_validator("output_dir", mode="before")
    @classmethod
    def _absolute(cls, given: Any) -> Path:
        path = Path(str(given)).expanduser().absolute()
        if given is None or re.search(r"%[0-9a-fA-F]{2}|\?", str(path)):
            raise invalid(
                "", "name a folder with no ? or %XX in its path: MLflow reads it as a URL."
            )
        return path

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.demos and not any(algo.takes_demos for algo in self.algos):
            if self.algos[0].name == "auto":
                keys = ", ".join(self.algos[0].model_extra or ())
                raise invalid(
                    "demos", f"with {keys}, auto must learn on-policy, and cannot replay these."
                )
            raise invalid(
                "demos",
                "only auto, sac, masac, offline and bc read this. Other learners take "
                "behavioral_cloning.demo_path or reward_signals.gail.demo_path.",
            )
        for algo in self.algos:
            if algo.is_offline and not self.demos_of(algo):
                teacher = ", or algo.teacher=SOURCE and an env" if algo.name == "bc" else ""
                raise invalid("demos", f"{algo.name} needs demos=PATH{teacher}.")
        if self.is_offline and self.max_ticks:
            raise invalid("max_ticks", "an offline learner plays no ticks. Use max_steps.")
        if self.continue_from and self.init_from:
            raise invalid("init_from", "continue_from gives the weights already. Keep one.")
        if self.is_offline and self.rollout != "lockstep":
            raise invalid("rollout", "an offline learner plays no game. Use lockstep.")
        if self.rollout == "ray" and self.env and (obstacle := self.env.obstacle_to_copies):
            raise invalid("rollout", f"each of Ray's collectors starts its own game, {obstacle}.")
        if self.env is None and not self.is_offline:
            raise invalid("env", "choose one, such as env=gym. Only offline and bc need none.")
        if self.evaluation.kwargs:
            self._check_evaluations_kwargs()
        if not any(algo.name == "auto" for algo in self.algos):  # Or once it has chosen.
            self._check_schedules()
        return self

    def _check_schedules(self) -> None:
        for schedule in Schedule.all_in(self.schedules):
            if not (self.can_steer(schedule.place) and self._start_of(schedule) is not None):
                raise invalid(
                    f"schedules.{schedule.key}",
                    "only a number that stage=steer can change has a schedule, such as "
                    "algo.learning_rate, algo.beta or curriculum.parameters.NAME. Give that "
                    "setting its first value.",
                )
            try:
                for value in schedule.values:
                    self._with_values({schedule: value})
            except PipelineError as error:
                raise invalid(f"schedules.{schedule.key}", str(error)) from None

    def _start_of(self, schedule: Schedule) -> float | None:
        value = value_at(self.plain(), schedule.place)
        value = value.get("value") if isinstance(value, dict) else value  # A constant parameter.
        return value if isinstance(value, int | float) else None

    def scheduled_values(self, progress: float) -> dict[Schedule, float]:
        progress, values = min(int(progress * CHANGES) / CHANGES, 1), {}
        for schedule in Schedule.all_in(self.schedules):
            start = self._start_of(schedule) or 0
            values[schedule] = schedule.at(start, progress, self.budget)
        return values

    def as_scheduled(self, progress: float) -> Self:
        """With the values that hold once this share of the budget is used, and no schedules."""
        return self._with_values(self.scheduled_values(progress)) if self.schedules else self

    def _with_values(self, values: Mapping[Schedule, float]) -> Self:
        stored: Block = self.plain() | {"schedules": {}}
        changes = []
        for schedule, value in values.items():
            *block, key = schedule.place
            is_whole = isinstance(value_at(stored, schedule.place), int)
            changes.append(Change(schedule.place, round(value) if is_whole else value))
            if value_at(stored, built_in := (*block, f"{key}_schedule")):
                changes.append(Change(built_in, "constant"))
        return amend(type(self), stored, changes)

    def _check_evaluations_kwargs(self) -> None:
        try:
            self.evaluations_game()
        except PipelineError as error:
            raise invalid("evaluation.kwargs", str(error)) from None

    def evaluations_game(self) -> tuple[EnvSettings, Parameters]:
        """The game at the curriculum's hardest setting, with `evaluation.kwargs` on top."""
        if self.env is None:
            raise PipelineError(
                "The run had no environment. Give one, such as env=gym env.id=NAME."
            )
        given, names, env = self.evaluation.kwargs, self.curriculum.names, self.env
        if arguments := {name: value for name, value in given.items() if name not in names}:
            env = type(env).parse(merged(env.plain(), {"kwargs": arguments}), "env")
        parameters = {name: sampler_of(value) for name, value in given.items() if name in names}
        for schedule in Schedule.all_in(self.schedules):
            if schedule.place[0] == "curriculum":
                parameters.setdefault(schedule.place[-1], sampler_of(schedule.values[-1]))
        return env, {**Curriculum(self.curriculum, 0).target(), **parameters}

    @classmethod
    def is_incidental(cls, key: str) -> bool:
        return within(key, cls.incidental)

    @property
    def algos(self) -> list[AlgoSettings]:
        return [algo for algo in (self.algo, *self.behaviors.values()) if algo]

    @property
    def is_offline(self) -> bool:
        """Whether it learns from recordings alone. A game is then only for evaluation."""
        return any(algo.is_offline for algo in self.algos)

    def demos_of(self, algo: AlgoSettings) -> str | None:
        return (algo.own_demos or self.demos) if algo.takes_demos else None

    @property
    def sources(self) -> list[str]:
        """The runs that it takes its first weights from."""
        given = (self.continue_from, self.init_from, *(algo.init_from for algo in self.algos))
        return list(dict.fromkeys(filter(None, given)))

    @property
    def name(self) -> str:
        algos = [self.algo] if self.algo else self.behaviors.values()
        where = self.env.label if self.env else "demos"
        return self.run_name or f"{'+'.join(dict.fromkeys(algo.name for algo in algos))}-{where}"

    @property
    def budget(self) -> int:
        """`max_ticks`, or else the most steps that one behaviour may take."""
        steps = (algo.max_steps or self.max_steps for algo in self.algos)
        return self.max_ticks or max(steps, default=self.max_steps)

    @property
    def budget_key(self) -> str:
        return "max_ticks" if self.max_ticks else "max_steps"

    def why_unread(self, key: str) -> str | None:
        if within(key, ["ray"]) and self.rollout != "ray":
            return "only rollout=ray reads these."
        if any(key == f"{each.key}_schedule" for each in Schedule.all_in(self.schedules)):
            return "the block `schedules` takes its place. Leave one of them out."
        if key == "max_lag" and self.rollout == "lockstep":
            return "lockstep has no lag. Leave it out, or set rollout."
        if key == "max_lag" and all(algo.off_policy for algo in self.algos):
            return f"only on-policy learners read this, and {self.algos[0].name} is not one."
        if within(key, ["init_changes"]) and not self.sources:
            return "only a run that starts from another's weights reads this. Add init_from."
        if key.endswith(".recorded_share") and self._share_is_unread(key.rpartition(".")[0]):
            return "it is the share of each batch that comes from recordings. Add demos=PATH."
        if key == "max_steps" and self.max_ticks:
            return "the budget is max_ticks. Change that, or add max_ticks=null."
        if within(key, ["env.difficulty"]) and not self.curriculum.auto:
            return "only curriculum=auto reads this. Add that, or leave it out."
        name = key.removeprefix("env.kwargs.")
        if self.env and name != key and name in self.curriculum.names:
            where, hardest = self.curriculum.hardest(name)
            if hardest != self.env.kwargs.get(name):
                return f"'{name}' is set in two places. Leave this out, or change {where}."
        return None

    def _share_is_unread(self, block: str) -> bool:
        """A behaviour's whole block counts as given, so the default share must pass."""
        own = self.behaviors.get(block.removeprefix("behaviors."))
        algos, usual = [own] if own else self.algos, conf_file("algo/sac")["recorded_share"]
        is_changed = any(algo.plain().get("recorded_share", usual) != usual for algo in algos)
        return is_changed and not any(map(self.demos_of, algos))

    def refuse_conflicts(
        self, earlier: Block, trained: Sequence[str] = (), has_team: bool = False
    ) -> None:
        """Unless these settings can go on from a checkpoint that had the `earlier` ones.

        Without the behaviours that it has `trained`, those that the settings name stand in.
        """
        apart = {key: value for key, value in earlier.items() if key not in ("algo", "behaviors")}
        conflicts: list[Conflict] = list(self.conflicts(apart))
        if self.demos != earlier["demos"] and not self.is_offline:
            conflicts.append(Conflict("demos", earlier["demos"], self.demos, initial=True))
        if not trained and self.algo and earlier["algo"]:
            conflicts += self.algo.conflicts(earlier["algo"], "algo.")
        for name in trained or earlier["behaviors"]:
            where = f"behaviors.{name}." if name in self.behaviors else "algo."
            before = earlier["behaviors"].get(name, earlier["algo"])
            conflicts += self.algo_for(name).conflicts(before, where)
        if conflicts:
            raise PipelineError(str(min(conflicts, key=lambda conflict: conflict.key)))
        if has_team and earlier["env"].get("groups") != self.plain()["env"].get("groups"):
            raise PipelineError(
                "env.groups has changed, which would break up the run's team. Start a new run "
                "with init_from=RUN."
            )

    def obstacle_to_team(self, behaviors: Sequence[str]) -> str | None:
        """Why these cannot have one learner. Their budgets and networks' sizes may differ."""
        algos = [self.algo_for(name) for name in behaviors]
        own = ("max_steps", "summary_freq", "init_from", "demo_path", "network")
        shared = ("memory", "deterministic")
        first, *others = (
            {key: value for key, value in plain.items() if key not in own}
            | {f"network.{key}": plain["network"][key] for key in shared}
            for plain in (algo.plain() for algo in algos)
        )
        for key in ("name", *first):
            if any(other.get(key) != first[key] for other in others):
                return f"their {'algorithms' if key == 'name' else f'settings for {key}'} differ"
        return algos[0].obstacle_to_teams

    def algo_for(self, behavior: str) -> AlgoSettings:
        algo = self.behaviors.get(behavior, self.algo)
        if algo is None:
            raise PipelineError(
                f"The game has the behaviour '{behavior}', but the settings name only "
                f"{', '.join(map(repr, self.behaviors))}. "
                "Correct the name, or add default_settings."
            )
        return algo


def refuse_renaming(changed: Collection[str]) -> None:
    """For a resume, which has `changed` these keys."""
    for key in ("experiment", "run_name"):
        if key in changed:
            raise PipelineError(
                f"{key}: what is resumed keeps its name and its experiment in MLflow. Change them "
                "there, or start a new run from this one with fork=RUN."
            )


@dataclass(frozen=True)
class TeamRule:
    """Whether one learner can train some behaviours that share a group. A collector asks it."""

    settings: RunSettings
    restored: Mapping[str, str]  # by behaviour, the learner that a checkpoint gave it

    def __call__(self, names: list[str]) -> bool:
        if len({self.restored[name] for name in names if name in self.restored}) > 1:
            obstacle: str | None = "the run that is resumed trained them apart"
        else:
            obstacle = self.settings.obstacle_to_team(names)
        if obstacle:
            log.warning(
                "%s share a group, but %s. So each learns from its own rewards and the group's, "
                "and is not credited with the others'.",
                *(" and ".join(map(repr, names)), obstacle),
            )
        return not obstacle
