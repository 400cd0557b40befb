"""New events, items and users, with no training."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Self

import torch

from recsys.data import growth
from recsys.data.dataset import Dataset
from recsys.data.erasures import Erasures
from recsys.data.ids import IdMap
from recsys.ingest.events import Events
from recsys.ingest.keyed import KeyedTable
from recsys.model.model import Model
from recsys.tensors.ragged import lookup
from recsys.updating.catalogue import CatalogueChange, compare_catalogues, reindex
from recsys.updating.deferring import caught_up, is_recount_due, reindex_changes
from recsys.updating.exposure import with_fair_exposure


@dataclass(frozen=True)
class Additions:
    events: Sequence[Events] = ()  # one per export
    items: KeyedTable | None = None
    users: KeyedTable | None = None
    posted: Sequence[KeyedTable] = ()  # items from the journal, which `items` overrules

    def without(self, erasures: Erasures, known: IdMap) -> Self:
        """`known` are the model's users."""
        events = [erasures.from_events(part) for part in self.events]
        if not erasures or not self.users:
            return replace(self, events=events)
        active = reduce(IdMap.extended, (part.user for part in events), known)
        return replace(self, events=events, users=erasures.from_users(self.users, active))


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
    data = reduce(growth.with_items, additions.posted, data)
    for events in additions.events:
        data = growth.with_events(data, events, seed)
    if additions.items:
        data = growth.with_items(data, additions.items)
    if additions.users:
        data = growth.with_users(data, additions.users)
    return data


def update(
    model: Model, additions: Additions, removed: tuple[str, ...], device: torch.device, force: bool
) -> tuple[Model, Change]:
    """`removed` are all the items that are to stay off the lists."""
    data = replace(grown(model.data, additions, model.config.seed), line_history=None)
    before, model = model, replace(model.with_tables(data), removed=removed)
    items, has_other_features = compare_catalogues(before, model, force)
    n_events = len(data.events) - len(before.data.events)
    dropped: dict[str, int] = {}
    for source in (*additions.events, additions.items, additions.users):
        for reason, count in source.dropped.items() if source is not None else ():
            dropped[reason] = dropped.get(reason, 0) + count
    outside = sum(int((~data.items.in_catalogue[data.items.ids.rows(part.item)]).sum()) for part in additions.events)
    n_users = len(data.users.ids) - len(before.users.ids)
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

    is_recounted = is_recount_due(data)
    if n_events:
        model = (
            model.recounted(model.data, clock, device) if is_recounted else caught_up(model, before.data.events, clock)
        )
    log = model.log if is_recounted else data.events.changed.interactions.log
    has_unlearnt = n_events and not lookup(model.networks.id_rows.in_tower, log.item).all()  # their vectors move
    same_items = torch.equal(before.items.in_catalogue, data.items.in_catalogue) and not has_other_features.any()
    if has_unlearnt or not same_items:
        model = (
            reindex(model, device, retune=False) if is_recounted else reindex_changes(before, model, has_other_features)
        )
    return with_fair_exposure(model, device) if has_unlearnt else model, change
