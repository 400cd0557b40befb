"""Tables of items and of users: one row per id."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from recsys.config import DataConfig
from recsys.data.features import Features, FeatureSet
from recsys.data.files import TableSource, read_table
from recsys.data.ids import IdMap, IdType, can_hold, canonical, coded_ids, id_type
from recsys.data.layout import Layout, Values
from recsys.data.roles import id_column
from recsys.data.tables import Table, as_text
from recsys.errors import InputError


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
        ids = coded_ids(table.column(key), table.where(key), settings.missing_ids.get(role)).dictionary_decode()
        order = pc.sort_indices(canonical(ids))[: len(ids) - ids.null_count]
        if not len(order) and not may_be_empty:
            raise InputError(f"{table.name} has no rows with an id. Export the {noun}s again.")
        rows, ordered = replace(table, columns=table.columns.take(order)), ids.take(order)
        names = canonical(ordered)
        again = np.flatnonzero(pc.equal(names[1:], names[:-1]).to_numpy(zero_copy_only=False)) + 1
        _refuse_conflicts(rows, key, names, again, noun)
        first = np.delete(np.arange(len(rows)), again)
        dropped = {f"{noun}s with no {key}": ids.null_count, f"copies of another {noun}'s row": len(again)}
        if len(again):
            rows, ordered = replace(rows, columns=rows.columns.take(first)), ordered.take(first)
        return cls(rows, key, ordered, {reason: count for reason, count in dropped.items() if count})

    @property
    def id_type(self) -> IdType:
        return id_type(self.table.columns[self.key].type)

    @property
    def other_columns(self) -> list[str]:
        return [name for name in self.table.names if name != self.key]


def _refuse_conflicts(table: Table, key: str, ids: pa.Array, again: np.ndarray, noun: str) -> None:
    for name in set(table.names) - {key} if len(again) else ():
        values = table.columns[name]
        ours, theirs = (_comparable(values.take(rows).combine_chunks()) for rows in (again - 1, again))
        if len(clashes := np.flatnonzero(ours != theirs)):
            at = clashes[0]
            raise InputError(
                f'{table.name} has conflicting rows for {key} "{ids[again[at]]}": its {name} is '
                f'"{ours[at][:60]}" and "{theirs[at][:60]}".\n'
                f"Each {noun} needs one row. Merge or drop the repeats, then run again."
            )


def _comparable(values: pa.Array) -> np.ndarray:
    if pa.types.is_nested(values.type) or pa.types.is_binary(values.type):
        return np.array(list(map(str, values.to_pylist())), object)
    return np.asarray(as_text(values).fill_null("").to_numpy(zero_copy_only=False))


@dataclass(frozen=True)
class Users:
    ids: IdMap
    features: Features

    def grown(self, ids: IdMap, features: FeatureSet) -> Self:
        """`ids` extends ours. Nothing is known of the new ones."""
        return type(self)(ids, _padded(self.features, features, len(ids)))

    def described(self, ids: pa.Array, values: Values, features: FeatureSet) -> Self:
        return replace(self, features=features.overlay(self.features, self.ids.rows(ids), values))


@dataclass(frozen=True)
class Items:
    ids: IdMap
    features: Features
    in_catalogue: Tensor  # the others count as history only
    attributes: Values  # every column but vectors, for rules and for display

    def __len__(self) -> int:
        return len(self.ids)

    @classmethod
    def of(cls, ids: IdMap, features: FeatureSet, in_catalogue: bool) -> Self:
        """Items of which nothing but the id is known."""
        return cls(ids, features.blank(len(ids)), torch.full((len(ids),), in_catalogue), {})

    def grown(self, ids: IdMap, features: FeatureSet, in_catalogue: bool) -> Self:
        """`ids` extends ours. Nothing is known of the new ones."""
        if not in_catalogue:  # an id that no list returns must not turn the others into text
            ids = replace(ids, type=self.ids.type)
        if not (n_new := len(ids) - len(self)):
            return replace(self, ids=ids)
        attributes = {
            name: pa.concat_arrays([values, pa.nulls(n_new, values.type)]) for name, values in self.attributes.items()
        }
        listed = torch.constant_pad_nd(self.in_catalogue, (0, n_new), in_catalogue)
        return type(self)(ids, _padded(self.features, features, len(ids)), listed, attributes)

    def described(self, ids: pa.Array, values: Values, layout: Layout) -> Self:
        """These items take the given columns' values, and keep their others."""
        rows, attributes = self.ids.rows(ids), dict(self.attributes)
        source = torch.arange(len(self)).index_copy_(0, rows, len(self) + torch.arange(len(rows))).numpy()
        for column in layout.columns:
            if column.name in values and column.type != "vector":
                before = attributes.get(column.name, column.blank(len(self)))
                attributes[column.name] = pa.concat_arrays([before, values[column.name].cast(before.type)]).take(source)
        return replace(self, features=layout.features.overlay(self.features, rows, values), attributes=attributes)

    def listing(self, rows: Tensor, listed: bool) -> Self:
        fits = not listed or can_hold(self.ids.type, self.ids.text(rows))
        ids = self.ids if fits else replace(self.ids, type="string")
        return replace(self, ids=ids, in_catalogue=self.in_catalogue.index_fill(0, rows, listed))


def _padded(known: Features, features: FeatureSet, n_rows: int) -> Features:
    n_new = n_rows - len(known.tokens)
    return Features.join([known, features.blank(n_new)]) if n_new else known
