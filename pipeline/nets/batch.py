"""Rows of a table as tensors."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from pipeline.data.arrays import Array
from pipeline.data.table import Table


def tensor(array: Array, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device)


def picked(tensors: Iterable[Tensor], index: Tensor) -> tuple[Tensor, ...]:
    return tuple(values.index_select(0, index) for values in tensors)


@dataclass(slots=True)
class Batch:
    obs: tuple[Tensor, ...]  # [N, ...] for each sensor; images are still bytes
    mask: Tensor | None  # [N, choices]; None where everything is allowed
    continuous: Tensor  # [N, continuous] in the environment's units
    discrete: Tensor  # [N, branches]

    @classmethod
    def of(cls, table: Table, rows: Array | slice, device: torch.device) -> Self:
        mask = table["mask"][rows]
        return cls(
            tuple(tensor(values[rows], device) for values in table.obs),
            None if mask.all() else tensor(mask, device),
            tensor(table["continuous"][rows], device),
            tensor(table["discrete"][rows], device),
        )
