"""What signal groups and sources count from the log, and keep in the model folder."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self, cast

import torch

from recsys.data.dataset import Dataset
from recsys.data.log import Clock, EventLog
from recsys.data.schema import Schema
from recsys.data.shards import shards
from recsys.data.store import EventStore
from recsys.signals.arrivals import Arrivals
from recsys.signals.shared_work import SharedWork
from recsys.tensors.containers import Tensors, field_names
from recsys.tensors.named import Names


@dataclass(frozen=True)
class Observations(SharedWork):
    """What was known at one moment, to count from. Tensors are on `device`, but for those in `data`."""

    data: Dataset
    clock: Clock
    seed: int
    device: torch.device

    @property
    def n_items(self) -> int:
        return len(self.data.items)

    @cached_property
    def store(self) -> EventStore:
        """Of a long log, the events of a sample of the users. `shards` has them all."""
        return self._usable(self.data.sample().store)

    def shards(self) -> Iterator[EventStore]:
        """Every event once, in parts that fit in memory. A history lies in one part, under any row number."""
        if len(self.data.events) <= self.data.schema.settings.sample_events:
            return iter([self.store])
        return map(self._usable, shards(self.data.store))

    def _usable(self, store: EventStore) -> EventStore:
        return store.well_dated(self.clock).to_learn_from()

    @cached_property
    def log(self) -> EventLog:
        """The users' histories."""
        return self.store.interactions.log.to(self.device)


@dataclass(frozen=True)
class ItemTables(Tensors):
    """What a signal group or a source stores: its fields, each a tensor with a row per item. It may have none."""

    name: ClassVar[str]
    section: ClassVar[str]  # of the model folder: "signals" or "sources"
    is_saved: ClassVar[bool] = True  # else it is made again on loading and when the items change, so must be quick
    item_references: ClassVar[Names] = ()  # the fields that hold item rows, or -1
    formats: ClassVar[Mapping[str, tuple[torch.dtype, int]]] = {}  # a field's type and axes, checked on loading

    @classmethod
    def count(cls, observed: Observations) -> Self:
        """Called for each of training's cut-offs, at its end, and by an update that recounts."""
        return cls()

    @classmethod
    def layout(cls, schema: Schema) -> Names:
        """What its tables mean. Those that were saved under another layout are counted again."""
        return field_names(cls)

    def padded(self, n_items: int, schema: Schema) -> Self:
        """With rows for more items, which have no events."""
        tables = {}
        for name in field_names(type(self)):
            table = getattr(self, name)
            rows = table.new_full((n_items - len(table), *table.shape[1:]), -1 if name in self.item_references else 0)
            tables[name] = torch.cat([table, rows])
        return replace(self, **tables)

    def caught_up(self, arrivals: Arrivals) -> Self:
        """With events that came since `count`. A server calls it every few seconds, so most tables wait instead."""
        return self

    def has_rows_for(self, n_items: int) -> bool:
        return all(table.shape[:1] == (n_items,) for table in self.leaves())


class Statistics:
    """The tables of each signal group and source, by its class."""

    def __init__(self, tables: Iterable[ItemTables]) -> None:
        self._tables = {type(entry): entry for entry in tables}

    def __getitem__[Wanted: ItemTables](self, kind: type[Wanted]) -> Wanted:
        return cast(Wanted, self._tables[kind])

    def __contains__(self, kind: type[ItemTables]) -> bool:
        return kind in self._tables

    def __iter__(self) -> Iterator[ItemTables]:
        return iter(self._tables.values())

    def to(self, device: torch.device) -> Self:
        return type(self)(entry.to(device) for entry in self)
