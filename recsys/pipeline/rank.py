"""Given items in one user's order, as for a category page or search results."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from recsys.device import CPU
from recsys.errors import InputError
from recsys.pipeline.assembly import Assembly, Pool
from recsys.pipeline.engine import Engine
from recsys.pipeline.lists import GIVEN, Lists
from recsys.pipeline.request import MAX_K, Request, UserBatch, known
from recsys.retrieval.retriever import EligibleItems
from recsys.retrieval.sources import Bounds
from recsys.tensors.ragged import true_at

UNKNOWN = "unknown_item"


@torch.inference_mode()
def ranked(engine: Engine, person: UserBatch, ids: pa.Array, request: Request, titles: bool = False) -> pa.Table:
    """`ids` are distinct, and as they are to come back. No rule leaves one out, and unknown ones come last."""
    if len(ids) > MAX_K:
        raise InputError(f"Up to {MAX_K:,} items are ranked at a time, not {len(ids):,}.")
    model, text = engine.model, ids.cast(pa.large_string())
    known(model.items.ids, text, "to rank, so they come last")
    rows, lists = model.items.ids.rows(text), Lists.of(torch.zeros(1, 0, dtype=torch.long), torch.zeros(1, 0), GIVEN)
    items, place = rows[rows >= 0].sort()
    if len(items):
        queries, on_device = engine.queries(person, request).to(engine.device), items[None].to(engine.device)
        scores = engine.pipeline.at(request.at).scores(queries, engine.everything, on_device, request.rerank)
        shelf = GivenShelf(Lists.of(on_device, scores, GIVEN), engine.pipeline.retriever.index.vectors)
        steering = replace(request.steering, caps={}, exploration=None)
        lists = Assembly(request.eligible, steering, len(items)).lists(shelf, on_device[:, 0], len(items)).to(CPU)
    is_new = engine.unknown_users(person)
    table = engine.rows("user_id", person.ids, lists, is_new, titles, 0)
    given = ids.take(true_at(rows >= 0)[place[torch.searchsorted(items, lists.item[0])]].numpy())
    table = table.set_column(1, "item_id", given)
    if n_unknown := len(ids) - len(items):
        last = {
            "user_id": person.ids.take(np.zeros(n_unknown, int)),
            "item_id": ids.filter((rows < 0).numpy()),
            "rank": len(items) + 1 + np.arange(n_unknown),
            "score": np.full(n_unknown, float(lists.score.min()) - 1 if len(items) else 0, np.float32),
            "source": pa.repeat(UNKNOWN + "+new_user" * bool(is_new[0]), n_unknown),
        }
        table = pa.concat_tables([table, pa.table(last)], promote_options="default")
    return table[request.offset :]


@dataclass(frozen=True)
class GivenShelf:
    scored: Lists  # one row, in the order of its items
    vectors: Tensor
    unit = 1.0

    def take(self, rows: Tensor) -> Self:
        return self

    def pool(self, eligible: EligibleItems, breadth: int, bounds: Bounds) -> Pool:
        rest = self.scored.without(bounds.listed, len(self.vectors))
        return Pool(rest, rest.at)

    def given(self, eligible: EligibleItems, items: Tensor) -> Lists:
        found = self.scored.at(torch.searchsorted(self.scored.item[0, :-1], items)[None])
        return found.only(found.item == items)
