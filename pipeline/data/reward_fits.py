"""What a reward depends on, as far as ridge regressions on random play can tell."""

import numpy as np

from pipeline.data.arrays import NONE, Array
from pipeline.data.sequences import follow
from pipeline.data.specs import BehaviorSpec
from pipeline.data.step import ACTIVE
from pipeline.data.table import Table

_LAGS = (1, 2, 3, 4, 5, 6, 7, 8, 15, 16)  # The first observation of an episode is tried too.
_MOST_PRODUCTS = 256  # of an observation's values with an action's
_LEAST_ROWS, _MOST_ROWS = 400, 4096
_RANDOM_FEATURES = 64
#: The present must leave this share of the variance, and the past must remove this share of that.
_UNEXPLAINED, _REMOVED = 0.2, 0.5
#: The action alone explains the reward if it leaves no more than this share.
_LEFT_BY_THE_ACTION = 0.01
#: This share of the rewards can come from a lucky start, and shows no way to them.
_BY_LUCK = 0.02
_RIDGE = 1e-3


def suits_memory_test(spec: BehaviorSpec) -> bool:
    """Whether the observations are a few numbers."""
    if any(sensor.kind not in ("vector", "categories") for sensor in spec.sensors):
        return False
    sizes = (sum(b - a for a, b in each.choices) or each.shape[0] for each in spec.sensors)
    return 0 < sum(sizes) * (spec.actions.continuous + spec.actions.choices) <= _MOST_PRODUCTS


def ignores_the_state(table: Table) -> bool:
    """Whether the rewards are nearly all one constant, or a cost of the action and its square."""
    rows = table.transitions()
    reward, action = _rewards(table, rows), _actions(table)[rows]
    if len(rows) < 2 or np.mean(reward != np.median(reward)) <= _BY_LUCK:
        return True
    features = np.concatenate([action, action**2], axis=1)
    error = _held_out_error(features, reward, np.arange(len(rows)) % 2 == 0)
    return bool(error <= _LEFT_BY_THE_ACTION * reward.var())


def lag_that_matters(table: Table) -> int | None:
    """How many decisions back the observation lies that helps most, if any helps enough.

    The reward is fitted from the present observation and action, and then with an earlier
    observation too. That must be far better on episodes that it never saw.
    """
    if not table.sensors:
        return None
    rows = table.transitions()[:_MOST_ROWS]
    outcome, reward = table["next"][rows], _rewards(table, rows)
    held_out = np.unique(table["episode"][rows], return_inverse=True)[1] % 3 == 0
    if len(rows) < _LEAST_ROWS or held_out.all() or not reward[held_out].std():
        return None
    obs, action = _observations(table), _actions(table)[rows]
    present = np.concatenate([obs[rows], action], axis=1)
    mixing = np.random.default_rng(0).normal(size=(present.shape[1], _RANDOM_FEATURES))
    bends = np.maximum(present @ mixing / np.sqrt(len(mixing)), 0)  # For a reward that is curved.
    # Both fits know of an ending, or the second would gain by that alone.
    ends, now = table["status"][outcome, None] != ACTIVE, _products(obs[rows], action)
    known = np.concatenate([present, bends, now, ends, ends * now], axis=1)
    error = _held_out_error(known, reward, held_out)
    if error < _UNEXPLAINED * reward[held_out].var():
        return None

    past = follow(table["previous"], rows, int(table["age"].max()) + 1)  # [rows, decisions back]
    lengths = np.count_nonzero(past != NONE, axis=1)
    earlier = {lag: past[:, lag] for lag in _LAGS if lag < past.shape[1]}
    earlier[int(lengths.max())] = past[np.arange(len(rows)), lengths - 1]
    errors: dict[int, float] = {}
    for lag, at in earlier.items():
        # Only how it changes what an action is worth, since that alone could change the policy.
        more = _products(obs[at] * (at != NONE)[:, None], action)
        for added in (more, ends * more):  # It may matter at the end alone.
            features = np.concatenate([known, added], axis=1)
            errors[lag] = min(_held_out_error(features, reward, held_out), errors.get(lag, error))
    best = min(errors, key=errors.__getitem__)
    # Also against the plain mean, since the first fit can be worse than that on a rare reward.
    return best if errors[best] < (1 - _REMOVED) * min(error, reward[held_out].var()) else None


def _rewards(table: Table, rows: Array) -> Array:
    outcome = table["next"][rows]
    return np.asarray(table["reward"][outcome] + table["group_reward"][outcome], np.float64)


def _observations(table: Table) -> Array:
    """[R, values] standardised, with categories one-hot. A critic's own sensors are left out."""
    parts = []
    for sensor, values in zip(table.spec.for_policy.sensors, table.obs, strict=False):
        codes = [values[:, i, None] == np.arange(*span) for i, span in enumerate(sensor.choices)]
        parts += codes or [values]
    return _standardised(np.concatenate(parts, axis=1))


def _actions(table: Table) -> Array:
    branches = enumerate(table.spec.actions.branches)
    choices = [table["discrete"][:, i, None] == np.arange(size) for i, size in branches]
    return _standardised(np.concatenate([table["continuous"], *choices], axis=1))


def _standardised(values: Array) -> Array:
    centred = values - values.mean(axis=0, dtype=np.float64)
    std = centred.std(axis=0)
    return np.asarray(centred / np.where(std > 0, std, 1))


def _products(obs: Array, action: Array) -> Array:
    return np.asarray(obs[:, :, None] * action[:, None, :]).reshape(len(obs), -1)


def _held_out_error(features: Array, reward: Array, held_out: Array) -> float:
    """The mean squared error of a ridge regression that is fitted to the other rows."""
    x, y = features - features[~held_out].mean(axis=0), reward - reward[~held_out].mean()
    seen = x[~held_out]
    gram = seen.T @ seen + _RIDGE * len(seen) * np.eye(x.shape[1])
    weights = np.linalg.solve(gram, seen.T @ y[~held_out])
    return float(np.square(x[held_out] @ weights - y[held_out]).mean())
