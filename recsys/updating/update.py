"""New events, items and users, and people who are to be forgotten, with no training."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa
import torch
from torch import Tensor

from recsys.data import growth
from recsys.data.dataset import Dataset
from recsys.device import CPU
from recsys.errors import RefusedError
from recsys.ingest.events import Events
from recsys.ingest.keyed import KeyedTable
from recsys.model.model import Model
from recsys.pipeline.request import known
from recsys.tensors.ragged import lookup, true_at
from recsys.updating.catalogue import CatalogueChange, compare_catalogues, reindex
from recsys.updating.exposure import with_fair_exposure


@dataclass(frozen=True)
class Additions:
    events: Sequence[Events] = ()  # one per export
    items: KeyedTable | None = None
    users: KeyedTable | None = None
    removed_items: pa.Array | None = None


@dataclass(frozen=True)
class Change:
    events: int = 0
    events_held_already: int = 0
    events_outside_catalogue: int = 0  # of those that were read
    events_misdated: int = 0  # likewise
    dropped_rows: dict[str, int] = field(default_factory=dict)
    users: int = 0  # new ones
    forgotten_users: int = 0
    items: CatalogueChange = field(default_factory=CatalogueChange)


def grown(data: Dataset, additions: Additions, seed: int) -> Dataset:
    for events in additions.events:
        data = growth.with_events(data, events, seed)
    if additions.items:
        data = growth.with_items(data, additions.items)
    if additions.users:
        data = growth.with_users(data, additions.users)
    if additions.removed_items is not None:
        data = replace(
            data, items=data.items.listing(known(data.items.ids, additions.removed_items, "to remove"), False)
        )
    return data


def update(model: Model, additions: Additions, device: torch.device, force: bool) -> tuple[Model, Change]:
    data = replace(grown(model.data, additions, model.config.seed), line_history=None)
    items, n_events = compare_catalogues(model.items, data.items, force), len(data.store) - len(model.data.store)
    dropped: dict[str, int] = {}
    for source in (*additions.events, additions.items, additions.users):
        for reason, count in source.dropped.items() if source else ():
            dropped[reason] = dropped.get(reason, 0) + count
    outside = sum(int((~data.items.in_catalogue[data.items.ids.rows(part.item)]).sum()) for part in additions.events)
    n_users = len(data.users.ids) - len(model.users.ids)
    clock = growth.clock_after(model.clock, data) if n_events else model.clock
    change = Change(
        events=n_events,
        events_held_already=sum(map(len, additions.events)) - n_events,
        events_outside_catalogue=outside,
        events_misdated=sum(int(clock.is_misdated(part.order).sum()) for part in additions.events),
        dropped_rows=dropped,
        users=n_users,
        items=items,
    )

    before, model = model, model.with_tables(data)
    if n_events:
        model = model.recounted(model.data, clock, device)
    same_items = torch.equal(before.items.in_catalogue, data.items.in_catalogue) and all(
        map(torch.equal, before.items.features.leaves(), data.items.features.leaves())
    )
    has_unlearnt = n_events and not lookup(model.networks.id_rows.in_tower, data.log.item).all()  # their vectors move
    if has_unlearnt or not same_items:
        model = reindex(model, device, retune=False)
    return with_fair_exposure(model, device) if has_unlearnt else model, change


def sessions_of(model: Model, users: pa.Array) -> Tensor:
    """The hashes of the sessions that these users have logged in to."""
    logins = model.data.logins
    return logins.session[torch.isin(logins.user, model.users.ids.rows(users))]


def forget(model: Model, users: pa.Array, sessions: Tensor) -> Model:
    """Without these people's ids, features, events and sessions, or any count that they were part of.

    `sessions` are theirs too, though this version may be too old to know it.
    """
    rows = model.users.ids.rows(users)
    gone = torch.isin(model.users.session, torch.cat([sessions, sessions_of(model, users)]))
    if not gone.index_fill_(0, rows[rows >= 0], True).any():
        return model
    if not len(kept := true_at(~gone)):
        raise RefusedError("That would forget every user of a kept version. Delete the model folder instead.")
    model = replace(model, trained_lengths=model.trained_lengths[kept])
    return model.recounted(growth.only_users(model.data, kept), model.clock, CPU)
