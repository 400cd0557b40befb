"""The item vectors and their FAISS index."""

import io
import threading
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from recsys.config import IndexConfig
from recsys.data.log import EventLog
from recsys.errors import InputError
from recsys.index.exact import exact_search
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
        return open_index(self.serialised)

    @cached_property
    def _on_gpu(self) -> Any:
        import faiss

        if not faiss.get_num_gpus():
            raise InputError('index.engine = "faiss" on a GPU needs faiss-gpu. Install it, or use --device cpu.')
        # FAISS has no four-bit index for a GPU.
        return faiss.index_cpu_to_gpus_list(flat_index(self.vectors.cpu()), gpus=[self.vectors.device.index or 0])


def flat_index(vectors: Tensor) -> Any:
    import faiss

    flat = faiss.IndexFlatIP(vectors.shape[1])
    flat.add(vectors.numpy())
    return flat


def open_index(serialised: NDArray[np.uint8]) -> Any:
    import faiss

    stream = io.BytesIO(serialised.data)

    def read(size: int) -> bytes:
        # This tag makes FAISS map whatever other file the index names.
        if (content := stream.read(size)) == b"ilod":
            raise ValueError("it points to another file")
        return content

    try:
        return faiss.read_index(faiss.PyCallbackIOReader(read))
    except (RuntimeError, ValueError, MemoryError) as error:
        raise InputError("The model's .faiss file is damaged. Run `recsys build-index`.") from error
