"""How much an agent's continuous actions move from one decision to the next, on -1..1."""

import numpy as np

from pipeline.data.arrays import NONE, Array, grown, required_length
from pipeline.data.specs import BehaviorSpec
from pipeline.data.step import Actions, Step
from pipeline.data.table import Table
from pipeline.data.teams import TeamSpec


def own_values(spec: BehaviorSpec, first_sensor: Array, rows: Array) -> Array:
    """[N, continuous] False where a value only pads the action of a team's member."""
    if not isinstance(spec, TeamSpec):
        return np.ones((len(rows), spec.actions.continuous), bool)
    sizes = np.array([member.actions.continuous for member in spec.members])
    return np.asarray(
        np.arange(spec.actions.continuous) < sizes[first_sensor[rows, :1].astype(int)]
    )


def action_changes(table: Table, rows: Array) -> Array:
    """One for each value of the actions at those rows, but for a life's first."""
    rows, actions = rows[table["previous"][rows] != NONE], table["continuous"]
    moves = actions[rows] - actions[table["previous"][rows]]
    return _sizes(table.spec, moves, own_values(table.spec, table.obs[0], rows))


class ActionChanges:
    """The same for agents whose decisions are not stored."""

    def __init__(self) -> None:
        self._latest: Array | None = None  # [slots, continuous]

    def of(self, spec: BehaviorSpec, step: Step, actions: Actions, wanted: Array) -> Array:
        """Take in the decisions of N agents. The `wanted` [N] must have decided before."""
        latest = actions.continuous[:0] if self._latest is None else self._latest
        self._latest = latest = grown(latest, required_length(step.slot))
        moves, latest[step.slot] = actions.continuous - latest[step.slot], actions.continuous
        return _sizes(spec, moves[wanted], own_values(spec, step.obs[0], wanted.nonzero()[0]))


def _sizes(spec: BehaviorSpec, moves: Array, own: Array) -> Array:
    return np.asarray((np.abs(moves) / np.maximum(spec.actions.reach, 1e-9))[own])
