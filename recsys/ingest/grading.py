"""How much each event counts, from 0 (seen, but not liked) to 1."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recsys.errors import InputError
from recsys.ingest.ids import coded_ids
from recsys.ingest.numbers import strict_numbers
from recsys.ingest.tables import Table, plain

# The first row with a word inside the type's name decides, so "remove_from_cart" is not a cart.
_TYPE_GRADES = (
    (0.0, ("return", "refund", "cancel", "remove", "dislike", "unlike", "thumbsdown", "skip", "impression")),
    (0.0, ("chargeback", "void", "failed", "declined", "rejected", "unwish", "unfav", "unsave", "unsubscribe")),
    (1.0, ("purchase", "buy", "order", "transaction", "review")),
    (0.6, ("cart", "basket", "wish", "fav", "save")),
    (0.3, ("view", "click", "browse", "visit")),
)
DISLIKED_SHARE_OF_SCALE = 0.3
MAX_EVENT_TYPES = 200


@dataclass(frozen=True)
class Grading:
    rating_scale: tuple[float, float] | None = None
    full_weight: float | None = None
    event_types: dict[str, float] = field(default_factory=dict)

    @classmethod
    def fit(cls, table: Table, columns: Mapping[str, str], chosen: Mapping[str, float]) -> Self:
        scale, full_weight, types = None, None, {}
        if "rating" in columns:
            ratings = _numbers(table, columns["rating"])
            if len(ratings := ratings[~np.isnan(ratings)]):
                low, high = np.quantile(ratings, [0.001, 0.999], method="nearest")
                # A log of only four and five stars holds no dislikes: scales start at 1 or below.
                scale = (min(float(low), 1.0), float(high)) if low < high else None
        if "weight" in columns:
            weights = _numbers(table, columns["weight"])
            full_weight = float(np.quantile(weights[weights > 0], 0.9)) if (weights > 0).any() else 1.0
        if "event_type" in columns:
            names = sorted(set(event_types(table, columns).dictionary.to_pylist()) - {""})
            chosen = {name.lower(): grade for name, grade in chosen.items()}
            types = {name: chosen.get(name, _type_grade(name)) for name in [*chosen, *names]}
            if len(types) > MAX_EVENT_TYPES:
                raise InputError(
                    f"{table.where(columns['event_type'])} has {len(types):,} values, too many for types of event.\n"
                    "Name the right column with --column event_type=NAME, or none with --column event_type="
                )
        return cls(scale, full_weight, types)

    def grades(self, table: Table, columns: Mapping[str, str]) -> NDArray[np.float32]:
        grade = np.ones(len(table))
        if self.rating_scale and "rating" in columns:
            low, high = self.rating_scale
            place = np.nan_to_num((_numbers(table, columns["rating"]) - low) / (high - low), nan=1)
            grade *= np.where(place <= DISLIKED_SHARE_OF_SCALE, 0, np.minimum(place + 0.25, 1))
        if "weight" in columns:
            full = self.full_weight or 1.0
            weight = np.nan_to_num(_numbers(table, columns["weight"]), nan=full)
            size = np.log1p(weight.clip(0, full)) / np.log1p(full)
            grade *= np.where(weight > 0, 0.5 + size / 2, 0)
        if "event_type" in columns:
            coded = event_types(table, columns)
            by_type = [self.event_types.get(name, _type_grade(name)) for name in coded.dictionary.to_pylist()]
            grade *= pa.array(by_type, pa.float64()).take(coded.indices).to_numpy()
        return grade.astype(np.float32)

    def describe(self) -> list[str]:
        lines = []
        if self.rating_scale:
            low, high = self.rating_scale
            limit = low + DISLIKED_SHARE_OF_SCALE * (high - low)
            lines.append(f"a rating up to {limit:.3g} is not a like; higher ratings count more")
        if self.full_weight:
            lines.append(f"a weight of 0 or less is not a like; {self.full_weight:.3g} or more counts in full")
        if self.event_types:
            lines.append(", ".join(f"{name} counts {grade:g}" for name, grade in self.event_types.items()))
        return lines


def event_types(table: Table, columns: Mapping[str, str]) -> pa.DictionaryArray:
    coded = coded_ids(table.column(columns["event_type"]), table.where(columns["event_type"]))
    names = pa.concat_arrays([pc.utf8_lower(coded.dictionary).fill_null(""), pa.array([""], pa.large_string())])
    return pa.DictionaryArray.from_arrays(coded.indices.fill_null(len(names) - 1), names)


def _numbers(table: Table, column: str) -> NDArray[np.float64]:
    return strict_numbers(table.column(column), table.where(column), table.settings.decimal_mark)


def _type_grade(name: str) -> float:
    return next((grade for grade, words in _TYPE_GRADES if any(word in plain(name) for word in words)), 1.0)
