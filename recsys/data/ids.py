"""Ids to row numbers and back."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor

from recsys.ingest.ids import FEW_IDS, IdType, as_bytes, by_code, can_hold, canonical


def _distinct(text: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(text.type):
        used = np.bincount(text.indices.drop_null().to_numpy(), minlength=len(text.dictionary)) > 0
        text = text.dictionary.filter(used)
    return text.drop_null()


@dataclass(frozen=True)
class IdMap:
    """Fixed-width keys can be memory-mapped and searched in place, so one lookup loads almost nothing."""

    keys: NDArray[np.bytes_]  # by row
    order: NDArray[np.int64]  # the rows, sorted by key
    type: IdType

    @classmethod
    def of(cls, text: pa.Array, type: IdType) -> Self:
        """Rows follow the ids' sorted order, so they do not depend on the order of a file."""
        ids = pc.unique(canonical(_distinct(text))).sort()
        return cls(as_bytes(ids), np.arange(len(ids)), type if can_hold(type, ids) else "string")

    @classmethod
    def empty(cls, type: IdType = "string") -> Self:
        return cls.of(pa.array([], pa.large_string()), type)

    def __len__(self) -> int:
        return len(self.keys)

    def rows(self, text: pa.Array) -> Tensor:
        """Each id's row, or -1."""
        if pa.types.is_dictionary(text.type):
            return by_code(text, self.rows(text.dictionary), -1)
        rows = self._search(text)
        if (missed := rows < 0).any():
            rows[missed] = self._search(canonical(text.filter(missed)))
        return torch.from_numpy(rows)

    def _search(self, text: pa.Array) -> NDArray[np.int64]:
        if len(text) > max(len(self) // 4, FEW_IDS) or not len(self):  # hashing every key then pays
            found = pc.index_in(text, self.text(np.arange(len(self))).cast(text.type))
            return np.array(found.fill_null(-1), np.int64)
        wanted = as_bytes(text)
        # Cut to the keys' width, or numpy would widen every key; the full ids are compared afterwards.
        nearest = self.order.take(
            self.keys.searchsorted(wanted.astype(self.keys.dtype), sorter=self.order), mode="clip"
        )
        return np.where(self.keys[nearest] == wanted, nearest, -1)

    def text(self, rows: Tensor | NDArray[np.int64]) -> pa.Array:
        keys = self.keys[np.asarray(rows)]
        if len(keys) <= FEW_IDS:
            return pa.array(keys.tolist(), pa.large_string())
        ends = np.arange(len(keys) + 1) * keys.itemsize
        padded = pa.LargeStringArray.from_buffers(len(keys), pa.py_buffer(ends), pa.py_buffer(keys.view(np.uint8)))
        return pc.ascii_rtrim(padded, "\0")

    def ids(self, rows: Tensor | NDArray[np.int64]) -> pa.Array:
        """The ids in the type that they came in."""
        return self.text(rows).cast(self.type)

    def extended(self, text: pa.Array, type: IdType | None = None) -> Self:
        """With new ids added after the known ones, whose rows stay. They come back as text if they must."""
        text, type = _distinct(text), type or self.type
        new = IdMap.of(text.filter((self.rows(text) < 0).numpy()), type)
        if new.type != self.type and not can_hold(new.type, self.text(self.order)):
            new = IdMap(new.keys, new.order, "string")
        if not len(new):
            return self.__class__(self.keys, self.order, new.type)
        keys = np.concatenate([self.keys, new.keys])
        places = keys[: len(self)].searchsorted(new.keys, sorter=self.order)
        return self.__class__(keys, np.insert(self.order, places, new.order + len(self)), new.type)

    def kept(self, rows: Tensor) -> Self:
        """Only these rows, which are in order, numbered afresh."""
        keys = as_bytes(self.text(rows))
        return self.__class__(keys, np.argsort(keys, kind="stable"), self.type)
