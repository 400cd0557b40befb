"""The first stage: every source proposes items, and the blend keeps the best."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from recsys.config import Seen
from recsys.data.log import Clock, EventLog
from recsys.index.item_index import ItemIndex
from recsys.index.scope import Scope
from recsys.retrieval.blend import Blend
from recsys.retrieval.sources import NO_BOUNDS, Bounds, Search, Source, TowerSource, TrendingSource, signal_of
from recsys.retrieval.towers import UserTower
from recsys.signals.batch import Batch, CandidateItems, ItemView, Queries
from recsys.signals.reader import SignalReader
from recsys.signals.registry import find_registered
from recsys.signals.return_rates import ReturnRates
from recsys.tensors.constants import constant
from recsys.tensors.containers import Rows
from recsys.tensors.named import Names
from recsys.tensors.ragged import lookup, needed
from recsys.tensors.selection import best_first
from recsys.tensors.slots import Slots


@dataclass(frozen=True)
class Candidates(Rows):
    # B users, C candidates
    item: Tensor  # [B, C], -1 in an empty slot
    source: Tensor  # [B, C], a place among the retriever's sources
    score: Tensor  # [B, C], -inf in an empty slot
    signals: Tensor  # [B, C, S], what the blend read

    def best(self, count: int) -> Self:
        return self.at(best_first(self.score, self.item, count))

    def at(self, columns: Tensor) -> Self:
        starts = torch.arange(len(columns), device=columns.device)[:, None] * self.item.shape[1]
        signals = lookup(self.signals.flatten(0, 1), columns + starts)
        item, source, score = (values.gather(1, columns) for values in (self.item, self.source, self.score))
        return type(self)(item, source, score, signals)


@dataclass(frozen=True)
class Retrieved:
    batch: Batch
    proposals: dict[str, Tensor]  # by source
    candidates: Candidates


@dataclass(frozen=True)
class EligibleItems:
    """The items that the rules allow, prepared for every source."""

    scope: Scope
    prepared: dict[str, Tensor | None]  # by source
    seen: Seen


class Retriever:
    def __init__(self, view: ItemView, tower: UserTower, index: ItemIndex, blend: Blend, sources: Names) -> None:
        self.view, self.tower, self.index, self.blend, self.source_names = view, tower, index, blend, sources
        self.sources = [view.statistics[find_registered(Source, name)] for name in sources]
        self.comes_back: Tensor | None = None
        if ReturnRates in view.statistics:
            self.comes_back = view.statistics[ReturnRates].comes_back
        elif view.schema.repeats:  # a model that has no rates
            self.comes_back = index.vectors.new_ones(len(index.vectors), dtype=torch.bool)
        self.signalling = [name for name in sources if signal_of(name) in blend.names]
        given = [(signal_of(name),) for name in self.signalling]
        self.signals = SignalReader("blend", blend.names, view.statistics, view.schema, given)

    def eligible(self, allowed: Tensor, seen: Seen | None = None) -> EligibleItems:
        prepared = {source.name: source.prepare(self.view.statistics, allowed) for source in self.sources}
        return EligibleItems(Scope(allowed, self.index.vectors), prepared, seen or self.view.schema.seen)

    def forbidden(self, queries: Queries, eligible: EligibleItems) -> EventLog | None:
        return queries.forbidden(eligible.seen, self.comes_back)

    def user_vectors(self, queries: Queries, clock: Clock) -> Tensor:
        return self.tower.embed(queries.history, queries.features, self.index.vectors, clock)

    def pool(
        self, queries: Queries, clock: Clock, eligible: EligibleItems, breadth: int, bounds: Bounds = NO_BOUNDS
    ) -> Retrieved:
        """Every source's proposals, scored. The tower proposes `breadth`, so at least that many are there."""
        batch = self.view.batch(queries, clock, self.user_vectors(queries, clock))
        forbidden, allowed = bounds.besides(self.forbidden(queries, eligible)), eligible.scope.allowed
        proposals = {
            source.name: source.propose(
                batch, Search(breadth, eligible.scope, forbidden, self.index, eligible.prepared[source.name], bounds)
            )
            for source in self.sources
        }
        items = CandidateItems(torch.cat(list(proposals.values()), dim=1), len(allowed), clock.now)
        usable = items.slots.occupied & lookup(allowed, items.rows)
        if forbidden is not None:
            items.slots.strike(usable, forbidden.user, forbidden.item)
        source = self._named_sources(proposals, items.slots, queries.history.lengths == 0)
        return Retrieved(batch, proposals, self._scored(batch, proposals, items, ~usable, source))

    def assess(self, retrieved: Retrieved, items: Tensor) -> Candidates:
        """Any items [B, C], distinct within a row and filled with -1, as if the tower had proposed them."""
        given = CandidateItems(items, len(self.index.vectors), retrieved.batch.clock.now)
        source = torch.full_like(items, self.source_names.index(TowerSource.name), dtype=torch.uint8)
        return self._scored(retrieved.batch, retrieved.proposals, given, items < 0, source)

    def _scored(
        self, batch: Batch, proposals: dict[str, Tensor], items: CandidateItems, unusable: Tensor, source: Tensor
    ) -> Candidates:
        given = [_is_among(items, proposals[name]) for name in self.signalling]
        signals = self.signals(batch, items, given=given).tensor
        score = self.blend(signals, batch.queries.history.lengths).masked_fill_(unusable, -torch.inf)
        return Candidates(items.item.masked_fill(unusable, -1), source, score, signals)

    def _named_sources(self, proposals: dict[str, Tensor], slots: Slots, is_new: Tensor) -> Tensor:
        """Of an item's copies the last counts, and the sources are in the order of their priority."""
        layout = tuple(at for at, part in enumerate(proposals.values()) for _ in range(part.shape[1]))
        source = constant(layout, torch.uint8, is_new.device).repeat(len(is_new), 1)
        if len(new := needed(is_new)):
            # With no history, a trending item is there because it is trending, even if the tower agrees.
            is_trending = slots.marks(new, proposals[TrendingSource.name][new]) & is_new[:, None]
            source.masked_fill_(is_trending, self.source_names.index(TrendingSource.name))
        return source


def _is_among(items: CandidateItems, proposed: Tensor) -> Tensor:
    """[B, C, 1]."""
    return items.slots.marks(torch.arange(len(proposed), device=proposed.device), proposed)[:, :, None].float()
