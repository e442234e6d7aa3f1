"""A mixer of your own for `qmix`: `algo.mixer=my_project.mixer.AttentionMixer`."""

from collections.abc import Sequence

from torch import Tensor, nn

from pipeline.data.specs import BehaviorSpec
from pipeline.nets.mixers import Mixer
from pipeline.nets.settings import NetworkSettings


class AttentionMixer(Mixer):
    """A weighted sum of the members' Q. A member's weight comes from its first sensor, a vector."""

    def __init__(self, spec: BehaviorSpec, network: NetworkSettings, units: int = 32) -> None:
        super().__init__(spec, network)
        size = spec.sensors[0].shape[0]
        self.score = nn.Sequential(nn.Linear(size, units), nn.ReLU(), nn.Linear(units, 1))

    def forward(self, q: Tensor, present: Tensor, obs: Sequence[Tensor]) -> Tensor:
        weights = 2 * self.score(obs[0]).view_as(q).sigmoid()  # [M, K], and never negative
        return (weights * q * present).sum(1)
