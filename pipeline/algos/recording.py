"""The part of an algorithm that runs in a collector: acting, and saying what is to be stored."""

from dataclasses import dataclass, field, replace
from typing import ClassVar

from pipeline.data.arrays import Array
from pipeline.data.episodes import StepInfo
from pipeline.data.state import Stateful
from pipeline.data.step import Actions, Step
from pipeline.data.table import Table
from pipeline.nets.players import Actor, Decision


@dataclass(slots=True)
class DecisionRecord:
    """What goes into the latest rows of N agents that have just decided."""

    slot: Array  # [N]
    actions: Actions
    version: int  # of the weights that chose them
    extra: dict[str, Array] = field(default_factory=dict)  # [N, ...] by the table's extra columns


class RecordingActor(Stateful):
    """Acts for the agents that learn. It writes nothing: the table may be on another machine."""

    saved: ClassVar[tuple[str, ...]] = ("actor",)

    def __init__(self, actor: Actor, table: Table) -> None:
        self.actor, self.spec, self.columns = actor, table.spec, table.extra
        self.version = 0  # of the weights that the actor has

    def to_store(self, step: Step, info: StepInfo) -> Step:
        """The step as the table is to hold it."""
        return step

    def act(self, step: Step, age: Array) -> tuple[Actions, DecisionRecord]:
        """Decide for agents that were just observed: what they do, and what is stored of that."""
        decision = self.actor.decide(step, age)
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
