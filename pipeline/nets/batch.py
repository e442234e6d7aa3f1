"""Rows of a table as tensors. A GPU keeps its own copy of the table, and is never waited for."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from pipeline.data.arrays import Array
from pipeline.data.table import Table
from pipeline.errors import PipelineError

#: Each table's columns on the GPU. The links stay on the host, where rows are chosen.
_COPIES: WeakKeyDictionary[Table, dict[str, Tensor]] = WeakKeyDictionary()


def tensor(array: Array, device: torch.device) -> Tensor:
    values = torch.from_numpy(array)
    if values.device == device:
        return values
    # A copy from memory that is not pinned would wait for all that the GPU has queued.
    return (values.pin_memory() if device.type == "cuda" else values).to(device, non_blocking=True)


def picked(tensors: Iterable[Tensor], index: Tensor) -> tuple[Tensor, ...]:
    return tuple(values.index_select(0, index) for values in tensors)


def read(
    table: Table, names: Iterable[str], rows: Array | slice, device: torch.device
) -> tuple[Tensor, ...]:
    """Those rows of some columns that only the table's own methods write."""
    if device.type == "cpu":
        return tuple(torch.from_numpy(table[name][rows]) for name in names)
    columns = [column[: len(table)] for column in _resident(table, names, device)]
    if isinstance(rows, slice):
        return tuple(column[rows] for column in columns)
    return picked(columns, tensor(rows, device))


def _resident(table: Table, names: Iterable[str], device: torch.device) -> list[Tensor]:
    """The columns on the device, to which only the rows that have changed are sent."""
    copies = _COPIES.setdefault(table, {})
    if any(len(copy) < len(table) for copy in copies.values()):
        copies.clear()
    if len(changed := table.take_changes()):
        index = tensor(changed, device)
        for name, copy in copies.items():
            copy.index_copy_(0, index, tensor(table[name][changed], device))
    for name in set(names := list(names)) - copies.keys():
        values = torch.from_numpy(table[name])
        try:
            copies[name] = values.new_empty((table.capacity, *values.shape[1:]), device=device)
        except torch.OutOfMemoryError:
            raise PipelineError(
                f"{table.capacity:,} rows of experience do not fit in the memory of {device}. "
                "Lower buffer_size, use fewer demonstrations, or set device=cpu."
            ) from None
        copies[name][: len(table)].copy_(values)
    return [copies[name] for name in names]


@dataclass(slots=True)
class Batch:
    obs: tuple[Tensor, ...]  # [N, ...] for each sensor; images are still bytes
    mask: Tensor | None  # [N, choices]; None where everything is allowed
    continuous: Tensor  # [N, continuous] in the environment's units
    discrete: Tensor  # [N, branches]

    @classmethod
    def of(cls, table: Table, rows: Array | slice, device: torch.device) -> Self:
        names = (*table.sensors, "mask", "continuous", "discrete")
        *obs, mask, continuous, discrete = read(table, names, rows, device)
        return cls(tuple(obs), None if table["mask"][rows].all() else mask, continuous, discrete)
