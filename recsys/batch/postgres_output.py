"""Rows to a Postgres table, in one transaction. Readers see the old rows until it commits, and are never blocked."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import pyarrow as pa

from recsys.batch.database_output import DatabaseOutput
from recsys.batch.output import Record
from recsys.ingest.postgres import quoted, table_name, transaction

MARK = "Written by recsys: "  # the table's comment begins so, and goes on with the run's record
_TYPES = {pa.int64(): "bigint", pa.float32(): "real", pa.float64(): "double precision", pa.string(): "text"}
_COLUMNS = """select attname::text, format_type(atttypid, atttypmod), obj_description(attrelid, 'pg_class')
    from pg_attribute where attrelid = to_regclass($1) and attnum > 0 and not attisdropped order by attnum"""
_SCHEMA = (
    "select nspname::text from pg_namespace n join pg_class c on n.oid = relnamespace where c.oid = to_regclass($1)"
)


class PostgresOutput(DatabaseOutput):
    def check_place(self, columns: Sequence[str]) -> None:
        with transaction(self.location, "write") as cursor:
            self._ours(cursor, columns)

    def earlier_record(self) -> Record | None:
        with transaction(self.location, "write") as cursor:
            return self._ours(cursor, None)[1]

    def write_file(self, tables: Iterable[pa.Table], record: Record | None = None) -> None:
        first = next(tables := iter(tables))
        schema = pa.schema((field.name, field.type if field.type in _TYPES else pa.string()) for field in first.schema)
        batches = (batch for table in chain([first], tables) for batch in table.cast(schema).to_batches())
        parts = table_name(self.location)
        name, wanted = quoted(parts), {field.name: _TYPES[field.type] for field in schema}
        with transaction(self.location, "write") as cursor:
            cursor.execute("select pg_advisory_xact_lock(hashtext($1))::text", [f"recsys {parts[-1]}"]).fetchall()
            found = self._ours(cursor, schema.names)[0]
            if found == wanted:  # the table stays, and with it its grants, indexes and views
                cursor.execute(f"delete from {name}")
            else:
                if found:
                    cursor.execute(f"drop table {name}")
                columns = ", ".join(f"{quoted([column])} {kind}" for column, kind in wanted.items())
                cursor.execute(f"create table {name} ({columns})")
            rows, space = (
                pa.RecordBatchReader.from_batches(schema, batches),
                cursor.execute(_SCHEMA, [name]).fetchall()[0][0],
            )
            cursor.adbc_ingest(parts[-1], rows, "append", db_schema_name=space)
            if found != wanted:
                cursor.execute(f"create index on {name} ({quoted(schema.names[:1])})")
            comment = cursor.execute("select quote_literal($1)", [MARK + json.dumps(record or {})]).fetchall()[0][0]
            cursor.execute(f"comment on table {name} is {comment}")

    def _ours(self, cursor: Any, columns: Sequence[str] | None) -> tuple[dict[str, str], Record | None]:
        """The types of the table's columns, and its record. Any other table than ours is refused."""
        if not (rows := cursor.execute(_COLUMNS, [quoted(table_name(self.location))]).fetchall()):
            return {}, None
        found, comment = {name: kind for name, kind, _ in rows}, rows[0][2] or ""
        if not comment.startswith(MARK) or (columns is not None and list(found) != list(columns)):
            raise self.taken_error()
        with suppress(ValueError, TypeError):
            return found, dict(json.loads(comment.removeprefix(MARK)))
        return found, {}
