"""Building a FAISS index, and tuning it against exact search."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from torch import Tensor

from recsys.config import IndexConfig
from recsys.index.exact import exact_search
from recsys.index.faiss_index import new_index, open_index
from recsys.index.item_index import IndexFacts, ItemIndex, flat_index
from recsys.index.scope import Scope
from recsys.nn.gather import gather_dot

RECALL_AT = 200
MAX_DRIFT = 0.1  # in the catalogue's size, before an index is trained and tuned again
VECTORS_PER_LIST = 40  # the fewest with which FAISS trains a list well


def exact_index(vectors: Tensor) -> ItemIndex:
    """An index that is never saved, as in training."""
    return ItemIndex(vectors, IndexFacts("exact", len(vectors)), IndexConfig(), np.empty(0, np.uint8))


def build_index(vectors: Tensor, in_catalogue: Tensor, users: Tensor, config: IndexConfig, seed: int) -> ItemIndex:
    """`users` are real user vectors, on which an approximate index is tuned. All tensors are on the CPU."""
    scope = Scope(in_catalogue, vectors)
    n_items = len(scope.items)
    if n_items <= max(config.exact_up_to, 2 * VECTORS_PER_LIST):
        return _flat(vectors, n_items, config)

    n_lists = min(math.isqrt(n_items), n_items // VECTORS_PER_LIST)
    inverted = new_index()
    inverted.make_inverted(scope.vectors.numpy(), n_lists, 2 * VECTORS_PER_LIST, seed)
    inverted.fill(scope.vectors.numpy(), scope.items.numpy())
    facts = IndexFacts("approximate", n_items, n_lists, n_tuned=n_items)
    return _tuned(ItemIndex(vectors, facts, config, inverted.serialised()), users, scope)


def refill_index(
    index: ItemIndex, vectors: Tensor, in_catalogue: Tensor, changed: Tensor | None = None
) -> ItemIndex | None:
    """New vectors in an index of the same kind and clusters, or None where the catalogue has outgrown it.

    With `changed`, it has all but those items already.
    """
    scope, facts = Scope(in_catalogue, vectors), index.facts
    if facts.kind == "exact":
        fits = len(scope.items) <= (1 + MAX_DRIFT) * index.config.exact_up_to
        return _flat(vectors, len(scope.items), index.config) if fits else None
    if abs(len(scope.items) / facts.n_tuned - 1) > MAX_DRIFT:
        return None
    inverted = open_index(index.serialised)
    if changed is None:
        inverted.fill(scope.vectors.numpy(), scope.items.numpy())
    elif len(changed := changed[in_catalogue[changed]]):
        inverted.refresh(vectors[changed].numpy(), changed.numpy())
    return ItemIndex(vectors, replace(facts, n_items=len(scope.items)), index.config, inverted.serialised())


def _tuned(index: ItemIndex, users: Tensor, scope: Scope) -> ItemIndex:
    """With the cheapest search whose recall clears the target by two standard errors."""
    k = min(RECALL_AT, len(scope.items))
    # An item that ties with the k-th best is as good as the one that exact search happened to keep.
    bar = gather_dot(users, index.vectors, exact_search(users, k, scope, None)).amin(dim=1, keepdim=True) - 1e-5
    for facts in _settings(index.facts, k):
        index = replace(index, facts=facts)
        recall = (gather_dot(users, index.vectors, index.search(users, k, scope, None)) >= bar).float().mean(dim=1)
        if recall.mean() - 2 * recall.std(correction=0) / math.sqrt(len(users)) >= index.config.recall:
            return replace(index, facts=replace(facts, recall=round(float(recall.mean()), 4)))
    return _flat(index.vectors, len(scope.items), index.config)


def _settings(facts: IndexFacts, k: int) -> Iterator[IndexFacts]:
    """More probes, and then longer shortlists."""
    # With fewer probes, rows would come back short and pass the test through exact search.
    probes = math.ceil(4 * k * facts.n_lists / facts.n_items)
    while probes < facts.n_lists:
        yield replace(facts, probes=probes)
        probes = math.ceil(probes * 1.25)
    for shortlist in (facts.shortlist, 8, 20):
        yield replace(facts, probes=facts.n_lists, shortlist=shortlist)


def _flat(vectors: Tensor, n_items: int, config: IndexConfig) -> ItemIndex:
    return ItemIndex(vectors, IndexFacts("exact", n_items), config, flat_index(vectors).serialised())
