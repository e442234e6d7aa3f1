"""`max_action_change`: a penalty on a policy's twitching, whose weight tunes itself."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.algos.base import LearnerContext
from pipeline.data.action_change import own_values
from pipeline.data.arrays import NONE, Array
from pipeline.data.sequences import follow
from pipeline.data.step import ACTIVE
from pipeline.data.table import Table
from pipeline.errors import PipelineError
from pipeline.nets.batch import read, tensor
from pipeline.nets.lstm import Sequences
from pipeline.nets.policy import Policy
from pipeline.rewards.signal import Metrics

_ROWS = 128  # in a gradient step
#: It aims at this share of the bound, since the change wanders as the policy learns.
_AIM = 0.9
#: The weight's logarithm has these limits, and moves by at most this much in a gradient step.
_LEAST, _MOST, _RATE = math.log(1e-3), math.log(1e2), 0.02
#: A multiplier alone swings about its aim. So the weight also answers each excess at once.
_GAIN = 3.0


class Stretches(NamedTuple):
    """S stretches of L decisions, each one agent's in order."""

    obs: tuple[Tensor, ...]  # [S * L, ...] for each sensor
    sequences: Sequences
    memory: Tensor  # [S, size] before each
    share: Tensor  # [S, L - 1, continuous] of each change in the mean; 0 for padding


class Smoothing(nn.Module):
    """The temporal loss of CAPS (Mysore et al. 2021), with a Lagrange multiplier as its weight.

    It is on the likeliest action, which is what a model with steady steering plays. So the noise
    that explores is left as it is.
    """

    log_weight: Tensor

    def __init__(self, bound: float, context: LearnerContext) -> None:
        super().__init__()
        if not context.spec.actions.continuous:
            raise PipelineError(
                f"max_action_change: it bounds continuous actions, and these agents have "
                f"{context.spec.actions}. Leave it out for them."
            )
        self.aim, self._rng = _AIM * bound, context.rng
        self.register_buffer("log_weight", torch.tensor(_LEAST, device=context.device))

    def draw(self, policy: Policy, table: Table, rows: Array) -> Stretches:
        """They start at some of these `rows`."""
        length, device = max(policy.settings.sequence_length, 2), policy.device
        starts = self._rng.choice(rows, max(_ROWS // length, 1))
        matrix = follow(table["next"], starts, length)
        matrix = np.pad(matrix, [(0, 0), (0, length - matrix.shape[1])], constant_values=NONE)
        decides = (matrix != NONE) & (table["status"][matrix] == ACTIVE)
        counts = decides[:, 1:, None] & own_values(table.spec, table.obs[0], starts)[:, None]
        share = (counts / max(counts.sum(), 1)).astype(np.float32)
        sequences = Sequences.of(np.where(decides, matrix, starts[:, None]))
        return Stretches(
            read(table, table.sensors, sequences.rows, device),
            policy.routed(sequences, table.obs, sequences.rows),
            read(table, ["memory"], starts, device)[0],
            tensor(share, device),
        )

    def penalty(self, policy: Policy, stretches: Stretches) -> tuple[Tensor, Metrics]:
        """For the policy's loss. It also moves the weight."""
        obs, sequences, memory, share = stretches
        means = policy(policy.inputs(obs), sequences, memory)[:, : share.shape[2]]
        actions = policy.squashed(means).reshape(len(share), -1, share.shape[2])
        change = ((actions[:, 1:] - actions[:, :-1]).abs() * share).sum()
        with torch.no_grad():
            excess = (change / self.aim - 1).clamp(max=1.0)
            self.log_weight.add_(_RATE * excess).clamp_(_LEAST, _MOST)
            weight = (self.log_weight + _GAIN * excess).exp()
        return weight * change, {
            "Policy/Steady Action Change": change.detach(),
            "Policy/Smoothing Weight": weight,
        }
