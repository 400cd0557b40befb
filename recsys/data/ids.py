"""Ids to row numbers and back. An id is its text, so the integer 7 joins "7" but not "007"."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor

from recsys.data.tables import as_text
from recsys.errors import InputError

MAX_ID_BYTES = 512
FEW_IDS = 1000  # too few to be worth finding the distinct ones first
IdType = Literal["int64", "uint64", "string"]


def id_text(values: pa.Array, where: str) -> pa.Array:
    """Ids as text, with blanks as nulls."""
    try:
        if pa.types.is_floating(values.type):
            values = _whole_numbers(values, where)
        text = as_text(values)
    except pa.ArrowException as error:
        raise InputError(f"Ids must be text or whole numbers, but {where} holds {values.type}.") from error
    if not pa.types.is_integer(values.type):
        unfit = pc.or_(pc.greater(pc.binary_length(text), MAX_ID_BYTES), pc.match_substring(text, "\0"))
        if len(found := text.filter(unfit)):
            raise InputError(
                f"In {where}, the id {found[0].as_py()[:40]!r} has a NUL or more than {MAX_ID_BYTES} bytes.\n"
                "Check that this is the column of ids."
            )
    return text


def _whole_numbers(values: pa.Array, where: str) -> pa.Array:
    """pandas turns integers beside a blank into floats. They are safe while a float holds them exactly."""
    numbers = values.to_numpy(zero_copy_only=False)
    blank = np.isnan(numbers)
    unsafe = ~blank & ((numbers != np.round(numbers)) | (abs(numbers) >= 2 ** (np.finfo(numbers.dtype).nmant + 1)))
    if unsafe.any():
        raise InputError(
            f"In {where}, the id {numbers[unsafe][0]} is a floating-point number, which may have lost digits.\n"
            "Store ids as text or as integers."
        )
    return pa.array(np.where(blank, 0, numbers).astype(np.int64), mask=blank)


def id_type(values: pa.Array) -> IdType:
    """The Arrow type in which these ids are handed back."""
    if pa.types.is_uint64(values.type):
        return "uint64"
    return "int64" if pa.types.is_integer(values.type) or pa.types.is_floating(values.type) else "string"


def _as_bytes(text: pa.Array) -> NDArray[np.bytes_]:
    text = text.fill_null("") if text.null_count else text
    return np.array(text.cast(pa.large_binary()).to_numpy(zero_copy_only=False), dtype="S")


@dataclass(frozen=True)
class IdMap:
    """Fixed-width keys can be memory-mapped and searched in place, so one lookup loads almost nothing."""

    keys: NDArray[np.bytes_]  # by row
    order: NDArray[np.int64]  # the rows, sorted by key
    type: IdType

    @classmethod
    def of(cls, text: pa.Array, type: IdType) -> Self:
        """Rows follow the ids' sorted order, so they do not depend on the order of a file."""
        keys = np.sort(_as_bytes(pc.unique(text).drop_null()))
        return cls(keys, np.arange(len(keys)), type)

    def __len__(self) -> int:
        return len(self.keys)

    def rows(self, text: pa.Array) -> Tensor:
        """Each id's row, or -1."""
        if len(text) <= FEW_IDS:
            return torch.from_numpy(self._search(_as_bytes(text)))
        coded = pc.dictionary_encode(text, null_encoding="encode")
        return torch.from_numpy(self._search(_as_bytes(coded.dictionary))[coded.indices.to_numpy()])

    def _search(self, wanted: NDArray[np.bytes_]) -> NDArray[np.int64]:
        # Cut to the keys' width, or numpy would widen every key; the full ids are compared afterwards.
        nearest = self.order.take(
            self.keys.searchsorted(wanted.astype(self.keys.dtype), sorter=self.order), mode="clip"
        )
        return np.where(self.keys[nearest] == wanted, nearest, -1)

    def text(self, rows: Tensor | NDArray[np.int64]) -> pa.Array:
        return pa.array(self.keys[np.asarray(rows)].tolist(), pa.large_string())

    def ids(self, rows: Tensor | NDArray[np.int64]) -> pa.Array:
        """The ids in the type that they came in."""
        return self.text(rows).cast(self.type)

    def extended(self, text: pa.Array, type: IdType) -> Self:
        """With new ids added after the known ones, whose rows stay."""
        new = IdMap.of(text.filter(pa.array(self.rows(text).numpy() < 0)), type)
        keys = np.concatenate([self.keys, new.keys])
        return self.__class__(keys, np.argsort(keys, kind="stable"), type)


def can_hold(type: IdType, text: pa.Array) -> bool:
    """Whether these ids come back unchanged through that type."""
    try:
        return bool(text.cast(type).cast(text.type).equals(text))
    except pa.ArrowInvalid:
        return False
