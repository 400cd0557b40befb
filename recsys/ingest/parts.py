"""Tables as they come from a file, and several of them as one."""

import re
from collections import Counter
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from recsys.errors import InputError
from recsys.ingest.arrow_types import in_usual_type
from recsys.ingest.damage import DAMAGED, with_bad_rows
from recsys.ingest.roles import is_role_name
from recsys.ingest.tables import Table, plain
from recsys.ingest.vocabulary import speaks_of

MAX_COLUMNS = 2000


def check_width(n_columns: int, name: str) -> None:
    if n_columns > MAX_COLUMNS:
        raise InputError(f"{name} has {n_columns:,} columns; the limit is {MAX_COLUMNS:,}. Drop some.")


def named(table: Table) -> Table:
    """With nested fields as dotted columns, and none of the nameless ones that an index or a last separator leaves."""
    kept = [at for at, name in enumerate(table.names) if not re.fullmatch(r"\s*|Unnamed: \d+|__index_level_.*", name)]
    columns = table.columns.select(kept)
    while any(pa.types.is_struct(kind) for kind in columns.schema.types):
        columns = columns.flatten()
    check_width(columns.num_columns, table.name)
    names = [name.strip() for name in columns.column_names]
    if repeated := [column for column, count in Counter(names).items() if count > 1]:
        raise InputError(f'{table.name} has two columns named "{repeated[0]}". Rename or drop one.')
    return replace(table, columns=pa.table(list(map(in_usual_type, columns.columns)), names))


def joined(parts: list[Table], name: str) -> Table:
    first = parts[0]
    names: dict[str, str] = {}
    for part in parts:
        for one, other in ((first, part), (part, first)):
            lacking = [name for name in one.names if is_role_name(name, one.settings) and not other.find(name)]
            if other.form.startswith("JSON"):  # it leaves out a field that none of its rows has, as with a login's id
                lacking = [name for name in lacking if not speaks_of(name, "id")]
            if lacking:
                raise InputError(f'{one.name} has a column "{lacking[0]}" that {other.name} lacks. Make them agree.')
        names = {plain(name): name for name in part.names} | names
    tables = [part.columns.rename_columns([names[plain(name)] for name in part.names]) for part in parts]
    for column in names.values():
        if len({table[column].type for table in tables if column in table.column_names} - {pa.null()}) > 1:
            tables = _alike_in(tables, column)
    whole = replace(first, name=name, columns=pa.concat_tables(tables, promote_options="permissive"), dropped={})
    n_damaged = sum(part.dropped.get(DAMAGED, 0) for part in parts)
    return with_bad_rows(whole, n_damaged, f"Several parts of {name} have damaged rows.")


def in_one_type(columns: list[pa.Array]) -> list[pa.Array]:
    """Text holds any plain value without loss."""
    is_mixed = len({values.type for values in columns}) > 1
    return [values.cast(pa.large_string()) for values in columns] if is_mixed else columns


def _alike_in(tables: list[pa.Table], name: str) -> list[pa.Table]:
    """Plain values become text. Nested ones can be merged, once the parts with only blanks are left out."""

    def changed(table: pa.Table) -> pa.Table:
        values = table[name]
        if values.null_count == len(values) or (hasattr(values.type, "value_field") and not _has_entries(values)):
            return table.drop_columns(name)
        place = table.column_names.index(name)
        return table if pa.types.is_nested(values.type) else table.set_column(place, name, values.cast("large_string"))

    return [changed(table) if name in table.column_names else table for table in tables]


def _has_entries(lists: pa.ChunkedArray) -> bool:
    return pa.types.is_map(lists.type) or bool(len(pc.list_flatten(lists)))
