"""The keys of `conf/env/unity.yaml`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from pipeline.envs.protocol import EnvSettings
from pipeline.settings.base import Count, Fixed, NonNegative, Positive, Settings, invalid

Int32 = Annotated[int, Field(ge=-1, lt=2**31)]


class EngineSettings(Settings):
    width: Int32
    height: Int32
    quality_level: Int32
    time_scale: NonNegative
    target_frame_rate: Int32
    capture_frame_rate: Int32
    no_graphics: bool
    no_graphics_monitor: bool


class UnitySettings(EnvSettings):
    behaviors_may_come_late = copies_are_processes = groups_span_behaviors = True

    path: str | None
    args: tuple[str, ...]
    host: str | None
    base_port: Annotated[int, Field(ge=1, le=65535)] | None
    num_areas: Count
    engine: EngineSettings
    float_image_order: Literal["auto", "chw", "hwc"]
    max_message_mb: Positive
    critic_sensors: Fixed[tuple[str, ...]]
    side_channels: tuple[str, ...]

    @property
    def image_order(self) -> Literal["auto", "chw", "hwc"]:
        return self.float_image_order

    @property
    def critic_sensor_names(self) -> tuple[str, ...]:
        return self.critic_sensors

    @property
    def obstacle_to_copies(self) -> str | None:
        return None if self.path and not self.base_port else "so give env.path and no base_port"

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.path is None and self.num_envs > 1:
            raise invalid(
                "num_envs", "the Editor is one environment. Give a build's path for more."
            )
        if self.path is None and self.args:
            raise invalid("args", "only a build takes arguments. Give its path.")
        if self.extra_copies and (self.path is None or self.base_port):
            raise invalid("extra_copies", "this needs a build's path, and no base_port.")
        if self.num_workers:
            raise invalid("num_workers", "each build is a process already. Use num_envs.")
        if self.kwargs:
            raise invalid("kwargs", "a build takes args, or the curriculum's parameters.")
        return self
