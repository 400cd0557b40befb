"""Picking the highest scores, with ties broken the same way each time."""

import torch
from torch import Tensor

from recsys.tensors.ragged import lookup, offsets_of, true_at


def best_in_groups(group: Tensor, score: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Positions and ranks of each group's highest scores, which may not be negative. Ties keep their order."""
    order = _by_group_and_score(group, score)
    first = offsets_of(torch.bincount(group))
    rank = torch.arange(len(order), device=order.device) - lookup(first, lookup(group, order))
    kept = true_at(rank < limit)
    return lookup(order, kept), lookup(rank, kept)


def _by_group_and_score(group: Tensor, score: Tensor) -> Tensor:
    # Non-negative floats sort like their bits, so one integer sort does it.
    return ((group << 32) - score.float().view(torch.int32)).argsort(stable=True)


def best_first(scores: Tensor, items: Tensor, count: int) -> Tensor:
    """[B, count]: the columns of each row's highest scores. Of equal scores, the lower item row wins."""
    bits = (scores + 0.0).view(torch.int32)  # adding zero turns -0.0 into 0.0
    sortable = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return ((sortable.long() << 32) - items).topk(min(count, scores.shape[1]), dim=1).indices


def best_items(user: Tensor, item: Tensor, score: Tensor, n_users: int, count: int) -> Tensor:
    """[n_users, count]: each user's items with the highest scores, which may not be negative, filled with -1."""
    order = _by_group_and_score(user, score)
    user = lookup(user, order)
    rank = torch.arange(len(user), device=user.device) - torch.searchsorted(user, user)
    items = item.new_full((n_users, count + 1), -1)  # the last column takes the rest
    return items.index_put_((user, rank.clamp_(max=count)), lookup(item, order))[:, :count]
