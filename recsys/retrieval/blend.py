"""Retrieval's own order: a weighted sum of what each source thinks of a candidate."""

import torch
from torch import Tensor, nn

from recsys.signals.covisitation import N_COVISITATION_SIGNALS
from recsys.signals.own_items import N_BLENDED_OWN
from recsys.signals.popularity import N_BLENDED_ITEM_SIGNALS, SURGE, TRENDING

LEAST_LIFTS = (0.05, 1.0)


def n_source_signals(repeats: bool) -> int:
    return 1 + N_BLENDED_ITEM_SIGNALS + N_COVISITATION_SIGNALS + N_BLENDED_OWN * repeats


class Blend(nn.Module):
    """The weights move with the length of the history, as popularity matters most to new users."""

    def __init__(self, repeats: bool) -> None:
        super().__init__()
        # A log too small to fit the blend keeps these: the tower's score, and a little of what is trending.
        weights = torch.zeros(2, n_source_signals(repeats))
        weights[0, 0], weights[:, 1 + TRENDING] = 1, 0.3
        self.weights = nn.Parameter(weights)

    def shortfall_on_a_surge(self) -> Tensor:
        """How far a burst of events falls short of lifting an item, for a long history and for none.

        In training the towers know of every trend, so trends may seem worthless. After an update they do not.
        """
        lifts = self.weights[:, 1 : 1 + len(SURGE)].cumsum(0) @ self.weights.new_tensor(SURGE)
        return (self.weights.new_tensor(LEAST_LIFTS) - lifts).relu()

    def forward(self, signals: Tensor, history_lengths: Tensor) -> Tensor:
        """[B, C] from [B, C, S]."""
        weights = self.weights[0] + self.weights[1] / (1 + history_lengths[:, None])
        return (signals @ weights[:, :, None]).squeeze(2)
