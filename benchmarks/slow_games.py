"""A Gymnasium game that takes 1 ms for each decision, as a real one might, but uses no core."""

import time
from collections.abc import Mapping

from pipeline.data.step import Actions
from pipeline.envs.gym import making as gym
from pipeline.envs.gym.third_party import ArenaSettings
from pipeline.envs.protocol import EnvContext, Environment, Tick


def make(settings: ArenaSettings, context: EnvContext) -> Environment:
    env = gym.make(settings, context)
    step = env.step

    def slow_step(actions: Mapping[str, Actions]) -> Tick:
        time.sleep(0.001 * sum(len(each.discrete) for each in actions.values()))
        return step(actions)

    env.step = step if context.scoring else slow_step
    return env
