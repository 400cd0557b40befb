"""What is popular now, and other facts about each item's users."""

import torch
from torch import Tensor

from recsys.signals.own_items import OwnItems
from recsys.tensors.decay import half_life_weights
from recsys.tensors.ragged import lookup, sum_by

HALF_LIVES = (0.5, 0.08, 2.0, 1e9)  # in horizons; the first defines "trending"
SURGE = (1.0, 1.3, 0.6, 0.2)  # how a burst of events moves the signal of each half-life
TRENDING, LIFETIME, IS_NEW = 0, len(HALF_LIVES) - 1, len(HALF_LIVES)
N_BLENDED_ITEM_SIGNALS = IS_NEW + 1
OLD_AGE = 8  # horizons; beyond this, an age mostly tells how long the log is


def item_signals(own_items: OwnItems, n_items: int, repeats: bool) -> Tensor:
    """[N, signals]. A user counts once per item, so no one account makes a trend."""

    def total(values: Tensor) -> Tensor:
        return sum_by(own_items.item, values, n_items)

    def age(values: Tensor, how: str) -> Tensor:
        extreme = values.new_zeros(n_items).scatter_reduce_(0, own_items.item, values, how, include_self=False)
        return extreme.clamp(max=OLD_AGE).log1p()

    item_users = total(torch.ones_like(own_items.grade))
    counts = total(half_life_weights(own_items.last_age, HALF_LIVES) * own_items.grade[:, None])
    # Relative to the average item, so that the signal means the same as a log grows.
    typical = counts.sum(dim=0).clamp(min=1e-9) / (item_users > 0).sum().clamp(min=1)
    activity = lookup(own_items.events.lengths, own_items.user).log1p()
    facts = [
        item_users == 0,
        age(own_items.first_age, "amax"),
        age(own_items.last_age, "amin"),
        total(activity - activity.mean()) / (item_users + 3),
    ]
    if repeats:
        returned = own_items.visits > 1
        returning = total(half_life_weights(own_items.last_age, (0.5, 2.0)) * returned[:, None])
        customers = total(half_life_weights(own_items.first_age, (16.0,)) * (own_items.visits - 0.5).sqrt()[:, None])
        adopting = total(half_life_weights(own_items.first_age, HALF_LIVES[:1])).squeeze(1)
        interval = total(own_items.first_age - own_items.last_age) / (total(own_items.visits - 1) + 1)
        facts += [
            total(returned.float()) / (item_users + 3),
            total(own_items.visits.log()) / (item_users + 3),
            *((returning + 0.1) / (customers + 2)).log().unbind(1),
            (adopting + 0.2) / (counts[:, TRENDING] + 0.4),
            interval.log1p(),
        ]
    return torch.cat([(counts / typical + 0.1).log(), torch.stack(facts, dim=1)], dim=1)
