"""A model with live events or posted items. It is far cheaper than an update, and is never saved."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor

from recsys.data.dataset import Dataset
from recsys.data.growth import event_context, with_items
from recsys.data.ids import IdMap
from recsys.data.log import EventLog
from recsys.data.stored_events import EventRows
from recsys.device import CPU
from recsys.index.build import exact_index
from recsys.ingest.events import Events
from recsys.ingest.ids import fitting
from recsys.ingest.keyed import KeyedTable
from recsys.model.fold_in import folded_in
from recsys.model.indexing import with_embedded
from recsys.model.model import Model
from recsys.signals.statistics import Statistics
from recsys.signals.tower import TowerSignals


def caught_up(model: Model, events: Events) -> Model:
    """Its stored histories stay as they are: a request brings its own users' live events."""
    if not model.schema.has_catalogue:
        model = _with_items_of(model, events)
    schema, item = model.schema, model.items.ids.rows(events.item)
    people = IdMap.of(events.user, "string")
    users = model.users.ids.rows(people.all_text())
    store = model.data.events.of_users(users)
    rows, usable = EventRows.of(events, people.rows(events.user), item, event_context(schema, events)), item >= 0
    store = store.plus(rows.where(usable), events.clicked[usable], len(users), schema.timed, model.config.seed)
    clock = model.clock
    if schema.timed:
        latest = model.data.events.timeline.plus(rows.time).end(schema.turnover)
        clock = replace(clock, now=max(clock.now, latest))
    model = replace(model, snapshot=model.snapshot.caught_up(users, store, clock, CPU))
    return _with_folded_in(model, store.interactions.standing().log) if clock.is_fast else model


def _with_folded_in(model: Model, log: EventLog) -> Model:
    """Items whose first events are in `log` get the vectors that an update would give them."""
    statistics, index = model.snapshot.statistics, model.index
    had_events = statistics[TowerSignals].has_events
    vectors = folded_in(index.vectors, model.networks.id_rows.in_tower, log, model.clock)
    signals = TowerSignals(had_events.index_fill(0, log.item, True))
    model = replace(model, snapshot=replace(model.snapshot, statistics=Statistics([*statistics, signals])))
    return _with_vectors(model, torch.where(had_events[:, None], index.vectors, vectors))


def _with_vectors(model: Model, vectors: Tensor) -> Model:
    """The FAISS index does not get them."""
    index = model.index
    return model.with_index(
        replace(index, vectors=vectors) if index.facts.kind == "approximate" else exact_index(vectors)
    )


def _with_items_of(model: Model, events: Events) -> Model:
    ids = model.items.ids
    new = events.item.dictionary.filter((ids.rows(events.item.dictionary) < 0).numpy())
    if not len(new := new.filter(fitting(ids.type, new))):
        return model
    items = model.items.grown(ids.extended(new), model.schema.item_features, in_catalogue=True)
    return with_unknown_items(model, replace(model.data, items=items))


def with_unknown_items(model: Model, data: Dataset) -> Model:
    """For items that the model lacks and `data` has, until the next update."""
    return _with_embedded(model, data, torch.arange(len(model.items), len(data.items)))


def with_changed_items(model: Model, tables: Sequence[KeyedTable]) -> Model:
    """As an update with these items would leave it, at the cost of the few that changed."""
    data, before = reduce(with_items, tables, model.data), model.items.features
    rows = torch.cat([data.items.ids.rows(table.ids) for table in tables]).unique()
    new, known = rows[rows >= len(model.items)], rows[rows < len(model.items)]
    old, now = before.take(known), data.items.features.take(known)
    differs = ((old.tokens != now.tokens) | (old.weights != now.weights)).any(dim=1)
    # A vector that comes mostly from an item's events waits for the update.
    is_folded_in = model.snapshot.statistics[TowerSignals].has_events[known] & ~model.networks.id_rows.in_tower[known]
    return _with_embedded(model, data, torch.cat([known[differs & ~is_folded_in], new]))


def _with_embedded(model: Model, data: Dataset, rows: Tensor) -> Model:
    model = model.with_tables(data)
    return _with_vectors(model, with_embedded(model, rows)) if len(rows) else model
