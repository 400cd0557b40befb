"""Events that are sent one request at a time: checked as a file's rows would be, and put in the journal."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from recsys.api.histories import require_ratings
from recsys.api.inputs import column_named
from recsys.api.live import name_sessions, numbered_events, row_numbers
from recsys.api.summary import counted_rows, misdated_in_words
from recsys.bundle.journal import KEY, Journal, as_table
from recsys.data.dating import ZONE_AHEAD
from recsys.data.erasures import Erasures, is_erased
from recsys.data.growth import event_context
from recsys.errors import InputError, note
from recsys.ingest.events import Events
from recsys.ingest.ids import coded_ids
from recsys.ingest.roles import EVENT_ROLES, ITEM, TIME, USER
from recsys.ingest.sessions import session_ids
from recsys.ingest.tables import Table
from recsys.ingest.times import assorted_times, wall_clock
from recsys.model.model import Model
from recsys.pipeline.request import known

type Row = dict[str, str]  # as the journal keeps it
_IDENTITY = (USER, "session_id", ITEM, TIME, "event_type", "rating", "weight", "label")


def checked_rows(
    model: Model, erasures: Erasures, sent: Sequence[Mapping[str, Any]], are_apart: bool = False
) -> list[Row]:
    """The usable ones. The others are counted in a note, and a value that cannot be read is an error.

    With `are_apart`, each event came in a request of its own.
    """
    schema, rows = model.schema, _as_rows(model, sent)
    stamps = _with_times(model, rows)
    table = as_table(rows)
    if "rating" in table.column_names:
        require_ratings(schema)
    for name in set(table.column_names) - set(EVENT_ROLES):
        column_named(schema.context, name, "context").read(Table("the context", table), name, strict=True)
    events = erasures.from_events(numbered_events(model, None, table, "the events"))
    event_context(schema, events)  # what fails here would block the journal
    _with_stored_ids(model, rows, table)
    is_login = torch.tensor([ITEM not in row and USER in row and "session_id" in row for row in rows])
    dropped = Counter(events.dropped) - Counter({f"no {ITEM}": int(is_login.sum())})
    if dropped[f"no {ITEM}"] == len(rows):
        raise InputError(f"No event has an {ITEM}, or is a login, which has {USER} and session_id. None was stored.")
    users = pa.array([row.get(USER) for row in rows], pa.large_string())
    is_login &= ~is_erased(erasures.of_users(users), stamps.time, schema.timed)
    _note_oddities(model, events, dropped, stamps.time)
    _with_keys(rows, stamps.is_given, are_apart)
    return list(compress(rows, is_login.index_fill_(0, row_numbers(events), True).tolist()))


def store_rows(model: Model, journal: Journal, rows: Sequence[Row]) -> list[bool]:
    """Returns which were new."""
    sessions = sorted({row["session_id"] for row in rows if "session_id" in row and USER not in row})
    users = pa.array([row.get(USER) for row in rows], pa.large_string()).drop_null()
    names = name_sessions(model, journal, pa.array(sessions, pa.large_string()), users).to_pylist() if sessions else []
    return journal.append(rows, dict(zip(sessions, names, strict=True)))


def _as_rows(model: Model, sent: Sequence[Mapping[str, Any]]) -> list[Row]:
    """A request's size is bounded, so this may go event by event."""
    given = set().union(*(event.get("context") or () for event in sent))
    names = {name: column_named(model.schema.context, name, "context").name for name in given}
    rows = []
    for event in sent:
        context = {names[name]: value for name, value in (event.get("context") or {}).items()}
        fields = context | {name: value for name, value in event.items() if name != "context" and value is not None}
        rows.append({name: text for name, value in fields.items() if (text := _text(value))})
    return rows


def _text(value: Any) -> str:
    return "" if value is None else "|".join(map(str, value)) if isinstance(value, list) else str(value).strip()


class _Stamps(NamedTuple):
    time: Tensor
    is_given: list[bool]


def _with_times(model: Model, rows: list[Row]) -> _Stamps:
    """Each row gets its time in one form: that of its arrival, if it has none."""
    given = assorted_times([row.get(TIME) for row in rows], TIME, model.schema.settings.date_order)
    times = pc.coalesce(given, pa.array(wall_clock() + np.arange(len(rows)), given.type))
    for row, text in zip(rows, times.cast(pa.string()).to_pylist(), strict=True):
        row[TIME] = text
    return _Stamps(torch.tensor(times.cast(pa.int64()).to_numpy()), given.is_valid().to_pylist())


def _with_stored_ids(model: Model, rows: list[Row], table: pa.Table) -> None:
    """As lists will ask for them."""
    missing = model.schema.settings.missing_ids.get(USER)
    for role in {USER, "session_id"} & set(table.column_names):
        text = coded_ids(table[role].combine_chunks(), role, missing).dictionary_decode()
        ids = model.users.ids.stored_form(text) if role == USER else session_ids(text)
        for row, id in zip(rows, ids.to_pylist(), strict=True):
            row.pop(role, None)
            row.update({role: id} if id else {})


def _with_keys(rows: list[Row], has_time: list[bool], are_apart: bool) -> None:
    """Each row that can be told again gets a key. As in a file, two equal rows of one request are two events."""
    seen: Counter[tuple[str | None, ...]] = Counter()
    for row, is_timed in zip(rows, has_time, strict=True):
        if "event_id" in row or is_timed:
            identity = tuple(map(row.get, ("event_id", ITEM) if "event_id" in row else _IDENTITY))
            seen[identity] = (0 if are_apart else seen[identity]) + ("event_id" not in row)
            row[KEY] = hashlib.blake2b(repr((identity, seen[identity])).encode(), digest_size=10).hexdigest()


def _note_oddities(model: Model, events: Events, dropped: Mapping[str, int], times: Tensor) -> None:
    if dropped:
        note(f"Dropped: {counted_rows(dropped)}.")
    if model.schema.has_catalogue:
        known(model.items.ids, events.item.dictionary_decode(), "in these events, which count from the next update")
    # One from the past may yet turn out to be the log's next.
    clock = replace(model.clock, now=max(model.clock.now, wall_clock() + ZONE_AHEAD))
    if misdated := int(clock.is_misdated(times).sum()):
        note(f"{misdated_in_words(misdated)}.")
