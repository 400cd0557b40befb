"""Everything that was known at one moment. Serving has one as of the latest event, and a backtest one per cut-off."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from recsys.data.dataset import Dataset
from recsys.data.log import Clock
from recsys.data.store import EventStore
from recsys.device import CPU
from recsys.shelves.copurchases import Copurchases
from recsys.signals.arrivals import Arrivals
from recsys.signals.statistics import ItemTables, Observations, Statistics


@dataclass(frozen=True)
class Snapshot:
    data: Dataset  # its catalogue is the items that could be recommended then
    clock: Clock
    statistics: Statistics
    seed: int

    @classmethod
    def of(
        cls,
        data: Dataset,
        clock: Clock,
        kinds: Iterable[type[ItemTables]],
        seed: int,
        device: torch.device,
        counted: Iterable[ItemTables] = (),
    ) -> Self:
        """With the tables of each of `kinds`. Those that are not among `counted` are counted now."""
        observed, ready = Observations(data, clock, seed, device), Statistics(counted)
        statistics = Statistics(ready[kind] if kind in ready else kind.count(observed) for kind in kinds)
        for tables in statistics:
            if not tables.has_rows_for(len(data.items)):
                raise ValueError(f'each table of "{tables.name}" must have one row per item')
        return cls(data, clock, statistics, seed)

    def copurchases(self) -> Copurchases:
        """A model of format 1 has none, so they are counted when they are first needed."""
        if Copurchases in self.statistics:
            return self.statistics[Copurchases]
        return Copurchases.count(Observations(self.data, self.clock, self.seed, CPU))

    def to(self, device: torch.device) -> Self:
        return replace(self, statistics=self.statistics.to(device))

    def recounted(self, data: Dataset, clock: Clock, device: torch.device) -> Self:
        return self.of(data, clock, map(type, self.statistics), self.seed, device).to(CPU)

    def caught_up(
        self,
        users: Tensor,
        events: EventStore,
        clock: Clock,
        device: torch.device,
        but_for: tuple[type[ItemTables], ...] = (),
        is_update: bool = False,
    ) -> Self:
        """With the later events of these users in the tables that can take them. `data` stays as it was counted."""
        data = self.data
        arrivals = Arrivals(
            data.events, self.clock, users, events, clock, data.schema, len(data.items), device, is_update
        )
        tables = (entry if isinstance(entry, but_for) else entry.caught_up(arrivals) for entry in self.statistics)
        return replace(self, clock=clock, statistics=Statistics(tables))

    def with_tables(self, data: Dataset) -> Self:
        """For data with the same events, and other users or items."""
        kept = [tables for tables in self.statistics if tables.is_saved]
        if len(data.items) > len(self.data.items):
            kept = [tables.padded(len(data.items), data.schema) for tables in kept]
        return self.of(data, self.clock, map(type, self.statistics), self.seed, CPU, kept)
