"""What signals and sources are computed from: a batch of queries, and the statistics of one moment."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self, TypeVar, cast

from torch import Tensor

from recsys.data.features import Features
from recsys.data.log import Clock, EventLog
from recsys.data.schema import Schema
from recsys.signals.statistics import Statistics
from recsys.tensors.containers import Tensors
from recsys.tensors.slots import Slots

Shared = TypeVar("Shared")


@dataclass(frozen=True)
class Queries(Tensors):
    history: EventLog
    features: Features  # the user's and the context's
    banned: EventLog | None = None  # items that a rule keeps from one user
    shown: EventLog | None = None  # in a click log, all that the user was shown, with labels for grades

    def __len__(self) -> int:
        return self.history.n_users

    def take(self, rows: Tensor) -> Self:
        banned, shown = (None if log is None else log.histories(rows) for log in (self.banned, self.shown))
        return type(self)(self.history.histories(rows), self.features.take(rows), banned, shown)

    @cached_property
    def liked(self) -> EventLog:
        return self.history.keep(self.history.grade > 0)

    def forbidden(self, repeats: bool) -> EventLog | None:
        if repeats or self.banned is None:
            return self.banned if repeats else self.history
        return self.history.followed_by(self.banned)


@dataclass(frozen=True)
class ItemView:
    """What a pipeline knows of the items, which is the same for every request."""

    # N items, D the towers' width
    schema: Schema
    statistics: Statistics
    item_features: Features  # [N]
    item_vectors: Tensor  # [N, D]; D is 0 where clicks are predicted, which needs no towers
    ranker_history: int  # how many of a user's latest items the ranker reads

    def batch(self, queries: Queries, clock: Clock, user_vectors: Tensor) -> "Batch":
        return Batch(**vars(self), queries=queries, clock=clock, user_vectors=user_vectors)


@dataclass(frozen=True)
class Batch(ItemView):
    queries: Queries  # of B users
    clock: Clock
    user_vectors: Tensor  # [B, D]
    _shared: dict[object, Any] = field(default_factory=dict)

    def once(self, compute: Callable[["Batch"], Shared]) -> Shared:
        """`compute(batch)`, for work that several groups or sources have in common."""
        if compute not in self._shared:
            self._shared[compute] = compute(self)
        return cast(Shared, self._shared[compute])


class CandidateItems:
    """The items to compute signals for, which are distinct within a user's row."""

    def __init__(self, item: Tensor, n_items: int, now: Tensor | int) -> None:
        """`now` is the request's time, or [B, C] if each pair has its own."""
        self.item, self.n_items, self.now = item, n_items, now  # [B, C], -1 in an empty slot
        self.rows = item.clamp(min=0)  # safe to look up; an empty slot's signals are ignored
        self._slots: Slots | None = None

    @property
    def slots(self) -> Slots:
        if self._slots is None:
            self._slots = Slots(self.item, self.n_items)
        return self._slots
