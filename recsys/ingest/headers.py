"""Finding the header among a sheet's or a text file's first rows."""

import re
from collections.abc import Sequence
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from recsys.errors import AmbiguousInputError, InputError
from recsys.ingest.roles import is_key_name, is_role_name
from recsys.ingest.tables import Table, as_text

HEAD_ROWS = 30
_DATA = re.compile(r"[+-]?\d[\d.,/: -]*([TZ+].*)?")
_TIME = re.compile(r"\d{9,19}|\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}.*")
_TOTAL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)


def find_header(rows: Sequence[Sequence[str]], table: Table, purpose: str) -> tuple[int, list[str]]:
    """The first row of data, and the columns' names. A title above the header is passed over."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    if not any(filled):
        raise InputError(f"{table.name} is empty, with not even a header. Export it again.")
    first = next(at for at, count in enumerate(filled) if count > max(filled) / 2)
    keyed = [at for at, row in enumerate(rows) if any(is_key_name(cell, table.settings) for cell in row)]
    # A group's name above the header, or a value below it, can also look like a key.
    if near := [at for at in keyed if at <= first + 1 and not any(map(_DATA.fullmatch, rows[at][:1]))]:
        at = max(near, key=lambda at: (sum(is_role_name(cell, table.settings) for cell in rows[at]), filled[at], -at))
        return at + 1, list(rows[at])
    row, given = rows[first], table.settings.headers.get(purpose)
    if given and len(given) == len(row):
        return first, list(given)
    if given or any(_DATA.fullmatch(cell.strip()) for cell in row):
        if len(row) == 1:
            raise InputError(
                f"{table.name} has no header. Add a first line that says {_likely_names(row, purpose)[0]}."
            )
        names = ",".join(_likely_names(row, purpose))
        raise AmbiguousInputError(
            f"{table.name} has no header: its first row is {', '.join(cell[:40] for cell in row[:12])}.\n"
            f"Name its {len(row)} columns, in order, with --header {purpose}={names}\n"
            f"That is a guess, so check it. In recsys.toml, the setting is {purpose} under [data.headers].",
            headers={purpose: names.split(",")},
        )
    return first + 1, list(row)


def _likely_names(row: Sequence[str], purpose: str) -> list[str]:
    names = {"items": ["item_id"], "users": ["user_id"]}.get(purpose, ["user_id", "item_id"])[: len(row)]
    for place, cell in enumerate(row[len(names) :], start=len(names) + 1):
        guesses = {
            "timestamp": purpose == "events" and _TIME.fullmatch(cell),
            "rating": purpose == "events" and re.fullmatch(r"\d\d?(\.\d)?", cell),
            "title": purpose == "items" and not _DATA.fullmatch(cell),
        }
        names.append(next((name for name, fits in guesses.items() if fits and name not in names), f"column{place}"))
    return names


def tidy(table: pa.Table) -> pa.Table:
    """Without blank rows, or a last row of totals."""
    if pc.any(pc.is_null(as_text(table.column(0).combine_chunks()))).as_py():
        table = table.filter(reduce(pc.or_, (as_text(values.combine_chunks()).is_valid() for values in table.columns)))
    if table.num_columns > 1 and len(table):
        last = [(values[-1].as_py() or "").strip() for values in table.columns]
        if _TOTAL.fullmatch(last[0]) and all(not cell or _DATA.fullmatch(cell) for cell in last[1:]):
            return table.slice(0, len(table) - 1)
    return table
