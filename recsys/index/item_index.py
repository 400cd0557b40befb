"""The item vectors and their FAISS index."""

import threading
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from recsys.config import IndexConfig
from recsys.data.log import EventLog
from recsys.index.exact import exact_search
from recsys.index.faiss_index import FaissIndex, new_index, open_index
from recsys.index.scope import Scope
from recsys.nn.gather import gather_dot
from recsys.tensors.ragged import lookup, true_at
from recsys.tensors.selection import best_first
from recsys.tensors.slots import Slots

GPU_LIMIT = 2048  # FAISS caps k there
NARROW_FILTER = 0.5  # with fewer of the indexed items allowed, the tuned recall no longer holds


@dataclass(frozen=True)
class IndexFacts:
    kind: Literal["exact", "approximate"]
    n_items: int
    n_lists: int = 0
    probes: int = 0
    shortlist: int = 3  # FAISS is asked for this many times k
    recall: float = 1.0  # at 200, against exact search
    n_tuned: int = 0  # the items that it had when that was measured


@dataclass(frozen=True)
class ItemIndex:
    vectors: Tensor  # [N, D], for items outside the catalogue too, since histories hold them
    facts: IndexFacts
    config: IndexConfig
    serialised: NDArray[np.uint8]  # the FAISS index
    _gpu_lock: threading.Lock = field(default_factory=threading.Lock, compare=False)

    def to(self, device: torch.device) -> Self:
        return self if self.vectors.device.type == device.type else replace(self, vectors=self.vectors.to(device))

    def search(self, users: Tensor, k: int, scope: Scope, seen: EventLog | None) -> Tensor:
        """[B, k] allowed, unseen items in no order. A row ends in -1 only when no such item is left."""
        if not self._uses_faiss(k, scope):
            return exact_search(users, k, scope, seen)
        # The shortlist's length is fixed, so that a user's result does not depend on their batch.
        items = self._ask_faiss(users, k * self.facts.shortlist, scope)
        usable = (items >= 0) & lookup(scope.allowed, items.clamp(min=0))
        if seen is not None:
            Slots(items, len(self.vectors)).strike(usable, seen.user, seen.item)
        # The index holds four bits per coordinate, so the shortlist is scored again from the full vectors.
        scores = gather_dot(users, self.vectors, items.clamp(min=0)).masked_fill_(~usable, -torch.inf)
        items = items.gather(1, best_first(scores, items, k))
        if len(short := true_at(usable.sum(dim=1) < k)):
            items[short] = exact_search(users[short], k, scope, None if seen is None else seen.histories(short))
        return items

    def _uses_faiss(self, k: int, scope: Scope) -> bool:
        if len(scope.items) < NARROW_FILTER * self.facts.n_items or (
            self.vectors.is_cuda and k * self.facts.shortlist > GPU_LIMIT
        ):
            return False
        return self.config.engine == "faiss" or (self.facts.kind == "approximate" and not self.vectors.is_cuda)

    def _ask_faiss(self, users: Tensor, k: int, scope: Scope) -> Tensor:
        queries = users.cpu().numpy()
        if self.vectors.is_cuda:
            with self._gpu_lock:  # GPU indexes are not thread-safe, and take no filter
                return torch.from_numpy(self._on_gpu.search(queries, k)).to(users.device)
        allowed = scope.bitmap if len(scope.items) < self.index.size() else None
        return torch.from_numpy(self.index.search(queries, k, self.facts.probes, allowed))

    @cached_property
    def index(self) -> FaissIndex:
        return open_index(self.serialised)

    @cached_property
    def _on_gpu(self) -> FaissIndex:
        index = flat_index(self.vectors.cpu())  # FAISS has no four-bit index for a GPU
        index.move_to_gpu(self.vectors.device.index or 0)
        return index


def flat_index(vectors: Tensor) -> FaissIndex:
    flat = new_index()
    flat.make_flat(vectors.numpy())
    return flat
