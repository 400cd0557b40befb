"""The sources of candidates."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Self

import torch
from torch import Tensor

from recsys.data.features import Features
from recsys.data.log import EventLog
from recsys.data.schema import Schema
from recsys.index.exact import Veto, exact_search
from recsys.index.item_index import ItemIndex
from recsys.index.scope import Scope
from recsys.signals.batch import Batch
from recsys.signals.content import ContentMatch, content_matches
from recsys.signals.covisitation import Covisitation
from recsys.signals.dormancy import Dormancy
from recsys.signals.funnel import OwnFunnel
from recsys.signals.own_items import favourites
from recsys.signals.popularity import Popularity
from recsys.signals.registry import register
from recsys.signals.statistics import ItemTables, Observations, Statistics
from recsys.tensors.ragged import lookup, true_at
from recsys.tensors.selection import best_first

N_TRENDING = N_REMINDERS = 48
DORMANT = 2.0  # log odds
NEW_ITEMS_SEARCHED = 4096
LEAST_NEW_SHARE = 0.1  # of the allowed items; fewer are left to the towers, which find them by their features too


@dataclass(frozen=True)
class Bounds:
    """What a list's rules, and the items that it has already, ask of a search."""

    listed: EventLog | None = None
    veto: Veto | None = None
    bias: Tensor | None = None  # [N], added to the scores

    def besides(self, forbidden: EventLog | None) -> EventLog | None:
        """All that each row must not get."""
        if self.listed is None or forbidden is None:
            return forbidden if self.listed is None else self.listed
        return self.listed.followed_by(forbidden)


NO_BOUNDS = Bounds()


@dataclass(frozen=True)
class Search:
    """What a source is asked for."""

    count: int  # about how many items per user; the cost of a list grows with every source's total
    scope: Scope  # the items that the rules allow
    forbidden: EventLog | None  # the items that each user must not get
    index: ItemIndex
    prepared: Tensor | None = None  # what its `prepare` gave for these rules
    bounds: Bounds = NO_BOUNDS

    def nearest(self, vectors: Tensor) -> Tensor:
        """`count` items for each vector, or all that it may get. With a bias, the best under that follow."""
        exactly = partial(exact_search, vectors, self.count, self.scope, self.forbidden, self.bounds.veto)
        found = exactly() if self.bounds.veto else self.index.search(vectors, self.count, self.scope, self.forbidden)
        return found if self.bounds.bias is None else torch.cat([found, exactly(self.bounds.bias)], dim=1)


@dataclass(frozen=True)
class Source(ItemTables):
    """A subclass has a `name`, which lists show as their source, and proposes items."""

    section = "sources"
    priority: ClassVar[int] = 100  # of two that propose an item, the higher is named
    is_signal: ClassVar[bool] = True  # the blend learns what its proposing an item is worth

    @classmethod
    def applies(cls, schema: Schema) -> bool:
        return True

    def prepare(self, statistics: Statistics, allowed: Tensor) -> Tensor | None:
        """Work that depends on the allowed items [N] alone. It is done once for a set of rules."""
        return None

    def propose(self, batch: Batch, search: Search) -> Tensor:
        """[B, any number] item rows, filled with -1. Copies, and items that a user may not get, are dropped later."""
        raise NotImplementedError


@register
@dataclass(frozen=True)
class TrendingSource(Source):
    name, priority, is_signal = "trending", 10, False

    def prepare(self, statistics: Statistics, allowed: Tensor) -> Tensor:
        trending = statistics[Popularity].trending
        return trending[true_at(lookup(allowed, trending))[:N_TRENDING]]

    def propose(self, batch: Batch, search: Search) -> Tensor:
        assert search.prepared is not None
        return search.prepared.expand(len(batch.queries), -1)


@register
@dataclass(frozen=True)
class CovisitationSource(Source):
    name, priority, is_signal = "covisitation", 20, False

    def propose(self, batch: Batch, search: Search) -> Tensor:
        return batch.statistics[Covisitation].neighbours_of_latest(batch.queries.liked)


@register
@dataclass(frozen=True)
class ContentSource(Source):
    """The items without events whose features suit the user's whole history."""

    name, priority, is_signal = "content", 25, False
    is_saved = False

    tokens: Tensor  # the items' features
    weights: Tensor

    @classmethod
    def applies(cls, schema: Schema) -> bool:
        return bool(schema.item_features) and schema.has_catalogue

    @classmethod
    def count(cls, observed: Observations) -> Self:
        return cls(*observed.data.items.features.to(observed.device).leaves())

    def prepare(self, statistics: Statistics, allowed: Tensor) -> Tensor:
        """Where there are too many to search, those most likely to find any users at all."""
        items = true_at(allowed & (statistics[Popularity].n_users == 0))
        if 2 * len(items) < allowed.sum():  # among items with events, a dormant one has no chance
            items = items[lookup(statistics[Dormancy].log_odds, items) < DORMANT]
        if len(items) < min(LEAST_NEW_SHARE * float(allowed.sum()), NEW_ITEMS_SEARCHED):
            return items[:0]
        if len(items) <= NEW_ITEMS_SEARCHED:
            return items
        promise = statistics[ContentMatch].popularity(Features(self.tokens, self.weights).take(items))
        promise -= lookup(statistics[Dormancy].log_odds, items)
        return items[promise.argsort(descending=True, stable=True)[:NEW_ITEMS_SEARCHED]]

    def propose(self, batch: Batch, search: Search) -> Tensor:
        assert search.prepared is not None
        # As many as their share of the allowed items warrants.
        items = search.prepared
        count = int(search.count * max(len(items) / max(len(search.scope.items), 1), LEAST_NEW_SHARE))
        if not len(items):
            return items.new_empty(len(batch.queries), 0)
        matches = content_matches(batch, items) / lookup(batch.statistics[Dormancy].log_odds, items).exp()
        return lookup(items, best_first(matches, items, count))


@register
@dataclass(frozen=True)
class TowerSource(Source):
    """It alone is sure to find `count` items that a user may get, if there are that many."""

    name, priority, is_signal = "tower", 30, False

    def propose(self, batch: Batch, search: Search) -> Tensor:
        return search.nearest(batch.user_vectors)


@register
@dataclass(frozen=True)
class RepeatSource(Source):
    name, priority, is_signal = "repeat", 40, False

    @classmethod
    def applies(cls, schema: Schema) -> bool:
        return schema.offers_own_items

    def propose(self, batch: Batch, search: Search) -> Tensor:
        return favourites(batch, search.scope.allowed, N_REMINDERS if batch.schema.has_funnel else search.count)


@register
@dataclass(frozen=True)
class ReminderSource(Source):
    """What the user viewed or carted, and has not converted on."""

    name, priority, is_signal = "reminder", 50, False

    @classmethod
    def applies(cls, schema: Schema) -> bool:
        return schema.has_funnel

    def propose(self, batch: Batch, search: Search) -> Tensor:
        return batch.once(OwnFunnel.of).open_items(search.scope.allowed, len(batch.queries), N_REMINDERS)


def signal_of(source: str) -> str:
    return f"proposed_by.{source}"
