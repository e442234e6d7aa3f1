"""Rows of a table as tensors. A GPU keeps its own copy of the table, and is never waited for."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from pipeline.data.arrays import Array
from pipeline.data.table import Table

log = logging.getLogger(__name__)

#: Each table's columns on the run's GPU, or None if they do not fit. The links stay on the host,
#: where rows are chosen.
_COPIES: WeakKeyDictionary[Table, dict[str, Tensor] | None] = WeakKeyDictionary()
_ON_THE_HOST = ("cpu",)
_ROWS_AT_ONCE = 2048  # So that sending a whole rollout needs little memory of its own.


def tensor(array: Array, device: torch.device) -> Tensor:
    values = torch.from_numpy(array)
    if values.device == device:
        return values
    if device.type == "cuda":  # From memory that is not pinned, a copy waits for the GPU's queue.
        values = values.contiguous().pin_memory()
    return values.to(device, non_blocking=True)


def select_rows(tensors: Iterable[Tensor], index: Tensor) -> tuple[Tensor, ...]:
    return tuple(values.index_select(0, index) for values in tensors)


def read(
    table: Table, names: Sequence[str], rows: Array | slice, device: torch.device
) -> tuple[Tensor, ...]:
    """Those rows of some columns that only the table's own methods write."""
    copies = None if device.type in _ON_THE_HOST else _resident(table, names, device)
    if copies is None:
        return tuple(tensor(table[name][rows], device) for name in names)
    columns = [copies[name][: len(table)] for name in names]
    if isinstance(rows, slice):
        return tuple(column[rows] for column in columns)
    return select_rows(columns, tensor(rows, device))


def _resident(table: Table, names: Sequence[str], device: torch.device) -> dict[str, Tensor] | None:
    """The columns on the device, to which only the rows that have changed are sent."""
    copies = _COPIES.setdefault(table, {})
    if copies is None:
        return None
    if any(len(copy) < len(table) for copy in copies.values()):
        copies.clear()
    changed = table.take_changes()
    for start in range(0, len(changed) if copies else 0, _ROWS_AT_ONCE):
        rows = changed[start : start + _ROWS_AT_ONCE]
        index = tensor(rows, device)
        for name, copy in copies.items():
            copy.index_copy_(0, index, tensor(table[name][rows], device))
    for name in set(names) - copies.keys():
        values = torch.from_numpy(table[name])
        try:
            copies[name] = values.new_empty((table.capacity, *values.shape[1:]), device=device)
        except torch.OutOfMemoryError:
            log.warning(
                "%s rows of experience do not fit on %s, so each batch is sent there by itself. "
                "That is slower. A smaller buffer_size may fit.",
                *(f"{table.capacity:,}", device),
            )
            _COPIES[table] = None
            return None
        copies[name][: len(table)].copy_(values)
    return copies


@dataclass(slots=True)
class Batch:
    """N rows of a table on the device."""

    obs: tuple[Tensor, ...]  # [N, ...] for each sensor; images are still bytes
    mask: Tensor | None  # [N, choices]; None where everything is allowed
    continuous: Tensor  # [N, continuous] in the environment's units
    discrete: Tensor  # [N, branches]

    @property
    def taken(self) -> tuple[Tensor, Tensor]:
        return self.continuous, self.discrete

    @classmethod
    def of(cls, table: Table, rows: Array | slice, device: torch.device) -> Self:
        names = (*table.sensors, "mask", "continuous", "discrete")
        *obs, mask, continuous, discrete = read(table, names, rows, device)
        return cls(tuple(obs), None if table["mask"][rows].all() else mask, continuous, discrete)
