"""What its position does to a row's chance of a click."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from recsys.data.features import Features
from recsys.data.schema import Schema
from recsys.signals.batch import Batch, CandidateItems
from recsys.signals.click_effects import Effects, position_shifts
from recsys.signals.group import SignalGroup, SignalNames
from recsys.signals.registry import register
from recsys.signals.statistics import Observations, Statistics
from recsys.tensors.ragged import lookup, sum_by

SHRINKAGE = 3.0  # rows


@register
@dataclass(frozen=True)
class ClickPositions(SignalGroup):
    """Its signal is how well an item was placed, which tells what the earlier system thought of it."""

    name = "click_positions"
    tasks = ("clicks",)
    formats: ClassVar = {"effects": (torch.float32, 1), "mean_effects": (torch.float32, 1)}

    effects: Tensor  # by the position's token, on the logit scale
    mean_effects: Tensor  # [N]

    @classmethod
    def names(cls, schema: Schema) -> SignalNames:
        return SignalNames(pair=("mean_effect",) if schema.position_column else ())

    @classmethod
    def count(cls, observed: Observations) -> Self:
        effects = observed.once(Effects.of)
        item = effects.shown.log.item
        shifts = position_shifts(effects.position, observed.data.schema.position(effects.shown.details.context))
        rows = torch.bincount(item, minlength=observed.n_items)
        return cls(effects.position, sum_by(item, shifts, observed.n_items) / (rows + SHRINKAGE))

    def padded(self, n_items: int, schema: Schema) -> Self:
        n_new = n_items - len(self.mean_effects)
        return replace(self, mean_effects=torch.constant_pad_nd(self.mean_effects, (0, n_new)))

    def has_rows_for(self, n_items: int) -> bool:
        return len(self.mean_effects) == n_items

    def pair_signals(self, batch: Batch, candidates: CandidateItems) -> dict[str, Tensor]:
        return {"mean_effect": lookup(self.mean_effects, candidates.rows)}


def shifts_by_position(statistics: Statistics, schema: Schema, context: Features) -> Tensor:
    """[rows]: what each row's position adds to its logit. A list is ranked without it."""
    if not schema.position_column:
        return context.weights.new_zeros(len(context.weights))
    effects = statistics[ClickPositions].effects.to(context.weights.device)
    return position_shifts(effects, schema.position(context))
