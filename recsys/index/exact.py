"""Exact search by matrix product. It takes any filter and any k, on either device."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from recsys.data.log import EventLog
from recsys.data.tensors import lookup
from recsys.index.scope import Scope

# Scores held at once: 8 MB stays in a CPU's cache; a GPU wants large products, here 2 GB.
SCORES_AT_ONCE = {"cpu": 2**21, "cuda": 2**29}
LEAST_USERS_AT_ONCE = 32


def exact_search(users: Tensor, k: int, scope: Scope, seen: EventLog | None) -> Tensor:
    """[B, k]: each user's nearest allowed, unseen items in no order, filled with -1."""
    n_items = len(scope.items)
    step = max(SCORES_AT_ONCE[users.device.type] // max(n_items, 1), LEAST_USERS_AT_ONCE)
    found = []
    for start in range(0, len(users), step):
        scores = users[start : start + step] @ scope.vectors.T
        if seen is not None:
            own = seen if len(users) <= step else seen.histories(start + torch.arange(len(scores), device=users.device))
            column = lookup(scope.column, own.item)
            scores.view(-1).index_fill_(0, column.add(own.user, alpha=n_items).masked_select(column >= 0), -torch.inf)
        best, columns = top_columns(scores, min(k, n_items))
        found.append(lookup(scope.items, columns).masked_fill_(best == -torch.inf, -1))
    return functional.pad(torch.cat(found), (0, max(k - n_items, 0)), value=-1)


def top_columns(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`scores.topk(k, sorted=False)`, several times faster on wide rows.

    The k best scores lie in the k groups with the best maxima, and a maximum is far cheaper than a selection.
    """
    n_rows, width = scores.shape
    group_size = math.isqrt(width // max(k, 1))
    if group_size < 3 or not k or scores.numel() < 20_000:
        return scores.topk(k, dim=1, sorted=False)
    n_groups = width // group_size
    grouped = scores[:, : n_groups * group_size].unflatten(1, (group_size, n_groups))
    groups = grouped.amax(dim=1).topk(k, dim=1, sorted=False).indices
    members = groups[:, None, :] + torch.arange(group_size, device=scores.device)[:, None] * n_groups
    leftover = torch.arange(n_groups * group_size, width, device=scores.device).expand(n_rows, -1)
    columns = torch.cat([members.flatten(1), leftover], dim=1)
    best, places = scores.gather(1, columns).topk(k, dim=1, sorted=False)
    return best, columns.gather(1, places)
