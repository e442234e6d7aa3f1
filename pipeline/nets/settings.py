"""The shape of a network."""

from typing import Annotated, Literal

from pydantic import Field

from pipeline.settings.base import Count, Fixed, Settings


class BodySettings(Settings):
    hidden_units: Fixed[Count]
    num_layers: Fixed[Count]
    normalize: Fixed[bool]
    vis_encode_type: Fixed[Literal["simple", "nature_cnn", "resnet", "match3", "fully_connected"]]
    goal_conditioning_type: Fixed[Literal["hyper", "none"]]
    encoders: Fixed[dict[str, str]]


class MemorySettings(Settings):
    block = "memory"
    sequence_length: Count
    memory_size: Fixed[Annotated[int, Field(ge=2, multiple_of=2)]]


class NetworkSettings(BodySettings):
    memory: Fixed[MemorySettings | None]
    deterministic: bool

    @property
    def memory_size(self) -> int:
        return self.memory.memory_size if self.memory else 0

    @property
    def sequence_length(self) -> int:
        return self.memory.sequence_length if self.memory else 1
