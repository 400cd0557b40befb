"""What a table's columns mean: their types, and the features that are made from them."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import pyarrow as pa

from recsys.config import FeatureType
from recsys.data.features import Feature, FeatureSet
from recsys.errors import InputError
from recsys.ingest.columns import Column
from recsys.ingest.inference import odd_values, type_columns
from recsys.ingest.tables import Table, plain
from recsys.ingest.text_model import SUFFIX, encode_text

MAX_FEATURES = 200
Values = dict[str, pa.Array]  # typed columns, by name


@dataclass(frozen=True)
class Remarks:
    unused: dict[str, str] = field(default_factory=dict)  # why each column is not a feature
    odd_values: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Layout:
    columns: tuple[Column, ...] = ()  # features or not, since a rule may ask for any
    features: FeatureSet = field(default_factory=FeatureSet)
    text_model: str | None = None

    @classmethod
    def fit(
        cls, table: Table, names: Iterable[str], chosen: Mapping[str, FeatureType], text_model: str | None = None
    ) -> tuple[Self, Values, Remarks]:
        typed = type_columns(table, names, chosen)
        ignored = {plain(name) for name, kind in chosen.items() if kind == "ignore"}
        wanted = [column for column in typed.columns if plain(column.name) not in ignored]
        if len(wanted) > MAX_FEATURES:
            raise InputError(
                f"{table.name} has {len(wanted)} features; the limit is {MAX_FEATURES}.\n"
                "Drop some, or put a vector's numbers in one column."
            )
        values, unused, features = dict(typed.values), dict(typed.unused), []
        unused |= {column.name: "ignored in the settings" for column in typed.columns if column not in wanted}
        for column in wanted:
            if (feature := Feature.fit(column.name, column.type, values[column.name])).is_useful:
                features.append(feature)
            else:
                unused[column.name] = "no two rows share a value" if feature.type in _WORDY else "it never varies"
            if text_model and column.type == "text":
                values[column.name + SUFFIX] = encode_text(values[column.name], text_model)
                features.append(Feature.fit(column.name + SUFFIX, "vector", values[column.name + SUFFIX]))
        odd = {column.name: words for column in wanted if (words := odd_values(column, values[column.name]))}
        feature_set = FeatureSet(tuple(feature for feature in features if feature.is_useful))
        return cls(typed.columns, feature_set, text_model), values, Remarks(unused, odd)

    def column(self, name: str) -> Column | None:
        matches = [column for column in self.columns if plain(column.name) == plain(name)]
        return next((column for column in matches if column.name == name), matches[0] if matches else None)

    def read(self, table: Table, strict: bool = False) -> Values:
        """Those of our columns that the table has."""
        values = {}
        for column in self.columns:
            if name := table.find(column.name):
                values[column.name] = column.read(table, name, strict)
                if self.text_model and column.name + SUFFIX in self.features.names:
                    values[column.name + SUFFIX] = encode_text(values[column.name], self.text_model)
        return values

    def require_features(self, table: Table) -> None:
        for name in self.features.names:
            if not table.find(name.removesuffix(SUFFIX)):
                raise InputError(
                    f'{table.name} has no column "{name}", which the model was trained with.\n'
                    "Add it (blanks are fine), or train again without it."
                )

    def with_columns_of(self, table: Table, key: str) -> Self:
        """A column that came after training is no feature, but a rule may use it."""
        added = type_columns(table, [name for name in table.names if name != key and not self.column(name)], {})
        return replace(self, columns=(*self.columns, *added.columns))

    def without_features(self, names: Collection[str]) -> Self:
        kept = tuple(feature for feature in self.features.features if feature.name not in names)
        return replace(self, features=FeatureSet(kept))

    def features_only(self) -> Self:
        return replace(self, columns=tuple(column for column in self.columns if column.name in self.features.names))


_WORDY = ("category", "list", "text")
