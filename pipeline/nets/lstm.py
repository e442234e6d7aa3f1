"""The LSTM. Its memory is h followed by c, as Unity stores it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.data.arrays import NONE, Array, round_length
from pipeline.nets.batch import select_rows, tensor


@dataclass(frozen=True)
class Sequences:
    """How N rows make S sequences of at most L, each one agent's in order."""

    rows: Array  # [N] sequence after sequence
    first: Array  # [S] the row that each sequence starts from
    place: Array  # [N] each row's index in a padded [S * L]
    length: int  # L

    @classmethod
    def of(cls, matrix: Array) -> Self:
        """From an index matrix [S, L] that is padded with NONE."""
        filled = matrix != NONE
        length = int(np.count_nonzero(filled.any(axis=0)))
        place = np.flatnonzero(filled[:, :length])
        return cls(matrix[filled], matrix[:, 0], place, length)

    @classmethod
    def rounded(cls, matrix: Array) -> Self:
        """The same in one of a few shapes. Where some are short, the last rows may be left out."""
        filled = matrix != NONE
        if not filled.all():
            wanted = round_length(np.count_nonzero(filled), up=False)
            filled &= filled.cumsum().reshape(filled.shape) <= wanted
        length = min(round_length(np.count_nonzero(filled.any(axis=0))), matrix.shape[1])
        return cls(matrix[filled], matrix[:, 0], np.flatnonzero(filled[:, :length]), length)

    def among(self, chosen: Array) -> tuple["Sequences", Array]:
        """The whole sequences that the `chosen` of the N rows make, and their numbers here."""
        sequence, position = np.divmod(self.place[chosen], self.length)
        numbers, sequence = np.unique(sequence, return_inverse=True)
        place = sequence * self.length + position
        return Sequences(self.rows[chosen], self.first[numbers], place, self.length), numbers

    def starts(self, values: Tensor) -> Tensor:
        """Of values for each row of the table, those at which the sequences start."""
        return values.index_select(0, tensor(self.first, values.device))


class LSTM(nn.Module):
    """One layer (Hochreiter and Schmidhuber 1997). As in ML-Agents, `size` counts h and c."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.size, self.width = size, size // 2
        self.lstm = nn.LSTM(inputs, self.width, batch_first=True)
        for name, parameter in self.lstm.named_parameters():
            if "weight" in name:
                for gate in parameter.data.chunk(4):
                    nn.init.xavier_uniform_(gate)
            else:  # Gates are input, forget, cell, output. Start by remembering.
                parameter.data.zero_()[self.width : 2 * self.width] = 1.0

    def forward(self, x: Tensor, sequences: Sequences, memory: Tensor) -> Tensor:
        """Features [N, inputs] to [N, width]. Sequences start from `memory` [S, size]."""
        place, count = tensor(sequences.place, x.device), len(sequences.first)
        padded = x.new_zeros(count * sequences.length, x.shape[1]).index_copy(0, place, x)
        state = tuple(half.contiguous() for half in memory[None].chunk(2, 2))
        outputs: Tensor = self.lstm(padded.view(count, sequences.length, -1), state)[0]
        return outputs.flatten(0, 1).index_select(0, place)

    def step(self, x: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """One decision for each agent: the output and the next memory.

        The cell is written out, so that an exported model needs only the plainest operators.
        """
        lstm, width = self.lstm, self.width
        gates = functional.linear(x, lstm.weight_ih_l0, lstm.bias_ih_l0)  # type: ignore[arg-type]
        gates = gates + functional.linear(memory[:, :width], lstm.weight_hh_l0, lstm.bias_hh_l0)  # type: ignore[arg-type]
        opened = gates.sigmoid()
        cell = opened[:, width : 2 * width] * memory[:, width:]
        cell = cell + opened[:, :width] * gates[:, 2 * width : 3 * width].tanh()
        output = opened[:, 3 * width :] * cell.tanh()
        return output, torch.cat([output, cell], 1)

    def unroll(self, x: Tensor, following: Array, heads: Array, memory: Tensor) -> Tensor:
        """Run through whole chains of rows: [R, outputs, inputs] to [R, outputs, width].

        `memory` [R, outputs, size] is read at the `heads`, and filled in for every later row.
        """
        outputs, rows = x.new_zeros(*x.shape[:2], self.width), heads
        while len(rows):
            index = tensor(rows, x.device)
            output, after = self.step(
                *(each.flatten(0, 1) for each in select_rows((x, memory), index))
            )
            outputs.index_copy_(0, index, output.view(len(rows), -1, self.width))
            (goes_on,) = (following[rows] != NONE).nonzero()
            after = after.view(len(rows), -1, self.size).index_select(0, tensor(goes_on, x.device))
            rows = following[rows[goes_on]]
            memory.index_copy_(0, tensor(rows, x.device), after)
        return outputs
