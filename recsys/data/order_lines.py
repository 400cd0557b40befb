"""What order lines say of items and users, now or as of a cut-off."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from recsys.data.availability import first_times
from recsys.data.entities import Items, Users
from recsys.data.ids import IdMap
from recsys.data.schema import Schema
from recsys.data.splits import Cutoff
from recsys.data.stored_events import EventRows
from recsys.ingest.events import Events
from recsys.ingest.ids import by_code
from recsys.ingest.keyed import KeyedTable
from recsys.ingest.order_lines import are_sales, value_hashes
from recsys.ingest.roles import ITEM, USER
from recsys.ingest.tables import Table
from recsys.tensors.ragged import true_at


@dataclass(frozen=True)
class OrderLines:
    """One export's columns that describe items, or those that describe users."""

    role: str
    table: Table  # with those columns, dictionary-encoded
    key: Tensor  # the row of the id that each line describes; -1 for a line that does not count
    order: Tensor  # its time, or else its place in the file
    user: Tensor  # these two are as the event store has them
    time: Tensor

    @classmethod
    def of(cls, events: Events, names: Sequence[str], role: str, rows: EventRows) -> Self:
        columns = pa.table({name: pc.dictionary_encode(events.table.column(name)) for name in names})
        key = rows.item.masked_fill(~are_sales(events, rows.item), -1) if role == ITEM else rows.user
        table = replace(events.table, columns=columns)
        return cls(role, table, key, events.order, rows.user, rows.time)

    def only(self, wanted: Tensor) -> Self:
        return replace(self, key=self.key.masked_fill(~wanted, -1))

    def latest(self, ids: IdMap) -> KeyedTable:
        """For each id that has lines, each column's latest value that is not blank."""
        key, columns = self.key, {}
        owned = key[key >= 0].unique()
        for name in self.table.names:
            coded = self.table.columns[name].combine_chunks()
            hashes = by_code(coded, value_hashes(coded.dictionary), 0)
            rows = true_at((hashes != 0) & (key >= 0))
            # A hash settles a tie in time, where the file's order would not give one model.
            for measure in (self.order, hashes, torch.arange(len(key))):
                best = key.new_zeros(len(ids)).scatter_reduce_(0, key[rows], measure[rows], "amax", include_self=False)
                rows = rows[measure[rows] == best[key[rows]]]
            source = torch.full((len(ids),), -1).index_copy_(0, key[rows], rows)[owned].numpy()
            columns[name] = coded.take(pa.array(source, mask=source < 0)).dictionary_decode()
        return KeyedTable(replace(self.table, columns=pa.table({"": ids.ids(owned), **columns})), "", ids.text(owned))

    def applied(self, items: Items, users: Users, schema: Schema) -> tuple[Items, Users]:
        layout, keyed = (
            (schema.items, self.latest(items.ids)) if self.role == ITEM else (schema.users, self.latest(users.ids))
        )
        for name, values in layout.read(keyed.table).items():
            given, column = keyed.ids.filter(values.is_valid()), {name: values.drop_null()}
            if self.role == ITEM:
                items = items.described(given, column, layout)
            else:
                users = users.described(given, column, layout.features)
        return items, users

    def as_of(self, cutoff: Cutoff, described: Tensor) -> Self:
        """The known lines. An id that is not `described` yet gets its first, which its first request would bring."""
        known = (self.key >= 0) & cutoff.knows(self.user, self.time)
        is_new = ~described.index_fill(0, self.key[known], True)
        first = first_times(self.key, self.order, len(is_new))
        return self.only(known | (is_new[self.key] & (self.order == first[self.key])))


@dataclass(frozen=True)
class LineHistory:
    """The lines that were read for one training, and the tables as they were before. It is never saved."""

    items: Items
    users: Users
    lines: tuple[OrderLines, ...] = ()

    @classmethod
    def from_nothing(cls, schema: Schema, lines: tuple[OrderLines, ...]) -> Self:
        nobody = IdMap.empty()
        return cls(Items.of(nobody, schema.item_features, True), Users.of(nobody, schema.users.features), lines)

    def as_of(self, cutoff: Cutoff, items: Items, users: Users, schema: Schema) -> tuple[Items, Users]:
        """Today's `items` and `users`, with the values that they had then."""
        described = {
            ITEM: torch.arange(len(items)) < len(self.items),
            USER: torch.arange(len(users.ids)) < len(self.users.ids),
        }
        roles = {lines.role for lines in self.lines}
        if ITEM in roles:
            items = replace(
                self.items.grown(items.ids, schema.item_features, True),
                in_catalogue=items.in_catalogue,
                listed=items.listed,
            )
        if USER in roles:
            users = self.users.grown(users.ids, schema.users.features)
        for lines in self.lines:
            known = lines.as_of(cutoff, described[lines.role])
            items, users = known.applied(items, users, schema)
            described[lines.role].index_fill_(0, known.key[known.key >= 0], True)
        return items, users
