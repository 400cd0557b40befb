"""The simple recommenders that a model must beat to be worth deploying."""

from collections.abc import Iterable

import torch
from torch import Tensor

from recsys.config import Seen
from recsys.data.log import EventLog
from recsys.data.shards import shards
from recsys.data.store import EventStore
from recsys.device import at_once
from recsys.evaluation.holdout import Holdout
from recsys.evaluation.metrics import Truth
from recsys.ingest.kinds import FINAL, Action, has_bit, is_action
from recsys.ingest.times import DAY, HOUR, SECOND
from recsys.model.record import CONTENT_RULE
from recsys.pipeline.stages import Pipeline
from recsys.signals.batch import Queries
from recsys.signals.content import MATCHES, ContentMatch, content_matches
from recsys.signals.covisitation import NEAR, Covisitation
from recsys.signals.own_items import UserItems
from recsys.signals.popularity import COUNTS, TRENDING_COUNT, Popularity, user_counts
from recsys.tensors.keys import pair_key, split_key
from recsys.tensors.named import NamedColumns
from recsys.tensors.ragged import is_followed, lookup, spans, sum_by, true_at
from recsys.tensors.selection import best_items

CART_RULE = "carted or viewed, not yet bought"
_LATEST_FIRST = "the same, with a view as good as a cart"
_OF_THE_LAST = "most popular of the last"
SHORT_WINDOWS = {"5 minutes": 300 * SECOND, "hour": HOUR, "6 hours": 6 * HOUR, "day": DAY, "week": 7 * DAY}
KNN_EVENTS = 256
USERS_AT_ONCE = 512  # item kNN holds [users * KNN_EVENTS, neighbours]

ITEMS_AT_ONCE = 16_384

Scored = tuple[Tensor, Tensor]  # (user, item) keys, and positive scores that add up


def baseline_lists(pipeline: Pipeline, known: EventStore, holdout: Holdout, k: int, seen: Seen) -> dict[str, Tensor]:
    """[B, k] items by baseline. They leave out what our lists do, and popular items fill any that would be short."""
    schema, statistics, allowed = pipeline.schema, pipeline.retriever.view.statistics, holdout.allowed
    clock, trending = pipeline.clock, statistics[Popularity].trending
    windows = {name: span for name, span in SHORT_WINDOWS.items() if clock.timed and span < clock.horizon}
    counts = torch.zeros(1 + len(windows), len(allowed), device=allowed.device)
    for shard in shards(known) if windows or schema.has_funnel else ():
        goals = shard.well_dated(clock).to_learn_from().interactions.log.goal_events().to(allowed.device)
        if schema.has_funnel:
            counts[0] += NamedColumns(COUNTS, user_counts(UserItems.of(goals, clock), len(allowed)))[TRENDING_COUNT]
        for row, span in zip(counts[1:], windows.values(), strict=True):
            row += goals.keep(goals.time > clock.now - span).users_per_item(len(allowed))
    trending = _by_count(counts[0], trending)
    by_window = {
        f"{_OF_THE_LAST} {name}": _by_count(row, trending) for name, row in zip(windows, counts[1:], strict=True)
    }
    usual = "recent popularity" if pipeline.clock.timed else "popularity"
    orders = {name: items[lookup(allowed, items)] for name, items in ({usual: trending} | by_window).items()}

    new_items = true_at(allowed & (statistics[Popularity].columns(schema)["is_new"] > 0))
    by_content = ContentMatch in statistics and 2 * len(new_items) > allowed.sum()

    parts: dict[str, list[Tensor]] = {}
    for rows in torch.arange(len(holdout), device=allowed.device).split(
        at_once(USERS_AT_ONCE, allowed.device, megabytes=512)
    ):
        batch = holdout.queries.take(rows)
        forbidden = batch.forbidden(seen, pipeline.retriever.comes_back)
        rules = [(name, order, list[Scored]()) for name, order in orders.items()]
        rules += [(name, orders[usual], scored) for name, scored in _personal_rules(pipeline, batch).items()]
        if by_content:
            rules.append((CONTENT_RULE, orders[usual], [_content(pipeline, batch, new_items, k)]))
        for name, popular, scored in rules:
            parts.setdefault(name, []).append(_best(scored, popular, batch.history, allowed, forbidden, k))
    return {name: torch.cat(items) for name, items in parts.items()}


