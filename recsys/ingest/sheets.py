"""Workbooks to tables."""

import io
from dataclasses import replace

import pandas as pd
import pyarrow as pa

from recsys.errors import InputError
from recsys.ingest.headers import HEAD_ROWS, find_header, tidy
from recsys.ingest.parts import joined, named
from recsys.ingest.roles import is_key_name
from recsys.ingest.tables import Table, plain


def read_sheets(content: bytes, blank: Table, purpose: str) -> Table:
    """Every sheet that has the first table's columns, as a long table goes on where a sheet ends."""
    from python_calamine import CalamineError

    try:
        sheets = pd.read_excel(io.BytesIO(content), None, header=None, dtype=object, na_filter=False, engine="calamine")
    except CalamineError as error:
        raise ValueError(error) from error
    cells = {name: sheet.map(_as_text) for name, sheet in sheets.items() if len(sheet)}
    if not cells:
        raise InputError(f"{blank.name} is empty, with not even a header. Export it again.")
    heads = {name: sheet.head(HEAD_ROWS).to_numpy().tolist() for name, sheet in cells.items()}
    # A sheet of notes may come before the data.
    keyed = [
        name for name, head in heads.items() if any(is_key_name(cell, blank.settings) for row in head for cell in row)
    ]
    parts: dict[str, Table] = {}
    for name in keyed or heads:
        head, sheet = heads[name], cells[name]
        wanted = {plain(column) for part in parts.values() for column in part.names}
        if any(wanted <= set(map(plain, row)) for row in head):
            start, names = find_header(head, blank, purpose)
            columns = pa.table([pa.array(values[start:]) for _, values in sheet.items()], names)
            parts[str(name)] = named(replace(blank, columns=tidy(columns)))
    others = "".join(f", not {name}" for name in cells if name not in parts)
    return replace(joined(list(parts.values()), blank.name), form=f"sheet {' and '.join(parts)}{others}")


def _as_text(cell: object) -> str:
    """A sheet keeps 15 digits of a number. A longer one is written as the float that it is, which no id may be."""
    return f"{cell:.16E}" if isinstance(cell, int) and abs(cell) >= 10**15 else str(cell)
