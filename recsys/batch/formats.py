"""Rows of recommendations as CSV or JSON text."""

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

OUTPUT_COLUMNS = ["user_id", "item_id", "rank", "score", "source"]


def csv_bytes(rows: pa.Table, header: bool) -> bytes:
    """Ids stay exact, for joins. A title that a spreadsheet would run as a formula gets a leading quote."""
    from pyarrow import csv

    if "title" in rows.column_names:
        safe = pc.replace_substring_regex(rows["title"], r"^([=+\-@\t\r])", r"'\1")
        rows = rows.set_column(rows.column_names.index("title"), "title", safe)
    sink = pa.BufferOutputStream()
    csv.write_csv(rows, sink, csv.WriteOptions(include_header=header))
    return bytes(sink.getvalue())


def json_text(rows: pa.Table, lines: bool) -> str:
    frame: pd.DataFrame = rows.to_pandas()
    return (
        frame.to_json(orient="records", lines=lines, force_ascii=False, double_precision=7)
        if len(frame) or not lines
        else ""
    )
