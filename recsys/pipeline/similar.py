"""The items nearest to an item, by the item tower's vectors."""

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from recsys.data.log import EventLog
from recsys.device import CPU, at_once
from recsys.errors import InputError
from recsys.index.exact import Veto, exact_search
from recsys.nn.gather import gather_dot
from recsys.pipeline.engine import Engine, no_lists
from recsys.pipeline.lists import Lists, within_caps
from recsys.pipeline.request import Request, UserBatch, known
from recsys.retrieval.sources import TowerSource, TrendingSource

KEY = "similar_to"
LEAST_BREADTH = 100  # an approximate index is tuned for long lists
ITEMS_AT_ONCE = 512


@torch.inference_mode()
def similar(engine: Engine, ids: pa.Array, request: Request, titles: bool = False) -> pa.Table:
    """`ids` are distinct, and as they are to come back. An unknown item gets what is popular now."""
    if request.exclusions:
        raise InputError("Similar items are the same for everybody, so the items to exclude cannot name users.")
    text = ids.cast(pa.large_string())
    known(engine.model.items.ids, text, "to match, so they get what is popular now")
    rows, lists = engine.model.items.ids.rows(text), no_lists()
    if request.longest and len(rows):
        parts = rows.clamp(min=0).to(engine.device).split(at_once(ITEMS_AT_ONCE, engine.device))
        lists = Lists.join([_nearest(engine, part, request) for part in parts]).to(CPU)
        if (unknown := rows < 0).any():
            popular = engine.lists(UserBatch(pa.nulls(1, pa.string()), torch.tensor([-1])), request)
            for column, fallback in zip(lists.leaves(), popular.leaves(), strict=True):
                column[unknown] = fallback
            lists.source[unknown] = engine.model.networks.plan.sources.index(TrendingSource.name)
    return engine.rows(KEY, ids, lists, np.zeros(len(ids), bool), titles)


def _nearest(engine: Engine, item: Tensor, request: Request) -> Lists:
    index, scope, k = engine.pipeline.retriever.index, request.eligible.scope, request.longest
    vectors, breadth = index.vectors[item], max(k, LEAST_BREADTH)
    source = engine.model.networks.plan.sources.index(TowerSource.name)
    itself = EventLog.of_items(torch.arange(len(item), device=item.device), item, len(item))

    def scored(queries: Tensor, found: Tensor) -> Lists:
        scores = gather_dot(queries, index.vectors, found.clamp(min=0)).masked_fill(found < 0, -torch.inf)
        return Lists(found, scores, torch.full_like(found, source, dtype=torch.uint8))

    def more(rows: Tensor, listed: EventLog, veto: Veto) -> Lists:
        found = exact_search(vectors[rows], breadth, scope, listed.followed_by(itself.histories(rows)), veto)
        return scored(vectors[rows], found)

    lists = scored(vectors, index.search(vectors, breadth, scope, itself))
    return within_caps(lists, request.caps, k, more) if request.caps else lists.best(k)