def in_best_form(lists: dict[str, Tensor], truth: Truth) -> dict[str, Tensor]:
    """An engineer would tune a rule, so only its best form is kept."""

    def better(names: Iterable[str]) -> str:
        return max(names, key=lambda name: float(truth.ndcg(lists[name]).mean()))

    if CART_RULE in lists:
        lists = lists | {CART_RULE: lists[better([CART_RULE, _LATEST_FIRST])]}
    usual, by_window = next(iter(lists)), [name for name in lists if name.startswith(_OF_THE_LAST)]
    unwanted = {*by_window, _LATEST_FIRST} - {better([usual, *by_window])}
    return {name: items for name, items in lists.items() if name not in unwanted}


def _by_count(counts: Tensor, otherwise: Tensor) -> Tensor:
    """All items, with ties in the order of `otherwise`."""
    return otherwise[lookup(counts, otherwise).argsort(descending=True, stable=True)]


def _personal_rules(pipeline: Pipeline, batch: Queries) -> dict[str, list[Scored]]:
    schema = pipeline.schema
    rules = {"item kNN": [_neighbours(pipeline.retriever.view.statistics[Covisitation], batch.liked)]}
    if schema.repeats:
        own = UserItems.of(batch.history.final_events(), pipeline.clock)
        rules["item kNN"].append((pair_key(own.user, own.item), own.visits.log1p()))  # its own neighbour
        rules["own habits"] = [(pair_key(own.user, own.item), own.visits)]
    if schema.has_funnel and schema.offers_own_items:
        rules[CART_RULE] = [_open_interest(batch.liked, carts_first=True)]
        rules[_LATEST_FIRST] = [_open_interest(batch.liked, carts_first=False)]
    return rules


def _open_interest(liked: EventLog, carts_first: bool) -> Scored:
    """What a user has carted or viewed since they last converted on it: the latest first."""
    order, pair, last = liked.by_pair()
    is_final = lookup(has_bit(liked.code, FINAL), order)
    is_open = ~is_final & ~is_followed(is_final, pair)
    is_carted = sum_by(pair, is_open & lookup(is_action(liked.code, Action.INTENT), order), len(last))
    score = 1 + (is_carted & carts_first) + 1 / (2 + lookup(liked.steps_back, last))
    wanted = sum_by(pair, is_open, len(last))
    return lookup(pair_key(liked.user, liked.item), last)[wanted], score[wanted]


def _content(pipeline: Pipeline, queries: Queries, items: Tensor, k: int) -> Scored:
    view = pipeline.retriever.view
    batch = view.batch(queries, pipeline.clock, view.item_vectors.new_zeros(len(queries), 0))
    blocks = [
        content_matches(batch, part, by=MATCHES[:1]).topk(min(k, len(part)), dim=1)
        for part in items.split(ITEMS_AT_ONCE)
    ]
    best = torch.cat(
        [part[block.indices] for part, block in zip(items.split(ITEMS_AT_ONCE), blocks, strict=True)], dim=1
    )
    scores = torch.cat([block.values for block in blocks], dim=1).clamp(min=0)
    return pair_key(torch.arange(len(queries), device=best.device)[:, None], best).flatten(), scores.flatten()


def _neighbours(table: Covisitation, liked: EventLog) -> Scored:
    recent = liked.recent(KNN_EVENTS)
    items = lookup(table.neighbours, recent.item).long()
    present = items >= 0
    strengths = lookup(table.strengths, recent.item)[:, :, NEAR]
    return pair_key(recent.user[:, None], items)[present], strengths[present].double()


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
