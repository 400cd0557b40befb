"""What is popular now, and other facts about each item's audience."""

import torch
from torch import Tensor

from recsys.signals.own_items import Habits
from recsys.tensors.decay import half_life_weights
from recsys.tensors.ragged import lookup, sum_by

HALF_LIVES = (0.5, 0.08, 2.0, 1e9)  # in horizons; the first defines "trending"
SURGE = (1.0, 1.3, 0.6, 0.2)  # how a burst of events moves the signal of each half-life
TRENDING, LIFETIME, IS_NEW = 0, len(HALF_LIVES) - 1, len(HALF_LIVES)
N_BLENDED_ITEM_SIGNALS = IS_NEW + 1
OLD_AGE = 8  # horizons; beyond this, an age mostly tells how long the log is


def item_signals(habits: Habits, n_items: int, repeats: bool) -> Tensor:
    """[N, signals]. A user counts once per item, so no one account makes a trend."""

    def total(values: Tensor) -> Tensor:
        return sum_by(habits.item, values, n_items)

    def age(values: Tensor, how: str) -> Tensor:
        extreme = values.new_zeros(n_items).scatter_reduce_(0, habits.item, values, how, include_self=False)
        return extreme.clamp(max=OLD_AGE).log1p()

    audience = total(torch.ones_like(habits.grade))
    counts = total(half_life_weights(habits.last_age, HALF_LIVES) * habits.grade[:, None])
    # Relative to the average item, so that the signal means the same as a log grows.
    typical = counts.sum(dim=0).clamp(min=1e-9) / (audience > 0).sum().clamp(min=1)
    activity = lookup(habits.events.lengths, habits.user).log1p()
    facts = [
        audience == 0,
        age(habits.first_age, "amax"),
        age(habits.last_age, "amin"),
        total(activity - activity.mean()) / (audience + 3),
    ]
    if repeats:
        returned = habits.visits > 1
        returning = total(half_life_weights(habits.last_age, (0.5, 2.0)) * returned[:, None])
        customers = total(half_life_weights(habits.first_age, (16.0,)) * (habits.visits - 0.5).sqrt()[:, None])
        adopting = total(half_life_weights(habits.first_age, HALF_LIVES[:1])).squeeze(1)
        interval = total(habits.first_age - habits.last_age) / (total(habits.visits - 1) + 1)
        facts += [
            total(returned.float()) / (audience + 3),
            total(habits.visits.log()) / (audience + 3),
            *((returning + 0.1) / (customers + 2)).log().unbind(1),
            (adopting + 0.2) / (counts[:, TRENDING] + 0.4),
            interval.log1p(),
        ]
    return torch.cat([(counts / typical + 0.1).log(), torch.stack(facts, dim=1)], dim=1)
