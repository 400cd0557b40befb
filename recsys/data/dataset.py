"""Users, items and events as rows, with a record of what was understood of their tables."""

from dataclasses import dataclass, replace
from typing import Self

from recsys.data.entities import Items, Users
from recsys.data.log import EventLog
from recsys.data.schema import Schema
from recsys.data.splits import Cutoff
from recsys.data.store import EventStore


@dataclass(frozen=True)
class Findings:
    dropped_rows: dict[str, int]
    unused_columns: dict[str, str]
    odd_values: dict[str, str]
    repeat_share: float
    described_users: int | None  # users with events who are in the user table


@dataclass(frozen=True)
class Dataset:
    schema: Schema
    findings: Findings
    users: Users
    items: Items
    store: EventStore
    exports: tuple[str, ...] = ()  # without timestamps, the digest of each file whose events are here

    @property
    def log(self) -> EventLog:
        return self.store.interactions.log

    def as_of(self, cutoff: Cutoff) -> Self:
        """What was known then. Users and items keep their rows."""
        return replace(self, store=self.store.as_of(cutoff))
