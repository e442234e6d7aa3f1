"""Random network distillation (Burda et al. 2018): a reward for novel observations."""

import torch
from torch import Tensor

from pipeline.data.arrays import Array
from pipeline.data.table import Table
from pipeline.nets.encoders import Body
from pipeline.rewards.signal import LearnedSettings, LearnedSignal, Metrics, SignalContext


class RND(LearnedSignal):
    """Pays a predictor's error against a fixed random network.

    As in ML-Agents, and unlike in the paper, the reward is not divided by its running deviation.
    """

    episodic = False

    def __init__(self, settings: LearnedSettings, context: SignalContext) -> None:
        self.predictor = Body(context.spec.sensors, settings.network)
        self.target = Body(context.spec.sensors, settings.network).requires_grad_(False)
        super().__init__(settings, context, predictor=self.predictor, target=self.target)

    def _error(self, table: Table, rows: Array) -> Tensor:
        inputs = self.encode_obs(table, rows)
        return torch.square(self.predictor(inputs) - self.target(inputs)).sum(1)

    @torch.no_grad()
    def reward(self, table: Table, rows: Array) -> Tensor:
        return self.strength * self._error(table, rows)

    def update(self, table: Table, rows: Array) -> Metrics:
        loss = self._error(table, rows).mean()
        self.adam.minimise(loss, self.learning_rate)
        return {"Losses/RND Loss": loss.detach()}
