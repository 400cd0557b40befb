"""Feature columns as weighted tokens, the one form that both models and the signals read.

A category is one token, and a list or a text is several. A number or a date is a mix of the two
quantiles around it, so an outlier is no more than the top quantile.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from recsys.config import DateOrder, FeatureType
from recsys.data.tables import is_list
from recsys.data.tensors import Rows, best_in_groups, pair_key, split_key
from recsys.data.values import present_text, to_numbers, to_times

QUANTILES = 16
MAX_TOKENS_PER_VALUE = 24
MAX_VOCABULARY = 50_000
MAX_FIELDS = 8
MISSING = 0  # each feature's first token


@dataclass(frozen=True)
class Features(Rows):
    tokens: Tensor  # [rows, slots]; each feature owns some slots
    weights: Tensor  # [rows, slots]; 0 in an empty slot

    def pooled(self, table: Tensor, field_starts: Sequence[int], sparse: bool = False) -> Tensor:
        """[rows, fields, D]: for each field, the weighted sum of its tokens' rows in `table`."""
        n_rows, n_slots = self.tokens.shape
        if not field_starts:
            return table.new_zeros(n_rows, 0, table.shape[1])
        rows = torch.arange(n_rows, dtype=self.tokens.dtype, device=table.device)
        starts = rows[:, None] * n_slots + rows.new_tensor(field_starts)
        tokens, weights = self.tokens.flatten(), self.weights.flatten()
        sums = functional.embedding_bag(
            tokens, table, starts.flatten(), mode="sum", per_sample_weights=weights, sparse=sparse
        )
        return sums.view(*starts.shape, table.shape[1])


@dataclass(frozen=True)
class Feature:
    name: str
    type: FeatureType
    slots: int
    quantiles: tuple[float, ...] = ()
    vocabulary: tuple[str, ...] = ()
    rarity: tuple[float, ...] = ()  # inverse document frequency, by word
    date_order: DateOrder | None = None

    @classmethod
    def fit(cls, name: str, type: FeatureType, values: pa.Array, order: DateOrder | None) -> Self:
        if type in ("number", "date"):
            numbers, order = _magnitudes(name, type, values, order)
            known = numbers[~np.isnan(numbers)]
            points = np.quantile(known, np.linspace(0, 1, QUANTILES), method="nearest") if len(known) else known
            return cls(name, type, 2, quantiles=tuple(np.unique(points).tolist()), date_order=order)
        rows, words = _words(type, values)
        coded = pc.dictionary_encode(words)
        row, word = _distinct(rows, coded.indices)
        counts = pa.table({"word": coded.dictionary, "rows": np.bincount(word, minlength=len(coded.dictionary))})
        # A word that only one row has says nothing about any other row.
        shared = counts.filter(pc.field("rows") > 1).sort_by([("rows", "descending"), ("word", "ascending")])
        shared = shared.slice(0, MAX_VOCABULARY)
        rarity = np.log1p(len(values) / shared["rows"].to_numpy()).round(3)
        slots = min(int(np.bincount(row, minlength=1).max()), MAX_TOKENS_PER_VALUE)
        return cls(name, type, slots, vocabulary=tuple(shared["word"].to_pylist()), rarity=tuple(rarity.tolist()))

    @property
    def n_tokens(self) -> int:
        return 1 + len(self.quantiles) + len(self.vocabulary)

    def encode(self, values: pa.Array) -> Features:
        encoded = self._mix_quantiles(values) if self.quantiles else self._weigh_words(values)
        encoded.weights[:, 0] += encoded.weights.sum(dim=1) == 0  # MISSING stands in
        return encoded

    def _mix_quantiles(self, values: pa.Array) -> Features:
        numbers, _ = _magnitudes(self.name, self.type, values, self.date_order)
        known = ~np.isnan(numbers)[:, None]
        place = np.interp(np.nan_to_num(numbers), self.quantiles, np.arange(len(self.quantiles)))
        below = np.minimum(place.astype(np.int32), len(self.quantiles) - 2)
        tokens = np.stack([below + 1, below + 2], axis=1) * known
        weights = np.stack([1 - (place - below), place - below], axis=1) * known
        return Features(torch.from_numpy(tokens), torch.from_numpy(weights).float())

    def _weigh_words(self, values: pa.Array) -> Features:
        rows, words = _words(self.type, values)
        code = pc.index_in(words, pa.array(self.vocabulary, words.type))
        row, word = _distinct(rows[code.is_valid().to_numpy(zero_copy_only=False)], code.drop_null())
        rarity = torch.tensor(self.rarity)[word]
        kept, slot = best_in_groups(row, rarity, self.slots)
        tokens = torch.zeros(len(values), self.slots, dtype=torch.int32)
        weights = torch.zeros(len(values), self.slots)
        tokens[row[kept], slot] = word[kept].int() + 1
        weights[row[kept], slot] = rarity[kept]
        return Features(tokens, functional.normalize(weights, dim=1))


