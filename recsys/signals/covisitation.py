"""Items that users take near one another."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from recsys.data.log import EventLog
from recsys.tensors.containers import Tensors
from recsys.tensors.decay import half_life_weights
from recsys.tensors.keys import pair_key, split_key
from recsys.tensors.ragged import lookup, sum_by
from recsys.tensors.selection import best_in_groups
from recsys.tensors.slots import Slots

PAIR_BUDGET, NEIGHBOUR_BUDGET = 5_000_000, 4_000_000
RECENT_EVENTS = 24
HALF_LIVES = (0.2, 2.0, 12.0)  # in events: the last one, the last few, and all recent ones
N_COVISITATION_SIGNALS = 2 * len(HALF_LIVES)


@dataclass(frozen=True)
class Covisitation(Tensors):
    # N items, K neighbours, strongest first
    neighbours: Tensor  # [N, K] int32, filled with -1
    strengths: Tensor  # [N, K, 2] float16: the neighbour comes right after the item; it comes anywhere near

    @classmethod
    def of(cls, log: EventLog, n_items: int) -> Self:
        log = log.keep(log.grade > 0)
        reach = min(max(PAIR_BUDGET // max(len(log), 1), 2), 20)
        source, target, weights = _pairs(log, reach)
        counts = torch.bincount(log.item, minlength=n_items) + 3.0  # shrinks the ties between rare items
        weights /= (lookup(counts, source) * lookup(counts, target)).sqrt()[:, None]
        width = min(max(NEIGHBOUR_BUDGET // n_items, 16), 64)
        kept, rank = best_in_groups(source, weights.sum(dim=1), width)
        cells = lookup(source, kept) * width + rank
        neighbours = torch.full((n_items * width,), -1, dtype=torch.int32, device=source.device)
        strengths = weights.new_zeros(n_items * width, 2, dtype=torch.float16)
        neighbours[cells], strengths[cells] = lookup(target, kept).int(), lookup(weights, kept).half()
        return cls(neighbours.view(n_items, width), strengths.view(n_items, width, 2))

    def padded(self, n_items: int) -> Self:
        n_new = n_items - len(self.neighbours)
        neighbours = torch.constant_pad_nd(self.neighbours, (0, 0, 0, n_new), -1)
        return type(self)(neighbours, torch.constant_pad_nd(self.strengths, (0, 0, 0, 0, 0, n_new)))

    def propose(self, liked: EventLog) -> Tensor:
        """[B, 56]: many neighbours of the last item, and a few of each of the five before it."""
        last = liked.latest(liked.item, 6, -1)
        near = lookup(self.neighbours, last.clamp(min=0))[:, :, :16].masked_fill(last[:, :, None] < 0, -1)
        return torch.cat([near[:, 0], near[:, 1:, :8].flatten(1)], dim=1).long()

    def signals(self, liked: EventLog, slots: Slots) -> Tensor:
        """[B, C, N_COVISITATION_SIGNALS]: each candidate's ties to the user's recent items."""
        recent = liked.recent(RECENT_EVENTS)
        found, cells = slots.find(recent.user, lookup(self.neighbours, recent.item))
        strengths = lookup(lookup(self.strengths, recent.item).view(-1, 2), found).float()
        recency = lookup(half_life_weights(recent.steps_back, HALF_LIVES), found // self.neighbours.shape[1])
        values = torch.cat([recency * strengths[:, :1], recency * strengths[:, 1:]], dim=1)
        return slots.totals(cells, values).mul_(30).log1p_()


def _pairs(log: EventLog, reach: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each ordered pair of different items within `reach` events of each other, with its two weights."""
    keys, weights = [], []
    for distance in range(1, reach + 1):
        first, second = log.item[:-distance], log.item[distance:]
        near = (log.steps_back[:-distance] >= distance) & (first != second)
        keys.append(pair_key(first, second)[near])
        weights.append(log.grade.new_tensor([1 / distance, distance**-0.3 / 2]).expand(len(keys[-1]), 2))
    forward, pair = torch.cat(keys).unique(return_inverse=True)
    sums = sum_by(pair, torch.cat(weights), len(forward))
    both, pair = torch.cat([forward, pair_key(*split_key(forward)[::-1])]).unique(return_inverse=True)
    return *split_key(both), sum_by(pair, torch.cat([sums, sums * sums.new_tensor([0, 1])]), len(both))
