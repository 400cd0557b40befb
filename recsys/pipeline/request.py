"""What is asked: for whom, and under which rules."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import pyarrow as pa
import torch
from torch import Tensor

from recsys.config import Config, Seen
from recsys.data.dataset import Dataset
from recsys.data.features import Features
from recsys.data.ids import IdMap
from recsys.data.layout import Values
from recsys.data.log import EventLog
from recsys.errors import InputError, note
from recsys.ingest.events import Events
from recsys.ingest.ids import canonical, fingerprints
from recsys.ingest.sessions import LoginRows
from recsys.pipeline.steering import NO_STEERING, Steering
from recsys.retrieval.retriever import EligibleItems
from recsys.rules.conditions import MAX_CONDITIONS, Condition
from recsys.rules.steering import SteeringRules
from recsys.tensors.hashing import mixed
from recsys.tensors.ragged import true_at

MAX_K = 10_000


@dataclass(frozen=True)
class GivenHistory:
    """Events to add to people's own, person by person and oldest first."""

    lengths: Tensor  # [people]
    item: pa.Array
    time: Tensor  # NEVER for one that comes after all that is known
    grade: Tensor
    code: Tensor


@dataclass(frozen=True)
class UserBatch:
    """Whom to recommend for, each once."""

    ids: pa.Array  # as they are to come back; null for a visitor
    rows: Tensor  # -1 for someone whom the model does not know
    history: GivenHistory | None = None
    login: LoginRows | None = None  # to the sessions that they came with
    features: Values = field(default_factory=dict)
    described: Tensor | None = None  # whom `features` are about, as places in `rows`
    live: Events | None = None  # their events that the model does not hold yet

    @classmethod
    def visitor(cls) -> Self:
        return cls(pa.nulls(1, pa.string()), torch.tensor([-1]))

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def text(self) -> pa.Array:
        return self.ids.cast(pa.large_string())

    def take(self, places: Tensor) -> Self:
        """`places` are in order."""
        people = replace(self, ids=self.ids.take(places.numpy()), rows=self.rows[places])
        if self.described is None:
            return people
        kept = true_at(torch.isin(self.described, places))
        features = {name: values.take(kept.numpy()) for name, values in self.features.items()}
        return replace(people, features=features, described=torch.searchsorted(places, self.described[kept]))


@dataclass(frozen=True)
class Filters:
    """Ids are text. None means no limit, and an empty list allows nothing."""

    only: pa.Array | None = None
    exclude: pa.Array | None = None
    exclude_for: pa.Array | None = None  # beside each of `exclude`, the one user whom it applies to, or null
    where: Sequence[str] = ()
    max_per: Mapping[str, int] = field(default_factory=dict)
    seen: Seen | None = None
    steering: SteeringRules = field(default_factory=SteeringRules)

    @cached_property
    def mention_now(self) -> bool:
        return any(boost.condition.mentions_now for boost in self.steering.boosts) or any(
            "now" in text.lower() and Condition.parse(text).mentions_now for text in self.where
        )

    def key(self) -> object:
        """Equal for equal filters."""
        lists = (self.only, self.exclude, self.exclude_for)
        digests = (None if ids is None else hashlib.sha256(fingerprints(ids).numpy().data).digest() for ids in lists)
        return *digests, tuple(self.where), repr(dict(self.max_per)), self.seen, self.steering

    def narrow(self, allowed: Tensor, data: Dataset, now: int) -> Tensor:
        if len(self.where) > MAX_CONDITIONS:
            raise InputError(f"A request may have {MAX_CONDITIONS} conditions, not {len(self.where):,}.")
        for text in self.where:
            allowed = allowed & Condition.parse(text).passes(data, now)
        if self.only is not None:
            allowed = allowed & torch.zeros_like(allowed).index_fill_(
                0, known(data.items.ids, self.only, "to keep"), True
            )
        if self.exclude is not None:
            for_all = self.exclude if self.exclude_for is None else self.exclude.filter(self.exclude_for.is_null())
            allowed = allowed.index_fill(0, known(data.items.ids, for_all, "to exclude"), False)
        return allowed

    def exclusions(self, data: Dataset) -> "UserExclusions | None":
        if self.exclude is None or self.exclude_for is None:
            return None
        users, items = self.exclude_for.drop_null(), self.exclude.filter(self.exclude_for.is_valid())
        known(data.items.ids, items, "to exclude for one user")
        ids, item = IdMap.of(users, "string"), data.items.ids.rows(items)
        known(data.users.ids, ids.all_text(), "with items to exclude", "users")
        return UserExclusions(ids, EventLog.of_items(ids.rows(users)[item >= 0], item[item >= 0], len(ids)))


@dataclass(frozen=True)
class UserExclusions:
    """Items that one user must not get."""

    users: IdMap
    items: EventLog


@dataclass(frozen=True)
class Request:
    eligible: EligibleItems
    k: int = 10
    rerank: bool = True
    steering: Steering = NO_STEERING
    exclusions: UserExclusions | None = None
    at: int | None = None
    context: Features | None = None  # one row
    offset: int = 0
    day: int = 0

    @property
    def longest(self) -> int:
        """With the items that the offset skips."""
        caps = self.steering.all_caps
        return min(self.offset + self.k, int(caps.capacity) if caps else len(self.eligible.scope.items))

    def seeds(self, ids: pa.Array) -> Tensor:
        """For exploration: the same all day for one user."""
        if not self.steering.exploration:
            return torch.zeros(len(ids), dtype=torch.long)
        return mixed(fingerprints(canonical(ids)), torch.tensor(self.day))


def check_k(k: int, most: int = MAX_K) -> int:
    if isinstance(k, bool) or not hasattr(k, "__index__") or not 1 <= k <= most:
        raise InputError(f"k must be a whole number from 1 to {most:,}, not {k!r}.")
    return int(k)


def check_offset(offset: int, k: int) -> int:
    if isinstance(offset, bool) or not hasattr(offset, "__index__") or not 0 <= offset <= MAX_K - k:
        raise InputError(f"offset must be a whole number from 0, and with k at most {MAX_K:,}, not {offset!r}.")
    return int(offset)


def known(ids: IdMap, text: pa.Array, purpose: str, noun: str = "items") -> Tensor:
    """The rows of those that the model knows. The others are counted in a warning."""
    rows = ids.rows(text)
    if len(unknown := true_at(rows < 0)):
        first = text[int(unknown[0])].as_py()
        message = f"The model does not know {len(unknown):,} of the {len(text):,} {noun} {purpose} (first: {first!r})."
        note(message)
    return rows[rows >= 0]


def standing_rules(config: Config) -> Filters:
    rules = config.rules
    only = None if rules.only_items is None else pa.array(rules.only_items, pa.large_string())
    exclude = pa.array(rules.exclude_items, pa.large_string()) if rules.exclude_items else None
    return Filters(only, exclude, None, rules.where, rules.max_per, rules.seen, SteeringRules.standing(rules))
