"""JSON to columns. Text stays text, whole numbers keep their digits, and a field that changes its type is text."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa

from recsys.ingest.damage import with_bad_rows
from recsys.ingest.scratch_database import database_with
from recsys.ingest.tables import Table

MAX_OBJECT_BYTES = 2**26
MAX_KEYS = 100  # a nested object with more is a map, whose keys are data
_TYPES = {"UBIGINT": "UBIGINT", "BIGINT": "BIGINT", "DOUBLE": "DOUBLE", "BOOLEAN": "BOOLEAN"}
_READ = """create table objects as select json, coalesce(json_type(json) = 'OBJECT', false) as is_whole
    from read_json_objects(?, format = ?, ignore_errors = ?, maximum_object_size = ?)"""


def read_json(content: bytes, blank: Table) -> Table:
    """From an array of objects, or one object a line."""
    is_array = content[:4096].lstrip()[:1] == b"["
    with database_with(content.replace(b"\r", b"\n")) as (database, path):
        database.execute(_READ, [path, "array" if is_array else "newline_delimited", not is_array, MAX_OBJECT_BYTES])
        [(n_bad, first)] = database.sql("select count(*), min(rowid) + 1 from objects where not is_whole").fetchall()
        blank = with_bad_rows(blank, n_bad, f"In {blank.name}, row {first} is not a whole JSON object.")
        rows = "(select json from objects where is_whole)"
        if not isinstance(found := _structure(database, rows), dict):
            raise ValueError("it has no JSON object with any field")
        typed = _typed(database, rows, {name: _as_wanted(kind) for name, kind in found.items() if name})
    columns = pa.Table.from_struct_array(typed)
    return replace(blank, columns=pa.table(list(map(_signed, columns.columns)), columns.column_names))


def parsed_json(text: pa.Array) -> pa.Array:
    """A column whose values are JSON."""
    with database_with(b"") as (database, _):
        database.register("given", pa.table({"text": text}))
        rows = "(select text::json as json from given)"
        return _typed(database, rows, _as_wanted(_structure(database, rows))).combine_chunks()


def _structure(database: Any, rows: str) -> Any:
    examples = f"select any_value(json) as json from {rows} group by json_structure(json)"
    [(found,)] = database.sql(f"select json_group_structure(json) from ({examples})").fetchall()
    return json.loads(found or "null")


def _typed(database: Any, rows: str, structure: Any) -> pa.ChunkedArray:
    return database.sql(f"select from_json(json, ?) from {rows}", params=[json.dumps(structure)]).to_arrow_table()[0]


def _as_wanted(structure: Any) -> Any:
    if isinstance(structure, list):
        return list(map(_as_wanted, structure))
    if not isinstance(structure, dict):
        return _TYPES.get(structure, "VARCHAR")
    is_record = len({name.lower() for name in structure if name}) == len(structure) <= MAX_KEYS
    return {name: _as_wanted(kind) for name, kind in structure.items()} if is_record else "VARCHAR"


def _signed(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Ids come back as the usual integers where they fit."""
    with suppress(pa.ArrowInvalid):
        return values.cast(pa.int64()) if pa.types.is_uint64(values.type) else values
    return values
