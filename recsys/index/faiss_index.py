"""Every call to FAISS. Nothing here imports torch, so that it can run in a process that has none."""

import io
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recsys.child import in_child
from recsys.errors import InputError

Vectors = NDArray[np.float32]
ItemRows = NDArray[np.int64]
Bytes = NDArray[np.uint8]

# Elsewhere, the wheels of torch and FAISS each bring an OpenMP runtime, and the second one aborts the process.
# KMP_DUPLICATE_LIB_OK only turns that into crashes later on.
SHARES_A_PROCESS_WITH_TORCH = sys.platform == "linux"


def new_index() -> "FaissIndex":
    return FaissIndex() if SHARES_A_PROCESS_WITH_TORCH else in_child(FaissIndex)


def open_index(serialised: Bytes) -> "FaissIndex":
    index = new_index()
    index.read(serialised)
    return index


class FaissIndex:
    """By inner product. It is empty until it is made or read."""

    def __init__(self) -> None:
        import faiss

        self.faiss = faiss
        self.index: Any = None

    def make_flat(self, vectors: Vectors) -> None:
        self.index = self.faiss.IndexFlatIP(vectors.shape[1])
        self.index.add(vectors)

    def make_inverted(self, vectors: Vectors, n_lists: int, most_per_list: int, seed: int) -> None:
        """With four bits per coordinate. It is trained on these vectors, and holds none until it is filled."""
        width = vectors.shape[1]
        self.index = self.faiss.index_factory(width, f"IVF{n_lists},PQ{width}x4fs", self.faiss.METRIC_INNER_PRODUCT)
        self.index.cp.seed, self.index.cp.max_points_per_centroid = seed, most_per_list
        self.index.pq.cp.min_points_per_centroid = 1
        self.index.train(vectors)

    def fill(self, vectors: Vectors, items: ItemRows) -> None:
        self.index.reset()
        self.index.add_with_ids(vectors, items)

    def refresh(self, vectors: Vectors, items: ItemRows) -> None:
        """These items get these vectors, whether it held them or not."""
        self.index.remove_ids(items)
        self.index.add_with_ids(vectors, items)

    def move_to_gpu(self, number: int) -> None:
        """Where this build of FAISS has no GPUs, it stays."""
        if self.faiss.get_num_gpus():
            self.index = self.faiss.index_cpu_to_gpus_list(self.index, gpus=[number])

    def size(self) -> int:
        return int(self.index.ntotal)

    def search(self, queries: Vectors, k: int, probes: int = 0, allowed: Bytes | None = None) -> ItemRows:
        """Filled with -1. An inverted index needs `probes`. `allowed` is a bitmap."""
        options = {} if allowed is None else {"sel": self.faiss.IDSelectorBitmap(allowed)}
        parameters = None
        if probes:
            parameters = self.faiss.SearchParametersIVF(nprobe=probes, **options)
        elif options:
            parameters = self.faiss.SearchParameters(**options)
        return np.asarray(self.index.search(queries, k, params=parameters)[1])

    def serialised(self) -> Bytes:
        return np.asarray(self.faiss.serialize_index(self.index))

    def read(self, serialised: Bytes) -> None:
        stream = io.BytesIO(serialised.data)

        def read(size: int) -> bytes:
            # This tag makes FAISS map whatever other file the index names.
            if (content := stream.read(size)) == b"ilod":
                raise ValueError("it points to another file")
            return content

        try:
            self.index = self.faiss.read_index(self.faiss.PyCallbackIOReader(read))
        except (RuntimeError, ValueError, MemoryError) as error:
            raise InputError("The model's .faiss file is damaged. Run `recsys build-index`.") from error
