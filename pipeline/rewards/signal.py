"""What a learner asks of a reward signal."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import BeforeValidator
from torch import Tensor, nn

from pipeline.data.arrays import Array
from pipeline.data.specs import BehaviorSpec
from pipeline.data.state import Stateful
from pipeline.data.table import Table
from pipeline.errors import choices
from pipeline.nets.adam import Adam
from pipeline.nets.batch import read, tensor
from pipeline.nets.preprocessing import ActionPreprocessor, preprocessor_for
from pipeline.nets.settings import BodySettings
from pipeline.settings.base import NonNegative, Share, invalid
from pipeline.settings.components import Component, as_declared_by_target
from pipeline.settings.defaults import conf_file
from pipeline.settings.nested import merged

Metrics = dict[str, float | Tensor]


class SignalSettings(Component):
    """The target is called as `target(settings, context)`."""

    makes = ("a reward signal", "reward", "update")

    gamma: Share
    strength: float


def _with_defaults(given: Any) -> Any:
    """A signal is on once it is named, and off again if it is null."""
    if not isinstance(given, Mapping):
        return given
    known, signals = conf_file("blocks")["reward_signals"], {}
    for name, block in given.items():
        block = {} if block is True else block
        if name not in known and not (isinstance(block, Mapping) and "_target_" in block):
            raise invalid(name, f"there is no such signal. {choices(name, known)}")
        if block is not None:
            signals[name] = (
                merged(known.get(name, {}), block) if isinstance(block, Mapping) else block
            )
    if not signals:
        raise invalid("", "at least one signal is needed, or there is nothing to learn from.")
    return signals


Signals = Annotated[
    dict[str, Annotated[SignalSettings, BeforeValidator(as_declared_by_target(SignalSettings))]],
    BeforeValidator(_with_defaults),
]


@dataclass(frozen=True)
class SignalContext:
    """What the run tells a reward signal that it is about to make."""

    spec: BehaviorSpec
    seed: int
    device: torch.device


class RewardSignal(Stateful):
    """One stream of rewards. `rows` are always rows of `table` that have an outcome."""

    #: False for a reward that a termination does not end, such as novelty.
    episodic = True

    def __init__(self, settings: SignalSettings, context: SignalContext) -> None:
        self.gamma, self.strength = settings.gamma, settings.strength
        self.device = context.device

    def reward(self, table: Table, rows: Array) -> Tensor:
        """[rows] on the device: what each transition earns for the agent, times the strength."""
        raise NotImplementedError

    def group_reward(self, table: Table, rows: Array) -> Array:
        """[rows] what it earns for the group. Unlike `reward`, this is never pooled."""
        return np.zeros(len(rows), np.float32)

    def update_normalizers(self, table: Table, rows: Array) -> None:
        """See new rows, each once."""

    def update(self, table: Table, rows: Array) -> Metrics:
        """Learn from a minibatch."""
        return {}

    def check(self) -> None:
        """Raise NotFiniteError if learning has diverged."""


class Extrinsic(RewardSignal):
    """The environment's own reward."""

    def reward(self, table: Table, rows: Array) -> Tensor:
        return tensor(self.strength * table["reward"][table["next"][rows]], self.device)

    def group_reward(self, table: Table, rows: Array) -> Array:
        return np.asarray(self.strength * table["group_reward"][table["next"][rows]])


class LearnedSettings(SignalSettings):
    learning_rate: NonNegative
    network: BodySettings


class LearnedSignal(RewardSignal):
    """A signal with networks and a normaliser of its own."""

    saved: ClassVar[tuple[str, ...]] = ("networks", "adam")

    def __init__(
        self, settings: LearnedSettings, context: SignalContext, **networks: nn.Module
    ) -> None:
        super().__init__(settings, context)
        spec = context.spec
        self.inputs = preprocessor_for(spec, settings.network.normalize)
        self.actions = ActionPreprocessor(spec.actions)
        self.networks = nn.ModuleDict(dict(networks, inputs=self.inputs, actions=self.actions))
        self.networks.to(self.device)
        self.adam = Adam(p for p in self.networks.parameters() if p.requires_grad)
        self.learning_rate = settings.learning_rate

    def encode_obs(self, table: Table, rows: Array) -> tuple[Tensor, ...]:
        return tuple(self.inputs(read(table, table.sensors, rows, self.device)))

    def encode_actions(self, table: Table, rows: Array) -> Tensor:
        """[rows, width] the actions."""
        actions: Tensor = self.actions(*read(table, ("continuous", "discrete"), rows, self.device))
        return actions

    def update_normalizers(self, table: Table, rows: Array) -> None:
        self.inputs.update(table.obs, rows)

    def check(self) -> None:
        self.adam.check(f"the {type(self).__name__} reward")
