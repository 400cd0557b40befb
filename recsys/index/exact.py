"""Exact search by matrix product. It takes any filter and any k, on either device."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from recsys.data.log import EventLog
from recsys.device import at_once
from recsys.index.scope import Scope
from recsys.tensors.ragged import lookup

SCORES_AT_ONCE = 2**21  # 8 MB, which stays in a CPU's cache
LEAST_USERS_AT_ONCE = 64  # each pass reads every item's vector

Veto = Callable[[slice, Tensor], Tensor]  # for some of the users and these items, the pairs to leave out


def exact_search(
    users: Tensor, k: int, scope: Scope, seen: EventLog | None, veto: Veto | None = None, bias: Tensor | None = None
) -> Tensor:
    """[B, k]: each user's nearest allowed, unseen items in no order, filled with -1. `bias` [N] adds to the scores."""
    n_items, budget = len(scope.items), at_once(SCORES_AT_ONCE, users.device, megabytes=16)
    step = max(budget // max(n_items, 1), LEAST_USERS_AT_ONCE)
    width = max(2 * budget // min(step, max(len(users), 1)), k)
    found = []
    for start in range(0, len(users), step):
        part, own = users[start : start + step], seen
        if seen is not None and len(users) > step:
            own = seen.histories(start + torch.arange(len(part), device=users.device))
        blocks = []
        for first in range(0, max(n_items, 1), width):
            items, vectors = scope.block(first, width)
            scores = part @ vectors.T
            if bias is not None:
                scores += lookup(bias, items)
            if own is not None:
                column = lookup(scope.column, own.item)
                inside = column >= 0 if n_items <= width else (column >= first) & (column < first + width)
                cells = column.add(own.user, alpha=len(items)).masked_select(inside)
                scores.view(-1).index_fill_(0, cells - first if first else cells, -torch.inf)
            if veto:
                scores.masked_fill_(veto(slice(start, start + step), items), -torch.inf)
            best, columns = top_columns(scores, min(k, len(items)))
            blocks.append((best, lookup(items, columns)))
        best, items = blocks[0]
        if len(blocks) > 1:
            best, columns = torch.cat([scores for scores, _ in blocks], dim=1).topk(k, dim=1, sorted=False)
            items = torch.cat([items for _, items in blocks], dim=1).gather(1, columns)
        found.append(items.masked_fill_(best == -torch.inf, -1))
    result = found[0] if len(found) == 1 else torch.cat(found)
    return result if k <= n_items else functional.pad(result, (0, k - n_items), value=-1)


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
