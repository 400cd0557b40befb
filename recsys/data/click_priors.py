"""How much the items' click rates differ, and the users'. That says how far a few rows may move an estimate."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from recsys.data.store import EventStore

STRONGEST = 100.0


@dataclass(frozen=True)
class ClickPriors:
    """The precision of each prior, on the logit scale. The defaults are the weakest, and those of format 1."""

    item: float = 0.5
    user: float = 0.7

    @classmethod
    def fit(cls, store: EventStore) -> Self:
        clicked, skipped = store.interactions.log, store.unclicked.log
        item = _precision(clicked.item, skipped.item)
        return cls(max(item, cls.item), max(_precision(clicked.user, skipped.user), cls.user))


def _precision(clicked: Tensor, skipped: Tensor) -> float:
    """From the rows' owners: by how much their rates vary more than chance would make them."""
    rows = torch.bincount(torch.cat([clicked, skipped])).double()
    clicks, rows = torch.bincount(clicked, minlength=len(rows))[rows > 0], rows[rows > 0]
    rate = clicks.sum() / rows.sum()
    noise = rate * (1 - rate)
    excess = ((clicks - rate * rows).square() / rows).sum() - (len(rows) - 1) * noise
    variance = float(excess / (noise.square() * (rows - 1).sum()).clamp(min=1e-12))
    return round(1 / max(variance, 1 / STRONGEST), 3)
