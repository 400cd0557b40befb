"""A data set with more in it, read as its first tables were; or with some people taken out."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa
import torch
from torch import Tensor

from recsys.data.context import encode_context
from recsys.data.dataset import Dataset
from recsys.data.entities import Items, Users
from recsys.data.features import Features
from recsys.data.identity import handed_over, identify
from recsys.data.log import Clock
from recsys.data.order_lines import LineHistory, OrderLines
from recsys.data.schema import Schema
from recsys.data.stored_events import EventRows
from recsys.errors import InputError, RefusedError, note
from recsys.ingest.damaged_values import without_damaged_rows
from recsys.ingest.doubts import lookalikes
from recsys.ingest.events import Events, read_events
from recsys.ingest.grading import MAX_EVENT_TYPES, Grading, note_unrecognised
from recsys.ingest.keyed import KeyedTable
from recsys.ingest.kinds import kind_of
from recsys.ingest.placeholders import refuse_placeholders
from recsys.ingest.roles import ITEM, TIME, USER, later_event_columns
from recsys.ingest.tables import Table
from recsys.ingest.times import NEVER
from recsys.tensors.ragged import true_at

LEAST_EXPORT = 100  # rows; fewer were put together by hand


def later_events(data: Dataset, table: Table, goal: Sequence[str] | None = None) -> Events:
    schema = data.schema
    columns = later_event_columns(table, schema.columns)
    table = without_damaged_rows(table, columns)
    grading = schema.grading.with_types_of(table, columns).with_goal(goal) if goal else schema.grading
    return read_events(table, columns, grading, name_sessions=data.name_sessions)


def event_context(schema: Schema, events: Events) -> Features:
    return encode_context(schema.context.features, schema.context.read(events.table), events.time, len(events))


def checked_export(data: Dataset, table: Table, force: bool) -> Events:
    """Events that are to join the data set, so they need what its own events have."""
    schema = data.schema
    columns = later_event_columns(table, schema.columns)
    for role in (TIME, "label", "event_type", "rating", "weight"):
        if role in schema.columns and role not in columns:
            problem = f'{table.name} has no column "{schema.columns[role]}", which the model was trained with'
            if role in (TIME, "label"):
                raise InputError(f"{problem}.\nAdd it, or name it with --column {role}=NAME.")
            if len(table) >= LEAST_EXPORT and _tells_kinds_apart(schema.grading, role) and not force:
                raise RefusedError(
                    f"{problem}, so each of its rows would count as a conversion.\n"
                    f"Add it, or name it with --column {role}=NAME. If they all are, add --force."
                )
            note(f"{problem}, so its events count in full.")
    _ask_about_new_columns(data, table, columns)
    events = read_events(
        without_damaged_rows(table, columns), columns, schema.grading, name_sessions=data.name_sessions
    )
    known = {USER: data.users.ids, ITEM: data.items.ids}
    refuse_placeholders(events, columns, lambda role, id: id[0].as_py() == "0" and bool(known[role].rows(id) >= 0))
    return events


def _ask_about_new_columns(data: Dataset, table: Table, columns: dict[str, str]) -> None:
    """An export that has begun to hold ratings or clicks must not be read as all likes."""
    schema = data.schema
    settled = [*data.findings.unused_columns, *schema.order_lines, *(column.name for column in schema.items.columns)]
    settled += [*columns.values(), *(column.name for column in (*schema.context.columns, *schema.users.columns))]
    new = [name for name in table.names if name not in map(table.find, settled)]
    for role, name, examples in lookalikes(table, {USER: "", **columns}, new):
        if role in ("rating", "label"):
            raise InputError(
                f'{table.name} has a new column "{name}", which looks like a {role}: it holds {examples}.\n'
                f"To use it, train again with it. To go without, add --column {role}="
            )


def _tells_kinds_apart(grading: Grading, role: str) -> bool:
    if role == "event_type":
        return any(kind_of(entry.action) != "conversion" for entry in grading.event_types.values())
    return role == "rating" and grading.rating_scale is not None and not grading.event_types


def with_events(data: Dataset, events: Events, seed: int) -> Dataset:
    """Events that it holds already do not count again."""
    schema, exports = data.schema, data.exports
    if not schema.timed and events.is_export:
        if (digest := events.digest()) in exports:
            return data
        exports += (digest,)
    types = schema.grading.event_types | events.grading.event_types
    # A type that is not kept is recognised again when it next comes.
    grading = replace(schema.grading, event_types=types) if len(types) <= MAX_EVENT_TYPES else schema.grading
    note_unrecognised(grading, schema.grading, schema.settings)
    data = replace(data, schema=replace(schema, grading=grading))
    users, user, logins = identify(events, data.users, schema.users.features, data.logins)
    items = data.items.grown(data.items.ids.extended(events.item), schema.item_features, not schema.has_catalogue)
    entries = EventRows.of(events, user, items.ids.rows(events.item), event_context(schema, events))
    history, stored = data.line_history or LineHistory(data.items, data.users), data.events.padded(len(users.ids))
    data = replace(data, users=users, items=items, logins=data.logins.plus(logins).stored(schema.timed))

    # Only these users' histories can change or hold a copy, so they are worked on as a store of their own.
    sessions = true_at(torch.isin(users.session, logins.session)) if len(logins.user) else logins.user
    touched = torch.cat([user[user >= 0], logins.user, sessions, stored.holders_of(events.id)]).unique()
    own = replace(entries, user=torch.searchsorted(touched, user).masked_fill_(user < 0, -1))
    logins = replace(logins, user=torch.searchsorted(touched, logins.user))
    before = stored.of_users(touched)
    handed = handed_over(before, users.session[touched], logins, schema.timed, seed)
    if not schema.timed:
        entries = replace(entries, time=handed.following(own, len(touched)).time)
    data = _with_order_lines(replace(data, events=stored), events, entries, history)
    after = handed.plus(own.where(user >= 0), events.clicked[user >= 0], len(touched), schema.timed, seed)
    changed = true_at((before.sizes != handed.sizes) | (handed.sizes != after.sizes))
    stored = stored.with_histories(touched[changed], after.of_users(changed))
    stored = stored.with_anonymous(entries.where((user < 0) & events.clicked), schema.timed, seed)
    return replace(data, events=stored, exports=exports)


def _with_order_lines(data: Dataset, events: Events, rows: EventRows, history: LineHistory) -> Dataset:
    schema, items, users = data.schema, data.items, data.users
    for role in (ITEM, USER):
        wanted = [name for name, owner in schema.order_lines.items() if owner == role]
        if names := [found for name in wanted if (found := events.table.find(name))]:
            lines = OrderLines.of(events, names, role, rows)
            if schema.timed:  # a late event must not bring back an old price
                lines = lines.only(rows.time >= _latest_times(data, role, lines.key))
            items, users = lines.applied(items, users, schema)
            history = replace(history, lines=(*history.lines, lines))
    return replace(data, items=items, users=users, line_history=history if history.lines else None)


def _latest_times(data: Dataset, role: str, rows: Tensor) -> Tensor:
    """Of the last interaction of each of these items or users."""
    if role == USER:
        users, place = rows.unique(return_inverse=True)
        log = data.events.of_users(users).interactions.log
        return log.latest(log.time, 1, NEVER)[place, 0]
    latest = torch.full((len(data.items),), NEVER)
    for log in (data.events.base.interactions.log, data.events.changed.interactions.log):
        latest.scatter_reduce_(0, log.item, log.time, "amax")
    return latest[rows]


def with_items(data: Dataset, keyed: KeyedTable, listed: bool = True) -> Dataset:
    """These items are added, or take the values of the table's columns and keep their others."""
    layout = data.schema.items.with_columns_of(keyed.table, keyed.key)
    items = data.items.grown(data.items.ids.extended(keyed.ids), layout.features, in_catalogue=False)
    items = items.described(keyed.ids, layout.read(keyed.table), layout)
    items = items.listing(items.ids.rows(keyed.ids)) if listed else items
    return replace(data, schema=replace(data.schema, items=layout), items=items)


