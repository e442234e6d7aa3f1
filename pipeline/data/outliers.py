"""Keeping one absurd number, as when the physics blows up, out of all that a learner keeps."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.arrays import Array
from pipeline.data.specs import BehaviorSpec
from pipeline.data.state import Stateful
from pipeline.data.step import Step

#: A number is an outlier if it is `FAR` times the largest before it. It is stored as `KEPT` times.
FAR, KEPT = 100.0, 10.0
#: An observation's outlier that has not come again within this many rows was no part of the game.
PATIENCE = 10_000
_FIRST_ROWS = 64  # These are all believed, since there is nothing to hold them against.
_ONE_EVENT = 16  # ticks, for which a blow-up in one arena may last


class Outlier(NamedTuple):
    value: float
    usual: float  # the largest size before it
    row: int  # how many rows had come before it
    tick: int
    arena: int


class Guard(Stateful):
    """Limits the outliers of some features, until a second event shows that they are real."""

    saved = ("usual", "rows", "ticks", "waiting")

    def __init__(self, features: int, least: float, patience: float) -> None:
        self.usual = np.full(features, least, np.float32)  # the largest sizes that were believed
        self.rows = self.ticks = 0
        self.waiting: dict[int, Outlier] = {}  # by feature, one that has not come again
        self._patience = patience

    def limit(self, values: Array, arena: Array) -> Array:
        """`values` [N, features] themselves, or a copy if any has to be limited."""
        self.rows, self.ticks = self.rows + len(values), self.ticks + 1
        sizes = np.abs(values)
        if not np.count_nonzero(sizes > self.usual):
            return values
        largest, usual = sizes.max(axis=0), self.usual
        far = (largest / FAR > usual) & (usual > 0) & (self.rows - len(values) >= _FIRST_ROWS)
        self.usual = np.where(far, usual, np.maximum(usual, largest))
        values = values.copy() if far.any() else values
        for feature in np.flatnonzero(far).tolist():
            self._weigh(feature, values[:, feature], arena)
        return values

    def _weigh(self, feature: int, column: Array, arena: Array) -> None:
        """Believe as much of the largest in `column` as another event bears out, and limit it."""
        sizes, usual = np.abs(column), float(self.usual[feature])
        row, earlier = int(sizes.argmax()), self.waiting.get(feature)
        event = Outlier(float(column[row]), usual, self.rows, self.ticks, int(arena[row]))
        witness = float(sizes[arena != event.arena].max(initial=usual))
        if earlier and self.rows - earlier.row <= self._patience:
            if earlier.arena == event.arena and event.tick - earlier.tick <= _ONE_EVENT:
                event = earlier
            else:
                witness = max(witness, abs(earlier.value))
        if sizes[row] / FAR <= witness:
            self.usual[feature] = sizes[row]
            self.waiting.pop(feature, None)
        else:
            self.usual[feature] = witness
            self.waiting[feature] = event
            column[:] = column.clip(-KEPT * witness, KEPT * witness)

    def state_dict(self) -> dict[str, Any]:
        waiting = [[feature, *outlier] for feature, outlier in self.waiting.items()]
        return super().state_dict() | {"waiting": waiting}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        waiting = {feature: Outlier(*fields) for feature, *fields in state["waiting"]}
        super().load_state_dict(state | {"waiting": waiting})


class Outliers(Stateful):
    """Guards the rewards and the float sensors of one behaviour. Scores never pass through it."""

    saved = ("reward", "sensors")

    def __init__(self, spec: BehaviorSpec) -> None:
        # A reward that comes twice is part of the task, however rare it is.
        self.reward = Guard(1, least=0.0, patience=math.inf)
        # Sensors often rest at rounding error, and then rightly jump to about 1.
        self.sensors = {
            f"obs_{index}": Guard(math.prod(sensor.shape), least=1.0, patience=PATIENCE)
            for index, sensor in enumerate(spec.sensors)
            if sensor.kind in ("vector", "entities") and sensor.dtype == "float32"
        }

    def limit(self, step: Step) -> Step:
        """The step as the learner is to store it."""
        obs, changed = list(step.obs), False
        for index, values in enumerate(step.obs):
            if guard := self.sensors.get(f"obs_{index}"):
                flat = values.reshape(len(values), -1)
                if (limited := guard.limit(flat, step.arena)) is not flat:
                    obs[index], changed = limited.reshape(values.shape), True
        step = replace(step, obs=tuple(obs)) if changed else step

        parts = (step.reward, step.group_reward) if step.shaped is None else step.shaped.T
        rewards = np.concatenate(parts)[:, None]  # [2 * N, 1]: the agents', and then the groups'
        limited = self.reward.limit(rewards, np.concatenate([step.arena, step.arena]))
        return step if limited is rewards else replace(step, shaped=limited.reshape(2, -1).T)
