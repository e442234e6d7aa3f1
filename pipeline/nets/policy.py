"""The policy network, or actor."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.data.arrays import Array
from pipeline.data.specs import BehaviorSpec
from pipeline.errors import PipelineError
from pipeline.nets.encoders import Body
from pipeline.nets.layers import linear
from pipeline.nets.lstm import LSTM, Sequences
from pipeline.nets.preprocessing import ActionPreprocessor, Normalizer, Preprocessor
from pipeline.nets.settings import NetworkSettings

Values = TypeVar("Values", Tensor, Array)
Squash = Literal["clip", "tanh"]
#: Under `clip`, a raw action of this size is the end of the range.
CLIP = 3.0


def check_steering(specs: Iterable[BehaviorSpec]) -> None:
    """For `steady_steering`, which would change nothing without a continuous action."""
    if not any(spec.actions.continuous for spec in specs):
        raise PipelineError(
            "steady_steering: it steadies continuous actions, and these agents have none. Leave it "
            "out. For agents that join the game later, give it to stage=export."
        )


class Policy(nn.Module):
    """Maps observations to [N, mean + log std + logits]: a Gaussian, and a softmax a branch.

    `squash` says how a raw Gaussian sample u becomes an action in -1..1. With `clip` it is
    clip(u, -3, 3) / 3 and the deviation is the same in every state, as in ML-Agents' PPO. With
    `tanh` the deviation depends on the state, as in SAC.

    A `greedy` policy's logits are Q-values, so it plays the highest and does not sample.
    A `steady` one samples its continuous actions only to explore, and otherwise takes the mean.
    """

    steady = False

    def __init__(
        self, spec: BehaviorSpec, settings: NetworkSettings, squash: Squash, greedy: bool = False
    ) -> None:
        super().__init__()
        actions = spec.actions
        if not actions.continuous + actions.choices:
            raise PipelineError("The agent has no actions. Give it at least one.")
        hidden = {sensor.name for sensor in spec.sensors if sensor.role == "critic"}
        encoders = {name: path for name, path in settings.encoders.items() if name not in hidden}
        spec, settings = spec.for_policy, settings.model_copy(update={"encoders": encoders})
        self.spec, self.settings, self.squash, self.greedy = spec, settings, squash, greedy
        self.inputs = Preprocessor(spec.sensors, settings.normalize)
        self.actions = ActionPreprocessor(actions)
        self.body = Body(spec.sensors, settings)
        self.memory = LSTM(self.body.width, settings.memory_size) if settings.memory else None
        self.width = self.memory.width if self.memory else self.body.width
        self.mean = self.log_std = self.log_std_head = self.logits = None
        if actions.continuous:
            self.mean = linear(self.width, actions.continuous, 0.2)
            if squash == "tanh":
                self.log_std_head = linear(self.width, actions.continuous, 0.2)
            else:
                self.log_std = nn.Parameter(torch.zeros(1, actions.continuous))
                if actions.assumed_bounds:  # Those are generous, so explore by 1 in its units.
                    wide = torch.tensor(actions.reach / CLIP).clamp(min=1).log()
                    self.log_std.data -= wide * torch.tensor(actions.assumed_bounds).any(1)
        if actions.branches:
            self.logits = linear(self.width, actions.choices, 0.1)

    @property
    def device(self) -> torch.device:
        return self.actions.middle.device

    def start_with_std(self, std: float) -> None:
        """For a new `clip` policy, whose deviation is a third on -1..1 unless this is called."""
        if self.log_std is not None:
            self.log_std.data += math.log(std * CLIP)

    @property
    def is_blank(self) -> bool:
        """Whether its normalisers have yet to see a row."""
        return not any(m.totals.any() for m in self.modules() if isinstance(m, Normalizer))

    def forward(
        self, inputs: Sequence[Tensor], sequences: Sequences | None, memory: Tensor | None
    ) -> Tensor:
        """Outputs for whole sequences of rows. `inputs` have been through `self.inputs`."""
        features = self.body(inputs)
        if self.memory is not None:
            features = self.memory(features, sequences, memory)
        return self._outputs(features)

    def routed(self, sequences: Sequences, obs: Sequence[Array], rows: Array) -> Sequences:
        """With what `forward` would work out in NumPy, for those `rows` of `obs`, worked out."""
        return sequences

    def step(self, obs: Sequence[Tensor], memory: Tensor) -> tuple[Tensor, Tensor]:
        """Outputs for one decision of each agent, from raw observations, and the next memory."""
        features = self.body(self.inputs(obs))
        if self.memory is not None:
            features, memory = self.memory.step(features, memory)
        return self._outputs(features), memory

    def _outputs(self, features: Tensor) -> Tensor:
        parts = []
        if self.mean is not None:
            mean = self.mean(features)
            if self.log_std_head is not None:
                parts += [mean, self.log_std_head(features).clamp(-20.0, 2.0)]
            elif self.log_std is not None:  # Not expand(): older Unity lacks its operators.
                parts += [mean, mean.detach() * 0.0 + self.log_std]
        if self.logits is not None:
            parts.append(self.logits(features))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def squashed(self, raw: Values) -> Values:
        """A raw Gaussian sample as an action in -1..1, for acting, learning and export alike."""
        if self.squash == "clip":
            clipped: Values = raw.clip(-CLIP, CLIP) / CLIP
            return clipped
        return raw.tanh() if isinstance(raw, Tensor) else np.asarray(np.tanh(raw))

    def to_checkpoint(self) -> dict[str, Any]:
        """All that `from_checkpoint` needs, as a checkpoint holds it."""
        return {
            "spec": dataclasses.asdict(self.spec),
            "network": self.settings.plain(),
            "squash": self.squash,
            "greedy": self.greedy,
            "steady": self.steady,
            "weights": self.state_dict(),
        }

    @classmethod
    def from_checkpoint(cls, saved: dict[str, Any]) -> Self:
        spec = BehaviorSpec.from_plain(saved["spec"])
        network = NetworkSettings.parse(saved["network"])
        with torch.random.fork_rng(devices=[]):  # Loading must not disturb a run's random state.
            policy = cls(spec, network, saved["squash"], saved.get("greedy", False))
        policy.load_state_dict(saved["weights"])
        policy.steady = saved.get("steady", False)
        return policy
