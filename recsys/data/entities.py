"""The users and the items that a model knows, with their features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa
import torch
from torch import Tensor

from recsys.data.features import Features, FeatureSet
from recsys.data.ids import IdMap
from recsys.data.layout import Layout, Values
from recsys.errors import note
from recsys.ingest.ids import can_hold, fitting
from recsys.ingest.times import NEVER
from recsys.tensors.ragged import true_at


@dataclass(frozen=True)
class Users:
    ids: IdMap
    features: Features
    session: Tensor  # for one that stands for a session, a hash of the session's id; else 0

    @classmethod
    def of(cls, ids: IdMap, features: FeatureSet) -> Self:
        """Users of whom nothing but the id is known."""
        return cls(ids, features.blank(len(ids)), torch.zeros(len(ids), dtype=torch.long))

    def grown(self, ids: IdMap, features: FeatureSet) -> Self:
        """`ids` extends ours. Nothing is known of the new ones."""
        session = torch.constant_pad_nd(self.session, (0, len(ids) - len(self.session)))
        return type(self)(ids, _padded(self.features, features, len(ids)), session)

    def features_of(self, rows: Tensor, features: FeatureSet) -> Features:
        """Row -1 is an unknown user, whose features are all missing."""
        return features.rows_or_blank(self.features, rows)

    def described_rows(self, features: FeatureSet) -> Tensor:
        """Those of whom any feature is known."""
        return true_at((self.features.tokens != features.blank(1).tokens).any(dim=1))

    def described(self, ids: pa.Array, values: Values, features: FeatureSet) -> Self:
        return replace(self, features=features.overlay(self.features, self.ids.rows(ids), values))


@dataclass(frozen=True)
class Items:
    ids: IdMap
    features: Features
    in_catalogue: Tensor  # the others count as history only
    attributes: Values  # every column but vectors, for rules and for display
    listed: Tensor  # the model's clock when a change brought it into the catalogue; else NEVER

    def __len__(self) -> int:
        return len(self.ids)

    @classmethod
    def of(cls, ids: IdMap, features: FeatureSet, in_catalogue: bool) -> Self:
        """Items of which nothing but the id is known."""
        return cls(
            ids, features.blank(len(ids)), torch.full((len(ids),), in_catalogue), {}, torch.full((len(ids),), NEVER)
        )

    def grown(self, ids: IdMap, features: FeatureSet, in_catalogue: bool) -> Self:
        """`ids` extends ours. Nothing is known of the new ones."""
        if not (n_new := len(ids) - len(self)):
            return replace(self, ids=ids)
        attributes = {
            name: pa.concat_arrays([values, pa.nulls(n_new, values.type)]) for name, values in self.attributes.items()
        }
        # One stray id must not turn every list's integers into text.
        fits = torch.from_numpy(fitting(ids.type, ids.text(torch.arange(len(self), len(ids)))))
        offered = torch.cat([self.in_catalogue, fits & in_catalogue])
        listed = torch.constant_pad_nd(self.listed, (0, n_new), NEVER)
        return type(self)(ids, _padded(self.features, features, len(ids)), offered, attributes, listed)

    def listed_since(self, before: Self, now: int) -> Self:
        """Those that were not in the catalogue `before` came at this time."""
        was = torch.constant_pad_nd(before.in_catalogue, (0, len(self) - len(before)))
        return replace(self, listed=self.listed.masked_fill(self.in_catalogue & ~was, now))

    def described(self, ids: pa.Array, values: Values, layout: Layout) -> Self:
        """These items take the given columns' values, and keep their others."""
        rows, attributes = self.ids.rows(ids), dict(self.attributes)
        source = torch.arange(len(self)).index_copy_(0, rows, len(self) + torch.arange(len(rows))).numpy()
        for column in layout.columns:
            if column.name in values and column.type != "vector":
                before = attributes.get(column.name, column.blank(len(self)))
                attributes[column.name] = pa.concat_arrays([before, values[column.name].cast(before.type)]).take(source)
        return replace(self, features=layout.features.overlay(self.features, rows, values), attributes=attributes)

    def catalogue_without(self, ids: Sequence[str]) -> Tensor:
        rows = self.ids.rows(pa.array(ids, pa.large_string()))
        return self.in_catalogue.index_fill(0, rows[rows >= 0], False)

    def listing(self, rows: Tensor) -> Self:
        fits = can_hold(self.ids.type, self.ids.text(rows))
        if not fits:
            note("The item table has ids that are not integers, so from now on lists give item_id as text.")
        ids = self.ids if fits else replace(self.ids, type="string")
        return replace(self, ids=ids, in_catalogue=self.in_catalogue.index_fill(0, rows, True))


def _padded(known: Features, features: FeatureSet, n_rows: int) -> Features:
    n_new = n_rows - len(known.tokens)
    return Features.join([known, features.blank(n_new)]) if n_new else known