@dataclass(frozen=True)
class FeatureSet:
    """The features of one table, which share one range of tokens."""

    features: tuple[Feature, ...] = ()

    def __len__(self) -> int:
        return len(self.features)

    @property
    def names(self) -> list[str]:
        return [feature.name for feature in self.features]

    @cached_property
    def first_tokens(self) -> Sequence[int]:
        """Where each feature's tokens start, and then their total."""
        return [0, *accumulate(feature.n_tokens for feature in self.features)]

    @cached_property
    def first_slots(self) -> Sequence[int]:
        return [0, *accumulate(feature.slots for feature in self.features)]

    @cached_property
    def field_starts(self) -> Sequence[int]:
        """The first slot of each field. A field is one feature, or several once there are very many."""
        n_fields = min(len(self), MAX_FIELDS)
        return [self.first_slots[field * len(self) // n_fields] for field in range(n_fields)]

    def blank(self, n_rows: int) -> Features:
        """Rows in which every feature is missing."""
        tokens = torch.zeros(n_rows, self.first_slots[-1], dtype=torch.int32)
        weights = torch.zeros(n_rows, self.first_slots[-1])
        for feature, slot, token in zip(self.features, self.first_slots, self.first_tokens, strict=False):
            tokens[:, slot : slot + feature.slots] = token + MISSING
            weights[:, slot] = 1
        return Features(tokens, weights)

    def overlay(self, base: Features, rows: Tensor, columns: Mapping[str, pa.Array]) -> Features:
        """A copy of `base` in which these rows take the given columns' values."""
        result = base.map(torch.clone)
        for feature, slot, token in zip(self.features, self.first_slots, self.first_tokens, strict=False):
            if feature.name in columns:
                encoded = feature.encode(columns[feature.name])
                result.tokens[rows, slot : slot + feature.slots] = encoded.tokens + token
                result.weights[rows, slot : slot + feature.slots] = encoded.weights
        return result


def _magnitudes(
    name: str, type: FeatureType, values: pa.Array, order: DateOrder | None
) -> tuple[NDArray[np.float64], DateOrder | None]:
    if type == "date":
        values, order = to_times(values, f'column "{name}"', order)
    elif pa.types.is_float32(values.type):
        values = values.cast(pa.string())  # 0.1 must mean what it means in a text file
    return to_numbers(values), order


def _words(type: FeatureType, values: pa.Array) -> tuple[NDArray[np.int64], pa.Array]:
    """Every word in the column, and the row that each is from."""
    if is_list(values):
        lists = values
    elif type == "text":
        lists = pc.split_pattern_regex(pc.utf8_lower(present_text(values)), r"[^\pL\pN\pM]+")
    else:
        lists = pc.split_pattern(present_text(values), "|" if type == "list" else "\0")
    words = pc.utf8_lower(present_text(pc.list_flatten(lists)))
    words = pc.replace_substring_regex(words, r"^(-?\d+)\.0+$", r"\1")  # a code beside a blank is saved as 17.0
    row = pc.list_parent_indices(lists).filter(words.is_valid()).to_numpy()
    return row, words.drop_null()


def _distinct(row: NDArray[np.int64], word: pa.Array) -> tuple[Tensor, Tensor]:
    return split_key(pair_key(torch.tensor(row), torch.tensor(word.to_numpy())).unique())
