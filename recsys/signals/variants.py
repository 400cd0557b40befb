"""What the other variants of an item's product say of it."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from recsys.data.schema import Schema
from recsys.ingest.kinds import FINAL, has_bit
from recsys.signals.batch import Batch, CandidateItems
from recsys.signals.group import SignalGroup, SignalNames
from recsys.signals.registry import register
from recsys.signals.statistics import Observations
from recsys.tensors.decay import half_life_weights
from recsys.tensors.named import NamedColumns
from recsys.tensors.ragged import lookup, sum_by
from recsys.tensors.slots import Slots

HALF_LIFE = 2.0  # in horizons
OWN = ("own_interest", "own_conversions")


@register
@dataclass(frozen=True)
class Variants(SignalGroup):
    name = "variants"
    is_saved = False  # it follows the item table

    product: Tensor  # [N]
    demand: Tensor  # [N]: for its whole product, relative to the average one

    @classmethod
    def names(cls, schema: Schema) -> SignalNames:
        return SignalNames(blend=("demand", *OWN) if schema.parent_column else ())

    @classmethod
    def count(cls, observed: Observations) -> Self:
        log, clock, product = observed.data.log, observed.clock, observed.data.products.row
        weights = half_life_weights(clock.ages(log), (HALF_LIFE,))[:, 0] * log.grade * ~clock.is_misdated(log.time)
        demand = sum_by(lookup(product, log.item), weights, len(product))
        relative = demand * (demand > 0).sum() / demand.sum().clamp(min=1e-9)
        return cls(product, lookup((relative + 0.1).log(), product)).to(observed.device)

    def blend_signals(self, batch: Batch, candidates: CandidateItems) -> NamedColumns:
        liked, products = batch.queries.liked, lookup(self.product, candidates.rows)
        is_final, recency = has_bit(liked.code, FINAL), half_life_weights(batch.clock.ages(liked), (HALF_LIFE,))[:, 0]
        values, slots = torch.stack([recency * ~is_final, is_final], dim=1), Slots(products, len(self.product))
        of_product = slots.for_copies(products, slots.spread(liked.user, lookup(self.product, liked.item), values))
        of_siblings = of_product - candidates.slots.spread(liked.user, liked.item, values)
        demand = lookup(self.demand, candidates.rows)[:, :, None]
        return NamedColumns.join((("demand",), demand), (OWN, of_siblings.clamp_(min=0).log1p_()))
