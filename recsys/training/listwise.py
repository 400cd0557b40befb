"""The loss that the blend and the ranker learn by."""

from torch import Tensor
from torch.nn import functional

from recsys.evaluation.metrics import ideal_gain

LIST_LENGTH = 10
HEAD_START = 1.5  # a hit need only reach the top of the list, not outweigh all the misses together


def gains(hits: Tensor, counts: Tensor) -> Tensor:
    """[B, C]: what each hit is worth to its user's NDCG, so that heavy users do not drown the rest."""
    return hits / ideal_gain(counts, LIST_LENGTH)[:, None]


def listwise_loss(scores: Tensor, gain: Tensor, empty: Tensor) -> Tensor:
    """[B]: a softmax of each hit against the misses. A user's hits do not compete with one another."""
    rivals = scores.masked_fill(empty | (gain > 0), -1e4).logsumexp(dim=1, keepdim=True)
    return (functional.softplus(rivals - scores - HEAD_START) * gain).sum(dim=1)
