"""A trained model: everything that the model folder holds, on the CPU."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from recsys.config import Config
from recsys.data.dataset import Dataset, Schema
from recsys.data.entities import Items, Users
from recsys.data.log import Clock, EventLog
from recsys.data.tensors import Tensors
from recsys.index.item_index import ItemIndex
from recsys.pipeline.record import TrainingRecord
from recsys.pipeline.stages import Pipeline
from recsys.ranking.factors import item_factors
from recsys.ranking.ranker import ItemInputs, Ranker
from recsys.ranking.serving import Scorer
from recsys.ranking.signals import Signals
from recsys.retrieval.blend import Blend
from recsys.retrieval.retriever import Audience, Retriever
from recsys.retrieval.towers import UserTower


@dataclass(frozen=True)
class ItemState(Tensors):
    """What training and the log say of each item."""

    learnt: Tensor  # [N]: the item tower trained its id
    ranker_row: Tensor  # [N]: its row in the ranker's id tables
    factors: Tensor
    audience: Audience

    @classmethod
    def of(cls, learnt: Tensor, ranker_row: Tensor, log: EventLog, clock: Clock, repeats: bool, seed: int) -> Self:
        n_items = len(learnt)
        return cls(learnt, ranker_row, item_factors(log, n_items, seed), Audience.of(log, clock, n_items, repeats))


@dataclass(frozen=True)
class Model:
    config: Config
    data: Dataset
    record: TrainingRecord
    clock: Clock
    state: ItemState
    index: ItemIndex
    item_tower: dict[str, Tensor]  # weights only: its id table is large, and serving never needs it
    user_tower: UserTower
    blend: Blend
    ranker: Ranker | None  # None where re-ranking did not help, or the log was too small to learn it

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

    def before(self, time: int) -> Self:
        """With histories and signals cut to the events before that time."""
        if (log := self.log.keep(self.log.time < time)) is self.log:
            return self
        state = ItemState.of(
            self.state.learnt, self.state.ranker_row, log, self.clock, self.schema.repeats, self.config.seed
        )
        return replace(self, data=replace(self.data, log=log), state=state)

    def pipeline(self, device: torch.device) -> Pipeline:
        networks = (self.user_tower, self.blend, self.ranker)
        tower, blend, ranker = networks if device.type == "cpu" else deepcopy(networks)
        state, features = self.state.to(device), self.items.features.to(device)
        index = replace(self.index, vectors=self.index.vectors.to(device))
        retriever = Retriever(
            tower.to(device), index, state.audience, blend.to(device), self.clock, self.schema.repeats
        )
        settings = self.config.ranker
        signals = Signals(retriever, state.factors, self.schema.item_features, features, settings.can_history)
        items = ItemInputs(state.ranker_row, features, index.vectors)
        scorer = Scorer(ranker.to(device), items, settings.fused_can and device.type == "cuda") if ranker else None
        return Pipeline(retriever, signals, settings.candidates, scorer)
