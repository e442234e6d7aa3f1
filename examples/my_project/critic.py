"""A critic of your own for `coma`: mean pooling over the group, in place of attention."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pipeline.data.credit import GroupCredit
from pipeline.data.specs import BehaviorSpec
from pipeline.nets.batch import tensor
from pipeline.nets.critics import Critic
from pipeline.nets.encoders import Encoder
from pipeline.nets.layers import MLP
from pipeline.nets.settings import NetworkSettings


class MeanCritic(Critic):
    outputs = 2  # The group's value, and then each agent's counterfactual baseline.
    credit = GroupCredit

    def __init__(self, spec: BehaviorSpec, network: NetworkSettings, streams: int) -> None:
        super().__init__(spec, network, streams)
        width, self.encoder = network.hidden_units, Encoder(spec.sensors, network)
        self.embed = MLP(self.encoder.width + self.actions.width, width, 1)
        self.mlp = MLP(width, width, network.num_layers)

    def features(
        self, inputs: Sequence[Tensor], actions: Tensor, credit: GroupCredit, rows: np.ndarray
    ) -> Tensor:
        members = credit.members[credit.moment[rows]]  # [N, K] rows of the table, padded with -1
        index = tensor(members, actions.device)
        present = (index >= 0)[..., None]
        obs = self.encoder([x[index.flatten()] for x in inputs]).unflatten(0, members.shape)

        def pooled(visible_actions: Tensor) -> Tensor:
            tokens = self.embed(torch.cat([obs, visible_actions], 2))  # [N, K, width]
            return self.mlp((tokens * present).sum(1) / present.sum(1))

        # The value sees no action. A baseline must see every action but the agent's own.
        others = tensor(members != rows[:, None], actions.device)[..., None]
        return torch.stack([pooled(0 * actions[index]), pooled(others * actions[index])], 1)
