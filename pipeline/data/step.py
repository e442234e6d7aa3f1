"""What passes between an environment and the trainer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from pipeline.data.arrays import NONE, Array, every
from pipeline.data.specs import ActionSpec, BehaviorSpec, rounded
from pipeline.errors import NotFiniteError, PipelineError

ACTIVE, TERMINATED, TRUNCATED = 0, 1, 2
#: The status of an agent whose game ended before its first turn. It is scored, and not stored.
WALKOVER = 3


@dataclass(slots=True)
class Step:
    """The N agents of one behaviour that reported this tick. Make one with `Step.of`.

    Agents that ended come first, and those that want a decision after them. So a slot can appear
    twice: with an agent's last observation, and then with its successor's first.
    """

    slot: Array  # [N] a small number from 0, reusable once its agent has ended
    obs: tuple[Array, ...]  # [N, ...] for each sensor, in its own dtype
    mask: Array | None  # [N, choices] True where allowed; None allows everything
    reward: Array  # [N] earned since the agent's previous report
    status: Array  # [N] ACTIVE, TERMINATED, TRUNCATED or WALKOVER
    group: Array  # [N] a small number from 0; a lone agent is a group of one
    group_reward: Array  # [N] each member's own copy of what its group earned
    arena: Array  # [N] which copy of the game the agent is in
    team: Array  # [N] which side it is on there
    outcome: Array | None  # [N] of an ended game: 1 won, 0.5 drawn, 0 lost, NaN not stated
    ended: int  # how many of the N have ended
    #: [N, 2] what to learn from in place of `reward` and `group_reward`, which are still scored.
    shaped: Array | None = None
    seat: Array | None = None  # [N] its place in the environment's `seats`, or NONE

    @classmethod
    def of(
        cls,
        slot: ArrayLike,
        obs: Sequence[Array],
        reward: ArrayLike = 0.0,
        status: ArrayLike = ACTIVE,
        *,
        mask: Array | None = None,
        group: ArrayLike | None = None,
        group_reward: ArrayLike = 0.0,
        arena: ArrayLike | None = None,
        team: ArrayLike = 0,
        outcome: ArrayLike | None = None,
        shaped: Array | None = None,
        seat: ArrayLike | None = None,
    ) -> "Step":
        """Reports in any order. By default each agent is a group, and each group has an arena."""
        slots = np.asarray(slot, np.int64)

        def column(values: ArrayLike, dtype: Any) -> Array:
            array = np.asarray(values, dtype)
            return array if array.ndim else array.repeat(len(slots))

        statuses = column(status, np.int8)
        groups = slots if group is None else column(group, np.int64)
        step = cls(
            slots,
            tuple(obs),
            mask,
            column(reward, np.float32),
            statuses,
            groups,
            column(group_reward, np.float32),
            groups if arena is None else column(arena, np.int64),
            column(team, np.int64),
            None if outcome is None else column(outcome, np.float32),
            int(np.count_nonzero(statuses)),
            shaped,
            None if seat is None else column(seat, np.int64),
        )
        return step._ends_first()

    def _ends_first(self) -> "Step":
        if every(self.status[: self.ended]):
            return self
        return self[(self.status == ACTIVE).argsort(kind="stable")]

    @staticmethod
    def join(steps: Sequence["Step"]) -> "Step":
        """One step for all. Agents that want a decision keep their order."""
        if len(steps) == 1:
            return steps[0]

        def column(name: str, missing: Any) -> Any:
            parts = [getattr(step, name) for step in steps]
            like = next((part for part in parts if part is not None), None)
            if like is None:
                return None
            for index, step in enumerate(steps):
                if parts[index] is None:
                    parts[index] = np.full((len(step), *like.shape[1:]), missing)
            return np.concatenate(parts)

        names = ("slot", "reward", "status", "group", "group_reward", "arena", "team")
        joined = Step(
            obs=tuple(map(np.concatenate, zip(*[step.obs for step in steps], strict=True))),
            mask=column("mask", True),
            outcome=column("outcome", np.nan),
            shaped=column("shaped", 0.0),
            seat=column("seat", NONE),
            ended=sum(step.ended for step in steps),
            **{name: np.concatenate([getattr(step, name) for step in steps]) for name in names},
        )
        return joined._ends_first()

    def __len__(self) -> int:
        return len(self.slot)

    def __getitem__(self, index: Array | slice) -> "Step":
        status = self.status[index]
        return Step(
            self.slot[index],
            tuple([sensor[index] for sensor in self.obs]),
            None if self.mask is None else self.mask[index],
            self.reward[index],
            status,
            self.group[index],
            self.group_reward[index],
            self.arena[index],
            self.team[index],
            None if self.outcome is None else self.outcome[index],
            int(np.count_nonzero(status)),
            None if self.shaped is None else self.shaped[index],
            None if self.seat is None else self.seat[index],
        )

    @property
    def deciding(self) -> "Step":
        """The agents that want a decision, in the order that their actions must have."""
        return self[self.ended :] if self.ended else self

    def check(self, spec: BehaviorSpec, who: str) -> None:
        """Refuse what would silently spoil training. `who` begins the message."""
        if len(self.obs) != len(spec.sensors):
            raise PipelineError(
                f"{who}: {len(self.obs)} observations came, but {len(spec.sensors)} were declared."
            )
        for sensor, values in zip(spec.sensors, self.obs, strict=True):
            if len(values) != len(self):
                raise PipelineError(
                    f"{who}: sensor '{sensor.name}' has {len(values)} observations for "
                    f"{len(self)} agents. Give one for each, and step every copy in each call."
                )
            if values.shape[1:] != (*sensor.shape,):
                raise PipelineError(
                    f"{who}: sensor '{sensor.name}' has shape {list(sensor.shape)}, but "
                    f"{list(values.shape[1:])} came. An observation must keep its shape."
                )
            if values.dtype != np.uint8 and not every(np.isfinite(values)):
                raise NotFiniteError(
                    f"{who}: sensor '{sensor.name}' sent a NaN or an infinity. Look for a "
                    "division by zero or runaway physics in the environment."
                )
        if self.reward.shape != self.slot.shape:
            raise PipelineError(
                f"{who}: {len(self)} agents came with rewards of shape {list(self.reward.shape)}."
            )
        shaped = 0.0 if self.shaped is None else self.shaped.sum(1)
        if not every(np.isfinite(self.reward + self.group_reward + shaped)):
            raise NotFiniteError(
                f"{who}: a reward is a NaN or an infinity. Check how the environment computes it."
            )
        if self.mask is not None and spec.actions.branches:
            starts = [span.start for span in spec.actions.spans]
            legal = np.logical_or.reduceat(self.mask[self.ended :], starts, 1)
            if not every(legal):
                raise PipelineError(
                    f"{who}: an agent has no legal action in branch {legal.all(0).argmin()}. "
                    "Leave one unmasked, such as a no-op."
                )


@dataclass(slots=True)
class Actions:
    """One action for each agent that wanted a decision, in the same order."""

    continuous: Array  # [N, continuous] float32, in the environment's units
    discrete: Array  # [N, branches] int64 indices

    @classmethod
    def zeros(cls, count: int, spec: BehaviorSpec) -> Self:
        return cls(
            np.zeros((count, spec.actions.continuous), np.float32),
            np.zeros((count, len(spec.actions.branches)), np.int64),
        )

    def as_exported(self, spec: ActionSpec) -> "Actions":
        """In the game's own terms: whole numbers are rounded, and choices count from `first`."""
        whole = np.array(spec.whole or False)
        continuous = np.where(whole, rounded(self.continuous), self.continuous)
        return Actions(continuous, self.discrete + (spec.first or 0))

    def __getitem__(self, index: Array | slice) -> "Actions":
        return Actions(self.continuous[index], self.discrete[index])

    def __setitem__(self, index: Array | slice, actions: "Actions") -> None:
        self.continuous[index] = actions.continuous
        self.discrete[index] = actions.discrete
