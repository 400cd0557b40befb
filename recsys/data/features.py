"""Feature columns as weighted tokens, the one form that both models and the signals read.

A category is one token, and a list or a text is several. A number or a date is a mix of the two
quantiles around it, so an outlier is no more than the top quantile. A vector is a mix of its main axes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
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

from recsys.config import FeatureType
from recsys.device import CPU
from recsys.errors import InputError
from recsys.ingest.columns import matrix, words
from recsys.tensors.constants import constant
from recsys.tensors.containers import Rows
from recsys.tensors.keys import pair_key, split_key
from recsys.tensors.ragged import true_at
from recsys.tensors.selection import best_in_groups

QUANTILES = 16
MAX_TOKENS_PER_VALUE = 24
MAX_VOCABULARY = 50_000
MAX_FIELDS = 8
VECTOR_AXES, VECTOR_SAMPLE = 48, 20_000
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
        starts = rows[:, None] * n_slots + constant(tuple(field_starts), rows.dtype, rows.device)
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
    centre: tuple[float, ...] = ()
    axes: tuple[float, ...] = ()  # [len(centre), slots], flat

    @classmethod
    def fit(cls, name: str, type: FeatureType, values: pa.Array) -> Self:
        """From a typed column, whose rows are in the order of their ids."""
        if type in ("number", "date"):
            known = _magnitudes(values.drop_null())
            points = np.quantile(known, np.linspace(0, 1, QUANTILES), method="nearest") if len(known) else known
            return cls(name, type, 2, quantiles=tuple(np.unique(points).tolist()))
        if type == "vector":
            return cls._of_vectors(name, matrix(values))
        rows, entries = words(values, type)
        coded = pc.dictionary_encode(entries)
        row, word = _distinct(rows, coded.indices)
        counts = pa.table({"word": coded.dictionary, "rows": np.bincount(word, minlength=len(coded.dictionary))})
        # A word that only one row has says nothing about any other row.
        shared = counts.filter(pc.field("rows") > 1).sort_by([("rows", "descending"), ("word", "ascending")])
        shared = shared.slice(0, MAX_VOCABULARY)
        rarity = np.log1p(len(values) / shared["rows"].to_numpy()).round(3)
        slots = min(int(np.bincount(row, minlength=1).max()), MAX_TOKENS_PER_VALUE)
        return cls(name, type, slots, vocabulary=tuple(shared["word"].to_pylist()), rarity=tuple(rarity.tolist()))

    @classmethod
    def _of_vectors(cls, name: str, rows: NDArray[np.float32]) -> Self:
        sample = torch.tensor(rows[:: len(rows) // VECTOR_SAMPLE + 1], dtype=torch.float64)
        if len(sample) < 2:
            return cls(name, "vector", 0)
        centre = sample.median(dim=0).values
        _, strengths, axes = torch.linalg.svd(functional.normalize(sample - centre, dim=1), full_matrices=False)
        axes = axes[strengths > 1e-6 * strengths[0]][:VECTOR_AXES].T.round(decimals=5)
        return cls(name, "vector", axes.shape[1], centre=tuple(centre.tolist()), axes=tuple(axes.flatten().tolist()))

    @property
    def is_useful(self) -> bool:
        return len(self.quantiles) > 1 or bool(self.vocabulary or self.axes)

    @property
    def n_tokens(self) -> int:
        return 1 + len(self.quantiles) + len(self.vocabulary) + self.slots * bool(self.axes)

    def grown(self, values: pa.Array) -> Self:
        """With the column's new words after the known ones, whose tokens stay."""
        if not self.vocabulary:
            return self
        fresh = self.fit(self.name, self.type, values)
        rarity = dict(zip(self.vocabulary, self.rarity, strict=True))
        rarity = rarity | dict(zip(fresh.vocabulary, fresh.rarity, strict=True)) | rarity
        return replace(self, vocabulary=tuple(rarity), rarity=tuple(rarity.values()))

    def encode(self, values: pa.Array) -> Features:
        encoder = self._mix_quantiles if self.quantiles else self._mix_axes if self.axes else self._weigh_words
        encoded = encoder(values)
        encoded.weights[:, 0] += ~encoded.weights.any(dim=1)  # MISSING stands in
        return encoded

    def _mix_axes(self, values: pa.Array) -> Features:
        present, rows = torch.from_numpy(values.is_valid().to_numpy(zero_copy_only=False)), torch.tensor(matrix(values))
        weights = torch.zeros(len(values), self.slots)
        if len(rows) and rows.shape[1] != len(self.centre):
            raise InputError(f'The vectors of "{self.name}" have {rows.shape[1]} numbers, not {len(self.centre)}.')
        if len(rows):
            along = (rows - torch.tensor(self.centre)) @ torch.tensor(self.axes).view(-1, self.slots)
            weights[present] = functional.normalize(along, dim=1)
        return Features(torch.arange(1, self.slots + 1, dtype=torch.int32) * weights.any(dim=1)[:, None], weights)

    def _mix_quantiles(self, values: pa.Array) -> Features:
        numbers = _magnitudes(values)
        known = ~np.isnan(numbers)[:, None]
        place = np.interp(np.nan_to_num(numbers), self.quantiles, np.arange(len(self.quantiles)))
        below = np.minimum(place.astype(np.int32), len(self.quantiles) - 2)
        tokens = np.stack([below + 1, below + 2], axis=1) * known
        weights = np.stack([1 - (place - below), place - below], axis=1) * known
        return Features(torch.from_numpy(tokens), torch.from_numpy(weights).float())

    @cached_property
    def _vocabulary(self) -> pa.Array:
        return pa.array(self.vocabulary, pa.large_string())

    def _weigh_words(self, values: pa.Array) -> Features:
        rows, entries = words(values, self.type)
        code = pc.index_in(entries, self._vocabulary)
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
        """The first slot of each field."""
        return [self.first_slots[at] for at in self._field_heads]

    @cached_property
    def field_names(self) -> tuple[str, ...]:
        return tuple(self.features[at].name for at in self._field_heads)

    @property
    def _field_heads(self) -> list[int]:
        """The first feature of each field. A field is one feature, or several once there are very many."""
        n_fields = min(len(self), MAX_FIELDS)
        return [field * len(self) // n_fields for field in range(n_fields)]

    @cached_property
    def _by_slot(self) -> tuple[tuple[int, ...], tuple[int, ...], tuple[bool, ...]]:
        """Each slot's feature, that one's MISSING token, and whether the slot is its first."""
        owners = tuple(at for at, feature in enumerate(self.features) for _ in range(feature.slots))
        is_first = tuple(slot == self.first_slots[at] for slot, at in enumerate(owners))
        return owners, tuple(self.first_tokens[at] + MISSING for at in owners), is_first

    def blank(self, n_rows: int, device: torch.device = CPU) -> Features:
        """Rows in which every feature is missing."""
        _, tokens, weights = self._by_slot
        row = Features(constant(tokens, torch.int32, device), constant(weights, torch.float32, device))
        return row.map(lambda values: values.repeat(n_rows, 1))

    def rows_or_blank(self, features: Features, rows: Tensor) -> Features:
        """In row -1, every feature is missing."""
        found = features.take(rows.clamp(min=0))
        if self and len(unknown := true_at(rows < 0)):
            for column, blank in zip(found.leaves(), self.blank(len(unknown)).leaves(), strict=True):
                column[unknown] = blank
        return found

    def hiding(self, features: Features, hidden: Tensor) -> Features:
        """With the features marked in `hidden` [rows, features] missing."""
        blank, by_slot = self.blank(1, hidden.device), hidden[:, constant(self._by_slot[0], torch.long, hidden.device)]
        return Features(*(torch.where(by_slot, *pair) for pair in zip(blank.leaves(), features.leaves(), strict=True)))

    def encode(self, columns: Mapping[str, pa.Array], n_rows: int) -> Features:
        return self.overlay(self.blank(n_rows), slice(None), columns)

    def overlay(self, base: Features, rows: Tensor | slice, columns: Mapping[str, pa.Array]) -> Features:
        """A copy of `base` in which these rows take the given typed columns' values."""
        result = base.map(torch.clone)
        for feature, slot, token in zip(self.features, self.first_slots, self.first_tokens, strict=False):
            if feature.name in columns:
                encoded = feature.encode(columns[feature.name])
                result.tokens[rows, slot : slot + feature.slots] = encoded.tokens + token
                result.weights[rows, slot : slot + feature.slots] = encoded.weights
        return result

    def grown(self, columns: Mapping[str, pa.Array]) -> Self:
        features = (entry.grown(columns[entry.name]) if entry.name in columns else entry for entry in self.features)
        return type(self)(tuple(features))

    def tokens_of(self, smaller: Self) -> Tensor:
        """Where each token of a set that this one was grown from now lies."""
        spans = zip(self.first_tokens, smaller.features, strict=False)
        return torch.cat([torch.arange(0), *(start + torch.arange(feature.n_tokens) for start, feature in spans)])

    def moved(self, features: Features, smaller: Self) -> Features:
        """Rows that were encoded by `smaller`, in this set's tokens."""
        return Features(self.tokens_of(smaller).int()[features.tokens], features.weights)


def _magnitudes(values: pa.Array) -> NDArray[np.float64]:
    numbers: NDArray[np.float64] = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return numbers.clip(-1e300, 1e300)  # so that differences stay finite


def _distinct(row: NDArray[np.int64], word: pa.Array) -> tuple[Tensor, Tensor]:
    return split_key(pair_key(torch.tensor(row), torch.tensor(word.to_numpy())).unique())
