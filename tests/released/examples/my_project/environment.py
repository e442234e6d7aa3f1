"""An environment of your own: walk along a line to its right end."""

from collections.abc import Mapping

import numpy as np

from pipeline.data.specs import ActionSpec, BehaviorSpec, Sensor
from pipeline.data.step import TERMINATED, Actions, Step
from pipeline.envs.parameters import Parameters
from pipeline.envs.protocol import EnvSettings, Launch, Tick
from pipeline.settings import Count


class LineSettings(EnvSettings):
    length: Count


class Line:
    def __init__(self, settings: LineSettings, launch: Launch) -> None:
        self.specs = {
            "Walker": BehaviorSpec((Sensor("distance", (1,)),), ActionSpec(branches=(2,)))
        }
        self.length, self.parameters = settings.length, {}
        self.rng = np.random.default_rng(launch.seed)
        self.slots = np.arange(settings.num_envs)
        self.distance = np.zeros(settings.num_envs)

    def set_parameters(self, parameters: Parameters) -> None:
        self.parameters = parameters

    def reset(self) -> Tick:
        return Tick({"Walker": self.begin(self.slots)}, ticks=0)

    def step(self, actions: Mapping[str, Actions]) -> Tick:
        # Actions come in the order in which the agents asked for them.
        self.distance[self.asking] -= 2 * actions["Walker"].discrete[:, 0] - 1
        arrived, lost = self.distance <= 0, self.distance > 3 * self.length
        moved = self.report(self.slots, arrived - 0.01, (arrived | lost) * TERMINATED)
        step = Step.join([moved, self.begin(self.slots[arrived | lost])])
        self.asking = step.deciding.slot
        return Tick({"Walker": step}, ticks=len(self.slots))

    def close(self) -> None:
        pass

    def begin(self, slots: np.ndarray) -> Step:
        sampler = self.parameters.get("length")
        self.distance[slots] = sampler.draw(self.rng, len(slots)) if sampler else self.length
        self.asking = slots
        return self.report(slots, 0.0, 0)

    def report(
        self, slots: np.ndarray, reward: np.ndarray | float, status: np.ndarray | int
    ) -> Step:
        return Step.of(slots, [self.distance[slots, None].astype(np.float32)], reward, status)
