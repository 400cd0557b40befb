"""What signals and sources are computed from: a batch of queries, and the statistics of one moment."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, Self

from torch import Tensor

from recsys.config import Seen
from recsys.data.features import Features
from recsys.data.log import Clock, EventLog
from recsys.data.schema import Schema
from recsys.data.standing import still_stands
from recsys.data.store import EventStore
from recsys.ingest.kinds import FINAL, has_bit, is_kind
from recsys.signals.shared_work import SharedWork
from recsys.signals.statistics import Statistics
from recsys.tensors.containers import Tensors
from recsys.tensors.ragged import lookup
from recsys.tensors.slots import Slots


@dataclass(frozen=True)
class Queries(Tensors):
    history: EventLog  # the events that stand
    features: Features  # the user's and the context's
    banned: EventLog | None = None  # items that a rule keeps from one user
    shown: EventLog | None = None  # in a click log, all that the user was shown, with labels for grades
    impressions: EventLog | None = None  # in a funnel, what they were shown and no more
    undone: EventLog | None = None  # events that were taken back
    user: Tensor | None = None  # in a click log, each one's row among the model's users, or -1

    @classmethod
    def of(
        cls,
        store: EventStore,
        users: Tensor,
        features: Features,
        schema: Schema,
        seed: int,
        banned: EventLog | None = None,
        known_as: Tensor | None = None,
    ) -> Self:
        """For these rows of the store, whom the model knows as the rows `known_as`. User -1 has no events."""
        history, undone = store.interactions.log.histories(users), None
        if (stands := still_stands(history)) is not None:
            history, undone = history.keep(stands), history.keep(~stands & ~is_kind(history.code, "shown"))
        shown = store.of_users(users).shown(seed).log if schema.labelled else None
        impressions = store.unclicked.log.histories(users) if schema.has_funnel else None
        return cls(history, features, banned, shown, impressions, undone, known_as if schema.labelled else None)

    def __len__(self) -> int:
        return self.history.n_users

    def take(self, rows: Tensor) -> Self:
        user = None if self.user is None else lookup(self.user, rows)
        return replace(self.with_logs(lambda log: log.histories(rows)), features=self.features.take(rows), user=user)

    def with_logs(self, change: Callable[[EventLog], EventLog]) -> Self:
        parts: list[Any] = [change(part) if isinstance(part, EventLog) else part for part in self.parts()]
        return type(self)(*parts)

    @cached_property
    def liked(self) -> EventLog:
        return self.history.keep(self.history.grade > 0)

    def forbidden(self, seen: Seen, comes_back: Tensor | None) -> EventLog | None:
        """The items that each user must not get. `comes_back` [N] marks those that people convert on again."""
        history = self.history
        if seen == "hide":
            logs = [history, self.undone]
        else:
            hides = is_kind(history.code, "rejection")
            if seen == "auto":
                is_final = has_bit(history.code, FINAL)
                hides |= is_final if comes_back is None else is_final & ~lookup(comes_back, history.item)
            logs = [history.keep(hides) if hides.is_cuda or hides.any() else None]
        present = [log for log in (*logs, self.banned) if log is not None]
        return reduce(EventLog.followed_by, present) if present else None


@dataclass(frozen=True)
class ItemView:
    """What a pipeline knows of the items, which is the same for every request."""

    # N items, D the towers' width
    schema: Schema
    statistics: Statistics
    item_features: Features  # [N]
    item_vectors: Tensor  # [N, D]; D is 0 where clicks are predicted, which needs no towers
    learnt: Tensor  # [N]: the towers have a vector for the item's id
    known_by_content: Tensor  # [N]: it has no events, so the content signals speak for it and its vector does not
    ranker_history: int  # how many of a user's latest items the ranker reads

    def batch(self, queries: Queries, clock: Clock, user_vectors: Tensor) -> "Batch":
        return Batch(**vars(self), queries=queries, clock=clock, user_vectors=user_vectors)


@dataclass(frozen=True)
class Batch(ItemView, SharedWork):
    queries: Queries  # of B users
    clock: Clock
    user_vectors: Tensor  # [B, D]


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
