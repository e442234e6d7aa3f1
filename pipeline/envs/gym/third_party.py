"""What the adapters of other libraries' games share: their settings, and one copy's protocol."""

import contextlib
import re
from collections.abc import Hashable, Iterator, Mapping
from copy import deepcopy
from typing import Annotated, Any, Literal, NamedTuple, Protocol, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from pipeline.data.arrays import Array
from pipeline.data.step import ACTIVE, TERMINATED, TRUNCATED
from pipeline.envs.gym.observations import Reading
from pipeline.envs.gym.wrappers import OwnRewards, Wrapper
from pipeline.envs.protocol import EnvSettings
from pipeline.errors import PipelineError
from pipeline.settings.base import Fixed, invalid
from pipeline.system import secrets

#: Two more statuses of a report, which never reach a `Step`. The first only brings a reward for an
#: agent that has ended. The second takes back a life that turned out not to be one.
PAID_LATE, MISTAKEN = -1, -2


class ArenaSettings(Reading, EnvSettings):
    """The keys of `conf/env/shared/third_party.yaml`."""

    groups_span_behaviors = True

    id: str
    groups: Literal["auto", "kind", "none"] | tuple[tuple[str, ...], ...]
    shared_reward: Literal["none", "sum", "mean"]
    statistics: tuple[str, ...]
    wrappers: tuple[Wrapper, ...] | None
    normalize_in_model: Fixed[bool]
    options: dict[str, Any]
    lessons_remake: bool
    seed_every_episode: bool
    seed_limit: Annotated[int, Field(ge=1, le=2**31)]

    @property
    def label(self) -> str:
        return self.id

    @field_validator("id", mode="before")
    @classmethod
    def _given(cls, name: Any) -> Any:
        if not name:
            raise invalid("", "name the environment, as in env.id=CartPole-v1.")
        return name

    @field_validator("wrappers", mode="before")
    @classmethod
    def _named(cls, given: Any) -> Any:
        given = [given] if isinstance(given, str | Mapping) else given
        if not isinstance(given, list | tuple):
            return given
        for each in given:
            if not isinstance(each.get("_target_") if isinstance(each, Mapping) else each, str):
                raise invalid("", "each should be pkg.Wrapper, or {_target_: pkg.Wrapper, key: 1}.")
        return given

    @model_validator(mode="after")
    def _read_one_way(self) -> Self:
        lists = (self.entities, self.images, self.vectors, self.ignore)
        names = [name for listed in lists for name in set(listed)]
        if twice := [name for name in names if names.count(name) > 1]:
            keys = "entities, images, vectors and ignore"
            raise invalid("", f"'{twice[0]}' can be in only one of {keys}.")
        return self

    @field_validator("groups", mode="wrap")
    @classmethod
    def _one_message(cls, given: Any, read: Any) -> Any:
        try:
            return read(given)
        except ValueError:
            raise invalid("", "should be auto, kind, none, or lists of agents' names.") from None


@contextlib.contextmanager
def explaining_kwargs(kwargs: Mapping[str, Any]) -> Iterator[None]:
    """A constructor can refuse its arguments with any error. With none given, it is its own."""
    try:
        yield
    except PipelineError:
        raise
    except Exception as error:
        if not kwargs and not isinstance(error, TypeError):
            raise
        problem = f"env.kwargs: the environment refused {kwargs}: {error!r}"
        raise PipelineError(secrets.hidden(problem)) from error


class Report(NamedTuple):
    """One agent's news. Make one with `Report.of`."""

    agent: Hashable
    observation: Any
    info: Any = None
    reward: float = 0.0
    status: int = ACTIVE
    mask: Any = None
    own_reward: float | None = None  # the game's, where wrappers may have changed `reward`

    @classmethod
    def of(
        cls,
        agent: Hashable,
        observation: Any,
        info: Any,
        reward: Any = 0.0,
        status: int = ACTIVE,
        mask: Any = None,
        own_reward: float | None = None,
    ) -> Self:
        """With copies, since a game may write into what it has returned, and so may its twins.

        Only a last info is read after the game's next call, so only that is copied.
        """
        if status and info:
            info = {k: v.copy() if isinstance(v, np.ndarray) else v for k, v in info.items()}
        mask = None if mask is None else _copied(mask)
        return cls(agent, _copied(observation), info, number(reward), status, mask, own_reward)

    def plus(self, other: "Report") -> "Report":
        """With the other's rewards too."""
        own = None if self.own_reward is None else self.own_reward + (other.own_reward or 0.0)
        return self._replace(reward=self.reward + other.reward, own_reward=own)

    def unpaid(self) -> "Report":
        return self._replace(reward=0.0, own_reward=None if self.own_reward is None else 0.0)


def _copied(value: Any) -> Any:
    """`deepcopy`, but several times as fast on the usual observations."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, dict):
        return {key: _copied(part) for key, part in value.items()}
    return deepcopy(value)


def number(reward: Any) -> float:
    try:
        return float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        raise PipelineError(
            f"The environment gave the reward {reward!r:.80}. Return one number on every step, 0 "
            "if nothing was earned. Several objectives need a wrapper that weighs them."
        ) from None


def status_of(terminated: Any, truncated: Any) -> int:
    if terminated:
        return TERMINATED
    return TRUNCATED if truncated else ACTIVE


def statuses_of(terminated: Any, truncated: Any) -> Array:
    """`status_of` for arrays of flags."""
    return np.where(terminated, TERMINATED, np.where(truncated, TRUNCATED, ACTIVE))


def kind_of(agent: Hashable) -> str:
    """`archer_0` and `archer_1` are both of the kind `archer`."""
    return re.sub(r"[_\- ]?\d+$", "", str(agent)) or "agent"


class Game(Protocol):
    """One copy. It is over once a step leaves nobody wanting a decision."""

    env: Any
    takes_turns: bool
    one_reward: bool  # whether each agent's reward is a copy of its team's
    own_rewards: OwnRewards | None  # if it has wrappers

    def spaces(self, agent: Hashable) -> tuple[Any, Any]:
        """The agent's observation space and action space."""

    def behaviors(self) -> dict[Hashable, str]:
        """The behaviour of each agent that is known in advance."""

    def reset(self, scoring: bool = False, **arguments: Any) -> list[Report]:
        """`arguments` are for the game's own `reset`."""

    def step(self, actions: dict[Hashable, Any]) -> list[Report]: ...
