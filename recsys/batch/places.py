"""The output for a place."""

import json
import secrets
from collections.abc import Callable, Iterable, Sequence

import pyarrow as pa

from recsys.batch.formats import write_tables
from recsys.batch.guards import check_kind, check_lists
from recsys.batch.output import LIST_COLUMNS, LocalOutput, Output, Record
from recsys.batch.postgres_output import PostgresOutput
from recsys.batch.redis_output import RedisOutput
from recsys.ingest.locations import Location, database_of, is_remote


def open_output(location: Location) -> Output:
    if database := database_of(location):
        return (PostgresOutput if database == "postgres" else RedisOutput)(location)
    return Output(location) if is_remote(location) else LocalOutput(location)


def write_table(
    location: Location, inputs: Iterable[Location], columns: Sequence[str], make: Callable[[], pa.Table]
) -> int:
    """From `make`, which is called only once the place is known to be fit. Returns its rows."""
    output = open_output(location)
    output.check(inputs, columns)
    table = make()
    with output.failures(), output.lock("publish"):
        _write(output, table, None)
    return len(table)


def write_item_lists(
    location: Location, inputs: Iterable[Location], key: str, make: Callable[[], tuple[pa.Table, Record]], force: bool
) -> int:
    """A list per item, under `score`'s guards. `key` is the first column."""
    output = open_output(location)
    output.check(inputs, (key, *LIST_COLUMNS[1:]))
    table, record = make()
    record |= {"key": key, "rows": len(table)}
    with output.failures(), output.lock("publish"):
        check_kind(output, earlier := output.earlier_record(), key)
        if not force:
            check_lists(output, earlier, record)
        _write(output, table, record)
    return len(table)


def _write(output: Output, table: pa.Table, record: Record | None) -> None:
    if output.suffix:
        output.write_file([table], record)
        return
    part = output.work / f"part-00001-00000-{secrets.token_hex(6)}-0.parquet"
    output.put(part, lambda sink: write_tables(sink, ".parquet", [table]))
    output.write_folder({part.name: part}, json.dumps(record or {"rows": len(table)}).encode())
    output.remove(part)
