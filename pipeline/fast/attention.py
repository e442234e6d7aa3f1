"""`GroupCritic.attend` for small groups, where plain products beat tiny batched matrices."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pipeline.nets.layers import HEADS, MASKED

#: Every pair's features are held only while that is at most this many times the tokens'.
_SMALL = 2.5


def attend(
    general: Callable[..., Tensor], queries: Tensor, tokens: Tensor, visible: Tensor
) -> Tensor:
    if len(tokens) * len(queries) > _SMALL * (len(tokens) + len(queries)):
        return general(queries, tokens, visible)
    q, k = queries.unflatten(2, (HEADS, -1)), tokens.unflatten(2, (HEADS, -1))[:, None]
    scores = (q * k).sum(4) / math.sqrt(tokens.shape[2])  # [K, Q, M, heads]
    weights = (scores + (MASKED * (1 - visible))[..., None]).softmax(0) * visible[..., None]
    return torch.mul(weights[..., None], k).sum(0).flatten(2)
