"""The part of an algorithm that runs in a collector: acting, and saying what is to be stored."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from pipeline.data.arrays import Array, grown, required_length
from pipeline.data.episodes import StepInfo
from pipeline.data.specs import ActionSpec
from pipeline.data.state import Stateful
from pipeline.data.step import Actions, Step
from pipeline.data.table import Table
from pipeline.nets.players import Actor, Decision, draw_noise


@dataclass(slots=True)
class DecisionRecord:
    """What goes into the latest rows of N agents that have just decided."""

    slot: Array  # [N]
    actions: Actions
    version: int  # of the weights that chose them
    extra: dict[str, Array] = field(default_factory=dict)  # [N, ...] by the table's extra columns


class HeldNoise(Stateful):
    """Keeps each agent's exploration noise for k decisions, with a chance in proportion to 1/k.

    Each action still follows the policy's distribution, but an agent now and then keeps pushing
    one way, which fresh noise almost never does (Dabney et al. 2021).
    """

    saved = ("noise", "left")

    def __init__(self, spec: ActionSpec, longest: int) -> None:
        self._spec = spec
        self.noise = np.zeros((0, spec.continuous + spec.choices), np.float32)  # by slot
        self.left = np.zeros(0, np.int64)  # by slot, the decisions that it is still kept for
        chances = 1 / np.arange(1, longest + 1)
        self._cumulative = chances.cumsum() / chances.sum()

    def draw(self, rng: np.random.Generator, slot: Array, age: Array) -> Array:
        slots = required_length(slot)
        self.noise, self.left = grown(self.noise, slots), grown(self.left, slots)
        due = slot[(self.left[slot] == 0) | (age == 0)]
        self.noise[due] = draw_noise(rng, len(due), self._spec)
        self.left[due] = 1 + self._cumulative.searchsorted(rng.random(len(due)))
        self.left[slot] -= 1
        return np.asarray(self.noise[slot])


class RecordingActor(Stateful):
    """Acts for the agents that learn. It writes nothing: the table may be on another machine."""

    saved: ClassVar[tuple[str, ...]] = ("actor", "held")

    def __init__(self, actor: Actor, table: Table, noise_hold: int = 1) -> None:
        self.actor, self.spec, self.columns = actor, table.spec, table.extra
        self.held = HeldNoise(self.spec.actions, noise_hold) if noise_hold > 1 else None
        self.version = 0  # of the weights that the actor has

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A resume may have changed `noise_hold`."""
        super().load_state_dict(state | {"held": self.held and state.get("held")})

    def to_store(self, step: Step, info: StepInfo) -> Step:
        """The step as the table is to hold it."""
        return step

    def act(self, step: Step, age: Array) -> tuple[Actions, DecisionRecord]:
        """Decide for agents that were just observed: what they do, and what is stored of that."""
        noise = self.held.draw(self.actor.rng, step.slot, age) if self.held else None
        decision = self.actor.decide(step, age, noise)
        return decision.actions, self.record_of(step, decision)

    def record_of(self, step: Step, decision: Decision) -> DecisionRecord:
        offered = {"raw": decision.raw, "outputs": decision.outputs, "memory": decision.memory}
        kept = {name: offered[name] for name in self.columns if name in offered}
        return DecisionRecord(step.slot, decision.actions, self.version, kept)

    def demonstrated(self, arena: Array) -> Array | None:
        """Which of these arenas a teacher plays, if any. Their rewards are reported apart."""
        return None


class GroupRecordingActor(RecordingActor):
    """Stores what a group has gained, since pooling its members' copies would count it again."""

    def to_store(self, step: Step, info: StepInfo) -> Step:
        if (shaped := step.shaped) is not None:  # [N, 2]: the agent's reward, and the group's
            shaped = shaped.copy()
            shaped[:, 1] -= step.group_reward - info.group_gain
        return replace(step, group_reward=info.group_gain, shaped=shaped)
