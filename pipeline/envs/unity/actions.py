"""Actions, encoded for a whole list at once."""

from typing import Any

import numpy as np

from pipeline.data.arrays import Array
from pipeline.data.specs import ActionSpec
from pipeline.data.step import Actions
from pipeline.envs.unity.messages import field_header, varint
from pipeline.errors import PipelineError

_MOST_OUTPUTS = 2**16


def action_spec(brain: Any) -> ActionSpec:
    spec, old_sizes = brain.action_spec, tuple(brain.vector_action_size_deprecated)
    if spec.num_continuous_actions or spec.num_discrete_actions:
        found = ActionSpec(spec.num_continuous_actions, tuple(spec.discrete_branch_sizes))
    elif brain.vector_action_space_type_deprecated == 1:
        found = ActionSpec(sum(old_sizes[:1]))
    else:
        found = ActionSpec(0, old_sizes)
    impossible = found.continuous < 0 or min(found.branches, default=1) < 1
    if impossible or found.continuous + found.choices > _MOST_OUTPUTS:
        raise PipelineError(
            f"its actions ({found!s:.80}) are impossible, or more than {_MOST_OUTPUTS:,}. "
            "Check its Behavior Parameters."
        )
    return found


class ActionEncoder:
    """Writes an AgentActionList. All its records have one layout, so they are a matrix's rows."""

    def __init__(self, spec: ActionSpec, deprecated: bool) -> None:
        # Varints are padded to one width, which parsers accept.
        largest_choice = max(spec.branches, default=1) - 1
        width = len(varint(largest_choice))
        self._shifts = 7 * np.arange(width)
        self._more = np.where(np.arange(width) < width - 1, 0x80, 0)
        self._deprecated = deprecated  # Protocols before 1.3.0 read only field 1.
        lengths = {6: 4 * spec.continuous, 7: width * len(spec.branches)}
        if deprecated:
            lengths = {1: 4 * (spec.continuous + len(spec.branches))}
        body, ends = b"", {}
        for number, length in lengths.items():
            if length:
                body += field_header(number, length) + bytes(length)
                ends[number] = len(body)
        header = field_header(1, len(body))
        self._record = np.frombuffer(header + body, np.uint8)[None]
        self._places = {
            n: slice(len(header) + end - lengths[n], len(header) + end) for n, end in ends.items()
        }

    def encode(self, actions: Actions) -> bytes:
        records = self._record.repeat(len(actions.continuous), axis=0)
        for number, place in self._places.items():
            if number == 7:
                records[:, place] = self._varints(actions.discrete)
            else:
                floats = actions.continuous
                floats = np.hstack([floats, actions.discrete]) if self._deprecated else floats
                records[:, place] = np.ascontiguousarray(floats, "<f4").view(np.uint8)
        return records.tobytes()

    def _varints(self, discrete: Array) -> Array:
        if len(self._shifts) == 1:
            return discrete
        digits: Array = discrete[:, :, None] >> self._shifts & 0x7F | self._more
        return digits.reshape(len(discrete), -1)
