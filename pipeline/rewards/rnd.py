"""Random network distillation (Burda et al. 2018): novelty is a fixed network's surprise."""

import torch
from torch import Tensor

from pipeline.data.arrays import Array
from pipeline.data.table import Table
from pipeline.nets.encoders import Body
from pipeline.rewards.signal import LearntSettings, LearntSignal, Metrics, Surroundings


class RND(LearntSignal):
    episodic = False

    def __init__(self, settings: LearntSettings, surroundings: Surroundings) -> None:
        self.predictor = Body(surroundings.spec.sensors, settings.network)
        self.frozen = Body(surroundings.spec.sensors, settings.network).requires_grad_(False)
        super().__init__(settings, surroundings, predictor=self.predictor, frozen=self.frozen)

    def _error(self, table: Table, rows: Array) -> Tensor:
        inputs = self.seen(table, rows)
        return (self.predictor.forward(inputs) - self.frozen.forward(inputs)).square().sum(1)

    @torch.no_grad()
    def reward(self, table: Table, rows: Array) -> Tensor:
        return self.strength * self._error(table, rows)

    def update(self, table: Table, rows: Array) -> Metrics:
        loss = self._error(table, rows).mean()
        self.adam.minimise(loss, self.learning_rate)
        return {"Losses/RND Loss": loss.detach()}
