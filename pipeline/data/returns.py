"""Lambda-returns and generalised advantage estimation (GAE)."""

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


def gae(returns: Array, baseline: Array, rows: Array) -> Array:
    """GAE (Schulman et al. 2016): the lambda-return minus the baseline, both [R, streams].

    The result [R] is averaged over the reward streams, and standardised over `rows`.
    """
    advantage: Array = (returns - baseline).mean(axis=1)
    return np.asarray((advantage - advantage[rows].mean()) / (advantage[rows].std() + 1e-10))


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
