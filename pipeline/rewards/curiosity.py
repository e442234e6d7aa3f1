"""Curiosity (Pathak et al. 2017): the error in predicting what an action does."""

import torch
from torch import Tensor, nn

from pipeline.data.arrays import Array
from pipeline.data.table import Table
from pipeline.nets.encoders import Body
from pipeline.nets.layers import MLP, linear
from pipeline.rewards.signal import LearntSettings, LearntSignal, Metrics, Surroundings

_HIDDEN = 256


class Curiosity(LearntSignal):
    episodic = False

    def __init__(self, settings: LearntSettings, surroundings: Surroundings) -> None:
        self.spec = spec = surroundings.spec.actions
        self.body = Body(surroundings.spec.sensors, settings.network)
        state, action = self.body.width, spec.continuous + spec.choices
        self.ahead = nn.Sequential(MLP(state + action, _HIDDEN, 1), linear(_HIDDEN, state))
        self.inverse = nn.Sequential(MLP(2 * state, _HIDDEN, 1), linear(_HIDDEN, action))
        super().__init__(
            settings, surroundings, body=self.body, ahead=self.ahead, inverse=self.inverse
        )

    def _surprise(self, table: Table, rows: Array) -> tuple[Tensor, Tensor, Tensor]:
        """The forward model's error, both states side by side, and the action."""
        before, after = (self.body(self.seen(table, r)) for r in (rows, table["next"][rows]))
        action = self.done(table, rows)
        error = 0.5 * (self.ahead(torch.cat([before, action], 1)) - after).square().sum(1)
        return error, torch.cat([before, after], 1), action

    @torch.no_grad()
    def reward(self, table: Table, rows: Array) -> Tensor:
        # An untrained model's error says nothing.
        strength = self.strength if self.adam.steps else 0.0
        return (strength * self._surprise(table, rows)[0]).clamp(max=1.0)

    def update(self, table: Table, rows: Array) -> Metrics:
        error, states, action = self._surprise(table, rows)
        guess, size = self.inverse(states), self.spec.continuous
        inverse = (guess[:, :size] - action[:, :size]).square().sum()
        for span in self.spec.spans:
            chosen = action[:, size:][:, span]
            inverse = inverse - (guess[:, size:][:, span].log_softmax(1) * chosen).sum()
        forward, inverse = error.mean(), inverse / len(rows)
        self.adam.minimise(10 * (0.2 * forward + 0.8 * inverse), self.learning_rate)
        return {
            "Losses/Curiosity Forward Loss": forward.detach(),
            "Losses/Curiosity Inverse Loss": inverse.detach(),
        }
