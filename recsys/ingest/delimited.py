"""Delimited text to columns of text. Guessing types here would ruin ids."""

import csv
import io
import re
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import pyarrow as pa

from recsys.errors import InputError
from recsys.ingest.damage import with_bad_rows
from recsys.ingest.headers import HEAD_ROWS, find_header, tidy
from recsys.ingest.parts import check_width
from recsys.ingest.roles import is_key_name
from recsys.ingest.scratch_database import database_with
from recsys.ingest.tables import Table, matching, on_disk
from recsys.tensors import spill

SAMPLE_BYTES = 2**16
USUAL_ROW_BYTES = 100
SEPARATORS = (",", ";", "\t", "|")
DOUBLE_COLON, STAND_IN = "::", "\x1f"
_QUOTING = (b'\\"', b'\t"')
_QUOTED_FIELD = re.compile(rb'"(?:[^"\\]|\\.)*+"', re.DOTALL)
_SNIFF = """select Delimiter, Quote, Escape
    from sniff_csv(?, all_varchar = true, header = false, comment = '', ignore_errors = true{})"""


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    is_quoted: bool = True
    has_backslashes: bool = False  # before the quotes in a quoted field, as Spark writes them

    @property
    def separator(self) -> str:
        """The parsers take one character."""
        return STAND_IN if self.delimiter == DOUBLE_COLON else self.delimiter


def read_delimited(content: bytes, blank: Table, purpose: str) -> Table:
    """From UTF-8."""
    dialect = _dialect(content, blank.settings.separators.get(purpose) or _header_separator(content, blank))
    table = _read(content, dialect, blank, purpose)
    # A tab-separated file need not know of quotes. In any other, only an odd number of them is suspect.
    n_quotes = content.count(b'"') if dialect.is_quoted else 0
    is_suspect = n_quotes and (n_quotes % 2 or dialect.delimiter == "\t")
    if is_suspect and (swallowing := _field_with_rows(table.columns, dialect.separator)):
        if dialect.delimiter != "\t":
            raise InputError(
                f"In {blank.name}, the quote before {swallowing[:40]!r} is never closed. Close or drop it."
            )
        table = _read(content, replace(dialect, is_quoted=False), blank, purpose)
    return replace(table, columns=tidy(table.columns))


def _read(content: bytes, dialect: Dialect, blank: Table, purpose: str) -> Table:
    if dialect.delimiter == DOUBLE_COLON:
        content = content.replace(DOUBLE_COLON.encode(), STAND_IN.encode())
    if dialect.has_backslashes:  # Arrow's own option would also drop those of a path
        content = _QUOTED_FIELD.sub(_with_doubled_quotes, content)
    rows, ends = _head(content, dialect)
    check_width(max(map(len, rows), default=0), blank.name)
    start, names = find_header(rows, blank, purpose)
    if len(names) == 1 and dialect.delimiter != ",":  # what looks like a separator is part of the ids
        return _read(content.replace(STAND_IN.encode(), DOUBLE_COLON.encode()), Dialect(","), blank, purpose)
    if dialect.is_quoted and all(name.startswith(" ") for name in names[1:] or [""]):  # a space hides a quote
        content = re.sub(rb'("[^"]*")|(?<=' + re.escape(dialect.separator).encode() + rb") +", rb"\1", content)
        rows, ends = _head(content, dialect)
        start, names = find_header(rows, blank, purpose)
    if start < len(rows) and not any(rows[start][len(names) :]):  # rows that end in a separator, under a bare header
        names += [""] * (len(rows[start]) - len(names))
    columns, misfits = _parsed(memoryview(content)[ends[start] :], len(names), dialect, b'"' in content)
    if misfits:
        text = misfits[0].text[:100].replace(STAND_IN, DOUBLE_COLON)
        problem = (
            f"In {blank.name}, a row has {misfits[0].actual_columns} fields and the header has {len(names)}: {text!r}."
            f"\nA field with {dialect.delimiter!r} in it must be quoted. If that is not the separator, name it under "
            f'[data] in recsys.toml, as in separators = {{ {purpose} = ";" }}.'
        )
        # An open quote makes one misfit of many lines.
        blank = with_bad_rows(blank, sum(row.text.strip().count("\n") + 1 for row in misfits), problem)
    return replace(blank, columns=columns.rename_columns(names), form=f"separated by {dialect.delimiter!r}")


