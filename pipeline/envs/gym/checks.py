"""Whether a game's observations keep to their declared spaces."""

import logging
from typing import Any

import numpy as np
from gymnasium import spaces

from pipeline.data.arrays import Array
from pipeline.data.specs import Sensor
from pipeline.envs.gym.observations import Part
from pipeline.errors import PipelineError

log = logging.getLogger(__name__)
_FIRST_TICKS = 100


class BoxCheck:
    """Looks at a Box's first values. Only an image of bytes is harmed by being out of bounds."""

    def __init__(self, part: Part, sensor: Sensor) -> None:
        self._name, self._space, self._as_bytes = part.name, part.space, sensor.dtype == "uint8"
        self.ticks_left = _FIRST_TICKS if isinstance(part.space, spaces.Box) else 0

    def check(self, given: Any) -> None:
        """`given` is [N, ...], as the game has it."""
        assert isinstance(self._space, spaces.Box)
        self.ticks_left -= 1
        low, high = self._space.low, self._space.high
        values = np.asarray(given).reshape(len(given), *low.shape)
        if self._as_bytes and values.dtype != np.uint8:
            self._check_bytes(values)
        slack = 1e-3 * np.minimum(abs(high.astype(float)), abs(low.astype(float))) + 1e-3
        if len(outside := np.argwhere((values < low - slack) | (values > high + slack))):
            row, place = outside[0][0], tuple(outside[0][1:])
            self.ticks_left = 0
            log.warning(
                "Observation '%s' has the value %g, where its space goes from %g to %g. It is "
                "used as it is.",
                *(self._name, values[row][place], low[place], high[place]),
            )

    def _check_bytes(self, values: Array) -> None:
        fractions = values[values % 1 != 0] if values.max() <= 1 else values[:0]
        wrong = np.append(values[(values < 0) | (values >= 256)], fractions)
        if len(wrong):
            raise PipelineError(
                f"Observation '{self._name}' has the value {wrong[0]:g}, but its space is of "
                "bytes, whole numbers from 0 to 255. Give it bytes, or declare the range that it "
                "has, as in Box(0, 1, shape, float32)."
            )


class CodeCheck:
    """A code outside its space is read as no code. So one such is harmless, and two look alike."""

    def __init__(self, sensor: Sensor) -> None:
        self._name = sensor.name
        self._first, self._stop = np.array(sensor.choices, np.float32).reshape(-1, 2).T
        self._strays: dict[int, float] = {}  # by entry

    def check(self, codes: Array) -> None:
        """`codes` is [N, entries]."""
        outside = (codes < self._first) | (codes >= self._stop)
        if not np.count_nonzero(outside):
            return
        for row, entry in np.argwhere(outside).tolist():
            value = float(codes[row, entry])
            where = (
                f"Observation '{self._name}' has the value {value:g}, where its space goes from "
                f"{self._first[entry]:g} to {self._stop[entry] - 1:g}."
            )
            if not self._strays:
                log.warning("%s It is read as none of those.", where)
            if (other := self._strays.setdefault(entry, value)) != value:
                raise PipelineError(
                    f"{where} It has also had {other:g}, and the policy cannot tell the two apart. "
                    "Widen the space."
                )
