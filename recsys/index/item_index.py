"""The item vectors and their FAISS index."""

import threading
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from recsys.config import IndexConfig
from recsys.data.log import EventLog
from recsys.data.tensors import lookup, pair_key, true_at
from recsys.errors import InputError
from recsys.index.exact import exact_search
from recsys.index.scope import Scope

GPU_LIMIT = 2048  # FAISS caps k and the probes there
NARROW_FILTER = 0.5  # with fewer of the indexed items allowed, the tuned recall no longer holds


@dataclass(frozen=True)
class IndexFacts:
    kind: Literal["exact", "approximate"]
    n_items: int
    n_lists: int = 0
    probes: int = 0
    recall: float = 1.0  # at 200, against exact search


@dataclass(frozen=True)
class ItemIndex:
    vectors: Tensor  # [N, D], for items outside the catalogue too, since histories hold them
    facts: IndexFacts
    config: IndexConfig
    serialised: NDArray[np.uint8]  # the FAISS index
    _gpu_lock: threading.Lock = field(default_factory=threading.Lock, compare=False)

    def search(self, users: Tensor, k: int, scope: Scope, seen: EventLog | None) -> Tensor:
        """[B, k] allowed, unseen items in no order. A row ends in -1 only when no such item is left."""
        if not self._uses_faiss(k, scope):
            return exact_search(users, k, scope, seen)
        # The margin for seen items is fixed, so that a user's result does not depend on their batch.
        items = self._ask_faiss(users, k if seen is None else 2 * k, scope)
        usable = (items >= 0) & lookup(scope.allowed, items.clamp(min=0))
        if seen is not None:
            rows = torch.arange(len(users), device=users.device)
            usable &= ~torch.isin(pair_key(rows[:, None], items), pair_key(seen.user, seen.item))
        items = items.gather(1, (~usable).byte().argsort(dim=1, stable=True)[:, :k])
        if len(short := true_at(usable.sum(dim=1) < k)):
            items[short] = exact_search(users[short], k, scope, None if seen is None else seen.histories(short))
        return items

    def _uses_faiss(self, k: int, scope: Scope) -> bool:
        if len(scope.items) < NARROW_FILTER * self.facts.n_items or (self.vectors.is_cuda and 2 * k > GPU_LIMIT):
            return False
        return self.config.engine == "faiss" or (self.facts.kind == "approximate" and not self.vectors.is_cuda)

    def _ask_faiss(self, users: Tensor, k: int, scope: Scope) -> Tensor:
        import faiss

        queries = users.cpu().numpy()
        if self.vectors.is_cuda:
            with self._gpu_lock:  # GPU indexes are not thread-safe, and take no filter
                return torch.from_numpy(self._on_gpu.search(queries, k)[1]).to(users.device)
        options: dict[str, Any] = {}
        if len(scope.items) < self.index.ntotal:
            options["sel"] = faiss.IDSelectorBitmap(scope.bitmap)
        if self.facts.kind == "approximate":
            parameters = faiss.SearchParametersIVF(nprobe=self.facts.probes, **options)
        else:
            parameters = faiss.SearchParameters(**options)
        return torch.from_numpy(self.index.search(queries, k, params=parameters)[1])

    @cached_property
    def index(self) -> Any:
        """Opened on first use, over the serialised bytes themselves, which may be a mapped file."""
        import faiss

        return faiss.read_index(faiss.ZeroCopyIOReader(faiss.swig_ptr(self.serialised), self.serialised.size))

    @cached_property
    def _on_gpu(self) -> Any:
        import faiss

        if not faiss.get_num_gpus():
            raise InputError('index.engine = "faiss" on a GPU needs faiss-gpu. Install it, or use --device cpu.')
        index = faiss.index_cpu_to_gpus_list(self.index, gpus=[self.vectors.device.index or 0])
        if self.facts.kind == "approximate":
            index.nprobe = min(self.facts.probes, GPU_LIMIT)
        return index
