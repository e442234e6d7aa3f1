"""The protocol that every environment implements."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Protocol, runtime_checkable

from pydantic import BeforeValidator, Field

from pipeline.data.arrays import Array
from pipeline.data.specs import BehaviorSpec
from pipeline.data.step import Actions, Step
from pipeline.envs.parameters import Parameters, Span
from pipeline.settings.base import Count, Fixed, Natural, Positive, Settings
from pipeline.settings.components import Component, as_declared_by_target


@dataclass(slots=True)
class Statistic:
    """Values that an environment reports, to be logged and to end lessons."""

    name: str
    values: Array  # [n]
    arena: Array | None = None  # [n] where each arose, if that is known
    aggregation: Literal["mean", "latest", "sum", "distribution"] = "mean"


@dataclass(slots=True)
class Tick:
    """All that happened since the last call."""

    steps: dict[str, Step]  # by behaviour; leave out those with no reports
    ticks: int  # how many copies of the game advanced
    statistics: list[Statistic] = field(default_factory=list)
    lost: dict[str, Array] = field(default_factory=dict)  # slots of a worker that failed
    behind: Array | None = None  # arenas that had not yet received the latest parameters
    checked: bool = False  # whether each step has passed `Step.check` already
    rounded: tuple[str, ...] = ()  # the parameters that the game takes as whole numbers
    was_reset: bool = False  # whether a step dropped all episodes, as a reset does


class Environment(Protocol):
    """Many copies of a game, which begin their next episodes by themselves.

    It may also have any of the protocols below. `wrappers.find` looks for one.
    """

    @property
    def specs(self) -> Mapping[str, BehaviorSpec]:
        """By behaviour. A behaviour must be here by the time of its first report."""

    def set_parameters(self, parameters: Parameters) -> None:
        """Draw from these for every episode that begins from now on."""

    def reset(self) -> Tick:
        """Drop all episodes and begin new ones."""

    def step(self, actions: Mapping[str, Actions]) -> Tick:
        """Advance, given an action for each agent that asked for one in the last tick."""

    def close(self) -> None:
        """Release whatever the environment holds."""


@runtime_checkable
class Renderable(Protocol):
    def render(self) -> Array | None:
        """A picture of arena 0 as [H, W, 3] bytes, for the run's GIF."""


@runtime_checkable
class Animated(Protocol):
    frames_per_second: float  # of the GIF; 0 if the game cannot be rendered


@runtime_checkable
class Resumable(Protocol):
    """Lets a run resume in mid-episode. `Stateful` gives both methods."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@runtime_checkable
class ChecksParameters(Protocol):
    def check_parameters(self, parameters: Parameters) -> None:
        """Sees each lesson before training begins, and may raise PipelineError."""


class Seat(NamedTuple):
    """An agent that every copy of a game can have."""

    behavior: str
    name: str  # of its behaviour, should it get a policy of its own
    group: Hashable


@runtime_checkable
class ListsAgents(Protocol):
    """Knows its agents in advance, and says in `Step.seat` which one each report is from."""

    seats: Sequence[Seat]


@runtime_checkable
class Reseedable(Protocol):
    def reseed(self) -> None:
        """Let the next reset play as the first one did."""


@runtime_checkable
class Scorable(Protocol):
    def set_scoring(self, scoring: bool) -> None:
        """Change what `EnvContext.scoring` said, while an evaluation borrows the copies."""


@dataclass(frozen=True)
class EnvContext:
    """What the run tells an environment that it is about to make."""

    seed: int
    parameters: tuple[str, ...] = ()  # the names that the curriculum will set
    log_dir: Path | None = None
    render: bool = False
    scoring: bool = False  # for an evaluation or a recording, and not for training


class Restarts(Settings):
    timeout_wait: Positive
    max_lifetime_restarts: int
    restarts_rate_limit_n: int
    restarts_rate_limit_period_s: Positive


class EnvSettings(Component):
    """The keys of `conf/env/shared/base.yaml`. It is built as `target(settings, context)`."""

    makes = ("an environment", "reset", "step")
    #: True where the behaviours are not all known after the first reset.
    behaviors_may_come_late: ClassVar[bool] = False
    #: True where each copy is a program of its own, which is dear to start and draws for itself.
    copies_are_processes: ClassVar[bool] = False
    #: True where a number in `Step.group` means the same group in every behaviour.
    groups_span_behaviors: ClassVar[bool] = False

    target: str = Field(alias="_target_")  # A resume can change it, if the behaviours still fit.
    name: str
    num_envs: Count
    num_workers: Natural
    separate_evaluation: bool
    extra_copies: bool
    kwargs: dict[str, Any]
    difficulty: dict[str, Span]
    restarts: Restarts
    endless_groups: bool | None
    global_state: Fixed[bool]
    agent_id: Fixed[bool]
    share_policy: Fixed[bool]

    @property
    def label(self) -> str:
        """What a run is named after."""
        return self.name

    @property
    def image_order(self) -> Literal["auto", "chw", "hwc"]:
        """How Unity's uncompressed images are read, from its game or its demonstrations."""
        return "auto"

    @property
    def critic_sensor_names(self) -> tuple[str, ...]:
        """Those that the user has named."""
        return ()

    @property
    def obstacle_to_copies(self) -> str | None:
        """Why several of this environment cannot run at once."""
        return None


AnyEnvSettings = Annotated[EnvSettings, BeforeValidator(as_declared_by_target(EnvSettings))]
