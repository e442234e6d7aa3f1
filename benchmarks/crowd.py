"""An environment that costs next to nothing, with groups of any size."""

from collections.abc import Mapping

import numpy as np

from pipeline.data.arrays import Array
from pipeline.data.specs import ActionSpec, BehaviorSpec, Sensor
from pipeline.data.step import ACTIVE, TRUNCATED, Actions, Step
from pipeline.envs.parameters import Parameters
from pipeline.envs.protocol import EnvContext, EnvSettings, Tick
from pipeline.settings.base import Count

SENSES, CHOICES, EPISODE = 16, 5, 50


class CrowdSettings(EnvSettings):
    members: Count
    period: Count


class Crowd:
    def __init__(self, settings: CrowdSettings, context: EnvContext) -> None:
        senses, actions = (Sensor("noise", (SENSES,)),), ActionSpec(branches=(CHOICES,))
        self.specs = {"Crowd": BehaviorSpec(senses, actions)}
        self._rng, self._ticks = np.random.default_rng(context.seed), 0
        self._slots = np.arange(settings.num_envs)
        self._groups, self._period = self._slots // settings.members, settings.period

    def set_parameters(self, parameters: Parameters) -> None:
        pass

    def reset(self) -> Tick:
        return Tick({"Crowd": self._report(ACTIVE, self._slots)}, 0)

    def step(self, actions: Mapping[str, Actions]) -> Tick:
        self._ticks += 1
        if self._ticks % (EPISODE * self._period):
            due = self._slots[self._ticks % self._period :: self._period]
            return Tick({"Crowd": self._report(ACTIVE, due)}, 1)
        steps = [self._report(status, self._slots) for status in (TRUNCATED, ACTIVE)]
        return Tick({"Crowd": Step.join(steps)}, 1)

    def close(self) -> None:
        pass

    def _report(self, status: int, slots: Array) -> Step:
        noise = self._rng.random((len(slots), SENSES), np.float32)
        return Step.of(slots, [noise], noise[:, 0], status, group=self._groups[slots])
