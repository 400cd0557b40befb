"""Feature columns in their own types: the form that features are made from, and that rules compare."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recsys.config import DateOrder, FeatureType
from recsys.errors import InputError
from recsys.ingest.numbers import strict_numbers, to_numbers
from recsys.ingest.tables import Table, check_size, is_list, matching, present_text, without
from recsys.ingest.times import to_times

CONTACT = r"^[^@\s/]+@[^@\s/]+\.[^@\s/]+$|^\+\d[\d ().-]{7,}$|^\(?\d{3}\)?[ .-]\d{3}[ .-]\d{4}$"
SEPARATORS = ("|", ";", ",")  # an entry may hold those after its own
MAX_VECTOR_LENGTH = 8192
_ARROW_TYPES = {"number": pa.float64(), "date": pa.int64(), "list": pa.large_list(pa.large_string())}


@dataclass(frozen=True)
class Column:
    name: str
    type: FeatureType
    date_order: DateOrder | None = None
    separator: str | None = "|"  # of a list that is written as text; with None, any of SEPARATORS

    def read(self, table: Table, name: str, strict: bool = False) -> pa.Array:
        """From the table's column `name`. A value that does not fit the type is missing, or if `strict` an error."""
        values, where, settings = table.column(name), table.where(name), table.settings
        if values.null_count == len(values):
            return self.blank(len(values))
        try:
            if self.type == "number":
                numbers = (strict_numbers if strict else to_numbers)(values, where, settings.decimal_mark)
                return pa.array(numbers, from_pandas=True)
            if self.type == "date":
                return to_times(values, where, self.date_order or settings.date_order, strict)[0]
            if self.type == "vector":
                return _vectors(values, where)
            return _lists(values, where, self.separator) if self.type == "list" else _clean(values)
        except pa.ArrowException as error:
            raise InputError(f"{where} holds {values.type}, which cannot be read as a {self.type}.") from error

    def blank(self, length: int) -> pa.Array:
        kind = pa.large_list(pa.float32()) if self.type == "vector" else _ARROW_TYPES.get(self.type, pa.large_string())
        return pa.nulls(length, kind)


def words(values: pa.Array, type: FeatureType) -> tuple[NDArray[np.int64], pa.Array]:
    """Every word of a typed column, in the form in which words are compared, and the row that each is from."""
    lists = values
    if type == "text":
        lists = pc.split_pattern_regex(values, r"[^\pL\pN\pM]+")
    entries, row = values, np.arange(len(values))
    if is_list(lists):
        entries, row = present_text(pc.list_flatten(lists)), pc.list_parent_indices(lists).to_numpy()
    # A code beside a blank is saved as 17.0.
    entries = pc.replace_substring_regex(pc.utf8_lower(entries), r"^(-?\d+)\.0+$", r"\1")
    return row[entries.is_valid().to_numpy(zero_copy_only=False)], entries.drop_null()


def matrix(vectors: pa.Array) -> NDArray[np.float32]:
    """[vectors that are there, length]."""
    count = len(vectors) - vectors.null_count
    flat: NDArray[np.float32] = pc.list_flatten(vectors).to_numpy(zero_copy_only=False)
    return flat.reshape(count, len(flat) // max(count, 1))


def vector_column(rows: NDArray[np.float32], present: NDArray[np.bool_]) -> pa.Array:
    """The inverse of `matrix`."""
    ends = np.concatenate([[0], present.cumsum()]) * rows.shape[1]
    return pa.LargeListArray.from_arrays(ends, rows.ravel(), mask=pa.array(~present))


def _clean(values: pa.Array) -> pa.Array:
    text = present_text(values)
    if pc.string_is_ascii(text).false_count:
        text = pc.replace_substring(pc.utf8_normalize(text, "NFC"), "\u00a0", " ")
    return without(text, matching(text, CONTACT))


def _likely_separator(text: pa.Array) -> str:
    return next((mark for mark in SEPARATORS if pc.any(pc.match_substring(text, mark)).as_py()), SEPARATORS[0])


def _lists(values: pa.Array, where: str, separator: str | None) -> pa.Array:
    if not is_list(values):
        text = present_text(values)
        # As pandas and JSON write a real list: ['a', 'b'].
        written = pc.replace_substring_regex(text, r"""^\[\s*['"]?|['"]?\s*\]$""", "")
        written = pc.replace_substring_regex(written, r"""['"]?\s*,\s*['"]?|'\s+'""", "|")
        split = pc.replace_substring(text, separator or _likely_separator(text), "|")
        values = pc.split_pattern(pc.if_else(matching(text, r"^\[.*\]$"), written, split), "|")
        check_size(values, where)
    entries = _clean(pc.list_flatten(values))
    row = pc.list_parent_indices(values).filter(entries.is_valid()).to_numpy()
    lengths = np.bincount(row, minlength=len(values))
    ends = np.concatenate([[0], lengths.cumsum()])
    return pa.LargeListArray.from_arrays(ends, entries.drop_null(), mask=pa.array(lengths == 0))


def _vectors(values: pa.Array, where: str) -> pa.Array:
    if not is_list(values):
        text = present_text(pc.utf8_trim(present_text(values), "[]() \n"))
        values = pc.split_pattern_regex(text, r"[\s,;|]+")
    lengths = pc.list_value_length(values).fill_null(0).to_numpy()
    present, longest = lengths > 0, int(lengths.max())
    if (lengths[present] != longest).any() or longest > MAX_VECTOR_LENGTH:
        raise InputError(
            f"The vectors in {where} have from {lengths[present].min():,} to {longest:,} numbers.\n"
            f"They need one length, of at most {MAX_VECTOR_LENGTH:,}."
        )
    rows = pc.list_flatten(values).cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
    rows = rows.reshape(int(present.sum()), longest)
    finite = (abs(rows) < 1e15).all(axis=1)
    present[present] = finite
    return vector_column(rows if finite.all() else rows[finite], present)
