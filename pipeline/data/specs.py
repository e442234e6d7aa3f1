"""What the agents of one behaviour sense and do."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from pipeline.data.arrays import Array
from pipeline.errors import PipelineError


@dataclass(frozen=True)
class Sensor:
    """One observation.

    vector: [n]. image: [C, H, W], as bytes or as floats in 0..1. entities: [most, features], with
    unused rows zero. categories: [n] whole numbers; entry i is one of `choices[i]`, a range.

    A sensor whose `role` is `critic` is privileged information. Critics see it during training,
    and no policy or exported model does.

    `channels_last` is for Unity. An image's package sends its floats as [H, W, C], and so do its
    demonstrations. An entity list's package runs models in Barracuda, which transposes the input.
    """

    name: str
    shape: tuple[int, ...]
    kind: Literal["vector", "image", "entities", "categories"] = "vector"
    dtype: Literal["float32", "uint8"] = "float32"
    goal: bool = False
    choices: tuple[tuple[int, int], ...] = ()
    role: Literal["policy", "critic"] = "policy"
    channels_last: bool | None = None
    normalize: bool = False  # even if the network's settings say not to
    #: What the game calls each of a vector's values, for `stage=explain`. Several may share one.
    labels: tuple[str, ...] = field(default=(), compare=False)

    def is_normalized(self, by_default: bool) -> bool:
        """A goal keeps its own scale, so that a one-hot goal stays one."""
        return (by_default or self.normalize) and self.kind == "vector" and not self.goal

    @property
    def for_barracuda(self) -> bool:
        return self.kind == "entities" and bool(self.channels_last)

    def __str__(self) -> str:
        marks = "critic-only " if self.role == "critic" else ""
        marks += "goal " if self.goal else ""
        return f"{self.name} ({marks}{self.kind} {list(self.shape)})"


@dataclass(frozen=True)
class ActionSpec:
    """Continuous values between `low` and `high` (-1 and 1 if not given), and discrete branches.

    A discrete action is an index from 0. `first` is what the environment calls each branch's
    first choice, where that is not 0. An exported model adds it, and rounds the continuous
    actions that are `whole`.
    """

    continuous: int = 0
    branches: tuple[int, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    first: tuple[int, ...] = ()
    #: For each continuous action, whether the game left its low and its high bound open.
    assumed_bounds: tuple[tuple[bool, bool], ...] = field(default=(), compare=False)
    whole: tuple[bool, ...] = field(default=(), compare=False)
    #: What the game calls each continuous action, and then each branch.
    names: tuple[str, ...] = field(default=(), compare=False)

    @cached_property
    def middle(self) -> Array:
        both = np.add(self.high, self.low) if self.low else np.zeros(self.continuous)
        return (both / 2).astype(np.float32)

    @cached_property
    def reach(self) -> Array:
        """Half of each continuous range."""
        width = np.subtract(self.high, self.low) if self.low else np.full(self.continuous, 2.0)
        return (width / 2).astype(np.float32)

    @cached_property
    def spans(self) -> tuple[slice, ...]:
        """Where each branch lies among the concatenated choices."""
        ends = np.cumsum(self.branches).tolist()
        return tuple(slice(end - size, end) for end, size in zip(ends, self.branches, strict=True))

    @property
    def choices(self) -> int:
        return sum(self.branches)

    def __str__(self) -> str:
        parts = []
        if self.continuous:
            parts.append(f"{self.continuous} continuous")
        if self.branches:
            parts.append(f"discrete {list(self.branches)}")
        return " and ".join(parts) or "none"


@dataclass(frozen=True)
class BehaviorSpec:
    """The sensors and actions of one kind of agent. Critic-only sensors come last."""

    sensors: tuple[Sensor, ...]
    actions: ActionSpec
    #: Sentences for the run's opening lines: what was assumed in reading the game, or left out.
    notes: tuple[str, ...] = field(default=(), compare=False, kw_only=True)
    #: Those that stand between the game and the policy, so that an exported model needs them too.
    #: None in a checkpoint of format 2, which did not say.
    wrappers: tuple[str, ...] | None = field(default=(), compare=False, kw_only=True)

    @cached_property
    def for_policy(self) -> "BehaviorSpec":
        """Without the critic-only sensors, so that it describes a prefix of each observation."""
        visible = tuple(sensor for sensor in self.sensors if sensor.role == "policy")
        if visible != tuple(self.sensors[: len(visible)]):
            raise PipelineError(f"List the critic-only sensors after the others ({self}).")
        return BehaviorSpec(visible, self.actions, wrappers=self.wrappers)

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict` followed by a trip through JSON."""

        def fields(block: dict[str, Any]) -> dict[str, Any]:
            return {key: _tuples(value) for key, value in block.items()}

        sensors = tuple(Sensor(**fields(sensor)) for sensor in plain["sensors"])
        wrappers = _tuples(plain.get("wrappers"))
        return cls(sensors, ActionSpec(**fields(plain["actions"])), wrappers=wrappers)

    def described_as(self, found: "BehaviorSpec") -> Self:
        """With what `found` says about using a model, which changes nothing that is learnt."""
        actions = replace(self.actions, whole=found.actions.whole, names=found.actions.names)
        return replace(self, actions=actions, wrappers=found.wrappers)

    def difference(self, found: "BehaviorSpec") -> str | None:
        """The first way in which `found` does not fit this spec. Names are not compared."""
        if len(found.sensors) != len(self.sensors):
            return f"observations: expected {len(self.sensors)}, found {len(found.sensors)}"
        for index, (ours, theirs) in enumerate(zip(self.sensors, found.sensors, strict=True)):
            if ours.shape != theirs.shape:
                return (
                    f"observation {index} ('{ours.name}'): expected shape {list(ours.shape)}, "
                    f"found {list(theirs.shape)}"
                )
        if str(self.actions) != str(found.actions):
            return f"actions: expected {self.actions}, found {found.actions}"
        return None

    def __str__(self) -> str:
        return f"sensors: {', '.join(map(str, self.sensors))}; actions: {self.actions}"


def rounded(values: Array) -> Array:
    """Halves go up, as in an exported model, whose opset has no other rounding."""
    return np.asarray(np.floor(values + np.float32(0.5)))


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list | tuple) else value
