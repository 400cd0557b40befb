"""Retrieval's own order: a weighted sum of what each source thinks of a candidate."""

import torch
from torch import Tensor, nn

from recsys.nn.gather import dot_each
from recsys.signals.dormancy import DORMANCY
from recsys.signals.popularity import TRENDING, USERS, Popularity
from recsys.signals.reader import full_names
from recsys.signals.tower import TOWER_SCORE
from recsys.tensors.named import Names

TRENDING_SIGNAL = f"{Popularity.name}.{TRENDING}"
# How a burst of events moves each popularity signal.
SURGE = dict(zip(full_names(Popularity, USERS), (1.0, 1.3, 0.6, 0.2), strict=True))
LEAST_LIFTS = (0.05, 1.0)
STARTING_TREND_WEIGHT = 0.3
# A log too small to fit the blend keeps these, and a little of what is trending.
STARTING_WEIGHTS = {
    TOWER_SCORE: 1.0,
    DORMANCY: -1.0,
    "content.match": 0.5,
    "funnel.has_intent": 3.0,
    "funnel.intent_2": 2.0,
    "funnel.view_0.25": 2.0,
    "funnel.returned": -4.0,
    "funnel.removed": -1.0,
}


class Blend(nn.Module):
    """The weights move with the length of the history, as popularity matters most to new users."""

    def __init__(self, names: Names) -> None:
        super().__init__()
        self.names = names
        weights = torch.tensor([[STARTING_WEIGHTS.get(name, 0.0) for name in names], [0.0] * len(names)])
        weights[:, names.index(TRENDING_SIGNAL)] = STARTING_TREND_WEIGHT
        self.weights = nn.Parameter(weights)

    def shortfall_on_a_surge(self) -> Tensor:
        """How far a burst of events falls short of lifting an item, for a long history and for none.

        In training the towers know of every trend, so trends may seem worthless. After an update they do not.
        """
        lifts = self.weights.cumsum(0) @ self.weights.new_tensor([SURGE.get(name, 0) for name in self.names])
        return (self.weights.new_tensor(LEAST_LIFTS) - lifts).relu()

    def forward(self, signals: Tensor, history_lengths: Tensor) -> Tensor:
        """[B, C] from [B, C, S]."""
        weights = self.weights[0] + self.weights[1] / (1 + history_lengths[:, None])
        return dot_each(weights, signals)
