"""Offline reinforcement learning: from recordings and their rewards, with no game."""

from typing import Any, Self, TypeVar

import numpy as np
from torch import Tensor

from pipeline.algos.base import LearnerContext
from pipeline.algos.cloning import cloning_loss
from pipeline.algos.replay import ReplayBatch
from pipeline.algos.sac import SAC, SACSettings
from pipeline.algos.settings import AlgoSettings
from pipeline.data.arrays import Array
from pipeline.errors import PipelineError
from pipeline.nets.distributions import Distribution
from pipeline.settings.base import NonNegative, invalid
from pipeline.settings.defaults import conf_file

#: `sac`'s settings about playing, which it does not do.
_UNREAD = (
    "buffer_size",
    "buffer_init_steps",
    "noise_hold",
    "save_replay_buffer",
    "recorded_share",
    "self_play",
)
_UPDATES_AT_ONCE = 32
AnySettings = TypeVar("AnySettings", bound=AlgoSettings)


class OfflineSettings(SACSettings):
    cloning_weight: NonNegative

    @property
    def is_offline(self) -> bool:
        return True

    def _check(self) -> None:
        super()._check()
        for key in _UNREAD:
            if getattr(self, key) != conf_file("algo/sac").get(key):
                raise invalid(key, "offline plays no game, so it does not read this. Leave it out.")


def _without_a_ring(settings: AnySettings) -> AnySettings:
    """The recordings get rows of their own, so the ring needs next to none."""
    changes = {"buffer_size": settings.batch_size, "save_replay_buffer": False}
    return settings.model_copy(update=changes)


class Offline(SAC):
    """TD3+BC (Fujimoto and Gu 2021): the policy climbs Q, and a cloning loss holds it to the data.

    Unlike in the paper it is built on SAC, whose stochastic policy also has discrete actions. So
    `sac` can go on in the game with the same policy and critics.
    """

    settings: OfflineSettings

    def __init__(self, settings: OfflineSettings, *parts: Any) -> None:
        """Its annotation says how the block of settings is checked."""
        super().__init__(settings, *parts)

    @classmethod
    def build(cls, settings: SACSettings, context: LearnerContext) -> Self:
        return super().build(_without_a_ring(settings), context)

    def reconfigure(self, settings: AlgoSettings) -> None:
        super().reconfigure(_without_a_ring(settings))

    def begin(self, has_weights: bool) -> None:
        super().begin(has_weights=True)  # Its own loss does the cloning.
        if not self.table.pinned:
            raise PipelineError("demos: they are all of other behaviours, or lack a sensor.")
        if not self.table["reward"].any():
            raise PipelineError("demos: every recorded reward is 0. Use algo=bc, which needs none.")

    @property
    def recorded_share(self) -> float:
        return 1.0

    def recent_rows(self) -> Array:
        return np.arange(self.table.pinned)

    def learn(self) -> dict[str, float]:
        """It counts the steps that these updates would follow in a game."""
        steps = round(_UPDATES_AT_ONCE * self.settings.steps_per_update)
        steps = min(max(steps, 1), self.max_steps - self.steps)
        self.steps += steps
        self.pending_updates = self.pending_updates + steps * self.update_rates
        return super().learn()

    def policy_loss(self, batch: ReplayBatch, alpha: Tensor) -> tuple[Tensor, Tensor]:
        loss, entropies = super().policy_loss(batch, alpha)
        policy, states = self.policy, batch.first
        distribution = Distribution(policy.spec.actions, states.outputs(policy), states.mask)
        cloning = cloning_loss(policy, distribution, *batch.taken, sample=False)
        return loss + self.settings.cloning_weight * cloning, entropies
