"""A table of items or of users, checked to have one row per id."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from recsys.config import DataConfig
from recsys.errors import InputError
from recsys.ingest.damaged_values import without_damaged_rows
from recsys.ingest.ids import IdType, canonical, coded_ids, id_type
from recsys.ingest.reading import TableSource, read_table
from recsys.ingest.repeated_rows import merged_rows
from recsys.ingest.roles import id_column
from recsys.ingest.tables import Table


@dataclass(frozen=True)
class KeyedTable:
    table: Table  # in the order of its ids, so that nothing depends on the order of a file
    key: str
    ids: pa.Array  # as text
    dropped: dict[str, int] = field(default_factory=dict)  # rows, by reason

    @classmethod
    def read(cls, source: TableSource, role: str, settings: DataConfig, may_be_empty: bool = False) -> Self:
        noun = role.removesuffix("_id")
        table = read_table(source, f"{noun}s", settings)
        key = id_column(table, role)
        table = without_damaged_rows(table, {role: key})
        ids = coded_ids(table.column(key), table.where(key), settings.missing_ids.get(role)).dictionary_decode()
        order = pc.sort_indices(canonical(ids))[: len(ids) - ids.null_count]
        if not len(order) and not may_be_empty:
            raise InputError(f"{table.name} has no rows with an id. Export the {noun}s again.")
        rows, ordered = replace(table, columns=table.columns.take(order)), ids.take(order)
        names = canonical(ordered)
        again = np.flatnonzero(pc.equal(names[1:], names[:-1]).to_numpy(zero_copy_only=False)) + 1
        first = np.delete(np.arange(len(rows)), again)
        dropped = {f"{reason} {noun}s": count for reason, count in table.dropped.items()}
        dropped |= {f"{noun}s with no {key}": ids.null_count}
        if len(again):
            rows, are_copies = merged_rows(rows, key, names, first, noun)
            ordered = ordered.take(first)
            dropped[f"copies of another {noun}'s row" if are_copies else f"merged into another row of their {noun}"] = (
                len(again)
            )
        return cls(rows, key, ordered, {reason: count for reason, count in dropped.items() if count})

    def dropping(self, unwanted: Tensor, reason: str) -> Self:
        if not (count := int(unwanted.sum())):
            return self
        kept = pa.array(~unwanted.numpy())
        table = replace(self.table, columns=self.table.columns.filter(kept))
        return replace(self, table=table, ids=self.ids.filter(kept), dropped=self.dropped | {reason: count})

    @property
    def id_type(self) -> IdType:
        return id_type(self.table.columns[self.key].type)

    @property
    def other_columns(self) -> list[str]:
        return [name for name in self.table.names if name != self.key]
