"""`GroupCritic.features`, the counterfactual baseline, and their gradients, by hand in NumPy.

Arrays are [features, ..., M], with the M moments last. For small groups, attention is then a few
long sums, where a library would multiply thousands of tiny matrices.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.algos.ppo_loss import RolloutBatch
from pipeline.data.arrays import NONE, Array
from pipeline.data.credit import GroupCredit
from pipeline.nets.adam import Adam
from pipeline.nets.critics import GroupCritic
from pipeline.nets.layers import HEADS, MASKED
from pipeline.rewards.signal import Metrics

#: Every member attends to every other here, so in a larger group the general code is faster.
LARGEST_GROUP = 8
_ROWS_AT_ONCE = 512  # So that a pass over a whole rollout stays in the cache.
Backward = Callable[[Array], Array]
"""Takes the gradient of an output, writes those of the weights, and returns that of the input."""


class _Linear:
    def __init__(self, layer: nn.Module, adam: Adam, swish: bool, first: bool = False) -> None:
        self._weight, self._bias = (each.detach().numpy() for each in layer.parameters())
        self._d_weight, self._d_bias = (adam.gradient_of(p).numpy() for p in layer.parameters())
        self._swish, self._first = swish, first

    def __call__(self, x: Array) -> tuple[Array, Backward]:
        """[inputs, N] to [outputs, N]."""
        half = np.float32(0.5 if self._swish else 1)
        y = (self._weight * half) @ x
        y += (self._bias * half)[:, None]
        if self._swish:  # With h = z / 2, Swish is h * (1 + tanh(h)).
            gate = np.tanh(y)
            gate += 1
            y *= gate

        def backward(gradient: Array) -> Array:
            if self._swish:  # Twice the derivative: 2y + gate * (1 - y).
                twice = np.subtract(2, gate)
                twice *= y
                twice += gate
                gradient = np.multiply(gradient, twice, out=twice)
            np.multiply(gradient @ x.T, half, out=self._d_weight)
            np.multiply(gradient @ np.ones(x.shape[1], np.float32), half, out=self._d_bias)
            return gradient if self._first else np.asarray((self._weight.T * half) @ gradient)

        return y, backward


def _attend(
    queries: Array, tokens: Array, visible: Array
) -> tuple[Array, Callable[[Array], tuple[Array, Array]]]:
    """`critics.attend`, for [width, Q, M], [width, K, M] and `visible` [Q, K, M]."""
    scale = np.float32(1 / math.sqrt(len(tokens)))
    q, k = (x.reshape(HEADS, -1, *x.shape[1:]) for x in (queries, tokens))
    weights = np.einsum("hdqm,hdkm->hqkm", q, k) * scale + MASKED * (1 - visible)
    weights = np.exp(weights - weights.max(2, keepdims=True))
    weights *= visible / weights.sum(2, keepdims=True)

    def backward(gradient: Array) -> tuple[Array, Array]:
        g = gradient.reshape(q.shape)
        d_scores = np.einsum("hdqm,hdkm->hqkm", g, k)
        d_scores -= (d_scores * weights).sum(2, keepdims=True)
        d_scores *= weights * scale
        d_tokens = np.einsum("hqkm,hdqm->hdkm", weights, g)
        d_tokens += np.einsum("hqkm,hdqm->hdkm", d_scores, q)
        d_queries = np.einsum("hqkm,hdkm->hdqm", d_scores, k)
        return d_queries.reshape(queries.shape), d_tokens.reshape(tokens.shape)

    return np.einsum("hqkm,hdkm->hdqm", weights, k).reshape(queries.shape), backward


class FusedGroupCritic:
    """For vector observations and no LSTM."""

    def __init__(self, critic: GroupCritic, adam: Adam) -> None:
        self._general, self._has_baseline = critic.features, critic.outputs > 1
        self._embed = _Linear(critic.obs_embed, adam, swish=True, first=True)
        if self._has_baseline:
            self._embed_pair = _Linear(critic.obs_action_embed, adam, swish=True, first=True)
        self._query = _Linear(critic.query, adam, swish=False)
        self._mlp = [_Linear(layer, adam, swish=True) for layer in critic.mlp.layers]
        self._head = _Linear(critic.head.layer, adam, swish=False)

    @staticmethod
    def suits(credit: object) -> bool:
        return isinstance(credit, GroupCredit) and credit.members.shape[1] <= LARGEST_GROUP

    def features(
        self, inputs: Sequence[Tensor], actions: Tensor, credit: GroupCredit, rows: Array
    ) -> Tensor:
        if torch.is_grad_enabled() or not self.suits(credit):
            return self._general(inputs, actions, credit, rows)
        parts = []
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            x, columns, _ = self._forward(inputs, actions, credit, rows[start:][:_ROWS_AT_ONCE])
            parts.append(x.T[columns.T])
        return torch.from_numpy(np.concatenate(parts))

    def value_gradients(self, batch: RolloutBatch, rows: Array) -> Metrics:
        """Of `PPOLoss.value_loss`."""
        assert isinstance(batch.credit, GroupCredit)
        x, columns, backward = self._forward(batch.critic_inputs, batch.actions, batch.credit, rows)
        estimates, head_backward = self._head(x)
        error = estimates[:, columns] - batch.target.numpy()[rows].T[:, None]  # [S, outputs, N]
        shares = np.array([1, 0.5][: len(columns)])[:, None] / (len(error) * len(rows))
        gradient = [np.bincount(columns.ravel(), (e * shares).ravel(), x.shape[1]) for e in error]
        backward(head_backward(np.array(gradient, np.float32)))
        losses = (error * error).mean((0, 2)).tolist()
        return dict(zip(("Losses/Value Loss", "Losses/Baseline Loss"), losses, strict=False))

    def _forward(
        self, inputs: Sequence[Tensor], actions: Tensor, credit: GroupCredit, rows: Array
    ) -> tuple[Array, Array, Callable[[Array], None]]:
        """Features [hidden, columns], and each row's columns [outputs, N].

        The first M columns are the moments' values, and the rest are the rows' baselines.
        """
        moments, moment = np.unique(credit.moment[rows], return_inverse=True)
        members = np.ascontiguousarray(credit.members[moments].T)
        members = members[: np.count_nonzero((members != NONE).any(axis=1))]
        (places, count), index = members.shape, members.clip(0).ravel()
        present = (members != NONE).astype(np.float32)  # [K, M]
        share, log_size = present / present.sum(0), np.log(present.sum(0))
        obs = [each.numpy().take(index, 0) for each in inputs]

        embedded, embed_backward = self._embed(np.concatenate(obs, 1).T)
        width, own = len(embedded), credit.position[rows].clip(max=places - 1) * count + moment
        members_embedded = embedded.reshape(width, places, count)
        x = np.empty((2 * width + 1, count + len(rows) * self._has_baseline), np.float32)
        x[:width, :count] = np.einsum("wkm,km->wm", members_embedded, share)
        # A query is linear, so that of the mean is the mean of the members'.
        asked, query_backward = self._query(embedded if self._has_baseline else x[:width])
        asked = asked.reshape(width, -1, count)
        mean_query = np.einsum("wkm,km->wm", asked, share)[:, None] if self._has_baseline else asked
        mixed, value_backward = _attend(mean_query, members_embedded, present[None])
        x[width:-1, :count], x[-1, :count], columns = mixed[:, 0], log_size, moment[None]
        if self._has_baseline:
            pairs = np.concatenate([*obs, actions.numpy().take(index, 0)], 1)
            tokens, pair_backward = self._embed_pair(pairs.T)
            others = present * (1 - np.eye(places, dtype=np.float32))[..., None]
            mixed, baseline_backward = _attend(asked, tokens.reshape(asked.shape), others)
            x[:width, count:] = embedded.take(own, 1)
            x[width:-1, count:] = mixed.reshape(width, -1).take(own, 1)
            x[-1, count:] = -1 - log_size[moment]
            columns = np.stack([moment, count + np.arange(len(rows))])
        layers = []
        for layer in self._mlp:
            x, layer_backward = layer(x)
            layers.append(layer_backward)

        def backward(gradient: Array) -> None:
            for layer_backward in reversed(layers):
                gradient = layer_backward(gradient)
            d_query, d_embedded = value_backward(gradient[width:-1, None, :count])
            d_mean = gradient[:width, :count]
            if self._has_baseline:
                source = np.zeros(places * count, np.int64)  # Those that ask nothing get zeros.
                source[own] = count + np.arange(len(rows))
                spread = gradient[:-1].take(source, 1)
                spread *= (source > 0).astype(np.float32)
                d_asked, d_tokens = baseline_backward(spread[width:])
                pair_backward(d_tokens.reshape(width, -1))
                d_asked += d_query * share
                spread[:width] += query_backward(d_asked.reshape(width, -1))
                d_embedded += spread[:width].reshape(d_embedded.shape)
            else:
                d_mean = d_mean + query_backward(d_query[:, 0])
            d_embedded += d_mean[:, None] * share
            embed_backward(d_embedded.reshape(width, -1))

        return x, columns, backward
