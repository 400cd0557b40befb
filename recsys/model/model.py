"""A trained model: everything that the model folder holds, on the CPU."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from recsys.config import Config
from recsys.data.dataset import Dataset
from recsys.data.entities import Items, Users
from recsys.data.log import Clock, EventLog
from recsys.data.schema import Schema
from recsys.data.splits import progress
from recsys.index.item_index import ItemIndex
from recsys.model.record import TrainingRecord
from recsys.ranking.ranker import Ranker
from recsys.retrieval.blend import Blend
from recsys.retrieval.retriever import ItemStatistics
from recsys.retrieval.towers import UserTower
from recsys.signals.click_rates import ClickRates
from recsys.signals.factors import item_factors
from recsys.tensors.containers import Tensors


@dataclass(frozen=True)
class TrainedRows(Tensors):
    """What training knew."""

    learnt: Tensor  # [N]: the item tower trained its id
    ranker_row: Tensor  # [N]: its row in the ranker's id tables
    click_row: Tensor  # [N]: and in the click ranker's
    lengths: Tensor  # [users]: of their histories

    def padded(self, n_items: int, n_users: int) -> Self:
        sizes = zip(self.leaves(), (n_items, n_items, n_items, n_users), strict=True)
        return type(self)(*(functional.pad(column, (0, size - len(column))) for column, size in sizes))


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
        return cls(item_factors(log, n_items, seed), audience, rates).to(torch.device("cpu"))

    def padded(self, n_items: int, repeats: bool) -> Self:
        """With more items, which have no events."""
        if n_items == len(self.factors):
            return self
        factors = functional.pad(self.factors, (0, 0, 0, n_items - len(self.factors)))
        rates = self.click_rates.padded(n_items) if self.click_rates else None
        return type(self)(factors, self.audience.padded(n_items, repeats), rates)


@dataclass(frozen=True)
class Model:
    config: Config
    data: Dataset
    record: TrainingRecord
    clock: Clock
    trained: TrainedRows
    state: ItemState
    index: ItemIndex
    item_tower: dict[str, Tensor]  # weights only: its id table is large, and serving never needs it
    user_tower: UserTower
    blend: Blend
    ranker: Ranker | None  # None where re-ranking did not help, or the log was too small to learn it
    click_ranker: Ranker | None  # None without labels, or with too few
    journal_place: int = 0  # it holds the journal's events up to here

    @property
    def schema(self) -> Schema:
        return self.data.schema

    @property
    def users(self) -> Users:
        return self.data.users

    @property
    def items(self) -> Items:
        return self.data.items

    @property
    def log(self) -> EventLog:
        return self.data.log

    @property
    def clicks(self) -> bool:
        return self.state.click_rates is not None

    def titles(self, item: NDArray[np.int64], role: str = "title") -> pa.Array:
        column = self.schema.display.get(role)
        return self.items.attributes[column].take(item) if column else pa.nulls(len(item), pa.large_string())

    def before(self, time: int) -> Self:
        """With histories and signals cut to the events before that time."""
        if all(bool((stored.log.time < time).all()) for stored in self.data.store.all):
            return self
        data = replace(self.data, store=self.data.store.before(time))
        return replace(self, data=data, state=ItemState.of(data, self.clock, self.config.seed, torch.device("cpu")))