def _parsed(body: memoryview, n_columns: int, dialect: Dialect, has_quotes: bool) -> tuple[pa.Table, list[Any]]:
    """The rows that have that many fields, and the others that are not blank."""
    from pyarrow import csv as arrow_csv

    places, misfits = [str(place) for place in range(n_columns)], list[Any]()

    def on_misfit(row: Any) -> str:
        if row.text.strip(f" \t\r\x1a{dialect.separator}"):
            misfits.append(row)
        return "skip"

    arguments = (
        pa.BufferReader(pa.py_buffer(body if len(body) else b"\n")),
        arrow_csv.ReadOptions(column_names=places, block_size=2**24),
        arrow_csv.ParseOptions(
            delimiter=dialect.separator,
            quote_char=dialect.is_quoted and '"',
            newlines_in_values=has_quotes,
            invalid_row_handler=on_misfit,
        ),
        arrow_csv.ConvertOptions(
            column_types=dict.fromkeys(places, pa.large_string()), null_values=[""], strings_can_be_null=True
        ),
    )
    is_long = len(body) > USUAL_ROW_BYTES * spill.ROWS_IN_MEMORY
    return on_disk(arrow_csv.open_csv(*arguments)) if is_long else arrow_csv.read_csv(*arguments), misfits


def _with_doubled_quotes(field: re.Match[bytes]) -> bytes:
    return b"\\".join(part.replace(b'\\"', b'""') for part in field[0].split(b"\\\\"))


def _header_separator(content: bytes, blank: Table) -> str | None:
    """The one that sets the name of an id apart. By the rows alone, the commas of a title can look as likely."""
    for line in content[:SAMPLE_BYTES].decode(errors="replace").splitlines()[:HEAD_ROWS]:
        for separator in sorted(SEPARATORS, key=line.count, reverse=True):
            if separator in line and any(is_key_name(cell, blank.settings) for cell in line.split(separator)):
                return separator
    return None


def _dialect(content: bytes, delimiter: str | None) -> Dialect:
    lines = content[:SAMPLE_BYTES].splitlines()[: -1 if len(content) > SAMPLE_BYTES else None] or [
        content[:SAMPLE_BYTES]
    ]
    if delimiter == DOUBLE_COLON or (not delimiter and all(b"::" in line for line in lines if line.strip())):
        return Dialect(DOUBLE_COLON, is_quoted=False)  # which no library looks for
    if b"\x01" in lines[0]:  # nor for Hive's
        return Dialect("\x01", is_quoted=False)
    # Quotes may first come far down.
    for mark in _QUOTING if b'"' in content else ():
        if (place := content.find(mark, SAMPLE_BYTES)) >= 0:
            lines += content[content.rfind(b"\n", 0, place) + 1 : place + SAMPLE_BYTES].splitlines()[:1]
    sample = b"\n".join(lines) + b"\n"
    with database_with(sample.decode(errors="replace").encode()) as (database, path):
        query, given = (_SNIFF.format(", delim = ?"), [path, delimiter]) if delimiter else (_SNIFF.format(""), [path])
        found, quote, escape_mark = database.execute(query, given).fetchone()
    opens_fields = re.search(rb'(^|\t)"', sample, re.MULTILINE)
    is_literal = found == "\t" and quote != '"' and opens_fields
    return Dialect(found, not is_literal, has_backslashes=quote == '"' and escape_mark == "\\")


def _head(content: bytes, dialect: Dialect) -> tuple[list[list[str]], list[int]]:
    """The first rows, and the byte at which each starts and the last one ends."""
    lines = content[: 2 * SAMPLE_BYTES - 1].splitlines(keepends=True)  # within the csv module's limit on a field
    text = io.StringIO(b"".join(lines).decode(errors="replace"), newline="")
    reader = csv.reader(
        text, delimiter=dialect.separator, quoting=csv.QUOTE_MINIMAL if dialect.is_quoted else csv.QUOTE_NONE
    )
    rows, ends = [], [0]
    for row in islice(reader, HEAD_ROWS):
        rows.append(row)
        ends.append(sum(map(len, lines[: reader.line_num])))
    return rows, ends


def _field_with_rows(table: pa.Table, separator: str) -> str | None:
    """A quote that is never closed takes the rows after it into one field."""
    whole_row = rf"\n([^\n{re.escape(separator)}]*{re.escape(separator)}){{{min(table.num_columns - 1, 100)}}}"
    for values in table.columns:
        if len(found := values.filter(matching(values, whole_row))):
            return str(found[0].as_py())
    return None
