"""Tables as CSV, JSON or Parquet."""

from collections.abc import Iterable
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

ID_COLUMNS = ("user_id", "item_id", "similar_to")
_FORMULA = r"^[=+\-@\t\r]"
_FORMULA_ID = r"(?s)^=|^[+\-@].*[(|!]"  # an id such as -7 or @ann calls nothing, and must still join


def csv_bytes(rows: pa.Table, header: bool) -> bytes:
    """Text that a spreadsheet would run as a formula gets a leading quote."""
    from pyarrow import csv

    for at, column in enumerate(rows.schema):
        if column.name != "source" and column.type in (pa.string(), pa.large_string()):
            formula = _FORMULA_ID if column.name in ID_COLUMNS else _FORMULA
            rows = rows.set_column(at, column.name, pc.replace_substring_regex(rows[at], formula, r"'\0"))
    sink = pa.BufferOutputStream()
    csv.write_csv(rows, sink, csv.WriteOptions(include_header=header))
    return bytes(sink.getvalue())


def json_text(rows: pa.Table, lines: bool) -> str:
    frame: pd.DataFrame = rows.to_pandas(integer_object_nulls=True)
    if lines and not len(frame):
        return ""
    return frame.to_json(orient="records", lines=lines, force_ascii=False, double_precision=7)


def write_tables(sink: Any, suffix: str, tables: Iterable[pa.Table]) -> None:
    """At least one table, and all with one schema."""
    from pyarrow import parquet

    writer = None
    for at, table in enumerate(tables):
        if suffix == ".parquet":
            writer = writer or parquet.ParquetWriter(sink, table.schema)
            writer.write_table(table)
        else:
            sink.write(csv_bytes(table, header=not at) if suffix == ".csv" else json_text(table, lines=True).encode())
    if writer:
        writer.close()
