"""Building a FAISS index, and tuning it against exact search."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from recsys.config import IndexConfig
from recsys.data.tensors import pair_key
from recsys.index.exact import exact_search
from recsys.index.item_index import IndexFacts, ItemIndex
from recsys.index.scope import Scope

RECALL_AT = 200
VECTORS_PER_LIST = 40  # the fewest with which FAISS trains a list well


def exact_index(vectors: Tensor) -> ItemIndex:
    """An index that is never saved, as in training."""
    return ItemIndex(vectors, IndexFacts("exact", len(vectors)), IndexConfig(), np.empty(0, np.uint8))


def build_index(vectors: Tensor, in_catalogue: Tensor, users: Tensor, config: IndexConfig, seed: int) -> ItemIndex:
    """`users` are real user vectors, on which an approximate index is tuned. All tensors are on the CPU."""
    import faiss

    scope, width = Scope(in_catalogue, vectors), vectors.shape[1]
    n_items = len(scope.items)
    if n_items <= max(config.exact_up_to, 2 * VECTORS_PER_LIST):
        flat = faiss.IndexFlatIP(width)
        flat.add(vectors.numpy())
        return ItemIndex(vectors, IndexFacts("exact", n_items), config, faiss.serialize_index(flat))

    n_lists = min(2 * math.isqrt(n_items), n_items // VECTORS_PER_LIST)
    inverted = faiss.index_factory(width, f"IVF{n_lists},Flat", faiss.METRIC_INNER_PRODUCT)
    inverted.cp.seed, inverted.cp.max_points_per_centroid = seed, 2 * VECTORS_PER_LIST
    inverted.train(scope.vectors.numpy())
    inverted.add_with_ids(scope.vectors.numpy(), scope.items.numpy())
    facts = IndexFacts("approximate", n_items, n_lists)
    return _tuned(ItemIndex(vectors, facts, config, faiss.serialize_index(inverted)), users, scope)


def _tuned(index: ItemIndex, users: Tensor, scope: Scope) -> ItemIndex:
    """With the fewest probes whose recall clears the target by two standard errors."""
    k, facts = min(RECALL_AT, len(scope.items)), index.facts
    rows = torch.arange(len(users))[:, None]
    # An item that ties with the k-th best is as good as the one that exact search happened to keep.
    wanted = exact_search(users, k, scope, None)
    bar = (index.vectors[wanted] @ users[:, :, None]).amin(dim=1) - 1e-6
    probes = 1
    while True:
        index = replace(index, facts=replace(facts, probes=probes))
        found = index.search(users, k, scope, None)
        good = (index.vectors[found] @ users[:, :, None]).squeeze(2) >= bar
        recall = (good | torch.isin(pair_key(rows, found), pair_key(rows, wanted))).float().mean(dim=1)
        margin = 2 * recall.std(correction=0) / math.sqrt(len(users))
        filled = probes * facts.n_items >= 4 * k * facts.n_lists  # or short rows would pass by exact search
        if (filled and recall.mean() - margin >= index.config.recall) or probes == facts.n_lists:
            return replace(index, facts=replace(index.facts, recall=round(float(recall.mean()), 4)))
        probes = min(math.ceil(probes * 1.3), facts.n_lists)
