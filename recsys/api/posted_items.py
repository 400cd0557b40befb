"""Items that are sent one request at a time: checked, put in the journal, and read back."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import pyarrow as pa

from recsys.bundle.journal import Journal, as_table
from recsys.errors import InputError, suggest
from recsys.ingest.ids import fitting, id_text
from recsys.ingest.keyed import KeyedTable
from recsys.ingest.roles import ITEM
from recsys.ingest.tables import Table
from recsys.model.model import Model


def store_items(model: Model, journal: Journal, sent: Sequence[Mapping[str, Any]]) -> int:
    """All or none. Returns how many are new to the catalogue."""
    # A request's size is bounded, so this may go item by item.
    names = {name: _column_name(model, name) for name in set().union(*sent)}
    rows = [{names[name]: _text(value) for name, value in item.items()} for item in sent]
    ids = id_text(pa.array([row[ITEM] for row in rows], pa.large_string()), ITEM)
    if ids.null_count or not fitting(model.items.ids.type, ids).all():
        wanted = "text" if model.items.ids.type == "string" else "an integer, as the model's are"
        raise InputError(f"Each {ITEM} must be {wanted}, and not blank. None was stored.")
    rows = [row | {ITEM: id} for row, id in zip(rows, model.items.ids.stored_form(ids).to_pylist(), strict=True)]
    for _, alike in groupby(sorted(rows, key=sorted), sorted):  # what fails here would block the journal
        table = _as_read(model, as_table(list(alike)))
        model.schema.item_features.encode(model.schema.items.read(table, strict=True), len(table))
    journal.put_items(rows)
    known = model.items.ids.rows(ids.unique())
    return int(((known < 0) | ~model.items.in_catalogue[known]).sum())


def posted_items(model: Model, journal: Journal | None) -> tuple[list[KeyedTable], int]:
    """Those that the model does not hold yet, and the place in the journal up to which that is."""
    tables, place = journal.items(model.item_place) if journal else ([], model.item_place)
    columns, keyed = {ITEM, *(column.name for column in model.schema.items.columns)}, []
    for rows in tables:  # they may have been sent to a model with other columns or ids
        rows = rows.filter(fitting(model.items.ids.type, rows[ITEM].combine_chunks()))
        table = _as_read(model, rows.select([name for name in rows.column_names if name in columns]))
        keyed.append(KeyedTable(table, ITEM, table.column(ITEM)))
    return keyed, place


def _as_read(model: Model, rows: pa.Table) -> Table:
    return Table("the items", rows, replace(model.schema.settings, decimal_mark="."))


def _column_name(model: Model, name: str) -> str:
    """A mistyped name would change nothing, so it is refused."""
    if name == ITEM:
        return name
    if column := model.schema.items.column(name):
        return column.name
    choices = [column.name for column in model.schema.items.columns]
    raise InputError(
        f'The items have no column "{name[:100]}". {suggest(name[:100], choices)}\n'
        "To add a column, pass it to `recsys update --items`."
    )


def _text(value: Any) -> str:
    return "" if value is None else json.dumps(value) if isinstance(value, list) else str(value).strip()
