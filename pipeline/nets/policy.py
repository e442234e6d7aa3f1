"""The actor."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from pipeline.data.specs import BehaviorSpec
from pipeline.errors import PipelineError
from pipeline.nets.encoders import Body
from pipeline.nets.inputs import ActionInputs, Inputs
from pipeline.nets.layers import linear
from pipeline.nets.memory import Memory, Runs
from pipeline.nets.settings import NetworkSettings

Squash = Literal["clip", "tanh"]
#: Under `clip`, a raw action of this size is the end of the range.
CLIP = 3.0


class Policy(nn.Module):
    """Its outputs are [N, mean + log std + logits].

    `squash` says how a raw Gaussian sample becomes an action in -1..1. With `clip` it is
    clip(u, -3, 3) / 3 and the spread is the same in every state; with `tanh` it depends on it.
    """

    def __init__(self, spec: BehaviorSpec, settings: NetworkSettings, squash: Squash) -> None:
        super().__init__()
        actions = spec.actions
        if not actions.continuous + actions.choices:
            raise PipelineError("The agent has no actions. Give it at least one.")
        self.spec, self.settings, self.squash = spec, settings, squash
        self.inputs = Inputs(spec.sensors, settings.normalize)
        self.actions = ActionInputs(actions)
        self.body = Body(spec.sensors, settings)
        self.memory = Memory(self.body.width, settings.memory_size) if settings.memory else None
        self.width = self.memory.width if self.memory else self.body.width
        self.mean = self.log_std = self.spread = self.logits = None
        if actions.continuous:
            self.mean = linear(self.width, actions.continuous, 0.2)
            if squash == "tanh":
                self.spread = linear(self.width, actions.continuous, 0.2)
            else:
                self.log_std = nn.Parameter(torch.zeros(1, actions.continuous))
        if actions.branches:
            self.logits = linear(self.width, actions.choices, 0.1)

    @property
    def device(self) -> torch.device:
        return self.actions.middle.device

    @property
    def is_plain(self) -> bool:
        """Whether it is vectors, plain layers and any LSTM, on the CPU. That has faster paths."""
        vectors = all(sensor.kind in ("vector", "categories") for sensor in self.spec.sensors)
        extras = self.body.hyper or self.settings.encoders
        return vectors and not extras and self.device.type == "cpu"

    def forward(self, inputs: Sequence[Tensor], runs: Runs | None, memory: Tensor | None) -> Tensor:
        """Outputs for whole runs of rows. `inputs` have been through `self.inputs`."""
        features = self.body.forward(inputs)
        if self.memory is not None:
            features = self.memory(features, runs, memory)
        return self._outputs(features)

    def step(self, obs: Sequence[Tensor], memory: Tensor) -> tuple[Tensor, Tensor]:
        """Outputs for one decision of each agent, from raw observations, and the next memory."""
        features = self.body.forward(self.inputs.forward(obs))
        if self.memory is not None:
            features, memory = self.memory.step(features, memory)
        return self._outputs(features), memory

    def _outputs(self, features: Tensor) -> Tensor:
        parts = []
        if self.mean is not None:
            mean = self.mean.forward(features)
            if self.spread is not None:
                parts += [mean, self.spread.forward(features).clamp(-20.0, 2.0)]
            elif self.log_std is not None:  # Not expand(): older Unity lacks its operators.
                parts += [mean, mean.detach() * 0.0 + self.log_std]
        if self.logits is not None:
            parts.append(self.logits.forward(features))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def squashed(self, raw: Tensor) -> Tensor:
        return raw.tanh() if self.squash == "tanh" else raw.clamp(-CLIP, CLIP) / CLIP

    def described(self) -> dict[str, Any]:
        """All that `from_description` needs, as a checkpoint holds it."""
        return {
            "spec": dataclasses.asdict(self.spec),
            "network": self.settings.plain(),
            "squash": self.squash,
            "weights": self.state_dict(),
        }

    @classmethod
    def from_description(cls, described: dict[str, Any]) -> Self:
        spec = BehaviorSpec.from_plain(described["spec"])
        with torch.random.fork_rng(devices=[]):  # Loading must not disturb a run's random state.
            policy = cls(spec, NetworkSettings.parse(described["network"]), described["squash"])
        policy.load_state_dict(described["weights"])
        return policy
