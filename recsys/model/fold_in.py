"""A vector for an item that has events, but that the towers have not learnt."""

import torch
from torch import Tensor
from torch.nn import functional

from recsys.data.log import Clock, EventLog
from recsys.tensors.ragged import lookup, sum_by, true_at
from recsys.tensors.selection import best_in_groups

REACH = 8  # events before and after
USERS_PER_ITEM = 64  # the latest
LATEST_EVENTS = 400_000  # on such items; they bound the memory that a long log takes
FEATURES_WORTH = 8.0  # users
MOST_SHARE = 0.7  # so that features always count


def folded_in(vectors: Tensor, learnt: Tensor, log: EventLog, clock: Clock) -> Tensor:
    """`vectors` [N, D], with those of such items turned toward the learnt items that their users took about then."""
    items, turned = fold_ins(vectors, learnt, log, clock)
    return vectors.index_copy(0, items, turned) if len(items) else vectors


def fold_ins(vectors: Tensor, learnt: Tensor, log: EventLog, clock: Clock) -> tuple[Tensor, Tensor]:
    """Those items, and their new vectors."""
    events = true_at(~lookup(learnt.to(log.item.device), log.item))
    nothing = events[:0].to(vectors.device), vectors[:0]
    if not len(events):
        return nothing
    if len(events) > LATEST_EVENTS:
        events = events[log.time[events].topk(LATEST_EVENTS).indices]
    learnt = learnt.to(vectors.device)
    usual = torch.bincount(log.item, minlength=len(vectors)).to(vectors.device) * learnt
    log = log.histories(log.users_of(events).unique()).to(vectors.device)
    log = log.keep((log.grade > 0) & ~clock.is_misdated(log.time))
    last = log.by_pair()[2]
    events = last[~lookup(learnt, lookup(log.item, last))]
    events = events[best_in_groups(log.item[events], 1 / (1 + clock.ages(log)[events]), USERS_PER_ITEM)[0]]
    near = (events[:, None] + torch.arange(-REACH, REACH + 1, device=events.device)).clamp(0, max(len(log) - 1, 0))
    items = lookup(log.item, near)
    weights = (lookup(learnt, items) & (lookup(log.user, near) == lookup(log.user, events)[:, None])).float()
    if not len(usable := true_at(weights.any(dim=1))):
        return nothing
    weights = functional.normalize(weights[usable], p=1, dim=1)
    tastes = functional.embedding_bag(items[usable], vectors, mode="sum", per_sample_weights=weights)
    placed, place, n_users = log.item[events[usable]].unique(return_inverse=True, return_counts=True)
    share = (n_users / (n_users + FEATURES_WORTH)).clamp(max=MOST_SHARE)[:, None]
    # What everybody takes says nothing about this item.
    direction = functional.normalize(sum_by(place, tastes - (usual / usual.sum()) @ vectors, len(placed)), dim=1)
    return placed, functional.normalize(vectors[placed].lerp(direction, share), dim=1)
