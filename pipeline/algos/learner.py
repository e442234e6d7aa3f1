"""The first release's `Learner`, which acts and stores too. New code subclasses `base.Learner`."""

from typing import Any

import numpy as np

from pipeline.algos import base
from pipeline.algos.recording import RecordingActor
from pipeline.algos.settings import AlgoSettings
from pipeline.aliases import released_names
from pipeline.data.arrays import Array
from pipeline.data.episodes import StepInfo
from pipeline.data.step import Actions, Step
from pipeline.data.table import Table
from pipeline.nets.players import Actor
from pipeline.nets.policy import Policy, Squash


class Learner(base.Learner):
    """It builds its own policy, and is its own recording actor."""

    saved = (*base.Learner.saved, "actor")

    def __init__(
        self, settings: AlgoSettings, context: base.LearnerContext, squash: Squash = "clip"
    ) -> None:
        policy = Policy(context.spec, settings.network, squash).to(context.device)
        super().__init__(settings, context, policy, Table(context.spec))
        self.rng = np.random.default_rng(context.seed)
        self.actor = Actor(policy, self.new_seed(), settings.network.deterministic)

    @classmethod
    def build(cls, settings: Any, context: base.LearnerContext) -> "Learner":
        return cls(settings, context)

    def new_seed(self) -> int:
        return int(self.rng.integers(2**63))

    def observe(self, step: Step, entry: StepInfo) -> int:
        return super().receive(self.table.add(step, entry))

    def act(self, step: Step, age: Array) -> Actions:
        decision = self.actor.decide(step, age)
        self.table.decide(step.slot, decision.actions, memory=decision.memory)
        return decision.actions

    def demonstrated(self, arena: Array) -> Array | None:
        return None

    def recording_actor(self, actor: Actor) -> RecordingActor:
        return _Forwarding(self)


class _Forwarding(RecordingActor):
    saved = ()

    def __init__(self, learner: Learner) -> None:
        super().__init__(learner.actor, learner.table)
        self._learner = learner

    def observe(self, step: Step, info: StepInfo) -> slice:
        self.table = self._learner.table
        self._learner.observe(step, info)
        return slice(0)  # It has counted them itself.

    def act(self, step: Step, age: Array) -> Actions:
        return self._learner.act(step, age)

    def demonstrated(self, arena: Array) -> Array | None:
        return self._learner.demonstrated(arena)


__getattr__ = released_names(__name__)
