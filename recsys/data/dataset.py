"""Users, items and events as rows, with a record of what was understood of their tables."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import pyarrow as pa

from recsys.data.availability import existing_items
from recsys.data.entities import Items, Users
from recsys.data.identity import Logins, known_session_names
from recsys.data.log import EventLog
from recsys.data.order_lines import LineHistory
from recsys.data.products import Products
from recsys.data.schema import Schema
from recsys.data.segments import SegmentedStore
from recsys.data.shards import user_sample
from recsys.data.splits import Cutoff
from recsys.data.store import EventStore
from recsys.ingest.roles import USER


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
    events: SegmentedStore
    logins: Logins
    exports: tuple[str, ...] = ()  # without timestamps, the digest of each file whose events are here
    line_history: LineHistory | None = None

    @property
    def store(self) -> EventStore:
        """All events in one piece. After an update that takes a copy, so a request asks `events` for its users."""
        return self.events.whole

    @property
    def log(self) -> EventLog:
        return self.store.interactions.log

    def with_store(self, store: EventStore) -> Self:
        return replace(self, events=SegmentedStore.of(store))

    def sample(self, turn: int = 0) -> Self:
        """Itself, or of a long log the histories of as many random users as fit in memory."""
        store = user_sample(self.store, self.schema.settings.sample_events, turn)
        return self if store is self.store else self.with_store(store)

    @cached_property
    def products(self) -> Products:
        return Products.of(self.items, self.schema.parent_column)

    def name_sessions(self, sessions: pa.Array, users: pa.Array | None = None) -> pa.Array:
        return known_session_names(self.users, USER in self.schema.columns, sessions, users)

    def as_of(self, cutoff: Cutoff) -> Self:
        """What was known then. Users and items keep their rows; the catalogue is the items that existed."""
        store, items, users = self.store.as_of(cutoff), self.items, self.users
        if self.line_history:
            items, users = self.line_history.as_of(cutoff, items, users, self.schema)
        existed = existing_items(items, store, self.schema.launch_column, int(cutoff.times.min()))
        items = replace(items, in_catalogue=items.in_catalogue & existed)
        return replace(self.with_store(store), items=items, users=users, line_history=None)
