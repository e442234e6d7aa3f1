"""Making an environment in this process, with the wrappers that its settings ask for."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np

from pipeline.envs.protocol import EnvContext, Environment, EnvSettings, ListsAgents
from pipeline.envs.wrappers import AGENT_ID, AgentIds, OwnPolicies
from pipeline.errors import PipelineError


def build_environment(settings: EnvSettings, context: EnvContext) -> Environment:
    # Many games draw from these, and not from the generator that their `reset` seeds.
    random.seed(context.seed)
    np.random.seed(context.seed)
    game: Environment = settings.model_copy(deep=True).build(context)  # It may change its kwargs.
    env = game
    if isinstance(game, ListsAgents):
        if settings.agent_id:
            env = AgentIds(env, game.seats)
        if not settings.share_policy:
            env = OwnPolicies(env, game.seats)
    if problem := _setting_without_effect(settings, env, isinstance(game, ListsAgents)):
        env.close()
        raise PipelineError(f"env.{problem}.")
    return env


@contextlib.contextmanager
def global_generators_restored() -> Iterator[None]:
    """For play that must leave no trace in a run's random numbers."""
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


def _setting_without_effect(settings: EnvSettings, env: Environment, listed: bool) -> str | None:
    sensors = [sensor for spec in env.specs.values() for sensor in spec.sensors]
    has_state = settings.critic_sensor_names or any(s.role == "critic" for s in sensors)
    unnumbered = f"{settings.label} does not number its agents"
    if settings.global_state and not has_state:
        return (
            f"global_state: {settings.label} declares no state. For Unity, set env.critic_sensors"
        )
    if settings.agent_id and all(sensor.name != AGENT_ID for sensor in sensors):
        return f"agent_id: {unnumbered}. Have each observe its own number"
    if not (settings.share_policy or listed):
        return f"share_policy: {unnumbered}. Give each its own behaviour"
    return None
