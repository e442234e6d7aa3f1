"""Lambda-returns along a table's links."""

from typing import TYPE_CHECKING

import numpy as np

from pipeline.data.arrays import Array
from pipeline.data.table import Table

if TYPE_CHECKING:
    from pipeline.data.credit import Credit


def discounted_sum(term: Array, decay: Array, next_row: Array) -> Array:
    """Solve x = term + decay * x[next_row]; decay is 0 where a chain ends.

    Each pass doubles the reach, so chains of length L take log2(L) passes.
    """
    while decay.any():
        term = term + decay * term[next_row]
        decay = decay * decay[next_row]
        next_row = next_row[next_row]
    return term


def lambda_returns(
    table: Table,
    credit: "Credit",
    reward: Array,
    value: Array,
    *,
    gamma: float,
    lambd: float,
    horizon: int | None = None,
    episodic: bool = True,
) -> Array:
    """G = r + gamma * ((1 - lambd) * V' + lambd * G') for each row that has an outcome.

    `reward` [R] is what each row's transition is credited with, and `value` [R] each row's own.
    Wherever G' is unknown (a time limit, the end of the rollout, a reset, or every `horizon`
    steps), V' stands in for it. A stream that is not `episodic` bootstraps even at a termination.
    """
    following, continues = credit.next, credit.linked
    if horizon:
        continues = continues & (table["age"][following] % horizon != 0)
    trace = np.float32(lambd) * continues
    discount = np.float32(gamma) * ~(credit.over[following] & episodic)
    return discounted_sum(
        reward + discount * (1 - trace) * value[following], discount * trace, following
    )
