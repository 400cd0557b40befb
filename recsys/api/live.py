"""Events that arrive one by one: checked, put in the journal, and read back for their users' lists."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from recsys.api.inputs import named_values, stored_form
from recsys.bundle.journal import Journal, as_table
from recsys.data.growth import checked_export
from recsys.errors import InputError
from recsys.ingest.events import Events, read_events
from recsys.ingest.files import TableSource, read_table
from recsys.ingest.roles import EVENT_ROLES, TIME, USER
from recsys.ingest.tables import Table
from recsys.ingest.times import one_time, wall_clock
from recsys.model.model import Model


def journal_events(model: Model, rows: pa.Table | None, name: str = "the journal") -> Events | None:
    if rows is None:
        return None
    schema = model.schema
    if USER not in rows.column_names:
        rows = rows.append_column(USER, pa.nulls(len(rows), pa.large_string()))
    roles = {role: role for role in EVENT_ROLES if role in rows.column_names and (role != TIME or schema.timed)}
    table = Table(name, rows, replace(schema.settings, decimal_mark="."))
    return read_events(table, roles, schema.grading, is_export=False)


def checked_events(model: Model, events: Sequence[Mapping[str, Any]]) -> list[dict[str, str]]:
    """As the journal keeps them. Either all are fit, or there is an error."""
    schema, arrival, rows = model.schema, wall_clock(), []
    for at, event in enumerate(events):  # a request's size is bounded
        fields = {name: value for name, value in event.items() if value is not None}
        context = fields.pop("context", {})
        context = dict(zip(named_values(schema.context, context, "context"), context.values(), strict=False))
        if "rating" in fields and not schema.grading.rating_scale:
            raise InputError("The model was trained without ratings, so it cannot tell a good one from a bad one.")
        time = one_time(fields[TIME], TIME, schema.settings.date_order) if TIME in fields else arrival + at
        fields[TIME] = f"{pa.scalar(time, pa.timestamp('us')).cast(pa.string())}"
        rows.append({name: _text(value) for name, value in (context | fields).items() if value is not None})
    read = journal_events(model, as_table(rows), "the events")
    assert read is not None
    if unfit := [reason for reason in read.dropped if "event_id" not in reason]:
        raise InputError(f"An event has {unfit[0]}. None was stored.")
    # Each is filed under its user as lists will ask for them, a session's included.
    table = as_table([{name: value for name, value in row.items() if name != "event_id"} for row in rows])
    users = journal_events(model, table, "the events")
    assert users is not None
    for row, user in zip(rows, stored_form(model, users.user.dictionary_decode()).to_pylist(), strict=True):
        row.pop("session_id", None)
        row.pop(USER, None)
        row.update({USER: user} if user else {})
    return rows


def _text(value: Any) -> str:
    return "|".join(map(str, value)) if isinstance(value, list) else str(value)


def events_to_add(model: Model, journal: Journal | None, events: "TableSource | None") -> tuple[list[Events], int]:
    """These events and the journal's unread ones, and the place in the journal up to which that is."""
    exports = []
    if events is not None and len(table := read_table(events, "events", model.schema.settings)):
        exports.append(checked_export(model.data, table))
    place = max(journal.last_place() if journal else 0, model.journal_place)
    if journal and (live := journal_events(model, journal.read(model.journal_place, place))):
        exports.append(live)
    return exports, place
