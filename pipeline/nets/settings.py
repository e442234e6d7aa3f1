"""The shape of a network."""

from typing import Annotated, Literal

from pydantic import Field

from pipeline.settings import Count, Settings


class BodySettings(Settings):
    hidden_units: Count
    num_layers: Count
    normalize: bool
    vis_encode_type: Literal["simple", "nature_cnn", "resnet", "match3", "fully_connected"]
    goal_conditioning_type: Literal["hyper", "none"]
    encoders: dict[str, str]


class MemorySettings(Settings):
    block = "memory"
    sequence_length: Count
    memory_size: Annotated[int, Field(ge=2, multiple_of=2)]


class NetworkSettings(BodySettings):
    memory: MemorySettings | None
    deterministic: bool

    @property
    def memory_size(self) -> int:
        return self.memory.memory_size if self.memory else 0

    @property
    def sequence_length(self) -> int:
        return self.memory.sequence_length if self.memory else 1
