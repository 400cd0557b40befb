"""Events that arrive one by one: checked, put in the journal, and read back for their users' lists."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import torch

from recsys.api.histories import require_ratings
from recsys.api.inputs import named_values
from recsys.bundle.journal import Journal, as_table
from recsys.data.dating import ZONE_AHEAD
from recsys.data.growth import checked_export
from recsys.errors import InputError
from recsys.ingest.events import Events, read_events
from recsys.ingest.files import TableSource, read_table
from recsys.ingest.ids import coded_ids
from recsys.ingest.roles import EVENT_ROLES, ITEM, TIME, USER
from recsys.ingest.sessions import session_ids
from recsys.ingest.tables import Table
from recsys.ingest.times import one_time, wall_clock
from recsys.model.model import Model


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


def checked_events(model: Model, events: Sequence[Mapping[str, Any]]) -> list[dict[str, str]]:
    """As the journal keeps them. Either all are fit, or there is an error."""
    schema, arrival, rows = model.schema, wall_clock(), []
    for at, event in enumerate(events):  # a request's size is bounded
        fields = {name: value for name, value in event.items() if value is not None}
        context = fields.pop("context", {})
        context = dict(zip(named_values(schema.context, context, "context"), context.values(), strict=False))
        if "rating" in fields:
            require_ratings(schema)
        time = one_time(fields[TIME], TIME, schema.settings.date_order) if TIME in fields else arrival + at
        fields[TIME] = f"{pa.scalar(time, pa.timestamp('us')).cast(pa.string())}"
        rows.append({name: _text(value) for name, value in (context | fields).items() if value is not None})
    table = as_table(rows)
    read = journal_events(model, None, table, "the events")
    assert read is not None
    # Ids are stored as lists will ask for them.
    for role in {USER, "session_id"} & set(table.column_names):
        text = coded_ids(table[role].combine_chunks(), role, schema.settings.missing_ids.get(USER)).dictionary_decode()
        for row, id in zip(
            rows, (model.users.ids.stored_form(text) if role == USER else session_ids(text)).to_pylist(), strict=True
        ):
            row.pop(role, None)
            row.update({role: id} if id else {})
    if not all(row.get(ITEM, "").strip() or {USER, "session_id"} <= set(row) for row in rows):
        raise InputError(f"An event has no {ITEM}, and is no login, which has {USER} and session_id. None was stored.")
    if unfit := set(read.dropped) - {f"no {ITEM}", "an event_id seen before", "shown to nobody"}:
        raise InputError(f"An event has {min(unfit)}. None was stored.")
    return rows


def count_misdated(model: Model, rows: Sequence[Mapping[str, str]]) -> int:
    """Those that are dated in the future. One from the past may yet turn out to be the log's next."""
    times = pa.array([row[TIME] for row in rows], pa.string()).cast(pa.timestamp("us")).cast(pa.int64())
    clock = replace(model.clock, now=max(model.clock.now, wall_clock() + ZONE_AHEAD))
    return int(clock.is_misdated(torch.tensor(times.to_numpy())).sum())


def store_live(model: Model, journal: Journal, rows: Sequence[Mapping[str, str]]) -> None:
    sessions = sorted({row["session_id"] for row in rows if "session_id" in row and USER not in row})
    users = pa.array([row.get(USER) for row in rows], pa.large_string()).drop_null()
    names = name_sessions(model, journal, pa.array(sessions, pa.large_string()), users).to_pylist() if sessions else []
    journal.append(rows, dict(zip(sessions, names, strict=True)))


def _text(value: Any) -> str:
    return "|".join(map(str, value)) if isinstance(value, list) else str(value)


def events_to_add(
    model: Model, journal: Journal | None, events: "TableSource | None", force: bool
) -> tuple[list[Events], int]:
    """These events and the journal's unread ones, and the place in the journal up to which that is."""
    exports = []
    if events is not None and len(table := read_table(events, "events", model.schema.settings)):
        exports.append(checked_export(model.data, table, force))
    place = max(journal.last_place() if journal else 0, model.journal_place)
    if journal and (live := journal_events(model, journal, journal.read(model.journal_place, place))) is not None:
        exports.append(live)
    return exports, place
