"""The items nearest to an item, by the item tower's vectors."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from recsys.data.log import EventLog
from recsys.device import CPU, at_once
from recsys.errors import InputError
from recsys.nn.gather import gather_dot
from recsys.pipeline.assembly import Assembly, Pool
from recsys.pipeline.engine import Engine, no_lists
from recsys.pipeline.lists import EXPLORE, Lists
from recsys.pipeline.request import Request, UserBatch, known
from recsys.retrieval.retriever import EligibleItems
from recsys.retrieval.sources import Bounds, Search, TowerSource, TrendingSource

KEY = "similar_to"
FIRST_TIER = 100  # an approximate index is tuned for long lists
CANDIDATES_AT_ONCE = 51_200


@torch.inference_mode()
def similar(engine: Engine, ids: pa.Array, request: Request, titles: bool = False) -> pa.Table:
    """`ids` are distinct, and as they are to come back. An unknown item gets what is popular now."""
    if request.exclusions:
        raise InputError("Similar items are the same for everybody, so the items to exclude cannot name users.")
    text = ids.cast(pa.large_string())
    known(engine.model.items.ids, text, "to match, so they get what is popular now")
    rows, lists = engine.model.items.ids.rows(text), no_lists()
    if (k := request.longest) and len(rows):
        assembly = Assembly(request.eligible, request.steering, FIRST_TIER)
        size = max(at_once(CANDIDATES_AT_ONCE, engine.device) // max(k, FIRST_TIER), 1)
        items, seeds = (values.to(engine.device).split(size) for values in (rows.clamp(min=0), request.seeds(text)))
        parts = [assembly.lists(SimilarShelf(engine, item), seed, k) for item, seed in zip(items, seeds, strict=True)]
        lists = Lists.join(parts).to(CPU)
        if (unknown := rows < 0).any():
            popular = engine.lists(UserBatch.visitor(), request)
            trending = engine.model.networks.plan.sources.index(TrendingSource.name)
            popular = replace(popular, source=popular.source.masked_fill(popular.source < EXPLORE, trending))
            for column, fallback in zip(lists.leaves(), popular.leaves(), strict=True):
                column[unknown] = fallback
    return engine.rows(KEY, ids, lists, np.zeros(len(ids), bool), titles, request.offset)


@dataclass(frozen=True)
class SimilarShelf:
    engine: Engine
    item: Tensor  # [B]
    unit = 0.1  # scores are cosines

    @property
    def vectors(self) -> Tensor:
        return self.engine.pipeline.retriever.index.vectors

    @property
    def _own_variants(self) -> EventLog:
        return self.engine.products.with_siblings(EventLog.of_rows(self.item[:, None]))

    def take(self, rows: Tensor) -> Self:
        return replace(self, item=self.item[rows])

    def pool(self, eligible: EligibleItems, breadth: int, bounds: Bounds) -> Pool:
        index, forbidden = self.engine.pipeline.retriever.index, bounds.besides(self._own_variants)
        found = self._scored(
            Search(breadth, eligible.scope, forbidden, index, bounds=bounds).nearest(self.vectors[self.item])
        )
        found = found if bounds.bias is None else found.without(None, len(self.vectors))
        return Pool(found, found.at)

    def given(self, eligible: EligibleItems, items: Tensor) -> Lists:
        return self._scored(items.expand(len(self.item), -1).contiguous()).without(
            self._own_variants, len(self.vectors)
        )

    def _scored(self, items: Tensor) -> Lists:
        source = self.engine.model.networks.plan.sources.index(TowerSource.name)
        return Lists.of(items, gather_dot(self.vectors[self.item], self.vectors, items.clamp(min=0)), source)
