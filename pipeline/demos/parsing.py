"""One `.demo` file. `docs/imitation.md` has the format."""

import io
import json
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.proto import parse_length_prefixed

from pipeline.data.arrays import Array
from pipeline.data.specs import ActionSpec, BehaviorSpec
from pipeline.data.step import ACTIVE, TERMINATED, TRUNCATED, Actions
from pipeline.envs.unity import messages
from pipeline.envs.unity.actions import action_spec
from pipeline.envs.unity.agents import split_key
from pipeline.envs.unity.observations import ObservationDecoder, Order
from pipeline.errors import PipelineError
from pipeline.system.memory import check_fits

log = logging.getLogger(__name__)

HEADER_BYTES = 33
#: Begins an action description that holds our whole spec: bounds and categories have no field.
SPEC_MARK = "pipeline.spec:"


@dataclass(frozen=True)
class Demonstration:
    """One agent's N records, in order. Each has the action that was taken at its observation."""

    path: Path
    behavior: str
    spec: BehaviorSpec
    obs: list[Array]
    mask: Array | None
    actions: Actions
    reward: Array
    status: Array


def parse(path: Path, order: Order = "auto") -> Demonstration:
    """A file does not name its package, so `order` says how that wrote uncompressed images."""
    try:
        with path.open("rb") as file:
            meta = _metadata(file.read(HEADER_BYTES))
            check_fits(path.stat().st_size, "it")
            return _parse(path, meta, io.BytesIO(file.read()), order)
    except PipelineError as error:
        raise PipelineError(f"{path}: {error}") from None
    except DecodeError:
        raise PipelineError(f"{path}: it is corrupt, or not a .demo file.") from None
    except OSError as error:
        raise PipelineError(f"{path}: {error.strerror}.") from None


def _next(kind: Any, data: io.BytesIO) -> Any:
    """The message that follows its length. None at the end, or where the file was cut short."""
    try:
        return parse_length_prefixed(kind, data)
    except (DecodeError, ValueError, OverflowError):
        if data.read(1):
            raise DecodeError from None
        return None


def _metadata(header: bytes) -> Any:
    if header.startswith(b"version https://git-lfs"):
        raise PipelineError("it is a Git LFS pointer. Run `git lfs pull` to get the recording.")
    meta = _next(messages.DemonstrationMeta, io.BytesIO(header))
    if len(header) < HEADER_BYTES or meta is None:
        raise PipelineError("it is not a .demo file, or its header is cut short.")
    if meta.api_version not in (0, 1) or meta.number_steps < 0:
        raise PipelineError(f"api_version: expected 0 or 1, found {meta.api_version}.")
    return meta


def _parse(path: Path, meta: Any, body: io.BytesIO, order: Order) -> Demonstration:
    brain, pairs = _next(messages.BrainParameters, body), list[Any]()
    while (pair := _next(messages.AgentInfoActionPair, body)) and pair.ByteSize():
        if not pair.agent_info:
            raise PipelineError(f"record {len(pairs)} is corrupt.")
        pairs.append(pair)
        # Read no further: Unity leaves a stray copy of the metadata at the end.
        if len(pairs) == meta.number_steps:
            break
    if not pairs:
        raise PipelineError(
            f"number_steps: expected {meta.number_steps} records, found none whole."
        )
    if len(pairs) != meta.number_steps:
        log.warning(
            "%s was cut short: number_steps is %d, and %d whole records were found. Using those.",
            *(path, meta.number_steps, len(pairs)),
        )

    data = b"".join(messages.field_header(1, len(p.agent_info)) + p.agent_info for p in pairs)
    agents, ours = messages.AgentInfoList.FromString(data).value, _own_spec(brain)
    decoder = ObservationDecoder(agents[0], "", "chw" if ours else order)
    spec = BehaviorSpec(decoder.sensors, action_spec(brain))
    row = sum(int(np.prod(s.shape)) * np.dtype(s.dtype).itemsize for s in spec.sensors)
    check_fits(len(pairs) * (row + 8 * (spec.actions.continuous + spec.actions.choices)), "it")
    obs, mask = decoder.decode(data, agents, spec.actions.choices)
    status = np.array(
        [(TRUNCATED if a.max_step_reached else TERMINATED) if a.done else ACTIVE for a in agents]
    )
    reward = np.array([agent.reward + agent.group_reward for agent in agents], np.float32)
    actions = _actions([pair.action_info for pair in pairs], status, spec)
    for name, values in [("reward", reward), ("action", actions.continuous)] + [
        (f"observation '{s.name}'", values) for s, values in zip(spec.sensors, obs, strict=True)
    ]:
        if not np.isfinite(values).all():
            raise PipelineError(f"{name}: expected numbers, found a NaN or an infinity.")
    if ours and not ours.difference(spec):
        sensors = zip(ours.sensors, spec.sensors, strict=True)
        spec = replace(ours, sensors=tuple(replace(a, dtype=b.dtype) for a, b in sensors))
    return Demonstration(
        path, split_key(brain.brain_name)[0], spec, obs, mask, actions, reward, status
    )


def _own_spec(brain: Any) -> BehaviorSpec | None:
    for text in brain.action_spec.action_descriptions:
        if text.startswith(SPEC_MARK):
            try:
                return BehaviorSpec.from_plain(json.loads(text.removeprefix(SPEC_MARK)))
            except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
                raise PipelineError("its description of the behaviour is corrupt.") from None
    return None


def _values(action: Any) -> list[float]:
    current = [*action.continuous_actions, *action.discrete_actions]
    return current or list(action.vector_actions_deprecated)


def _actions(recorded: list[Any], status: Array, spec: BehaviorSpec) -> Actions:
    """Unity saves a record before it decides, so the action taken there is in the next record.

    Old converted samples have it in the same one. They are known by an empty last action.
    """
    wanted: ActionSpec = spec.actions
    values, width = list(map(_values, recorded)), wanted.continuous + len(wanted.branches)
    late = int(bool(values[-1]))
    table = np.zeros((len(values), width))
    for row in np.flatnonzero(status[:-1] == ACTIVE):
        if len(values[row + late]) != width:
            raise PipelineError(
                f"the action in record {row + late}: expected {width} values ({wanted}), "
                f"found {len(values[row + late])}."
            )
        table[row] = values[row + late]
    discrete = table[:, wanted.continuous :]
    if not ((discrete >= 0) & (discrete < wanted.branches)).all():
        raise PipelineError(f"discrete actions: expected choices within {list(wanted.branches)}.")
    return Actions(table[:, : wanted.continuous].astype(np.float32), discrete.astype(np.int64))
