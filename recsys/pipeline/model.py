"""A trained model: everything that the model folder holds, on the CPU."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from recsys.config import Config
from recsys.data.dataset import Dataset
from recsys.data.entities import Items, Users
from recsys.data.log import Clock, EventLog
from recsys.data.schema import Schema
from recsys.data.splits import progress
from recsys.index.item_index import ItemIndex
from recsys.pipeline.record import TrainingRecord
from recsys.pipeline.request import Filters
from recsys.pipeline.stages import ClickScorer, Pipeline
from recsys.ranking.attributes import Attributes
from recsys.ranking.clicks import ClickRates, ClickSignals
from recsys.ranking.factors import item_factors
from recsys.ranking.inputs import ItemInputs
from recsys.ranking.ranker import Ranker
from recsys.ranking.serving import Scorer
from recsys.ranking.signals import Signals
from recsys.retrieval.blend import Blend
from recsys.retrieval.retriever import Audience, Retriever
from recsys.retrieval.towers import UserTower
from recsys.tensors.containers import Tensors

Network = TypeVar("Network", bound=nn.Module)


def standing_rules(config: Config) -> Filters:
    rules = config.rules
    only = None if rules.only_items is None else pa.array(rules.only_items, pa.large_string())
    exclude = pa.array(rules.exclude_items, pa.large_string()) if rules.exclude_items else None
    return Filters(only, exclude, None, rules.where, rules.max_per)


@dataclass(frozen=True)
class Taught(Tensors):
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
    audience: Audience
    click_rates: ClickRates | None

    @classmethod
    def of(cls, data: Dataset, clock: Clock, seed: int, device: torch.device) -> Self:
        ledgers = data.ledgers.without_excess()
        log, anonymous, n_items, rates = ledgers.taken.log.to(device), ledgers.anonymous.log, len(data.items), None
        if data.schema.labelled:
            shown = ledgers.shown(seed).log.to(device)
            rates = ClickRates.of(shown, progress(shown, data.schema.timed), data.items.features.to(device), seed)
        audience = Audience.of(log, anonymous.to(device), clock, n_items, data.schema.repeats)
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
    taught: Taught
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
        if all(bool((ledger.log.time < time).all()) for ledger in self.data.ledgers.all):
            return self
        data = replace(self.data, ledgers=self.data.ledgers.before(time))
        return replace(self, data=data, state=ItemState.of(data, self.clock, self.config.seed, torch.device("cpu")))

    def pipeline(self, device: torch.device) -> Pipeline:
        def placed(network: Network) -> Network:
            return network if device.type == "cpu" else deepcopy(network).to(device)

        def scorer(ranker: Ranker | None, id_row: Tensor) -> Scorer | None:
            if ranker is None:
                return None
            items = ItemInputs(id_row.to(device), attributes.features, index.vectors[:, : ranker.shape.vector_width])
            return Scorer(placed(ranker), items, settings)

        state, attributes, settings = self.state.to(device), Attributes.of(self.data, device), self.config.ranker
        index = self.index if device.type == "cpu" else replace(self.index, vectors=self.index.vectors.to(device))
        tower, blend = placed(self.user_tower), placed(self.blend)
        retriever = Retriever(tower, index, state.audience, blend, self.clock, self.schema.repeats)
        clicks = None
        if state.click_rates:
            click_signals = ClickSignals(state.click_rates, attributes, settings.history)
            clicks = ClickScorer(click_signals, scorer(self.click_ranker, self.taught.click_row))
        signals = Signals(retriever, state.factors, attributes, settings.history)
        return Pipeline(retriever, signals, settings.candidates, scorer(self.ranker, self.taught.ranker_row), clicks)
