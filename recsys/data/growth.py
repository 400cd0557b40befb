"""A data set with more in it, read as its first tables were; or with some people taken out."""

from dataclasses import replace

import pyarrow as pa
import torch
from torch import Tensor

from recsys.data import order_lines
from recsys.data.context import encode_context
from recsys.data.dataset import Dataset
from recsys.data.entities import Users
from recsys.data.features import Features
from recsys.data.log import Clock, latest_time
from recsys.data.schema import Schema
from recsys.data.store import EventRows
from recsys.errors import InputError, note
from recsys.ingest.events import Events, read_events
from recsys.ingest.keyed import KeyedTable
from recsys.ingest.placeholders import refuse_placeholders
from recsys.ingest.roles import ITEM, TIME, USER, later_event_columns
from recsys.ingest.tables import Table


def later_events(schema: Schema, table: Table) -> Events:
    return read_events(table, later_event_columns(table, schema.columns), schema.grading)


def event_context(schema: Schema, events: Events) -> Features:
    return encode_context(schema.context.features, schema.context.read(events.table), events.time, len(events))


def checked_export(data: Dataset, table: Table) -> Events:
    """Events that are to join the data set, so they need what its own events have."""
    schema = data.schema
    columns = later_event_columns(table, schema.columns)
    for role in (TIME, "label", "event_type", "rating", "weight"):
        if role in schema.columns and role not in columns:
            problem = f'{table.name} has no column "{schema.columns[role]}", which the model was trained with'
            if role in (TIME, "label"):
                raise InputError(f"{problem}.\nAdd it, or name it with --column {role}=NAME.")
            note(f"{problem}, so its events count in full.")
    events = read_events(table, columns, schema.grading)
    known = {USER: data.users.ids, ITEM: data.items.ids}
    refuse_placeholders(events, columns, lambda role, id: id[0].as_py() == "0" and bool(known[role].rows(id) >= 0))
    return events


def with_events(data: Dataset, events: Events, seed: int) -> Dataset:
    """Events that it holds already do not count again."""
    schema, exports = data.schema, data.exports
    if not schema.timed and events.is_export:
        if (digest := events.digest()) in exports:
            return data
        exports += (digest,)
    users = data.users.grown(data.users.ids.extended(events.user), schema.users.features)
    items = data.items.grown(data.items.ids.extended(events.item), schema.item_features, not schema.has_catalogue)
    entries = EventRows.of(
        events, users.ids.rows(events.user), items.ids.rows(events.item), event_context(schema, events)
    )
    grown = _with_order_lines(replace(data, users=users, items=items), events, entries)
    store = data.store.plus(entries, events.clicked, len(users.ids), schema.timed, seed)
    return replace(grown, store=store, exports=exports)


def _with_order_lines(data: Dataset, events: Events, entries: EventRows) -> Dataset:
    schema, log = data.schema, data.log
    sides = ((ITEM, data.items.ids, entries.item, log.item), (USER, data.users.ids, entries.user, log.user))
    for role, ids, key, known in sides:
        wanted = [name for name, owner in schema.order_lines.items() if owner == role]
        if not (names := [found for name in wanted if (found := events.table.find(name))]):
            continue
        if schema.timed:  # a late event must not bring back an old price
            latest = torch.full((len(ids),), -(2**63)).scatter_reduce_(0, known, log.time, "amax")
            key = key.masked_fill(entries.time < latest[key], -1)
        keyed = order_lines.latest_values(events, ids, key, names)
        for name, values in (schema.items if role == ITEM else schema.users).read(keyed.table).items():
            given, column = keyed.ids.filter(values.is_valid()), {name: values.drop_null()}
            if role == ITEM:
                data = replace(data, items=data.items.described(given, column, schema.items))
            else:
                data = replace(data, users=data.users.described(given, column, schema.users.features))
    return data


def with_items(data: Dataset, keyed: KeyedTable, listed: bool = True) -> Dataset:
    """These items are added, or take the values of the table's columns and keep their others."""
    layout = data.schema.items.with_columns_of(keyed.table, keyed.key)
    items = data.items.grown(data.items.ids.extended(keyed.ids), layout.features, in_catalogue=False)
    items = items.described(keyed.ids, layout.read(keyed.table), layout)
    items = items.listing(items.ids.rows(keyed.ids), True) if listed else items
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
    return replace(data, users=users, store=data.store.padded(len(users.ids)))


def clock_after(clock: Clock, data: Dataset) -> Clock:
    """Moved on to the data's latest event. It never goes back."""
    if not data.schema.timed:
        return clock
    return replace(clock, now=max(clock.now, latest_time(torch.cat([stored.log.time for stored in data.store.all]))))


def only_users(data: Dataset, rows: Tensor) -> Dataset:
    users = Users(data.users.ids.kept(rows), data.users.features.take(rows))
    return replace(data, users=users, store=data.store.of_users(rows))


def with_vocabularies(data: Dataset, items: KeyedTable | None, users: KeyedTable | None) -> Dataset:
    """With a token for each new word that these tables, or the stored items, share."""
    schema = data.schema
    of_items = schema.item_features.grown(data.items.attributes | (schema.items.read(items.table) if items else {}))
    of_users = schema.users.features.grown(schema.users.read(users.table) if users else {})
    features = of_items.overlay(
        of_items.moved(data.items.features, schema.item_features), slice(None), data.items.attributes
    )
    return replace(
        data,
        schema=replace(
            schema, items=replace(schema.items, features=of_items), users=replace(schema.users, features=of_users)
        ),
        items=replace(data.items, features=features),
        users=replace(data.users, features=of_users.moved(data.users.features, schema.users.features)),
    )
