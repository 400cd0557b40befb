"""What the other variants of an item's product say of it."""

from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from recsys.data.log import Clock, EventLog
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
    """A user's events on them."""

    name = "variants"
    is_saved = False  # it follows the item table

    product: Tensor  # [N]

    @classmethod
    def names(cls, schema: Schema) -> SignalNames:
        return SignalNames(blend=OWN if schema.parent_column else ())

    @classmethod
    def count(cls, observed: Observations) -> Self:
        return cls(observed.data.products.row.to(observed.device))

    def blend_signals(self, batch: Batch, candidates: CandidateItems) -> NamedColumns:
        liked, products = batch.queries.liked, lookup(self.product, candidates.rows)
        is_final = has_bit(liked.code, FINAL)
        values = torch.stack([_recency(liked, batch.clock) * ~is_final, is_final], dim=1)
        slots = Slots(products, len(self.product))
        of_product = slots.for_copies(products, slots.spread(liked.user, lookup(self.product, liked.item), values))
        of_siblings = of_product - candidates.slots.spread(liked.user, liked.item, values)
        return NamedColumns(OWN, of_siblings.clamp_(min=0).log1p_())


@register
@dataclass(frozen=True)
class ProductDemand(SignalGroup):
    name = "product"
    formats: ClassVar = {"demand": (torch.float32, 1)}

    demand: Tensor  # [N], in a product's row: relative to the average product's

    @classmethod
    def names(cls, schema: Schema) -> SignalNames:
        return SignalNames(blend=("demand",) if schema.parent_column else ())

    @classmethod
    def count(cls, observed: Observations) -> Self:
        log, product = observed.log, observed.data.products.row.to(observed.device)
        demand = sum_by(lookup(product, log.item), _recency(log, observed.clock) * log.grade, len(product))
        return cls(demand * (demand > 0).sum() / demand.sum().clamp(min=1e-9))

    def blend_signals(self, batch: Batch, candidates: CandidateItems) -> dict[str, Tensor]:
        products = lookup(batch.statistics[Variants].product, candidates.rows)
        return {"demand": (lookup(self.demand, products) + 0.1).log()}


def _recency(log: EventLog, clock: Clock) -> Tensor:
    return half_life_weights(clock.ages(log), (HALF_LIFE,)).squeeze(1)
