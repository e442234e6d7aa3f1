"""The part of an algorithm that runs in a collector: acting, and writing rows."""

from dataclasses import replace
from typing import ClassVar

from pipeline.data.arrays import Array
from pipeline.data.episodes import StepInfo
from pipeline.data.step import Actions, Step
from pipeline.data.table import Table
from pipeline.nets.players import Actor
from pipeline.state import Stateful


class RecordingActor(Stateful):
    """Acts for the agents that learn, and writes what they see and do to a table."""

    saved: ClassVar[tuple[str, ...]] = ("actor",)

    def __init__(self, actor: Actor, table: Table) -> None:
        self.actor, self.table = actor, table
        self.version = 0  # of the weights that the actor has

    def observe(self, step: Step, info: StepInfo) -> slice:
        """Returns the new rows."""
        return self.table.add(step, info)

    def act(self, step: Step, age: Array) -> Actions:
        """Decide for agents that were just observed. The table's extra columns say what is kept."""
        decision = self.actor.decide(step, age)
        offered = {"raw": decision.raw, "outputs": decision.outputs, "memory": decision.memory}
        kept = {name: offered[name] for name in self.table.extra if name in offered}
        self.table.decide(step.slot, decision.actions, version=self.version, **kept)
        return decision.actions

    def demonstrated(self, arena: Array) -> Array | None:
        """Which of these arenas a teacher plays, if any. Their rewards are reported apart."""
        return None


class GroupRecordingActor(RecordingActor):
    """Stores what a group has gained, since pooling its members' copies would count it again."""

    def observe(self, step: Step, info: StepInfo) -> slice:
        if (shaped := step.shaped) is not None:  # [N, 2]: the agent's reward, and the group's
            shaped = shaped.copy()
            shaped[:, 1] -= step.group_reward - info.group_gain
        return self.table.add(replace(step, group_reward=info.group_gain, shaped=shaped), info)
