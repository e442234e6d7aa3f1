"""Lambda-returns and n-step returns."""

import numpy as np

from pipeline.data.arrays import Array, discounted_sum
from pipeline.data.credit import Credit
from pipeline.data.table import Table


def td_lambda(reward: Array, value: Array, discount: Array, trace: Array, next_row: Array) -> Array:
    """G = r + discount * ((1 - trace) * V' + trace * G') (Sutton and Barto 2018, section 12.8).

    All are [R], and a prime means the value at `next_row`.
    """
    bootstrap = discount * (1 - trace) * value[next_row]
    return discounted_sum(reward + bootstrap, discount * trace, next_row)


def lambda_returns(
    table: Table,
    credit: Credit,
    reward: Array,
    value: Array,
    *,
    gamma: float,
    lambd: float,
    horizon: int | None = None,
    episodic: bool = True,
) -> Array:
    """[R] `td_lambda` along a table's links, for each row that has an outcome.

    `reward` [R] is what each row's transition is credited with, and `value` [R] each row's own.
    Wherever G' is unknown (a time limit, the end of the rollout, a reset, or every `horizon`
    steps), V' stands in for it. A stream that is not `episodic` bootstraps even at a termination.
    """
    following, continues = credit.next, credit.linked
    if horizon:
        continues = continues & (table["age"][following] % horizon != 0)
    discount = np.float32(gamma) * ~(credit.over[following] & episodic)
    return td_lambda(reward, value, discount, np.float32(lambd) * continues, following)


def n_step_discounts(
    moved: Array, ended: Array, gammas: Array, episodic: Array
) -> tuple[Array, Array]:
    """The weights [N, n, streams] of n rewards, and discounts [n, N, streams] of the states after.

    `moved` [N, n] is False for a step that only pads a short path, whose final state always stands
    last. `ended` [N] says that this state is a termination. A time limit is none: it ends the
    recording, not the task. `gammas` and `episodic` are [streams].
    """
    powers = gammas ** np.arange(moved.shape[1], dtype=np.float32)[:, None]
    weights = powers * moved[:, :, None]
    steps = moved.sum(axis=1, keepdims=True, dtype=np.float32)
    last = gammas**steps * ~(ended[:, None] & episodic)
    return weights, np.concatenate([weights.swapaxes(0, 1)[1:], last[None]])
