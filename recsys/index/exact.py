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
LEAST_GROUP = 7  # scores; with smaller groups, selecting twice is the slower way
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
                _strike(scores, own.user, lookup(scope.column, own.item) - first)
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


def _strike(scores: Tensor, row: Tensor, column: Tensor) -> None:
    """A column outside the block leaves its row as it is. Picking those inside would wait for a GPU."""
    if n_columns := scores.shape[1]:
        inside = column.clamp(0, n_columns - 1)
        penalty = torch.where(inside == column, -torch.inf, 0.0)
        scores.view(-1).index_add_(0, inside.add_(row, alpha=n_columns), penalty)


def top_columns(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`scores.topk(k, sorted=False)`, several times faster on wide rows.

    The k best scores lie in the k groups with the best maxima, and a maximum is far cheaper than a selection.
    """
    n_rows, width = scores.shape
    group_size = math.isqrt(width // max(k, 1))
    if group_size < LEAST_GROUP or not k:
        columns = _unsorted_top(scores, k)
        return scores.gather(1, columns), columns
    n_groups = width // group_size
    grouped = scores[:, : n_groups * group_size].unflatten(1, (group_size, n_groups))
    groups = _unsorted_top(grouped.amax(dim=1), k)
    members = groups[:, None, :] + torch.arange(group_size, device=scores.device)[:, None] * n_groups
    leftover = torch.arange(n_groups * group_size, width, device=scores.device).expand(n_rows, -1)
    columns = torch.cat([members.flatten(1), leftover], dim=1)
    places = _unsorted_top(scores := scores.gather(1, columns), k)
    return scores.gather(1, places), columns.gather(1, places)


def _unsorted_top(scores: Tensor, k: int) -> Tensor:
    """On a CPU, numpy's vectorised selection takes half the time of torch's."""
    if scores.is_cuda or not k:
        return scores.topk(k, dim=1, sorted=False).indices
    return torch.from_numpy(scores.detach().numpy().argpartition(-k, axis=1)[:, -k:])
