"""What is popular now, and other facts about each item's audience."""

import torch
from torch import Tensor

from recsys.data.tensors import half_life_weights, sum_by
from recsys.retrieval.habits import Habits

HALF_LIVES = (0.5, 0.08, 2.0, 1e9)  # in horizons; the first defines "trending"
N_ITEM_SIGNALS = len(HALF_LIVES) + 6
TRENDING, LIFETIME, IS_NEW = 0, len(HALF_LIVES) - 1, len(HALF_LIVES)
N_BLENDED_ITEM_SIGNALS = IS_NEW + 1


def item_signals(habits: Habits, n_items: int) -> Tensor:
    """[N, N_ITEM_SIGNALS]. A user counts once per item, so no one account makes a trend."""

    def total(values: Tensor) -> Tensor:
        return sum_by(habits.item, values, n_items)

    def extreme(values: Tensor, how: str) -> Tensor:
        return values.new_zeros(n_items).scatter_reduce_(0, habits.item, values, how, include_self=False)

    audience = total(torch.ones_like(habits.grade))
    counts = total(half_life_weights(habits.last_age, HALF_LIVES) * habits.grade[:, None])
    # Relative to the average item, so that the signal means the same as a log grows.
    typical = counts.sum(dim=0).clamp(min=1e-9) / (audience > 0).sum().clamp(min=1)
    lengths = habits.events.lengths.float().log1p()[habits.user]
    others = [
        audience == 0,
        extreme(habits.first_age, "amax").clamp(max=8).log1p(),
        extreme(habits.last_age, "amin").clamp(max=8).log1p(),
        total((habits.visits > 1).float()) / (audience + 3),
        total(habits.visits.log()) / (audience + 3),
        total(lengths - lengths.mean()) / (audience + 3),
    ]
    return torch.cat([(counts / typical + 0.1).log(), torch.stack(others, dim=1)], dim=1)
