"""Side channels: small messages that travel with each exchange."""

import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Literal, Protocol
from uuid import UUID

import numpy as np

from pipeline.envs.parameters import Constant, Gaussian, MultiRange, Parameters, Uniform
from pipeline.envs.protocol import Statistic
from pipeline.envs.unity.settings import EngineSettings
from pipeline.errors import PipelineError

ENGINE = UUID("e951342c-4f7e-11ea-b238-784f4387d1f7")
PARAMETERS = UUID("534c891e-810f-11ea-a9d0-822485860400")
STATISTICS = UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520")
_HEADER = struct.Struct("<16si")
_AGGREGATIONS: dict[int, Literal["latest", "sum", "distribution"]] = {
    1: "latest",
    2: "sum",
    3: "distribution",
}


class SideChannel(Protocol):
    """A user's own, named in `env.side_channels`. Each worker makes one, given its index."""

    channel_id: UUID

    def receive(self, payload: bytes) -> None: ...

    def outgoing(self) -> Iterable[bytes]:
        """The payloads to send with the next command."""


def frame(channel: UUID, payload: bytes) -> bytes:
    return _HEADER.pack(channel.bytes_le, len(payload)) + payload


def frames(data: bytes) -> Iterator[tuple[UUID, bytes]]:
    end = 0
    while end < len(data):
        start = end + _HEADER.size
        channel, length = _HEADER.unpack_from(data, end) if start <= len(data) else (b"", -1)
        end = start + length
        if length < 0 or end > len(data):
            raise PipelineError("it sent a malformed side-channel message.")
        yield UUID(bytes_le=channel), data[start:end]


def engine_frames(engine: EngineSettings) -> bytes:
    payloads = (
        struct.pack("<iii", 0, engine.width, engine.height),
        struct.pack("<ii", 1, engine.quality_level),
        struct.pack("<if", 2, engine.time_scale),
        struct.pack("<ii", 3, engine.target_frame_rate),
        struct.pack("<ii", 4, engine.capture_frame_rate),
    )
    return b"".join(frame(ENGINE, payload) for payload in payloads)


def parameter_frames(parameters: Parameters, seed: int, worker: int) -> bytes:
    """Unity does the sampling. Each worker gets its own seeds, to draw different values."""
    data = b""
    for name, sampler in parameters.items():
        key = name.encode()
        own_seed = zlib.crc32(key, seed % 2**32) if sampler.seed == -1 else sampler.seed + worker
        sampled = struct.pack("<ii", 1, own_seed % 2**31)
        match sampler:
            case Constant():
                value = struct.pack("<if", 0, sampler.value)
            case Uniform():
                value = sampled + struct.pack("<iff", 0, sampler.min_value, sampler.max_value)
            case Gaussian():
                value = sampled + struct.pack("<iff", 1, sampler.mean, sampler.st_dev)
            case MultiRange():
                bounds = np.array(sampler.intervals, "<f4")
                value = sampled + struct.pack("<ii", 2, bounds.size) + bounds.tobytes()
        data += frame(PARAMETERS, struct.pack("<i", len(key)) + key + value)
    return data


def read_statistic(payload: bytes) -> Statistic:
    length = int.from_bytes(payload[:4], "little")
    name = payload[4 : 4 + length].decode(errors="replace")
    # What is missing at the end of a payload has its default, zero.
    value, aggregation = struct.unpack_from("<fi", payload[4 + length :] + bytes(8))
    return Statistic(name, np.array([value]), None, _AGGREGATIONS.get(aggregation, "mean"))
