"""A table as it was read, before any column has a role or a type."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from recsys.config import DataConfig
from recsys.errors import InputError
from recsys.tensors.spill import mapped, scratch_file

MAX_FIELD_BYTES, MAX_LIST_LENGTH = 1_000_000, 10_000
MISSING_WORDS = ("na", "n/a", "nan", "nat", "null", "none", "nil", "-", "--", "\u2013", "\u2014", "?", "\\n")
SPREADSHEET_ERRORS = ("#n/a", "#value!", "#div/0!", "#ref!", "#num!", "#name?", "#null!")


@dataclass(frozen=True)
class Table:
    name: str  # what messages call it
    columns: pa.Table
    settings: DataConfig = field(default_factory=DataConfig)  # how its dates and numbers are written
    form: str = ""  # the file's form, in words
    is_ordered: bool = True  # a database gives its rows in any order
    roles: Mapping[str, str] = field(default_factory=dict)  # that its kind of export settles; "" for none
    aliases: Mapping[str, str] = field(default_factory=dict)  # other names of columns that came out of a list
    dropped: Mapping[str, int] = field(default_factory=dict)  # rows, by reason

    def __len__(self) -> int:
        return int(self.columns.num_rows)

    @property
    def names(self) -> list[str]:
        return list(self.columns.column_names)

    def find(self, name: str | None) -> str | None:
        """The column of that name, in any letter case or spacing."""
        if not name or name in self.names:
            return name or None
        known = {column: column for column in self.names} | dict(self.aliases)
        found = next((column for alias, column in known.items() if plain(alias) == plain(name)), None)
        return found if found in self.names else None

    def column(self, name: str) -> pa.Array:
        values = self.columns[name]
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
        if pa.types.is_dictionary(values.type):
            return values.dictionary_decode()
        return values

    def with_column(self, name: str, values: pa.Array) -> Self:
        if name not in self.names:
            return replace(self, columns=self.columns.append_column(name, values))
        return replace(self, columns=self.columns.set_column(self.names.index(name), name, values))

    def dropping(self, unwanted: pa.Array, reason: str) -> Self:
        if not (count := unwanted.true_count):
            return self
        kept = self.columns.filter(pc.invert(unwanted.fill_null(False)))
        return replace(self, columns=kept, dropped=Counter(self.dropped) + Counter({reason: count}))

    def where(self, column: str) -> str:
        return f'column "{column}" of {self.name}'


def on_disk(batches: pa.RecordBatchReader) -> pa.Table:
    """Mapped, so that only the columns that are in use take memory."""
    with scratch_file() as file:
        with pa.ipc.new_stream(file, batches.schema) as stream:
            for batch in batches:
                stream.write_batch(batch)
        return pa.ipc.open_stream(pa.py_buffer(mapped(file))).read_all()


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower()) or name


def leaf(name: str) -> str:
    """The last part of a dotted name, without case or punctuation."""
    return plain(name.rpartition(".")[2])


def is_list(values: pa.Array) -> bool:
    kinds = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    return any(kind(values.type) for kind in kinds)


def is_text(values: pa.Array) -> bool:
    return bool(pa.types.is_string(values.type) or pa.types.is_large_string(values.type))


def check_size(values: pa.Array, where: str) -> None:
    limits = (
        (is_text, pc.binary_length, MAX_FIELD_BYTES, "bytes"),
        (is_list, pc.list_value_length, MAX_LIST_LENGTH, "entries"),
    )
    for applies, size, limit, unit in limits:
        if applies(values) and (longest := pc.max(size(values)).as_py() or 0) > limit:
            raise InputError(f"A value in {where} has {longest:,} {unit}; the limit is {limit:,}. Shorten or drop it.")


def as_text(values: pa.Array) -> pa.Array:
    """Trimmed text, with blanks as nulls."""
    if pa.types.is_integer(values.type):
        return values.cast(pa.large_string())
    if pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), None, values)
    text = pc.utf8_trim_whitespace(values.cast(pa.large_string()))
    return without(text, pc.equal(pc.binary_length(text), 0))


def present_text(values: pa.Array) -> pa.Array:
    """As text, with the usual words for "no value" as nulls. Never for ids, where NA is an id."""
    text = as_text(values)
    return without(text, pc.is_in(pc.utf8_lower(text), pa.array(MISSING_WORDS + SPREADSHEET_ERRORS, text.type)))


def without(values: pa.Array, unwanted: pa.Array) -> pa.Array:
    return pc.if_else(unwanted, None, values) if unwanted.true_count else values


def matching(text: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(text, pattern)


def share_matching(text: pa.Array, pattern: str) -> float:
    return float(pc.mean(matching(text, pattern)).as_py() or 0)
