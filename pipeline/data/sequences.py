"""Sequences of one agent's rows, as index matrices. With no LSTM they have length 1."""

import numpy as np

from pipeline.data.arrays import NONE, Array, chain_ends
from pipeline.data.table import Table


def follow(links: Array, starts: Array, length: int) -> Array:
    """[starts, length] the rows that `links` lead through, padded with NONE where they end."""
    sequences = np.full((len(starts), length), NONE)
    sequences[:, 0] = rows = starts
    for position in range(1, length):
        sequences[:, position] = rows = np.where(rows == NONE, NONE, links[rows])
        if (rows == NONE).all():
            return sequences[:, :position]
    return sequences


def chains(table: Table, rows: Array) -> Array:
    """[S, L] these sorted `rows` in the longest sequences that they make, as places among them."""
    following = table["next"][rows]
    place = rows.searchsorted(following).clip(max=len(rows) - 1)
    links = np.where(rows[place] == following, place, NONE)
    return follow(links, np.setdiff1d(np.arange(len(rows)), links), len(rows))


def chunks(table: Table, length: int) -> Array:
    """[S, at most `length`] every transition once, in the longest sequences that fit."""
    rows = table.transitions()
    if length == 1 or not len(rows):
        return rows[:, None]
    wanted = np.zeros(len(table) + 1, bool)  # The spare last entry answers for NONE.
    wanted[rows] = True
    links = np.where(wanted[table["next"]], table["next"], NONE)
    head = chain_ends(np.where(wanted[table["previous"]], table["previous"], NONE))
    position = table["age"][rows] - table["age"][head[rows]]
    return follow(links, rows[position % length == 0], length)
