"""Delimited text to columns of text. Guessing types here would ruin ids."""

import csv
import io
import re
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from recsys.errors import InputError
from recsys.ingest.headers import HEAD_ROWS, find_header
from recsys.ingest.tables import Table, matching

SAMPLE_BYTES = 2**16
DOUBLE_COLON, STAND_IN = "::", "\x1f"


def read_delimited(content: bytes, blank: Table, purpose: str, max_columns: int) -> tuple[pa.Table, str]:
    """The columns and the delimiter, from UTF-8."""
    from pyarrow import csv as arrow_csv

    delimiter = _delimiter(content[:SAMPLE_BYTES])
    separator, quoted = (STAND_IN, False) if delimiter == DOUBLE_COLON else (delimiter, True)
    if not quoted:  # the parsers take one character
        content = content.replace(DOUBLE_COLON.encode(), STAND_IN.encode())
    rows, ends = _head(content, separator, quoted)
    if len(widest := max(rows, key=len, default=[])) > max_columns:
        raise InputError(f"{blank.name} has {len(widest):,} columns; the limit is {max_columns:,}. Drop some.")
    start, names = find_header(rows, blank, purpose)
    if len(names) == 1 and delimiter != ",":  # what looks like a separator is part of the ids
        delimiter, separator = ",", ","
        rows, ends = _head(content, separator, quoted)
    if quoted and all(name.startswith(" ") for name in names[1:] or [""]):  # a space hides a quote from the parser
        content = re.sub(rb'("[^"]*")|(?<=' + re.escape(separator).encode() + rb") +", rb"\1", content)
        rows, ends = _head(content, separator, quoted)
    if start < len(rows) and not any(rows[start][len(names) :]):  # rows that end in a separator, under a bare header
        names += [""] * (len(rows[start]) - len(names))
    body = memoryview(content)[ends[start] :]
    places = [str(place) for place in range(len(names))]
    misfits: list[Any] = []

    def on_misfit(row: Any) -> str:
        if row.text.strip(f" \t\r\x1a{separator}"):
            misfits.append(row)
        return "error" if misfits else "skip"

    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(pa.py_buffer(body if len(body) else b"\n")),
            arrow_csv.ReadOptions(column_names=places, block_size=2**24),
            arrow_csv.ParseOptions(
                delimiter=separator,
                quote_char=quoted and '"',
                newlines_in_values=b'"' in content,
                invalid_row_handler=on_misfit,
            ),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(places, pa.large_string()), null_values=[""], strings_can_be_null=True
            ),
        )
    except pa.ArrowInvalid as error:
        if not misfits:
            raise
        raise InputError(
            f"In {blank.name}, a row has {misfits[0].actual_columns} fields and the header has {len(names)}: "
            f"{misfits[0].text[:100].replace(STAND_IN, DOUBLE_COLON)!r}.\n"
            f"Check that the export is whole, and that any field with {delimiter!r} in it is quoted."
        ) from error
    if quoted and b'"' in content and content.count(b'"') % 2:
        _refuse_swallowed_rows(table, separator, blank.name)
    return table.rename_columns(names), delimiter


def _delimiter(sample: bytes) -> str:
    import duckdb

    is_cut = len(sample) == SAMPLE_BYTES
    if sample.count(b'"') % 2:  # an open quote would hide the rows after it
        sample, is_cut = sample.rpartition(b'"')[0], True
    lines = sample.splitlines(keepends=True)
    lines = lines[:-1] if is_cut and len(lines) > 1 else lines
    if sum(DOUBLE_COLON.encode() in line for line in lines) >= max(sum(bool(line.strip()) for line in lines), 1):
        return DOUBLE_COLON  # which no library looks for
    options = "all_varchar=true, header=false, quote='\"', escape='\"', comment='', strict_mode=false"
    settings: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False, "threads": 1}
    with tempfile.TemporaryDirectory() as folder, duckdb.connect(config=settings) as database:
        Path(folder, "sample.csv").write_bytes(b"".join(lines).decode(errors="replace").encode())
        query = f"select Delimiter from sniff_csv(?, {options}, ignore_errors=true)"
        try:
            return str(database.execute(query, [f"{folder}/sample.csv"]).fetchall()[0][0])
        except duckdb.Error as error:
            raise ValueError("it is not delimited text") from error


def _head(content: bytes, separator: str, quoted: bool) -> tuple[list[list[str]], list[int]]:
    """The first rows, and the byte at which each starts and the last one ends."""
    lines = content[: 2 * SAMPLE_BYTES - 1].splitlines(keepends=True)  # within the csv module's limit on a field
    text = io.StringIO(b"".join(lines).decode(errors="replace"), newline="")
    reader = csv.reader(text, delimiter=separator, quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE)
    rows, ends = [], [0]
    for row in islice(reader, HEAD_ROWS):
        rows.append(row)
        ends.append(sum(map(len, lines[: reader.line_num])))
    return rows, ends


def _refuse_swallowed_rows(table: pa.Table, separator: str, name: str) -> None:
    """A quote that is never closed takes the rows after it into one field."""
    whole_row = rf"\n([^\n{re.escape(separator)}]*{re.escape(separator)}){{{min(table.num_columns - 1, 100)}}}"
    for values in table.columns:
        if len(found := values.filter(matching(values, whole_row))):
            raise InputError(
                f"In {name}, the quote before {found[0].as_py()[:40]!r} is never closed. Close or drop it."
            )
