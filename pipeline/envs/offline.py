"""The environment of a learner that needs none."""

from collections.abc import Mapping

from pipeline.data.specs import BehaviorSpec
from pipeline.data.step import Actions
from pipeline.envs.parameters import Parameters
from pipeline.envs.protocol import Tick


class NoEnvironment:
    """It has behaviours, but no agent ever reports."""

    def __init__(self, specs: Mapping[str, BehaviorSpec]) -> None:
        self.specs = specs

    def set_parameters(self, parameters: Parameters) -> None:
        """They are for evaluation, which has an environment of its own."""

    def reset(self) -> Tick:
        return Tick({}, 0)

    def step(self, actions: Mapping[str, Actions]) -> Tick:
        return Tick({}, 0)

    def close(self) -> None:
        """There is nothing to release."""
