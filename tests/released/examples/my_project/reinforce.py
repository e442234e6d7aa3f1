"""An algorithm of your own: REINFORCE (Williams 1992), for discrete actions."""

import numpy as np
import torch

from pipeline.algos.learner import Context, Learner
from pipeline.algos.settings import AlgoSettings
from pipeline.data.credit import Alone
from pipeline.data.returns import lambda_returns
from pipeline.data.table import Table
from pipeline.nets.adam import Adam
from pipeline.nets.batch import Batch, tensor
from pipeline.nets.distributions import Distribution
from pipeline.settings import Share


class ReinforceSettings(AlgoSettings):
    gamma: Share


class Reinforce(Learner):
    saved = (*Learner.saved, "adam")  # What a checkpoint holds.

    def __init__(self, settings: ReinforceSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.settings, self.table = settings, Table(context.spec)
        self.adam = Adam(self.policy.parameters(), settings.max_grad_norm)

    def learn(self) -> dict[str, float]:
        table, rows = self.table, self.table.transitions()
        if len(rows) < self.settings.batch_size:
            return {}
        reward, no_value = table["reward"][table["next"]], np.zeros(len(table), np.float32)
        returns = lambda_returns(
            table, Alone(table), reward, no_value, gamma=self.settings.gamma, lambd=1.0
        )[rows]
        batch = Batch.of(table, rows, self.device)
        outputs = self.policy(self.policy.inputs(batch.obs), None, None)
        choice = Distribution(table.spec.actions, outputs, batch.mask)
        log_prob = torch.cat(choice.chosen(batch.discrete), 1).sum(1)
        loss = -(log_prob * tensor(returns - returns.mean(), self.device)).mean()
        self.adam.minimise(loss, self.learning_rate)
        self.policy.inputs.learn(table.obs, rows)
        table.carry_over()
        return {"Losses/Policy Loss": loss.item()}
