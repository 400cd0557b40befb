"""A trained model: everything that the model folder holds, on the CPU."""

from dataclasses import dataclass, replace
from functools import cached_property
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
from recsys.index.item_index import ItemIndex
from recsys.model.networks import Networks
from recsys.model.record import TrainingRecord
from recsys.model.snapshot import Snapshot
from recsys.signals.click_rates import ClickRates


@dataclass(frozen=True)
class Model:
    config: Config
    snapshot: Snapshot
    networks: Networks
    item_tower: dict[str, Tensor]  # weights only: its id table is large, and serving never needs it
    record: TrainingRecord
    trained_lengths: Tensor  # [users]: of their histories, when it was trained
    journal_place: int = 0  # it holds the journal's events up to here
    item_place: int = 0  # and its changes of items
    removed: tuple[str, ...] = ()  # the ids, sorted, of the items that an operator took off the lists

    @property
    def data(self) -> Dataset:
        return self.snapshot.data

    @property
    def clock(self) -> Clock:
        return self.snapshot.clock

    @property
    def index(self) -> ItemIndex:
        return self.networks.index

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

    @cached_property
    def latest_event(self) -> int:
        """The clock's time; or that of an event which has only just come, after too long a pause to move the clock."""
        times = self.data.events.timeline.times
        later = times[times > self.clock.now]
        return max([self.clock.now, *later[~self.clock.is_misdated(later)].sort().values[-1:].tolist()])

    @cached_property
    def on_offer(self) -> Tensor:
        """[N]: the catalogue, less the removed items."""
        return self.items.catalogue_without(self.removed)

    @property
    def clicks(self) -> bool:
        return ClickRates in self.snapshot.statistics

    def titles(self, item: NDArray[np.int64], role: str = "title") -> pa.Array:
        column = self.schema.display.get(role)
        return self.items.attributes[column].take(item) if column else pa.nulls(len(item), pa.large_string())

    def with_tables(self, data: Dataset) -> Self:
        """For data with more users or items, or other values for them. The items still need their new vectors."""
        data = replace(data, items=data.items.listed_since(self.items, self.clock.now))
        return replace(
            self,
            snapshot=self.snapshot.with_tables(data),
            networks=replace(self.networks, id_rows=self.networks.id_rows.padded(len(data.items))),
            trained_lengths=functional.pad(self.trained_lengths, (0, len(data.users.ids) - len(self.trained_lengths))),
        )

    def recounted(self, data: Dataset, clock: Clock, device: torch.device) -> Self:
        """For data with the same users and items, and other events."""
        return replace(self, snapshot=self.snapshot.recounted(data.with_store(data.store), clock, device))

    def with_index(self, index: ItemIndex) -> Self:
        return replace(self, networks=replace(self.networks, index=index))
