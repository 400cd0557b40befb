"""Tables as they come from a file, and several of them as one."""

import re
from collections import Counter
from dataclasses import replace

import pyarrow as pa

from recsys.errors import InputError
from recsys.ingest.roles import is_role_name
from recsys.ingest.tables import Table, check_size, plain

MAX_COLUMNS = 2000


def joined(parts: list[Table]) -> Table:
    first = parts[0]
    names: dict[str, str] = {}
    for part in parts:
        for one, other in ((first, part), (part, first)):
            if lacking := [name for name in one.names if is_role_name(name, one.settings) and not other.find(name)]:
                raise InputError(f'{one.name} has a column "{lacking[0]}" that {other.name} lacks. Make them agree.')
        names = {plain(name): name for name in part.names} | names
    tables = [part.columns.rename_columns([names[plain(name)] for name in part.names]) for part in parts]
    for name in names.values():
        kinds = {table[name].type for table in tables if name in table.column_names} - {pa.null()}
        if len(kinds) > 1 and not any(map(pa.types.is_nested, kinds)):  # text holds any of them without loss
            tables = [_as_text_column(table, name) for table in tables]
    return replace(first, columns=pa.concat_tables(tables, promote_options="permissive"))


def _as_text_column(table: pa.Table, name: str) -> pa.Table:
    if name not in table.column_names:
        return table
    return table.set_column(table.column_names.index(name), name, table[name].cast(pa.large_string()))


def named(table: Table) -> Table:
    """Without the nameless columns that a saved index or a trailing separator leaves."""
    if len(table.names) > MAX_COLUMNS:
        raise InputError(f"{table.name} has {len(table.names):,} columns; the limit is {MAX_COLUMNS:,}. Drop some.")
    named = [at for at, name in enumerate(table.names) if not re.fullmatch(r"\s*|Unnamed: \d+|__index_level_.*", name)]
    columns = table.columns.select(named)
    table = replace(table, columns=columns.rename_columns([name.strip() for name in columns.column_names]))
    if repeated := [column for column, count in Counter(table.names).items() if count > 1]:
        raise InputError(f'{table.name} has two columns named "{repeated[0]}". Rename or drop one.')
    for name, values in zip(table.names, table.columns.columns, strict=True):
        check_size(values, table.where(name))
    return table
