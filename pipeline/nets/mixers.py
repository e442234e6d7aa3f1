"""Mixers, which make a team's Q from its members'. `algo.mixer` names one."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.data.specs import BehaviorSpec
from pipeline.errors import PipelineError
from pipeline.nets.encoders import Encoder
from pipeline.nets.layers import MLP, linear
from pipeline.nets.preprocessing import preprocessor_for
from pipeline.nets.settings import NetworkSettings

_MIXING_UNITS = 32  # As in the paper.


class Mixer(nn.Module):
    """The team's Q must not fall as a member's rises, since each member takes its own best."""

    def __init__(self, spec: BehaviorSpec, network: NetworkSettings) -> None:
        super().__init__()

    def forward(self, q: Tensor, present: Tensor, obs: Sequence[Tensor]) -> Tensor:
        """[M, K] each member's Q to [M]. `present` is 0 for padding, and `obs` are [M * K, ...]."""
        raise NotImplementedError


def check_monotonic(mixer: Mixer, present: Tensor, obs: Sequence[Tensor]) -> None:
    """Try a user's mixer on a minibatch, with a spread of Q. It leaves no trace on the run.

    Give it a target network, since one that has kept a tensor of a backward pass cannot be copied.
    """
    q = torch.arange(present.numel(), device=present.device).sin().view_as(present).requires_grad_()
    total = copy.deepcopy(mixer).eval()(q, present, obs)
    (slopes,) = torch.autograd.grad(total.sum(), q, materialize_grads=True)
    if (slopes * present).min() < -1e-4 * slopes.abs().max():
        raise PipelineError(
            f"{type(mixer).__name__}: the team's Q falls as a member's rises, so members that take "
            "their own best actions would harm the team. Make its weights on Q non-negative, as "
            "with abs() or softmax()."
        )


class SumMixer(Mixer):
    """VDN: the team's Q is the sum of its living members'."""

    def forward(self, q: Tensor, present: Tensor, obs: Sequence[Tensor]) -> Tensor:
        return (q * present).sum(1)


class MonotonicMixer(Mixer):
    """QMIX: two layers over the members' Q, with non-negative weights that hypernetworks make.

    The paper has a fixed list of agents. Here the state is the mean embedding of what the living
    members' critics may see, and a member's weights come from that and from its own embedding.
    """

    def __init__(self, spec: BehaviorSpec, network: NetworkSettings) -> None:
        super().__init__(spec, network)
        self.inputs = preprocessor_for(spec, network.normalize)
        self.encoder, width = Encoder(spec.sensors, network), network.hidden_units
        self.embed, self.state = MLP(self.encoder.width, width, 1), MLP(width + 1, width, 1)
        self.member_weights = linear(2 * width, _MIXING_UNITS, 0.3)
        self.team_weights = linear(width, 2 * _MIXING_UNITS + 1, 0.3)

    def forward(self, q: Tensor, present: Tensor, obs: Sequence[Tensor]) -> Tensor:
        embedded = self.embed(self.encoder(self.inputs(obs))).view(*q.shape, -1)  # [M, K, width]
        size = present.sum(1, keepdim=True)
        mean = (embedded * present[..., None]).sum(1) / size
        state = self.state(torch.cat([mean, size.log()], 1))
        w1 = self.member_weights(torch.cat([embedded, state[:, None].expand_as(embedded)], 2))
        b1, w2, b2 = self.team_weights(state).split(_MIXING_UNITS, 1)
        w1, w2 = self.non_negative(w1, w2)
        hidden = functional.elu(((q * present)[..., None] * w1).sum(1) + b1)
        total: Tensor = (hidden * w2).sum(1) + b2[:, 0]
        return total

    def non_negative(self, w1: Tensor, w2: Tensor) -> tuple[Tensor, Tensor]:
        """The weights of the two layers: [M, K, units], and [M, units]."""
        return w1.abs(), w2.abs()


class BoundedMixer(MonotonicMixer):
    """Its weights start as VDN's, and the team's Q moves at most twice as far as a member's.

    With no bound, the mixer's gain and the members' errors feed each other through the targets.
    """

    def non_negative(self, w1: Tensor, w2: Tensor) -> tuple[Tensor, Tensor]:
        return 2 * w1.sigmoid(), w2.softmax(1)
