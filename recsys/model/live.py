"""A model with live events in its trends. It is far cheaper than an update, and is never saved."""

from dataclasses import replace

import torch

from recsys.data.dataset import Dataset
from recsys.data.dating import latest_time
from recsys.data.growth import event_context
from recsys.data.ids import IdMap
from recsys.data.store import EventRows
from recsys.device import CPU
from recsys.index.build import exact_index
from recsys.ingest.events import Events
from recsys.ingest.ids import can_hold
from recsys.ingest.tables import matching
from recsys.model.indexing import item_tower
from recsys.model.model import Model

_INTEGER = r"^(0|-?[1-9]\d{0,18})$"


def caught_up(model: Model, events: Events) -> Model:
    """Its stored histories stay as they are: a request brings its own users' live events."""
    if not model.schema.has_catalogue:
        model = _with_items_of(model, events)
    schema, item = model.schema, model.items.ids.rows(events.item)
    people = IdMap.of(events.user, "string")
    users = model.users.ids.rows(people.text(torch.arange(len(people))))
    store = model.data.store.of_users(users).without_anonymous()
    rows, usable = EventRows.of(events, people.rows(events.user), item, event_context(schema, events)), item >= 0
    store = store.plus(rows.where(usable), events.clicked[usable], len(users), schema.timed, model.config.seed)
    clock = model.clock
    if schema.timed:
        latest = latest_time(torch.cat([model.data.store.times, rows.time]), schema.turnover)
        clock = replace(clock, now=max(clock.now, latest))
    return replace(model, snapshot=model.snapshot.caught_up(users, store, clock, CPU))


def _with_items_of(model: Model, events: Events) -> Model:
    ids = model.items.ids
    new = events.item.dictionary.filter((ids.rows(events.item.dictionary) < 0).numpy())
    if not can_hold(ids.type, new):  # one stray id must not turn every answer's integers into text
        new = new.filter(matching(new, _INTEGER))
    if not len(new) or not can_hold(ids.type, new):
        return model
    items = model.items.grown(ids.extended(new), model.schema.item_features, in_catalogue=True)
    return with_unknown_items(model, replace(model.data, items=items))


def with_unknown_items(model: Model, data: Dataset) -> Model:
    """For items that the model lacks and `data` has, until the next update. The FAISS index does not get them."""
    new = torch.arange(len(model.items), len(data.items))
    without_ids = replace(model, item_tower=model.item_tower | {"ids.weight": model.item_tower["ids.weight"][:1]})
    vectors = item_tower(without_ids).embed(data.items.features.take(new), torch.zeros(len(new), dtype=torch.bool))
    vectors = torch.cat([model.index.vectors, vectors])
    index = replace(model.index, vectors=vectors) if model.index.facts.kind == "approximate" else exact_index(vectors)
    return model.with_tables(data).with_index(index)
