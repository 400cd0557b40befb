"""What type each column is. Columns are judged as text, so every file form gives one answer."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.config import FeatureType
from recsys.ingest.columns import CONTACT, SEPARATORS, Column
from recsys.ingest.numbers import share_of_numbers
from recsys.ingest.roles import named_column
from recsys.ingest.tables import Table, is_list, plain, present_text, share_matching
from recsys.ingest.times import ANY_DATE, settled_order
from recsys.ingest.vocabulary import speaks_of

MOSTLY = 0.95
SAMPLE_ROWS, LEAST_LIST_SHARE, LEAST_RECURRING = 100_000, 0.02, 0.3
EMPTY = "it is empty"
EXTREME_SPREADS = 100  # how far beyond the bulk of a column a value counts as absurd
_CODE_NAME = re.compile(r"(^|[\W_])(?i:id|code|zip|zipcode|postcode|sku)$|[a-z](Id|ID|Code)$")
_DATE_NAME = re.compile(r"date|timestamp|released|published|created|updated|expire[sd]")
_DATE_NUMBER = r"^([3-5]\d{4}|(19|20)\d\d[01]\d[0-3]\d|\d{9,10}(\d{3})*)(\.\d+)?$"  # spreadsheet days, 20240531, epoch
_PHONE_NAME = re.compile(r"phone|mobile|fax|^tel|^cell|whatsapp|msisdn")
_VECTOR_TEXT = r"^\[\s*([+-]?[\d.]+([eE][+-]?\d+)?[\s,]*){2,}\]$"


@dataclass(frozen=True)
class TypedColumns:
    columns: tuple[Column, ...]
    values: dict[str, pa.Array]
    unused: dict[str, str]  # why each other column is not kept


def type_columns(table: Table, names: Iterable[str], chosen: Mapping[str, FeatureType]) -> TypedColumns:
    types = {named_column(table, "a type", name): kind for name, kind in chosen.items()}
    columns, values, unused = [], {}, {}
    for name in sorted(names, key=lambda name: (plain(name), name)):
        raw, kind = table.column(name), types.get(name)
        if kind == "vector" or (kind in (None, "ignore") and _holds_vectors(raw)):
            column = Column(name, "vector")
        elif reason := _unusable(name, raw):
            unused[name] = reason
            continue
        else:
            kind = _infer_type(name, raw) if kind in (None, "ignore") else kind
            column = Column(name, kind, settled_order(present_text(raw)) if kind == "date" else None)
            column = replace(column, separator=_separator(raw)) if kind == "list" else column
        values[name] = column.read(table, name)
        # Where no entry has a comma, one in a later file can only be a separator.
        is_open = column.type == "list" and column.separator == "|" and not _has_commas(values[name])
        columns.append(replace(column, separator=None) if is_open else column)
    return TypedColumns(tuple(columns), values, unused)


def odd_values(column: Column, values: pa.Array) -> str:
    """How many values are missing or absurd, in words."""
    counts = {"missing or unreadable": values.null_count}
    if column.type == "number" and len(known := values.drop_null().to_numpy() / 4):  # quartered, so nothing overflows
        low, high = np.quantile(known, [0.05, 0.95], method="nearest")
        beyond = np.maximum(known - high, low - known) / EXTREME_SPREADS
        counts["extreme"] = int((beyond > high - low).sum()) if high > low else 0
    return ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)


def _holds_vectors(values: pa.Array) -> bool:
    if is_list(values):
        return bool(pa.types.is_floating(values.type.value_type))
    if pa.types.is_nested(values.type) or pa.types.is_large_binary(values.type):
        return False
    text = present_text(values)
    return share_matching(text, _VECTOR_TEXT) >= MOSTLY and share_matching(text, r"\.") >= MOSTLY


def _unusable(name: str, values: pa.Array) -> str | None:
    try:
        text = present_text(pc.list_flatten(values) if is_list(values) else values)
    except pa.ArrowException:
        return f"its type, {values.type}, is not supported"
    dialled = _PHONE_NAME.search(plain(name)) and share_matching(text, r"^\+?([ ().-]*\d){7,15}(\.0)?$") > 0.5
    if dialled or share_matching(text, CONTACT) > 0.5:
        return "contact details are never stored"
    return EMPTY if text.null_count == len(text) else None


def _infer_type(name: str, values: pa.Array) -> FeatureType:
    if is_list(values):
        return "list"
    text = present_text(values).drop_null()
    distinct = pc.unique(text)
    if share_matching(text, r"\pN|(?i)inf") >= MOSTLY and share_of_numbers(text) >= MOSTLY:
        if (_DATE_NAME.search(plain(name)) or speaks_of(name, "date")) and share_matching(text, _DATE_NUMBER) == 1:
            return "date"
        is_code = _CODE_NAME.search(name) or share_matching(text, r"^0\d+$") > 0.01
        return "category" if is_code else "number"
    if share_matching(text, ANY_DATE) >= MOSTLY:
        return "date"
    is_prose = len(distinct) > len(text) / 2 and share_matching(text, r"\S[\s\x{a0}]+\S") > 0.5
    if share_matching(text, r"\|") > (0.5 if is_prose else 0.01) or share_matching(text, r"^\[.*\]$") >= MOSTLY:
        return "list"
    if any(_are_lists(name, text, separator) for separator in SEPARATORS[1:]):
        return "list"
    return "text" if is_prose else "category"


def _are_lists(name: str, text: pa.Array, separator: str) -> bool:
    """A list's later entries also come first somewhere, as the ends of "Acme, Inc." and "Lyon, France" never do."""
    if speaks_of(name, "list") and pc.any(pc.match_substring(text, separator)).as_py():
        return True
    text = pc.utf8_lower(text[:: len(text) // SAMPLE_ROWS + 1])
    lists = pc.split_pattern(text, separator)
    lengths = pc.list_value_length(lists).to_numpy()
    if (lengths > 1).mean() < LEAST_LIST_SHARE:
        return False
    later = present_text(pc.list_flatten(pc.list_slice(lists, 1))).drop_null()
    firsts = pc.utf8_trim_whitespace(pc.list_element(lists, 0))
    if not len(later) or share_matching(later, r"(\S+\s+){4}\S") > 1 - MOSTLY:  # clauses
        return False
    return bool(pc.mean(pc.is_in(later, firsts)).as_py() > LEAST_RECURRING)


def _separator(values: pa.Array) -> str:
    if is_list(values) or share_matching(text := present_text(values), r"^\[.*\]$") >= MOSTLY:
        return "|"
    shares = {mark: pc.mean(pc.match_substring(text, mark)).as_py() or 0 for mark in SEPARATORS}
    # A stray bar must not outvote the commas of all other rows.
    return next((mark for mark in SEPARATORS if shares[mark] > max(shares.values()) / 10), "|")


def _has_commas(lists: pa.Array) -> bool:
    return share_matching(pc.list_flatten(lists), "[,;]") > 0
