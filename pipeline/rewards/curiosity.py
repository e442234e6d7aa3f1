"""Curiosity (Pathak et al. 2017): the error in predicting what an action does."""

import torch
from torch import Tensor, nn

from pipeline.data.arrays import Array
from pipeline.data.table import Table
from pipeline.nets.encoders import Body
from pipeline.nets.layers import MLP, linear
from pipeline.rewards.signal import LearnedSettings, LearnedSignal, Metrics, SignalContext

_HIDDEN = 256


class Curiosity(LearnedSignal):
    """The intrinsic curiosity module. As in ML-Agents, a step's reward is at most 1."""

    episodic = False

    def __init__(self, settings: LearnedSettings, context: SignalContext) -> None:
        self.spec = spec = context.spec.actions
        self.body = Body(context.spec.sensors, settings.network)
        state, action = self.body.width, spec.continuous + spec.choices
        self.forward_model = nn.Sequential(MLP(state + action, _HIDDEN, 1), linear(_HIDDEN, state))
        self.inverse_model = nn.Sequential(MLP(2 * state, _HIDDEN, 1), linear(_HIDDEN, action))
        super().__init__(
            settings,
            context,
            body=self.body,
            forward_model=self.forward_model,
            inverse_model=self.inverse_model,
        )

    def _prediction_error(self, table: Table, rows: Array) -> tuple[Tensor, Tensor, Tensor]:
        """The forward model's error, both states side by side, and the action."""
        before, after = (self.body(self.encode_obs(table, r)) for r in (rows, table["next"][rows]))
        action = self.encode_actions(table, rows)
        error = 0.5 * (self.forward_model(torch.cat([before, action], 1)) - after).square().sum(1)
        return error, torch.cat([before, after], 1), action

    @torch.no_grad()
    def reward(self, table: Table, rows: Array) -> Tensor:
        # An untrained model's error says nothing.
        strength = self.strength if self.adam.steps else 0.0
        return (strength * self._prediction_error(table, rows)[0]).clamp(max=1.0)

    def update(self, table: Table, rows: Array) -> Metrics:
        error, states, action = self._prediction_error(table, rows)
        predicted, size = self.inverse_model(states), self.spec.continuous
        inverse = (predicted[:, :size] - action[:, :size]).square().sum()
        for span in self.spec.spans:
            chosen = action[:, size:][:, span]
            inverse = inverse - (predicted[:, size:][:, span].log_softmax(1) * chosen).sum()
        forward, inverse = error.mean(), inverse / len(rows)
        self.adam.minimise(10 * (0.2 * forward + 0.8 * inverse), self.learning_rate)
        return {
            "Losses/Curiosity Forward Loss": forward.detach(),
            "Losses/Curiosity Inverse Loss": inverse.detach(),
        }
