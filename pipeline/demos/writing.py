"""Writing `.demo` files as Unity's recorder does."""

import dataclasses
import io
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from google.protobuf.proto import serialize_length_prefixed
from PIL import Image

from pipeline.data.arrays import Array
from pipeline.data.specs import BehaviorSpec, Sensor
from pipeline.data.step import ACTIVE, TRUNCATED, Actions, Step
from pipeline.demos.parsing import HEADER_BYTES, SPEC_MARK, Demonstration
from pipeline.envs.unity import messages

_PROPERTIES = {"vector": [1], "categories": [1], "entities": [4, 1], "image": [1, 2, 2]}


class DemoWriter:
    """Takes the reports of one behaviour, and writes each agent's life whole once it has ended."""

    def __init__(self, path: Path, behavior: str, spec: BehaviorSpec) -> None:
        self.path, self._spec = path, spec
        self._name = re.sub(r"[^A-Za-z0-9 -]", "", behavior)[:12]
        self._lives: dict[int, list[bytes]] = {}
        self._last: dict[int, Actions] = {}
        self._blank = Actions.zeros(1, spec)[0:1]
        self.records = self.lives = 0
        self._reward = 0.0
        actions = spec.actions
        brain = messages.BrainParameters(
            brain_name=f"{behavior}?team=0",
            action_spec={
                "num_continuous_actions": actions.continuous,
                "num_discrete_actions": len(actions.branches),
                "discrete_branch_sizes": actions.branches,
                "action_descriptions": [SPEC_MARK + json.dumps(dataclasses.asdict(spec))],
            },
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("xb")
        self._file.write(self._header() + _delimited(brain))

    def add(self, step: Step, age: Array, actions: Actions, wanted: Array) -> None:
        """`actions` are the deciding agents'. Only lives that are `wanted` [N] are kept."""
        for index in np.flatnonzero(wanted).tolist():
            slot = int(step.slot[index])
            if not age[index]:  # The slot's last agent may have been lost with its worker.
                self._lives[slot], self._last[slot] = [], self._blank
            # As in Unity, a record holds the action that led to its observation.
            record = self._record(step, index, self._last.pop(slot, self._blank))
            self._lives.setdefault(slot, []).append(record)
            self._reward += float(step.reward[index] + step.group_reward[index])
            if step.status[index] == ACTIVE:
                self._last[slot] = actions[index - step.ended : index - step.ended + 1]
            else:
                life = self._lives.pop(slot)
                self._file.writelines(life)
                self.records, self.lives = self.records + len(life), self.lives + 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._file:
            self._file.seek(0)
            self._file.write(self._header())

    def _header(self) -> bytes:
        meta = messages.DemonstrationMeta(
            api_version=1,
            demonstration_name=self._name,
            number_steps=self.records,
            number_episodes=self.lives,
            mean_reward=self._reward / max(self.lives, 1),
        )
        return _delimited(meta).ljust(HEADER_BYTES, b"\0")

    def _record(self, step: Step, index: int, action: Actions) -> bytes:
        pairs = zip(self._spec.sensors, step.obs, strict=False)
        info = messages.AgentInfo(
            reward=float(step.reward[index]),
            group_reward=float(step.group_reward[index]),
            done=bool(step.status[index] != ACTIVE),
            max_step_reached=bool(step.status[index] == TRUNCATED),
            action_mask=[] if step.mask is None else np.logical_not(step.mask[index]).tolist(),
            observations=[_observation(sensor, values[index]) for sensor, values in pairs],
        )
        pair = messages.AgentInfoActionPair(
            agent_info=info.SerializeToString(),
            action_info={
                "continuous_actions": action.continuous[0].tolist(),
                "discrete_actions": action.discrete[0].tolist(),
            },
        )
        return _delimited(pair)


def write(demo: Demonstration) -> None:
    """To its own path."""
    with DemoWriter(demo.path, demo.behavior, demo.spec) as writer:
        ages = np.append(False, demo.status[:-1] == ACTIVE)  # All that matters is which are 0.
        for row in range(len(ages)):
            one = slice(row, row + 1)
            obs = [values[one] for values in demo.obs]
            step = Step.of([0], obs, demo.reward[one], demo.status[one])
            writer.add(step, ages[one], demo.actions[one], np.ones(1, bool))


def _delimited(message: Any) -> bytes:
    serialize_length_prefixed(message, data := io.BytesIO())
    return data.getvalue()


def _observation(sensor: Sensor, values: Array) -> dict[str, Any]:
    described: dict[str, Any] = {
        "name": sensor.name,
        "shape": sensor.shape,
        "dimension_properties": _PROPERTIES[sensor.kind],
        "observation_type": int(sensor.goal),
    }
    if sensor.dtype != "uint8":
        return described | {"float_data": {"data": values.ravel().tolist()}}
    spare = -len(values) % 3
    planes = np.pad(values, [(0, spare), (0, 0), (0, 0)])
    mapping: Sequence[int] = [*range(len(values)), *[-1] * spare]
    data = io.BytesIO()
    for rgb in np.split(planes, len(planes) // 3):
        Image.fromarray(rgb.transpose(1, 2, 0)).save(data, "PNG")
    return described | {
        "compression_type": 1,
        "compressed_data": data.getvalue(),
        "compressed_channel_mapping": mapping,
    }
