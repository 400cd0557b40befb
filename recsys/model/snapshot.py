"""Everything that was known at one moment. Serving has one as of the latest event, and a backtest one per cut-off."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from recsys.data.dataset import Dataset
from recsys.data.log import Clock
from recsys.data.splits import progress
from recsys.retrieval.retriever import ItemStatistics
from recsys.signals.click_rates import ClickRates
from recsys.signals.factors import item_factors
from recsys.tensors.containers import Tensors


@dataclass(frozen=True)
class ItemState(Tensors):
    """What the log says of each item."""

    factors: Tensor
    audience: ItemStatistics
    click_rates: ClickRates | None

    @classmethod
    def of(cls, data: Dataset, clock: Clock, seed: int, device: torch.device) -> Self:
        store = data.store.without_excess()
        log, anonymous, n_items, rates = store.interactions.log.to(device), store.anonymous.log, len(data.items), None
        if data.schema.labelled:
            shown = store.shown(seed).log.to(device)
            rates = ClickRates.of(shown, progress(shown, data.schema.timed), data.items.features.to(device), seed)
        audience = ItemStatistics.of(log, anonymous.to(device), clock, n_items, data.schema.repeats)
        return cls(item_factors(log, n_items, seed), audience, rates)

    def padded(self, n_items: int, repeats: bool) -> Self:
        """With more items, which have no events."""
        if n_items == len(self.factors):
            return self
        factors = functional.pad(self.factors, (0, 0, 0, n_items - len(self.factors)))
        rates = self.click_rates.padded(n_items) if self.click_rates else None
        return type(self)(factors, self.audience.padded(n_items, repeats), rates)


@dataclass(frozen=True)
class Snapshot:
    data: Dataset  # its catalogue is the items that could be recommended then
    clock: Clock
    statistics: ItemState

    @classmethod
    def of(cls, data: Dataset, clock: Clock, seed: int, device: torch.device) -> Self:
        return cls(data, clock, ItemState.of(data, clock, seed, device))

    def to(self, device: torch.device) -> Self:
        return replace(self, statistics=self.statistics.to(device))

    def with_tables(self, data: Dataset) -> Self:
        """For data with the same events, and other users or items."""
        return replace(self, data=data, statistics=self.statistics.padded(len(data.items), data.schema.repeats))
