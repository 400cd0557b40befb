"""The journal's events, read back for their users' lists and for an update."""

from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from recsys.bundle.journal import Journal
from recsys.data.growth import checked_export
from recsys.ingest.events import Events, read_events
from recsys.ingest.reading import TableSource, read_table
from recsys.ingest.roles import EVENT_ROLES, ITEM, TIME, USER
from recsys.ingest.tables import Table
from recsys.model.model import Model

_NUMBER = "the row's number"


def name_sessions(model: Model, journal: Journal | None, sessions: pa.Array, users: pa.Array | None = None) -> pa.Array:
    """A session must not take the id of a user whom only the journal knows, either."""
    taken = [ids for ids in (users, journal.users_among(sessions) if journal else None) if ids is not None]
    return model.data.name_sessions(sessions, pa.concat_arrays([sessions[:0], *taken]))


def journal_events(
    model: Model, journal: Journal | None, rows: pa.Table | None, name: str = "the journal"
) -> Events | None:
    if rows is None:
        return None
    schema = model.schema
    for role in {USER, ITEM} - set(rows.column_names):
        rows = rows.append_column(role, pa.nulls(len(rows), pa.large_string()))
    roles = {role: role for role in EVENT_ROLES if role in rows.column_names and (role != TIME or schema.timed)}
    table = Table(name, rows, replace(schema.settings, decimal_mark="."))
    return read_events(
        table, roles, schema.grading, is_export=False, name_sessions=partial(name_sessions, model, journal)
    )


def numbered_events(model: Model, journal: Journal | None, rows: pa.Table, name: str = "the journal") -> Events:
    """`row_numbers` then tells which of the rows were usable."""
    events = journal_events(model, journal, rows.append_column(_NUMBER, [np.arange(len(rows))]), name)
    assert events is not None
    return events


def row_numbers(events: Events) -> Tensor:
    return torch.tensor(events.table.column(_NUMBER).to_numpy())


def events_to_add(
    model: Model, journal: Journal | None, events: TableSource | None, force: bool
) -> tuple[list[Events], int]:
    """These events and the journal's unread ones, and the place in the journal up to which that is."""
    exports = []
    if events is not None and len(table := read_table(events, "events", model.schema.settings)):
        exports.append(checked_export(model.data, table, force))
    place = max(journal.last_place() if journal else 0, model.journal_place)
    if journal and (live := journal_events(model, journal, journal.read(model.journal_place, place))) is not None:
        exports.append(live)
    return exports, place
