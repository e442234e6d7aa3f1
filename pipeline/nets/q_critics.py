"""SAC's critics."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pipeline.data.specs import BehaviorSpec
from pipeline.nets.encoders import Body, Encoder
from pipeline.nets.lstm import LSTM, Sequences
from pipeline.nets.preprocessing import Preprocessor
from pipeline.nets.settings import NetworkSettings
from pipeline.nets.twins import TwinShape


class QCritics(nn.Module):
    """Twin Q functions (Fujimoto et al. 2018) on one trunk.

    They take the continuous action as an input, and have an output for each discrete choice.
    """

    def __init__(
        self, spec: BehaviorSpec, network: NetworkSettings, streams: int, twins: TwinShape
    ) -> None:
        super().__init__()
        self.streams, self.inputs = streams, Preprocessor(spec.sensors, network.normalize)
        # An LSTM and goal conditioning need a body. Otherwise the twins are the whole network.
        goals = network.goal_conditioning_type == "hyper" and any(s.goal for s in spec.sensors)
        self.trunk = (Body if network.memory or goals else Encoder)(spec.sensors, network)
        self.memory = LSTM(self.trunk.width, network.memory_size) if network.memory else None
        inputs = (self.memory or self.trunk).width + spec.actions.continuous
        outputs = max(spec.actions.choices, 1) * streams
        self.twins = twins.build(inputs, outputs)

    def state(
        self, inputs: Sequence[Tensor], sequences: Sequences | None, memory: Tensor | None
    ) -> Tensor:
        """[N, features]. The LSTM starts blank, and burns in."""
        features: Tensor = self.trunk(inputs)
        if self.memory is not None and memory is not None:
            features = self.memory(features, sequences, torch.zeros_like(memory))
        return features

    def forward(
        self, state: Tensor, action: Tensor | None, both: bool = True, beside: Tensor | None = None
    ) -> Tensor:
        """[twins, N, choices or 1, streams], for continuous actions [N, continuous] in -1..1.

        `beside` holds the other side of the Bellman equation, `joined`, for batch norm.
        """
        q = self.twins(joined(state, action), both, beside)
        return torch.unflatten(q, 2, (-1, self.streams))


def joined(state: Tensor, action: Tensor | None) -> Tensor:
    return state if action is None else torch.cat([state, action], 1)
