"""Runs of one agent's rows, as index matrices. A feed-forward network uses runs of one."""

import numpy as np

from pipeline.data.arrays import NONE, Array
from pipeline.data.table import Table


def follow(links: Array, starts: Array, length: int) -> Array:
    """[starts, length] the rows that `links` lead through, padded with NONE where they end."""
    runs = np.full((len(starts), length), NONE)
    runs[:, 0] = rows = starts
    for position in range(1, length):
        runs[:, position] = rows = np.where(rows == NONE, NONE, links[rows])
        if (rows == NONE).all():
            return runs[:, :position]
    return runs


def chunks(table: Table, length: int) -> Array:
    """[runs, at most `length`] every transition once, in runs that are as long as they can be."""
    rows = table.transitions()
    if length == 1 or not len(rows):
        return rows[:, None]
    wanted = np.zeros(len(table) + 1, bool)  # The spare last entry answers for NONE.
    wanted[rows] = True
    links = np.where(wanted[table["next"]], table["next"], NONE)
    head = np.where(wanted[table["previous"]], table["previous"], np.arange(len(table)))
    while (head[head] != head).any():
        head = head[head]
    position = table["age"][rows] - table["age"][head[rows]]
    return follow(links, rows[position % length == 0], length)
