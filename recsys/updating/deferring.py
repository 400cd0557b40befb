"""An update of a long log that costs what its events cost. The recount waits until enough of them have come."""

from dataclasses import replace

import torch
from torch import Tensor

from recsys.data.dataset import Dataset
from recsys.data.log import Clock
from recsys.data.segments import SegmentedStore
from recsys.device import CPU
from recsys.index.build import refill_index
from recsys.model.fold_in import fold_ins
from recsys.model.indexing import index_items, with_embedded
from recsys.model.model import Model
from recsys.signals.popularity import Popularity
from recsys.signals.statistics import Statistics
from recsys.signals.tower import TowerSignals
from recsys.tensors.ragged import true_at

QUICK_TO_RECOUNT, MOST_CHANGED = 0.2, 0.8  # of `data.sample_events`: the log's events, and those in changed histories
MOST_UNCOUNTED = 0.02  # of the events


def is_recount_due(data: Dataset) -> bool:
    events, in_memory = data.events, data.schema.settings.sample_events
    return (
        len(events) <= QUICK_TO_RECOUNT * in_memory
        or events.n_added > MOST_UNCOUNTED * len(events)
        or len(events.changed) > MOST_CHANGED * in_memory
    )


def caught_up(model: Model, earlier: SegmentedStore, clock: Clock) -> Model:
    """`model` has the new events, and the tables that were counted from the `earlier` ones."""
    data = model.data
    counted = replace(model.snapshot, data=replace(data, events=earlier.padded(data.events.n_users)))
    snapshot = counted.caught_up(*data.events.changes_since(earlier), clock, CPU, is_update=True)
    has_events = snapshot.statistics[TowerSignals].has_events.index_fill(
        0, data.events.changed.interactions.log.item, True
    )
    statistics = Statistics([*snapshot.statistics, TowerSignals(has_events)])
    return replace(model, snapshot=replace(snapshot, data=data, statistics=statistics))


def reindex_changes(before: Model, model: Model, has_other_features: Tensor) -> Model:
    """New and changed items get their vectors. One that rests on events from before the last recount waits."""
    n_new, learnt = len(model.items) - len(before.items), model.networks.id_rows.in_tower
    is_listed = model.items.in_catalogue[: len(before.items)] & ~before.items.in_catalogue
    is_other = torch.constant_pad_nd(has_other_features | is_listed, (0, n_new), True)
    log, is_folded, waits = model.data.events.changed.interactions.log, *_unlearnt_items(model)
    if not len(changed := true_at(is_other | is_folded)):
        return model
    vectors = with_embedded(model, changed[~waits[changed]])
    items, turned = fold_ins(vectors, learnt, log, model.clock)
    vectors[items[is_folded[items]]] = turned[is_folded[items]]
    index = refill_index(model.index, vectors, model.items.in_catalogue, changed)
    return model.with_index(index or index_items(vectors, model.snapshot, model.networks.user_tower, model.config))


def _unlearnt_items(model: Model) -> tuple[Tensor, Tensor]:
    """Of those with events: marks for the ones whose users all have changed histories, and for the others."""
    statistics, changed = model.snapshot.statistics, model.data.events.changed
    n_users = changed.everybody.users_per_item(len(model.items))
    has_events = statistics[TowerSignals].has_events & ~model.networks.id_rows.in_tower & model.networks.plan.catches_up
    is_all_there = n_users >= statistics[Popularity].n_users
    is_all_there[len(model.index.vectors) :] = True
    return has_events & is_all_there & (n_users > 0), has_events & ~is_all_there
