"""The history that comes with a request: ids, or entries that also say what happened and when."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import pyarrow as pa
import torch

from recsys.api import inputs
from recsys.api.inputs import Id, Ids
from recsys.data.schema import Schema
from recsys.errors import InputError, suggest
from recsys.ingest.grading import note_unrecognised
from recsys.ingest.kinds import PLAIN_CODE
from recsys.ingest.roles import ITEM, TIME
from recsys.ingest.tables import Table
from recsys.ingest.times import NEVER, assorted_times, to_times
from recsys.model.model import Model
from recsys.pipeline.request import GivenHistory

type HistoryEntries = Ids | Iterable[Id | Mapping[str, Any]]
_FIELDS = (ITEM, "event_type", "rating", TIME)


def read_history(model: Model, entries: HistoryEntries, lengths: Sequence[int] | None = None) -> GivenHistory:
    """One person's; or with `lengths`, several end to end."""
    table, schema = _as_table(model, entries), model.schema
    found = {role: table.find(role) for role in _FIELDS[1:] if len(table.names) > 1}
    columns = {role: name for role, name in found.items() if name and table.column(name).null_count < len(table)}
    if "rating" in columns:
        require_ratings(schema)
    item = inputs.ids_in(table, ITEM)[0]
    grade, code = torch.ones(len(item)), torch.full((len(item),), PLAIN_CODE, dtype=torch.uint8)
    if columns:
        grading = schema.grading.with_types_of(table, columns)
        note_unrecognised(grading, schema.grading, schema.settings)
        grade, code = grading.read(table, columns)
    time = torch.full((len(item),), NEVER)
    if TIME in columns and schema.timed:
        times = to_times(table.column(columns[TIME]), table.where(columns[TIME]), schema.settings.date_order)[0]
        time = torch.tensor(times.fill_null(NEVER).to_numpy())
    return GivenHistory(torch.tensor(lengths or [len(item)]), item, time, grade, code)


def require_ratings(schema: Schema) -> None:
    if not schema.grading.rating_scale:
        raise InputError("The model was trained without ratings, so it cannot tell a good one from a bad one.")


def _as_table(model: Model, entries: Any) -> Table:
    if isinstance(entries, Mapping):
        entries = [entries]
    elif isinstance(entries, Iterator):
        entries = list(entries)
    if not isinstance(entries, list | tuple) or not any(isinstance(entry, Mapping) for entry in entries):
        return inputs.id_table(model, entries, ITEM)
    rows = [entry if isinstance(entry, Mapping) else {ITEM: entry} for entry in entries]
    for name in set().union(*rows) - set(_FIELDS):
        raise InputError(f'An entry of a history takes no "{name!s:.100}". {suggest(str(name), _FIELDS)}')
    columns = {
        name: pa.array(pd.Series([row.get(name) for row in rows], dtype=object).astype("str")) for name in _FIELDS[:-1]
    }
    columns[TIME] = assorted_times([row.get(TIME) for row in rows], "the history", model.schema.settings.date_order)
    return Table("the history", pa.table(columns), replace(model.schema.settings, decimal_mark="."))
