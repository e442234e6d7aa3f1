"""The block `schedules`: numbers that move by themselves as a run trains."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from pydantic import TypeAdapter, ValidationError

from pipeline.settings.base import invalid
from pipeline.settings.nested import Block, Place, by_place

#: A schedule's value changes this many times in a run.
CHANGES = 200
_NUMBER, _POINTS = TypeAdapter(float), TypeAdapter(list[tuple[float, float]])


@dataclass(frozen=True)
class Schedule:
    """It begins at its setting's own value."""

    place: Place
    kind: str  # linear, cosine or points
    steps: tuple[float, ...]  # only for `points`
    values: tuple[float, ...]  # at those steps, or else the one at the end of the budget

    @classmethod
    def all_in(cls, block: Block) -> list[Self]:
        """Those of a block such as {"algo": {"beta": {"cosine": 0}}}. For a validator."""
        given = {".".join(place): value for place, value in by_place(block).items()}
        schedules = [cls._read(key, value) for key, value in given.items() if value is not None]
        places = [each.place for each in schedules]
        for each in schedules:
            if places.count(each.place) > 1:
                raise invalid(f"schedules.{each.key}", "it has two schedules. Set one to null.")
        return schedules

    @classmethod
    def _read(cls, key: str, value: Any) -> Self:
        *place, kind = key.split(".")
        try:
            if kind in ("linear", "cosine"):
                return cls(tuple(place), kind, (), (_NUMBER.validate_python(value),))
            if kind == "points" and (points := _POINTS.validate_python(value)):
                steps, values = zip(*points, strict=True)
                if (np.diff([0, *steps]) > 0).all():
                    return cls(tuple(place), "points", steps, values)
        except ValidationError:
            pass
        raise invalid(
            f"schedules.{key}",
            "a schedule is KEY.linear=END, KEY.cosine=END, or KEY.points=[[STEP,VALUE],...] with "
            "steps that rise from above 0.",
        )

    @property
    def key(self) -> str:
        return ".".join(self.place)

    def at(self, start: float, progress: float, budget: int) -> float:
        if self.kind == "points":
            return float(np.interp(progress * budget, [0, *self.steps], [start, *self.values]))
        share = progress if self.kind == "linear" else (1 - math.cos(math.pi * progress)) / 2
        return (1 - share) * start + share * self.values[-1]
