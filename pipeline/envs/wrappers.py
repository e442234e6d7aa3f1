"""Environments that stand around another: agent ids, and a policy for each agent."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.data.arrays import NONE, Array
from pipeline.data.specs import BehaviorSpec, Sensor
from pipeline.data.step import Actions, Step
from pipeline.envs.parameters import Parameters
from pipeline.envs.protocol import Environment, Seat, Tick
from pipeline.errors import PipelineError

AGENT_ID = "agent_id"


class Wrapper:
    """Changes the ticks that come out of an environment, and the actions that go in."""

    def __init__(self, env: Environment) -> None:
        self.env = env

    @property
    def specs(self) -> Mapping[str, BehaviorSpec]:
        return self.env.specs

    def tick(self, tick: Tick) -> Tick:
        return tick

    def actions(self, actions: Mapping[str, Actions]) -> Mapping[str, Actions]:
        """Before its first tick it passes them on as they are, as a resume needs."""
        return actions

    def set_parameters(self, parameters: Parameters) -> None:
        self.env.set_parameters(parameters)

    def reset(self) -> Tick:
        return self.tick(self.env.reset())

    def step(self, actions: Mapping[str, Actions]) -> Tick:
        return self.tick(self.env.step(self.actions(actions)))

    def close(self) -> None:
        self.env.close()


def layers(env: Environment) -> Iterator[Environment]:
    """From the outermost wrapper to the game."""
    while isinstance(env, Wrapper):
        yield env
        env = env.env
    yield env


def find(env: Environment, protocol: Any) -> Any:
    """The outermost layer that has this protocol, or None."""
    return next((layer for layer in layers(env) if isinstance(layer, protocol)), None)


def innermost_actions(env: Environment, actions: Mapping[str, Actions]) -> Mapping[str, Actions]:
    """As the game gets them. A checkpoint holds those, so no wrapper has anything to save."""
    for layer in layers(env):
        if isinstance(layer, Wrapper):
            actions = layer.actions(actions)
    return actions


class AgentIds(Wrapper):
    """Each agent also sees which one of its behaviour it is, one-hot."""

    def __init__(self, env: Environment, seats: Sequence[Seat]) -> None:
        super().__init__(env)
        self._count = len(seats)
        self._codes: dict[str, Array] = {}  # by behaviour, [seats, its own seats]
        self._specs = {}
        for name, spec in env.specs.items():
            own = [seat.behavior == name for seat in seats]
            self._codes[name] = np.eye(len(seats), dtype=np.float32)[:, own]
            sensors = _after_visible(spec, spec.sensors, Sensor(AGENT_ID, (sum(own),)))
            self._specs[name] = replace(spec, sensors=sensors)

    @property
    def specs(self) -> Mapping[str, BehaviorSpec]:
        return self._specs

    def tick(self, tick: Tick) -> Tick:
        steps = {}
        for name, step in tick.steps.items():
            seats = _seats_in(step, self._count, "agent_id")
            obs = _after_visible(self.env.specs[name], step.obs, self._codes[name][seats])
            steps[name] = replace(step, obs=obs)
        return replace(tick, steps=steps)


class OwnPolicies(Wrapper):
    """Each agent is a behaviour of its own, unless it is the only one of its behaviour already."""

    def __init__(self, env: Environment, seats: Sequence[Seat]) -> None:
        super().__init__(env)
        sizes = Counter(seat.behavior for seat in seats)
        self.seats = [
            seat._replace(behavior=seat.name) if sizes[seat.behavior] > 1 else seat
            for seat in seats
        ]
        #: For each of its behaviours, the game's.
        self._shared = {own.behavior: s.behavior for own, s in zip(self.seats, seats, strict=True)}
        self._specs = {own: env.specs[shared] for own, shared in self._shared.items()}
        self._asking: dict[str, Array] | None = None  # by the game's behaviour, [N] seats

    @property
    def specs(self) -> Mapping[str, BehaviorSpec]:
        return self._specs

    def tick(self, tick: Tick) -> Tick:
        steps, self._asking = {}, {}
        for name, step in tick.steps.items():
            seats = _seats_in(step, len(self.seats), "share_policy")
            self._asking[name] = seats[step.ended :]
            for seat in np.unique(seats).tolist():
                steps[self.seats[seat].behavior] = step[seats == seat]
        # A slot is any of a behaviour's agents' in turn, so a lost one is lost to them all.
        lost = {own: tick.lost[name] for own, name in self._shared.items() if name in tick.lost}
        return replace(tick, steps=steps, lost=lost)

    def actions(self, actions: Mapping[str, Actions]) -> Mapping[str, Actions]:
        if self._asking is None:
            return actions
        merged = {}
        for name, seats in self._asking.items():
            merged[name] = Actions.zeros(len(seats), self.env.specs[name])
            for seat in np.unique(seats).tolist():
                merged[name][seats == seat] = actions[self.seats[seat].behavior]
        return merged


def _after_visible(spec: BehaviorSpec, parts: Sequence[Any], new: Any) -> tuple[Any, ...]:
    """`parts`, one for each sensor, with `new` before those that only critics see."""
    visible = len(spec.for_policy.sensors)
    return (*parts[:visible], new, *parts[visible:])


def _seats_in(step: Step, count: int, key: str) -> Array:
    if step.seat is None or ((step.seat == NONE) | (step.seat >= count)).any():
        raise PipelineError(
            f"env.{key}: an agent has come that the environment did not list when it was made. "
            "List every agent in possible_agents. If a lesson adds agents, give env.kwargs the "
            "last lesson's value."
        )
    return step.seat
