"""The classes of `messages.proto`, from its compiled descriptor, which any protobuf can read."""

from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_FILES = descriptor_pb2.FileDescriptorSet.FromString(
    Path(__file__).with_suffix(".desc").read_bytes()
)
_POOL = descriptor_pool.DescriptorPool()
_POOL.Add(_FILES.file[0])


def _message(name: str) -> Any:
    descriptor = _POOL.FindMessageTypeByName(f"communicator_objects.{name}")
    return message_factory.GetMessageClass(descriptor)


UnityMessage = _message("UnityMessage")
AgentInfoList = _message("AgentInfoList")
AgentInfo = _message("AgentInfo")
MergedAgents = _message("MergedAgents")
AgentActionList = _message("AgentActionList")
BrainParameters = _message("BrainParameters")
DemonstrationMeta = _message("DemonstrationMeta")
AgentInfoActionPair = _message("AgentInfoActionPair")


def varint(number: int) -> bytes:
    """Seven bits to a byte, lowest first."""
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])


def field_header(number: int, length: int) -> bytes:
    """What comes before the `length` bytes of a message, string or packed field."""
    return varint(number << 3 | 2) + varint(length)
