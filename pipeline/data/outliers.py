"""Keeping an absurd number, as when the physics blows up, out of a learner's statistics."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.arrays import Array
from pipeline.data.specs import BehaviorSpec
from pipeline.data.state import Stateful
from pipeline.data.step import Step
from pipeline.data.table import Table
from pipeline.data.teams import TeamSpec

_ONE_EVENT = 16  # ticks, for which a blow-up in one arena may last

#: A sensor's usual size is passed by at most this share of its readings.
_RARE = 0.02
#: Readings are cut to this many usual sizes. At that share it is over 5 deviations, where the
#: normaliser clips them too, so a network sees the same whether a reading was cut or not.
_CEILING = 50.0

#: A reward is an outlier at `_FAR` times the usual size, and is stored as `_KEPT` times.
_FAR, _KEPT = 100.0, 10.0
#: In a game that has only had costs, a prize may well be this many times as large.
_FAR_FOR_A_PRIZE = 1e5


class SensorGuard(Stateful):
    """Finds the readings that are both huge and rare. Those that become common count in full."""

    saved = ("usual", "largest", "excess", "smallest", "ticks", "drained_at")

    def __init__(self, features: int) -> None:
        # At least 1, since sensors often rest at rounding error, and then rightly jump to that.
        self.usual = np.ones(features, np.float32)
        self.largest = np.zeros(features, np.float32)  # of the sizes that passed the usual one
        # A leaky bucket of the arenas' ticks that passed it, and the smallest size among those.
        self.excess = np.zeros(features, np.float32)
        self.smallest = np.full(features, np.inf, np.float32)
        self.ticks = self.drained_at = 0

    def watch(self, values: Array, arena: Array) -> Array | None:
        """The size [features] to cut `values` [N, features] to, or None if none is over it."""
        if not len(values):
            return None
        sizes = np.abs(values)
        if not self.ticks:
            self.usual = np.maximum(self.usual, np.median(sizes, axis=0))
        self.ticks += 1
        above = sizes > self.usual
        if not np.count_nonzero(above):
            return None
        self._follow(sizes, above, len(set(arena.tolist())))
        ceiling = _CEILING * self.usual
        return ceiling if (sizes > ceiling).any() else None

    @property
    def is_settled(self) -> Array:
        """[features] whether the bucket has had the time to drain, even with one arena."""
        return self.excess <= _RARE * (self.ticks - self.drained_at)

    def _follow(self, sizes: Array, above: Array, arenas: int) -> None:
        """Raise the usual sizes that are passed more than rarely, and by more than one event."""
        self.largest = np.maximum(self.largest, sizes.max(axis=0))
        self.excess -= _RARE * arenas * (self.ticks - self.drained_at)
        self.drained_at = self.ticks
        self._empty(self.excess <= 0)
        self.excess += arenas * above.mean(axis=0)
        self.smallest = np.minimum(self.smallest, np.where(above, sizes, np.inf).min(axis=0))
        common = self.excess > 2 * _ONE_EVENT
        self.usual[common] = 2 * self.smallest[common]
        self._empty(common)

    def _empty(self, features: Array) -> None:
        self.excess[features], self.smallest[features] = 0, np.inf


class Event(NamedTuple):
    """The largest reward of one arena within a few ticks."""

    reward: float
    arena: int
    tick: int  # at which it began
    steps: int  # that had come by then


class RewardGuard(Stateful):
    """Cuts a huge reward, until a second event shows that it is part of the task."""

    saved = ("usual", "has_paid", "ticks", "steps")

    def __init__(self) -> None:
        self.usual = 0.0  # the largest size that two events have reached
        self.has_paid = False  # whether a reward of no unusual size has been positive
        self.record = Event(0.0, -1, 0, 0)  # the largest of all
        self.ticks = self.steps = 0

    def is_outlier(self, reward: float) -> bool:
        far = _FAR_FOR_A_PRIZE if reward > 0 and not self.has_paid else _FAR
        return 0 < far * self.usual < abs(reward)

    def limit(self, rewards: Array, arena: Array) -> Array:
        """`rewards` [2, N], the agents' and the groups', themselves or as a copy that is cut."""
        self.ticks, self.steps = self.ticks + 1, self.steps + len(arena)
        high, low = rewards.item(rewards.argmax()), rewards.item(rewards.argmin())
        largest = high if high > -low else low
        if abs(largest) > self.usual:
            self._follow(largest, np.abs(rewards).max(axis=0), arena)
        self.has_paid |= 0 < high <= _FAR * self.usual
        if self.is_outlier(largest):
            return rewards.clip(-_KEPT * self.usual, _KEPT * self.usual)
        return rewards

    def _follow(self, largest: float, sizes: Array, arena: Array) -> None:
        event = Event(largest, int(arena[sizes.argmax()]), self.ticks, self.steps)
        record = self.record
        self.usual = float(sizes[arena != event.arena].max(initial=self.usual))
        if event.arena == record.arena and event.tick - record.tick <= _ONE_EVENT:
            event = record._replace(reward=largest)
        else:
            self.usual = max(self.usual, min(abs(largest), abs(record.reward)))
        if abs(largest) > abs(record.reward):
            self.record = event

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"record": list(self.record)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.record = Event(*state["record"])


class Outliers(Stateful):
    """Watches the rewards and the float sensors of one behaviour. Scores never pass through it.

    It cuts only what the learner keeps statistics of, since those would never recover.
    """

    saved = ("reward", "sensors")

    def __init__(self, spec: BehaviorSpec, scales_values: bool, normalize: bool) -> None:
        self._spec, self._scales_values, self._normalize = spec, scales_values, normalize
        self.reward = RewardGuard()
        self.sensors = {
            f"obs_{index}": SensorGuard(sensor.shape[0])
            for index, sensor in enumerate(spec.sensors)
            if sensor.kind == "vector" and sensor.dtype == "float32"
        }

    def limit(self, step: Step) -> Step:
        """The step as the learner is to store it."""
        if not len(step):
            return step
        for index, values in enumerate(step.obs):
            if (cut := self._readings(step, index)) is not values:
                step = replace(step, obs=(*step.obs[:index], cut, *step.obs[index + 1 :]))
        parts = (step.reward, step.group_reward) if step.shaped is None else step.shaped.T
        cut = self.reward.limit(rewards := np.asarray(parts), step.arena)
        return replace(step, shaped=cut.T) if cut is not rewards and self._scales_values else step

    def _readings(self, step: Step, index: int) -> Array:
        spec, values, guard = self._spec, step.obs[index], self.sensors.get(f"obs_{index}")
        if guard is None:
            return values
        own: Array | slice = slice(None)
        if isinstance(spec, TeamSpec):  # Among the padding, a rare member would be an outlier.
            own = spec.owned[step.obs[0][:, 0].astype(int), index]
        ceiling = guard.watch(values[own], step.arena[own])
        if ceiling is None or not spec.sensors[index].is_normalized(self._normalize):
            return values
        return values.clip(-ceiling, ceiling)


def limit_recordings(table: Table, scales_values: bool, normalize: bool) -> list[str]:
    """Cut them by the rules of `Outliers`, with all rows known at once. Returns what was cut."""
    spec, cut = table.spec, []
    for index, (sensor, values) in enumerate(zip(spec.sensors, table.obs, strict=True)):
        own = values
        if isinstance(spec, TeamSpec):
            own = values[spec.owned[table.obs[0][:, 0].astype(int), index]]
        if len(own) and sensor.dtype == "float32" and sensor.is_normalized(normalize):
            ceiling = _CEILING * np.quantile(np.abs(own), 1 - _RARE, axis=0).clip(min=1)
            if (np.abs(own) > ceiling).any():
                values[:] = values.clip(-ceiling, ceiling)
                cut.append(f"the sensor '{sensor.name}'")
    guard, rewards = RewardGuard(), table["reward"]
    guard.has_paid = int(np.count_nonzero(rewards > 0)) > 1
    parts = np.stack([rewards * (table["age"] > 0), table["group_reward"]])
    if scales_values and (limited := guard.limit(parts, table["episode"])) is not parts:
        rewards[:] = limited[0]
        cut.append("the reward")
    return cut
