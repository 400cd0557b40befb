"""What is taken together with some items: the complements for a product page or a cart."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from recsys.data.log import EventLog
from recsys.device import CPU, at_once, in_threads
from recsys.errors import InputError
from recsys.pipeline.assembly import Assembly, Pool
from recsys.pipeline.engine import Engine, no_lists
from recsys.pipeline.lists import GIVEN, TOGETHER, Lists
from recsys.pipeline.request import Request, UserBatch, known
from recsys.retrieval.retriever import EligibleItems, Retriever
from recsys.retrieval.sources import Bounds, Search, TrendingSource
from recsys.shelves.complements import CartBatch, Carts, Complements
from recsys.shelves.network import SignalNetwork

KEY = "related_to"
FIRST_TIER = 60
CANDIDATES_AT_ONCE = 8000


def related(
    engine: Engine, ids: pa.Array, person: UserBatch, request: Request, titles: bool = False, as_cart: bool = True
) -> pa.Table:
    """One list for all of `ids`, or unless `as_cart` one for each. Unknown items alone get the best sellers."""
    if request.exclusions and not person.ids.is_valid().true_count:
        raise InputError("Without a user, the items to exclude cannot name users.")
    text, items = ids.cast(pa.large_string()), engine.model.items.ids
    known(items, text, "to find complements for")
    rows = items.rows(text)[None] if as_cart else items.rows(text)[:, None]
    if as_cart and len(ids) != 1:
        comma = pa.scalar(",", pa.large_string())
        ids = text = pc.binary_join(pa.LargeListArray.from_arrays([0, len(text)], text), comma)
    lists = _lists(engine, rows, person, request, request.seeds(text)) if request.longest and len(rows) else no_lists()
    is_new = engine.unknown_users(person) & np.asarray(person.ids.is_valid())
    return engine.rows(KEY, ids, lists, is_new.repeat(len(ids)), titles, request.offset)


@torch.inference_mode()
def _lists(engine: Engine, rows: Tensor, person: UserBatch, request: Request, seeds: Tensor) -> Lists:
    """`rows` is [carts, lines], filled with -1."""
    device, k, user = engine.device, request.longest, engine.queries(person, request).to(engine.device)
    assembly = Assembly(request.eligible, request.steering, FIRST_TIER)
    seeds = seeds + request.seeds(person.text)

    @torch.inference_mode()
    def work(part: Tensor) -> Lists:
        users = user if len(part) == 1 else user.take(torch.zeros_like(part, device=device))
        carts = Carts(EventLog.of_rows(rows[part].to(device)), users)
        shelf = RelatedShelf(engine.complements, engine.shelves.related, engine.pipeline.retriever, carts)
        return assembly.lists(shelf, seeds[part].to(device), k)

    parts = torch.arange(len(rows)).split(max(at_once(CANDIDATES_AT_ONCE, device) // max(k, FIRST_TIER), 1))
    lists = Lists.join(in_threads(work, parts, device)).to(CPU)
    is_popular = (rows < 0).all(dim=1, keepdim=True) & (lists.source == TOGETHER)
    trending = engine.model.networks.plan.sources.index(TrendingSource.name)
    return replace(lists, source=lists.source.masked_fill(is_popular, trending))


@dataclass(frozen=True)
class RelatedShelf:
    known: Complements
    network: SignalNetwork
    retriever: Retriever
    carts: Carts
    unit = 1.0

    @property
    def vectors(self) -> Tensor:
        return self.known.index.vectors

    def take(self, rows: Tensor) -> Self:
        return replace(self, carts=self.carts.take(rows))

    def candidates(self, batch: CartBatch, eligible: EligibleItems, breadth: int, bounds: Bounds) -> Tensor:
        """[B, C], distinct within a row and filled with -1."""
        if (variants := eligible.prepared.get(KEY)) is None:
            variants = eligible.prepared[KEY] = self.known.variants(eligible.scope.allowed)
        forbidden = bounds.besides(self._forbidden(eligible))
        nearest = Search(breadth, eligible.scope, forbidden, self.known.index, bounds=bounds).nearest(batch.vector)
        items = torch.cat([nearest, variants[batch.proposals()]], dim=1)
        return Lists.of(items, items.float(), TOGETHER).without(forbidden, len(self.vectors)).item

    def pool(self, eligible: EligibleItems, breadth: int, bounds: Bounds) -> Pool:
        batch = CartBatch(self.known, self.carts)
        found = self._scored(batch, self.candidates(batch, eligible, breadth, bounds), TOGETHER)
        return Pool(found, found.at)

    def given(self, eligible: EligibleItems, items: Tensor) -> Lists:
        found = self._scored(CartBatch(self.known, self.carts), items.expand(len(self.carts), -1).contiguous(), GIVEN)
        return found.without(self._forbidden(eligible), len(self.vectors))

    def _scored(self, batch: CartBatch, items: Tensor, source: int) -> Lists:
        return Lists.of(items, batch.scores(items, self.network), source)

    def _forbidden(self, eligible: EligibleItems) -> EventLog | None:
        in_cart = Bounds(self.known.products.with_siblings(self.carts.items))
        return in_cart.besides(self.retriever.forbidden(self.carts.users, eligible))
