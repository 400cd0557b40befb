"""The loss that the blend and the ranker learn by."""

import torch
from torch import Tensor
from torch.nn import functional

from recsys.evaluation.metrics import ideal_gain
from recsys.retrieval.towers import X

LIST_LENGTH = 10


def gains(hits: Tensor, counts: Tensor) -> Tensor:
    """[B, C]: what each hit is worth to its user's NDCG, so that heavy users do not drown the rest."""
    return (
        hits
        / ideal_gain(counts, LIST_LENGTH)[:, None]
        * (counts.clamp(min=10) / 10)[:, None] ** -X("GP", 0.0)
    )


def listwise_loss(scores: Tensor, gain: Tensor, empty: Tensor) -> Tensor:
    """[B]: a softmax of each hit against the misses. A user's hits do not compete with one another."""
    rivals = scores.masked_fill(empty | (gain > 0) if X("EXC", 1) else empty, -1e4).logsumexp(
        dim=1, keepdim=True
    )
    if not X("EXC", 1):
        return ((rivals - scores) * gain).sum(dim=1)
    return (functional.softplus(rivals - scores - X("OFF", 0.0)) * gain).sum(dim=1)
