"""How much the items' click rates differ, and the users'. That says how far a few rows may move an estimate."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from recsys.data.log import EventLog
from recsys.tensors.ragged import sum_by

STRONGEST = 100.0


@dataclass(frozen=True)
class ClickPriors:
    """The precision of each prior, on the logit scale. The defaults are the weakest."""

    item: float = 0.5
    user: float = 0.7

    @classmethod
    def fit(cls, shown: EventLog) -> Self:
        """Its grades are labels."""
        item, user = (_precision(owner, shown.grade.double()) for owner in (shown.item, shown.user))
        return cls(max(item, cls.item), max(user, cls.user))


def _precision(owner: Tensor, label: Tensor) -> float:
    """By how much the owners' rates vary more than chance would make them."""
    if not len(rows := torch.bincount(owner).double()):
        return STRONGEST
    clicks, rows = sum_by(owner, label, len(rows))[rows > 0], rows[rows > 0]
    rate = clicks.sum() / rows.sum()
    noise = rate * (1 - rate)
    excess = ((clicks - rate * rows).square() / rows).sum() - (len(rows) - 1) * noise
    variance = float(excess / (noise.square() * (rows - 1).sum()).clamp(min=1e-12))
    return 1 / max(variance, 1 / STRONGEST)
