"""The first stage: every source proposes items, and the blend keeps the best."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from recsys.data.features import Features
from recsys.data.log import Clock, EventLog
from recsys.index.item_index import ItemIndex
from recsys.index.scope import Scope
from recsys.nn.gather import gather_dot
from recsys.retrieval.blend import Blend
from recsys.retrieval.towers import UserTower
from recsys.signals.covisitation import Covisitation
from recsys.signals.own_items import N_BLENDED_OWN, OwnItems
from recsys.signals.popularity import N_BLENDED_ITEM_SIGNALS, TRENDING, item_signals
from recsys.tensors.containers import Rows, Tensors
from recsys.tensors.ragged import lookup, true_at
from recsys.tensors.selection import best_first
from recsys.tensors.slots import Slots

SOURCES = ("trending", "covisitation", "tower", "repeat")  # of two that propose an item, the later is named
N_TRENDING = 48


@dataclass(frozen=True)
class ItemStatistics(Tensors):
    """What the log says about each item at one moment."""

    signals: Tensor  # [N, N_ITEM_SIGNALS]
    trending: Tensor  # [N] items, most first
    covisitation: Covisitation

    @classmethod
    def of(cls, log: EventLog, anonymous: EventLog, clock: Clock, n_items: int, repeats: bool) -> Self:
        signals = item_signals(OwnItems.of(log.with_anonymous(anonymous), clock), n_items, repeats)
        trending = signals[:, TRENDING].argsort(descending=True, stable=True)
        return cls(signals, trending, Covisitation.of(log, n_items))

    def padded(self, n_items: int, repeats: bool) -> Self:
        """With more items, which have no events."""
        nobody = EventLog.of_items(self.trending[:0], self.trending[:0], 1)
        n_old, blank = len(self.trending), item_signals(OwnItems.of(nobody, Clock(False, 0, 1)), 1, repeats)
        return type(self)(
            torch.cat([self.signals, blank.expand(n_items - n_old, -1)]),
            torch.cat([self.trending, torch.arange(n_old, n_items)]),
            self.covisitation.padded(n_items),
        )


@dataclass(frozen=True)
class Queries(Tensors):
    history: EventLog
    features: Features  # the user's and the context's
    banned: EventLog | None = None  # items that a rule keeps from one user
    shown: EventLog | None = None  # in a click log, all that the user was shown, with labels for grades

    def __len__(self) -> int:
        return self.history.n_users

    def take(self, rows: Tensor) -> Self:
        banned, shown = (None if log is None else log.histories(rows) for log in (self.banned, self.shown))
        return type(self)(self.history.histories(rows), self.features.take(rows), banned, shown)

    @cached_property
    def liked(self) -> EventLog:
        return self.history.keep(self.history.grade > 0)

    def forbidden(self, repeats: bool) -> EventLog | None:
        if repeats or self.banned is None:
            return self.banned if repeats else self.history
        return self.history.followed_by(self.banned)


@dataclass(frozen=True)
class Candidates(Rows):
    # B users, C candidates
    item: Tensor  # [B, C], -1 in an empty slot
    source: Tensor  # [B, C], a place in SOURCES
    score: Tensor  # [B, C], -inf in an empty slot
    signals: Tensor  # [B, C, S], what the blend read

    def best(self, count: int) -> Self:
        columns = best_first(self.score, self.item, count)
        signals = self.signals.gather(1, columns[:, :, None].expand(-1, -1, self.signals.shape[2]))
        item, source, score = (values.gather(1, columns) for values in (self.item, self.source, self.score))
        return type(self)(item, source, score, signals)


@dataclass(frozen=True)
class Retrieved:
    candidates: Candidates
    user_vectors: Tensor  # [B, D]
    own_items: tuple[OwnItems, Tensor] | None  # with their signals, where users repeat


@dataclass(frozen=True)
class EligibleItems:
    """A filter, prepared for every source."""

    scope: Scope
    trending: Tensor


@dataclass(frozen=True)
class Retriever:
    tower: UserTower
    index: ItemIndex
    audience: ItemStatistics
    blend: Blend
    clock: Clock
    repeats: bool

    def eligible(self, allowed: Tensor) -> EligibleItems:
        trending = self.audience.trending
        return EligibleItems(
            Scope(allowed, self.index.vectors), trending[true_at(lookup(allowed, trending))[:N_TRENDING]]
        )

    def retrieve(self, queries: Queries, eligible: EligibleItems, breadth: int, count: int) -> Retrieved:
        """The best `count` of the pool, in order."""
        pool = self.pool(queries, eligible, breadth)
        return replace(pool, candidates=pool.candidates.best(count))

    def pool(self, queries: Queries, eligible: EligibleItems, breadth: int) -> Retrieved:
        """Every source's proposals, scored. The tower proposes `breadth`, so at least that many are there."""
        history, allowed, vectors = queries.history, eligible.scope.allowed, self.index.vectors
        users = self.tower.embed(history, queries.features, vectors, self.clock)
        forbidden = queries.forbidden(self.repeats)
        proposals = [
            eligible.trending.expand(len(queries), -1),
            self.audience.covisitation.propose(queries.liked),
            self.index.search(users, breadth, eligible.scope, forbidden),
        ]
        own_items = None
        if self.repeats:
            own = OwnItems.of(history, self.clock)
            own_items = own, own.signals()
            proposals.append(own.favourites(own_items[1], allowed, breadth))

        proposed = torch.cat(proposals, dim=1)
        slots, item = Slots(proposed, len(allowed)), proposed.clamp(min=0)
        usable = slots.occupied & lookup(allowed, item)
        if forbidden is not None:
            slots.strike(usable, forbidden.user, forbidden.item)
        signals, unusable = self._signals(queries, users, own_items, item, slots), ~usable
        score = self.blend(signals, history.lengths).masked_fill_(unusable, -torch.inf)
        source = _sources(proposals, slots, history.lengths == 0)
        return Retrieved(Candidates(proposed.masked_fill_(unusable, -1), source, score, signals), users, own_items)

    def assess(self, queries: Queries, retrieved: Retrieved, items: Tensor) -> Candidates:
        """Any items [B, C], distinct within a row and filled with -1, as if the tower had proposed them."""
        slots = Slots(items, len(self.index.vectors))
        signals = self._signals(queries, retrieved.user_vectors, retrieved.own_items, items.clamp(min=0), slots)
        score = self.blend(signals, queries.history.lengths).masked_fill_(items < 0, -torch.inf)
        return Candidates(items, torch.full_like(items, SOURCES.index("tower"), dtype=torch.uint8), score, signals)

    def _signals(
        self, queries: Queries, users: Tensor, own_items: tuple[OwnItems, Tensor] | None, item: Tensor, slots: Slots
    ) -> Tensor:
        parts = [
            gather_dot(users, self.index.vectors, item)[:, :, None],
            lookup(self.audience.signals, item)[:, :, :N_BLENDED_ITEM_SIGNALS],
            self.audience.covisitation.signals(queries.liked, slots),
        ]
        if own_items:
            parts.append(slots.spread(own_items[0].user, own_items[0].item, own_items[1][:, :N_BLENDED_OWN]))
        return torch.cat(parts, dim=2)


def _sources(proposals: list[Tensor], slots: Slots, is_new: Tensor) -> Tensor:
    layout = np.repeat(np.arange(len(proposals), dtype=np.uint8), [part.shape[1] for part in proposals])
    source = torch.from_numpy(layout[None].repeat(len(is_new), axis=0)).to(is_new.device)
    if len(new := true_at(is_new)) and proposals[0].shape[1]:
        # With no history, a trending item is there because it is trending, even if the tower agrees.
        source.view(-1).index_fill_(0, slots.find(new, proposals[0][new])[1], SOURCES.index("trending"))
    return source
