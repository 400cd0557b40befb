"""Giving the items that came since training their share of the lists.

Less is known of them, so even well-calibrated scores keep them near the average, and out of a top ten. Then they get
no events, and never become better known.
"""

from dataclasses import replace

import torch
from torch import Tensor

from recsys.model.model import Model
from recsys.pipeline.engine import Engine
from recsys.pipeline.request import UserBatch
from recsys.tensors.hashing import random_few
from recsys.tensors.ragged import true_at

USERS, LIST_LENGTH = 500, 10
LATEST_HORIZONS = 0.5  # whose goal events are the demand
LEAST_EVENTS = 20  # on new items, among those
MOST_PER_ITEM = 0.5 / LIST_LENGTH  # of the slots: as if it were on every other list
LIFTS = tuple(sorted((step / 10 for step in range(-10, 31)), key=abs))


def with_fair_exposure(model: Model, device: torch.device) -> Model:
    """With the lift that gives such items as large a share of the slots as they have of the latest demand."""
    plan = model.networks.plan
    # On a fast catalogue nearly all items are such, and the ranker has learnt from those.
    if not plan.catches_up or not model.networks.ranker or model.clock.is_fast:
        return model
    users, demand = _latest_demand(model)
    lift = _lift_for(model, users, demand, device) if demand else 0.0
    return replace(model, networks=replace(model.networks, plan=replace(plan, new_item_lift=lift)))


def _latest_demand(model: Model) -> tuple[Tensor, float]:
    """Its users, and the new items' share of it, or 0 if there is too little to tell."""
    events, clock = model.data.events, model.clock
    # Until the next recount, the events since the last one stand for it.
    log = events.changed.interactions.log if len(events.users) else events.base.interactions.log
    log = log.keep((clock.ages(log) < LATEST_HORIZONS) & ~clock.is_misdated(log.time))
    counts = log.goal_events().users_per_item(len(model.items)) * model.on_offer
    new = counts[~model.networks.id_rows.in_tower]
    share = float((new / counts.sum()).clamp(max=MOST_PER_ITEM).sum()) if new.sum() >= LEAST_EVENTS else 0.0
    return events.users[log.lengths > 0] if len(events.users) else true_at(log.lengths > 0), share


def _lift_for(model: Model, users: Tensor, demand: float, device: torch.device) -> float:
    engine, users = Engine(model, device), random_few(users, USERS, model.config.seed)
    pipeline = replace(engine.pipeline, new_item_lift=0.0)
    queries = engine.queries(UserBatch(model.users.ids.text(users), users)).to(device)
    eligible = pipeline.retriever.eligible(model.on_offer.to(device))
    lists = pipeline.lists(queries, eligible, pipeline.n_candidates, rerank=True)
    uncertainty = pipeline.uncertainty(lists.item) * (lists.item >= 0)

    def gap(lift: float) -> float:
        best = (lists.score + lift * uncertainty).topk(min(LIST_LENGTH, uncertainty.shape[1]), dim=1).indices
        return abs(float((uncertainty.gather(1, best) > 0).float().mean()) - demand)

    return min(LIFTS, key=gap)
