"""The settings that learners share. `conf/algo/` explains each."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from pipeline.data.specs import ActionSpec
from pipeline.errors import PipelineError
from pipeline.nets.settings import NetworkSettings
from pipeline.rewards.signal import Extrinsic, Signals
from pipeline.settings.base import (
    Count,
    Fixed,
    Initial,
    Natural,
    NonNegative,
    Positive,
    Settings,
    Share,
    Steerable,
    invalid,
)
from pipeline.settings.components import Component, as_declared_by_target, locate_target

Schedule = Literal["linear", "constant"]


def scheduled(schedule: Schedule, start: float, end: float, progress: float) -> float:
    return start if schedule == "constant" or not start else end + (start - end) * (1 - progress)


class AlgoSettings(Component):
    """The target is a `Learner` class, or a `target(settings, context)` that gives one."""

    makes = ("a learner", "learn", "receive")
    #: Whether it learns from rows of any age, so that `max_lag` means nothing to it.
    off_policy: ClassVar[bool] = False

    name: str
    max_steps: Count | None
    summary_freq: Count | None
    init_from: Initial[str | None]
    learning_rate: Steerable[NonNegative]
    learning_rate_schedule: Schedule
    max_grad_norm: Positive | None
    batch_size: Count
    network: NetworkSettings

    @property
    def takes_demos(self) -> bool:
        """Whether it reads the run's `demos`."""
        return False

    @property
    def own_demos(self) -> str | None:
        """Those that it reads in place of the run's."""
        return None

    @property
    def is_offline(self) -> bool:
        """Whether it learns from them alone, and not from playing."""
        return False

    @property
    def bound_on_action_change(self) -> float | None:
        return None

    @property
    def scales_values(self) -> bool:
        """Whether its values are on a scale that follows the rewards."""
        return False

    @property
    def self_play_settings(self) -> "SelfPlaySettings | None":
        return None

    @property
    def obstacle_to_teams(self) -> str | None:
        """Why one learner with these settings cannot train a team of several behaviours."""
        return f"{self.name} trains one behaviour at a time"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self._check()  # Pydantic would run this validator even where a subclass overrode it.
        return self

    def _check(self) -> None:
        if self.network.sequence_length > self.batch_size:
            raise invalid(
                "network.memory.sequence_length",
                f"should be at most batch_size ({self.batch_size}).",
            )


AnyAlgoSettings = Annotated[AlgoSettings, BeforeValidator(as_declared_by_target(AlgoSettings))]


class CloningSettings(Settings):
    block = "behavioral_cloning"
    demo_path: str
    strength: NonNegative
    steps: Natural
    batch_size: Count | None
    num_epoch: Count
    samples_per_update: Natural


class SelfPlaySettings(Settings):
    block = "self_play"
    save_steps: Count
    team_change: Count | None
    swap_steps: Natural
    window: Count
    play_against_latest_model_ratio: Share
    initial_elo: Initial[float]
    elo_k: Positive
    sampling: Literal["uniform", "prioritized"]
    opponents: Fixed[tuple[str, ...]]
    anchors: Fixed[tuple[str, ...]]
    anchor_share: Share


class ReinforcementSettings(AlgoSettings):
    buffer_size: Count
    reward_signals: Fixed[Signals]
    behavioral_cloning: Fixed[CloningSettings | None]
    self_play: Fixed[SelfPlaySettings | None]

    @property
    def self_play_settings(self) -> SelfPlaySettings | None:
        return self.self_play

    @property
    def single_behavior_keys(self) -> set[str]:
        """Those that are set, and that a team of several behaviours cannot use."""
        keys = self.reward_signals.keys() - {"extrinsic", "curiosity", "rnd"}
        return keys | {"behavioral_cloning"} if self.behavioral_cloning else keys

    @model_validator(mode="after")
    def _a_batch_fits_the_buffer(self) -> Self:
        if self.batch_size > self.buffer_size:
            raise invalid("batch_size", f"should be at most buffer_size ({self.buffer_size}).")
        return self


class SmoothingSettings(ReinforcementSettings):
    """For the learners that can keep continuous actions smooth."""

    max_action_change: Fixed[Annotated[float, Field(gt=0, lt=2)] | None]

    @property
    def bound_on_action_change(self) -> float | None:
        return self.max_action_change


class TeamSettings(ReinforcementSettings):
    """For the learners that can train a team of several behaviours."""

    @property
    def obstacle_to_teams(self) -> str | None:
        keys = self.single_behavior_keys
        return f"{min(keys)} works on one behaviour at a time" if keys else None


class BaselineSettings(TeamSettings):
    """For the team learners that choose among discrete actions, by the game's reward alone."""

    @property
    def gamma(self) -> float:
        return self.reward_signals["extrinsic"].gamma

    def check_actions(self, actions: ActionSpec, one_branch: bool = False) -> None:
        if actions.continuous or (one_branch and len(actions.branches) > 1):
            raise PipelineError(
                f"{self.name} needs {'one discrete branch' if one_branch else 'discrete actions'}, "
                f"and these agents have {actions}. Use coma or mappo, which take any actions."
            )

    @model_validator(mode="after")
    def _only_the_reward(self) -> Self:
        signals = self.reward_signals.items()
        keys = [
            f"reward_signals.{name}"
            for name, signal in signals
            if name != "extrinsic" or locate_target(signal.target) is not Extrinsic
        ]
        if self.behavioral_cloning:
            keys.append("behavioral_cloning")
        if self.network.deterministic:
            keys.append("network.deterministic")
        if keys:
            raise invalid(keys[0], f"{self.name} does not support it. Use coma or mappo.")
        return self
