"""Ids to row numbers and back."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor

from recsys.ingest.ids import (
    FEW_IDS,
    LONG_ONE_IN,
    NEVER_LONG,
    IdType,
    as_bytes,
    by_code,
    byte_lengths,
    can_hold,
    canonical,
    usual_width,
)
from recsys.ingest.tables import without

_STAND_IN = "\0"  # and then a place among the long ids. No id has a NUL.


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
    long: NDArray[np.bytes_]  # the few ids that would make every key far wider; their keys are stand-ins
    type: IdType  # in which ids come back. It stays, even if a later id does not fit it.

    @classmethod
    def of(cls, text: pa.Array, type: IdType) -> Self:
        """Rows follow the ids' sorted order, so they do not depend on the order of a file."""
        return cls.empty(type).extended(text)

    @classmethod
    def empty(cls, type: IdType = "string") -> Self:
        return cls(np.array([], "S1"), np.arange(0), np.array([], "S1"), type)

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
            found = pc.index_in(text, self.all_text().cast(text.type))
            return np.array(found.fill_null(-1), np.int64)
        text = self._as_keys(text)
        if len(text) > FEW_IDS:
            text = without(text, pc.greater(byte_lengths(text), self.keys.itemsize))
        wanted = as_bytes(text)
        # Cut to the keys' width, or numpy would widen every key; the full ids are compared afterwards.
        nearest = self.order.take(
            self.keys.searchsorted(wanted.astype(self.keys.dtype), sorter=self.order), mode="clip"
        )
        return np.where(self.keys[nearest] == wanted, nearest, -1)

    def _as_keys(self, text: pa.Array) -> pa.Array:
        if not len(self.long) or not pc.greater(byte_lengths(text), NEVER_LONG).true_count:
            return text
        places = pc.index_in(text, self._long_text.cast(text.type)).cast(text.type)
        return pc.coalesce(pc.utf8_replace_slice(places, 0, 0, _STAND_IN), text)

    @cached_property
    def _long_text(self) -> pa.Array:
        return _as_text(self.long)

    def text(self, rows: Tensor | NDArray[np.int64]) -> pa.Array:
        text = _as_text(self.keys[np.asarray(rows)])
        if len(self.long) and (stands_in := pc.starts_with(text, _STAND_IN)).true_count:
            places = pc.utf8_slice_codeunits(text.filter(stands_in), 1).cast(pa.int64())
            return pc.replace_with_mask(text, stands_in, self._long_text.take(places))
        return text

    def all_text(self) -> pa.Array:
        return self.text(np.arange(len(self)))

    def ids(self, rows: Tensor | NDArray[np.int64]) -> pa.Array:
        """The ids in the type that they came in, or as text if one of them does not fit it."""
        text = self.text(rows)
        return text.cast(self.type if can_hold(self.type, text) else "string")

    def stored_form(self, text: pa.Array) -> pa.Array:
        """As they are spelt here, or would be."""
        rows = self.rows(text)
        return pc.if_else(pa.array((rows >= 0).numpy()), self.text(rows.clamp(min=0)), canonical(text))

    def starting_with(self, prefix: str, count: int) -> Tensor:
        """The rows of the first such ids, long ones aside."""
        wanted = prefix.encode(errors="replace")
        first = max(int(self.keys.searchsorted(np.array(wanted, self.keys.dtype), sorter=self.order)), len(self.long))
        rows = self.order[first : first + count]
        return torch.from_numpy(rows[np.char.startswith(self.keys[rows], wanted)])

    def extended(self, text: pa.Array) -> Self:
        """With new ids added after the known ones, whose rows stay."""
        text = _distinct(text)
        new = text.filter((self.rows(text) < 0).numpy()) if len(self) else text
        return self._appended(pc.unique(canonical(new)).sort()) if len(new) else self

    def _appended(self, new: pa.Array) -> Self:
        room = max((len(self) + len(new)) // LONG_ONE_IN + 1 - len(self.long), 0)
        is_long = pc.greater(byte_lengths(new), max(usual_width(new, room), self.keys.itemsize))
        grown = replace(self, long=np.concatenate([self.long, as_bytes(new.filter(is_long))]))
        added = as_bytes(grown._as_keys(new))
        keys, order = np.concatenate([self.keys, added]), np.argsort(added, kind="stable")
        places = keys[: len(self)].searchsorted(added[order], sorter=self.order)
        return replace(grown, keys=keys, order=np.insert(self.order, places, order + len(self)))

    def kept(self, rows: Tensor) -> Self:
        """Only these rows, which are in order, numbered afresh."""
        return self.empty(self.type)._appended(self.text(rows))


def _as_text(keys: NDArray[np.bytes_]) -> pa.Array:
    if len(keys) <= FEW_IDS:
        return pa.array(keys.tolist(), pa.large_string())
    ends = np.arange(len(keys) + 1) * keys.itemsize
    padded = pa.LargeStringArray.from_buffers(len(keys), pa.py_buffer(ends), pa.py_buffer(keys.view(np.uint8)))
    return pc.ascii_rtrim(padded, "\0")
