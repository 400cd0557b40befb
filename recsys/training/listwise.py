"""The loss that the blend and the ranker learn by."""

from torch import Tensor
from torch.nn import functional

from recsys.data.log import EventLog
from recsys.evaluation.holdout import Holdout
from recsys.evaluation.metrics import Truth, ideal_gain
from recsys.tensors.keys import pair_key
from recsys.tensors.ragged import true_at

LIST_LENGTH = 10
INTEREST_WEIGHT = 0.5
HEAD_START = 1.5  # a hit need only reach the top of the list, not outweigh all the misses together


def gains(hits: Tensor, counts: Tensor) -> Tensor:
    """[B, C]: what each hit is worth to its user's NDCG, so that heavy users do not drown the rest."""
    return hits / ideal_gain(counts, LIST_LENGTH)[:, None]


def listwise_loss(scores: Tensor, gain: Tensor, empty: Tensor) -> Tensor:
    """[B]: a softmax of each hit against the misses. A user's hits do not compete with one another."""
    rivals = scores.masked_fill(empty | (gain > 0), -1e4).logsumexp(dim=1, keepdim=True)
    return (functional.softplus(rivals - scores - HEAD_START) * gain).sum(dim=1)


def targets(holdout: Holdout, rows: Tensor, history: EventLog, items: Tensor) -> tuple[Tensor, Tensor]:
    """The gains of the goal's events, [B, C]; and in a funnel those of any interest in a new item, or else [B, 0].

    The second is the auxiliary target. It is negative for the user's own items, which take no part in it.
    """
    gain = gains(holdout.truth.hits(items, rows), holdout.truth.counts[rows])
    if holdout.interest is None:
        return gain, gain[:, :0]
    interest = INTEREST_WEIGHT * gains(holdout.interest.hits(items, rows), holdout.interest.counts[rows])
    is_own = Truth.of_pairs(pair_key(history.user, history.item).unique(), len(items)).hits(items)
    return gain, interest.masked_fill(is_own, -1)


def has_hit(gain: Tensor, interest: Tensor) -> Tensor:
    return true_at(gain.any(dim=1) | (interest > 0).any(dim=1))


def auxiliary_loss(scores: Tensor, interest: Tensor, empty: Tensor) -> Tensor:
    """[]: it orders the items that are new to a user, and leaves their place beside the user's own to the goal."""
    if not interest.shape[1]:
        return scores.new_zeros(())
    return listwise_loss(scores, interest.clamp(min=0), empty | (interest < 0)).sum()
