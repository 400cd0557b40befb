"""Tables of items and of users: one row per id."""

from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from recsys.data.features import Features, FeatureSet
from recsys.data.ids import IdMap, IdType, id_text, id_type
from recsys.data.roles import id_column
from recsys.data.tables import Table, TableSource, as_text, read_table
from recsys.errors import InputError


@dataclass(frozen=True)
class KeyedTable:
    table: Table
    key: str
    ids: pa.Array  # as text

    @classmethod
    def read(cls, source: TableSource, role: str, preferred: str | None) -> Self:
        noun = role.removesuffix("_id")
        table = read_table(source, f"{noun}s")
        key = id_column(table, role, preferred)
        if not len(table):
            raise InputError(f"{table.name} has no rows. Export the {noun}s again.")
        ids = id_text(table.column(key), table.where(key))
        if ids.null_count:
            raise InputError(
                f"{table.name} has {ids.null_count:,} rows with no {key}.\nFill or drop them, then run again."
            )
        counts = pc.value_counts(ids)
        if len(repeated := counts.field("values").filter(pc.greater(counts.field("counts"), 1))):
            raise InputError(
                f'{table.name} repeats {len(repeated):,} values of {key} (first: "{repeated[0]}").\n'
                f"Each {noun} needs one row. Merge or drop the repeats, then run again."
            )
        return cls(table, key, ids)

    @property
    def id_type(self) -> IdType:
        return id_type(self.table.column(self.key))

    def columns(self, features: FeatureSet) -> dict[str, pa.Array]:
        if missing := [name for name in features.names if name not in self.table.names]:
            raise InputError(
                f'{self.table.name} has no column "{missing[0]}", which the model was trained with.\n'
                "Add it (blanks are fine), or train again without it."
            )
        return {name: self.table.column(name) for name in features.names}


@dataclass(frozen=True)
class Users:
    ids: IdMap
    features: Features

    @classmethod
    def of(cls, ids: IdMap, features: FeatureSet, table: KeyedTable | None) -> Self:
        blank = features.blank(len(ids))
        return cls(ids, features.overlay(blank, ids.rows(table.ids), table.columns(features)) if table else blank)


@dataclass(frozen=True)
class Items:
    ids: IdMap
    features: Features
    in_catalogue: Tensor  # the others count as history only
    titles: pa.Array

    def __len__(self) -> int:
        return len(self.ids)

    @classmethod
    def of(cls, ids: IdMap, features: FeatureSet) -> Self:
        """Items of which nothing but the id is known."""
        everything = torch.ones(len(ids), dtype=torch.bool)
        return cls(ids, features.blank(len(ids)), everything, pa.nulls(len(ids), pa.large_string()))

    def with_catalogue(self, table: KeyedTable, features: FeatureSet, title: str | None) -> Self:
        """The table's items become the catalogue. The others keep their rows, as histories point to them."""
        ids = self.ids.extended(table.ids, table.id_type)
        rows, n_new = ids.rows(table.ids), len(ids) - len(self)
        grown = Features.join([self.features, features.blank(n_new)])
        place = torch.full((len(ids),), -1).index_copy_(0, rows, torch.arange(len(rows))).numpy()
        titles = pa.concat_arrays([self.titles, pa.nulls(n_new, self.titles.type)])
        if title in table.table.names:
            given = as_text(table.table.column(title)).take(pa.array(place, mask=place < 0))
            titles = pc.if_else(pa.array(place >= 0), given, titles)
        encoded = features.overlay(grown, rows, table.columns(features))
        return type(self)(ids, encoded, torch.from_numpy(place >= 0), titles)
