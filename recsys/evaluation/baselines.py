"""The simple recommenders that a model must beat to be worth deploying."""

import torch
from torch import Tensor

from recsys.data.log import EventLog
from recsys.pipeline.stages import Pipeline
from recsys.signals.batch import Queries
from recsys.signals.covisitation import NEAR, Covisitation
from recsys.signals.own_items import UserItems
from recsys.signals.popularity import Popularity
from recsys.tensors.keys import pair_key, split_key
from recsys.tensors.ragged import lookup, spans, sum_by, true_at
from recsys.tensors.selection import best_items

KNN_EVENTS = 256
USERS_AT_ONCE = 512  # item kNN holds [users * KNN_EVENTS, neighbours]

Scored = tuple[Tensor, Tensor]  # (user, item) keys, and positive scores that add up


def baseline_lists(pipeline: Pipeline, queries: Queries, allowed: Tensor, k: int) -> dict[str, Tensor]:
    """[B, k] items by baseline. Popular items fill any list that would be short."""
    statistics = pipeline.retriever.view.statistics
    popular = statistics[Popularity].trending[lookup(allowed, statistics[Popularity].trending)]
    lists: dict[str, list[Tensor]] = {}
    for rows in torch.arange(len(queries), device=allowed.device).split(USERS_AT_ONCE):
        batch = queries.take(rows)
        forbidden = batch.forbidden(pipeline.schema.seen, pipeline.retriever.comes_back)
        scored = {
            "recent popularity" if pipeline.clock.timed else "popularity": [],
            "item kNN": [_neighbours(statistics[Covisitation], batch.liked)],
        }
        if pipeline.schema.repeats:
            own = UserItems.of(batch.history, pipeline.clock)
            scored["item kNN"].append((pair_key(own.user, own.item), own.visits.log1p()))  # its own neighbour
            scored["own habits"] = [(pair_key(own.user, own.item), own.visits)]
        for name, parts in scored.items():
            lists.setdefault(name, []).append(_best(parts, popular, batch.history, allowed, forbidden, k))
    return {name: torch.cat(parts) for name, parts in lists.items()}


def _neighbours(table: Covisitation, liked: EventLog) -> Scored:
    recent = liked.recent(KNN_EVENTS)
    items = lookup(table.neighbours, recent.item).long()
    present = items >= 0
    return pair_key(recent.user[:, None], items)[present], lookup(table.strengths, recent.item)[:, :, NEAR][
        present
    ].double()


def _best(
    parts: list[Scored], popular: Tensor, history: EventLog, allowed: Tensor, forbidden: EventLog | None, k: int
) -> Tensor:
    # Popular items get a small score that also breaks ties. Enough are listed to outlast the seen ones.
    needed = (k + history.lengths).clamp(max=len(popular))
    user, place = spans(torch.zeros_like(needed), needed)
    parts = [*parts, (pair_key(user, lookup(popular, place)), 1e-4 / (1.0 + place))]
    keys, pair = torch.cat([keys for keys, _ in parts]).unique(return_inverse=True)
    scores = sum_by(pair, torch.cat([scores.double() for _, scores in parts]), len(keys))
    usable = lookup(allowed, split_key(keys)[1])
    if forbidden is not None:
        usable &= ~torch.isin(keys, pair_key(forbidden.user, forbidden.item))
    user, item = split_key(keys[usable])
    return best_items(user, item, scores[true_at(usable)], history.n_users, k)