def with_catalogue(data: Dataset, keyed: KeyedTable) -> Dataset:
    """The table's items become the catalogue. The others keep their rows, as histories point to them."""
    data.schema.items.require_features(keyed.table)
    # A column that the table lacks has no values any more, so a rule on it cannot pass on stale ones.
    attributes = {
        name: values if keyed.table.find(name) else pa.nulls(len(values), values.type)
        for name, values in data.items.attributes.items()
    }
    items = replace(data.items, in_catalogue=torch.zeros_like(data.items.in_catalogue), attributes=attributes)
    return with_items(replace(data, schema=replace(data.schema, has_catalogue=True), items=items), keyed)


def with_users(data: Dataset, keyed: KeyedTable) -> Dataset:
    layout = data.schema.users
    users = data.users.grown(data.users.ids.extended(keyed.ids), layout.features)
    users = users.described(keyed.ids, layout.read(keyed.table), layout.features)
    return replace(data, users=users, events=data.events.padded(len(users.ids)))


def clock_after(clock: Clock, data: Dataset) -> Clock:
    """Moved on to the data's latest event. It never goes back."""
    return (
        replace(clock, now=max(clock.now, data.events.timeline.end(data.schema.turnover)))
        if data.schema.timed
        else clock
    )


def clock_of(data: Dataset) -> Clock:
    """One that tells when the log ends, and nothing else."""
    return clock_after(Clock(data.schema.timed, NEVER, 1), data)


def with_vocabularies(data: Dataset, items: KeyedTable | None, users: KeyedTable | None) -> Dataset:
    """With a token for each new word that these tables, or the stored items, share."""
    schema = data.schema
    of_items = schema.item_features.grown(data.items.attributes | (schema.items.read(items.table) if items else {}))
    of_users = schema.users.features.grown(schema.users.read(users.table) if users else {})

    def moved(items: Items, users: Users) -> tuple[Items, Users]:
        features = of_items.overlay(of_items.moved(items.features, schema.item_features), slice(None), items.attributes)
        user_features = of_users.moved(users.features, schema.users.features)
        return replace(items, features=features), replace(users, features=user_features)

    if history := data.line_history:
        history = LineHistory(*moved(history.items, history.users), history.lines)
    grown = replace(
        schema, items=replace(schema.items, features=of_items), users=replace(schema.users, features=of_users)
    )
    item_rows, user_rows = moved(data.items, data.users)
    return replace(data, schema=grown, items=item_rows, users=user_rows, line_history=history)
