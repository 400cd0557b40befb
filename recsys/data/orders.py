"""What was taken together: the lines of an order, or else the goal events of one visit."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from recsys.data.log import Clock, EventLog
from recsys.data.store import EventStore
from recsys.data.stored_events import EventRows
from recsys.data.visits import VISIT_GAP
from recsys.ingest.kinds import GOAL, has_bit
from recsys.tensors.hashing import mixed
from recsys.tensors.keys import pair_key, split_key
from recsys.tensors.ragged import lookup

LINE_IDS = 0.995  # with more ids per event, they number the lines and not the orders
UNTIMED_LINES = 8  # with neither an order_id nor times, so many of a user's events in a row make an order


@dataclass(frozen=True)
class Orders:
    """Each has an item once."""

    lines: EventLog  # a row per order
    user: Tensor  # [orders], -1 for a guest
    age: Tensor  # [orders], in horizons

    @classmethod
    def of(cls, store: EventStore, clock: Clock, timed: bool) -> Self:
        """`store` holds the events that stand. A guest's event without an order_id is an order by itself."""
        own, guests = (part.keep(has_bit(part.log.code, GOAL)) for part in (store.interactions, store.anonymous))
        log, rows = own.log, EventRows.join([own.rows, guests.rows])
        place = lookup(log.lengths, log.user) - 1 - log.steps_back
        starts = log.time - log.time.roll(1) >= VISIT_GAP if timed else place % UNTIMED_LINES == 0
        visit = torch.constant_pad_nd(starts | log.starts_history, (0, len(guests.log)), True).cumsum(0)
        user, order_id = torch.constant_pad_nd(log.user, (0, len(guests.log)), -1), rows.details.order_id.long()
        if len(order_id.unique()) > LINE_IDS * len(order_id):
            order_id = torch.zeros_like(order_id)
        names, order = torch.where(order_id != 0, mixed(user, order_id), visit).unique(return_inverse=True)
        row, item = split_key(pair_key(order, rows.item).unique())
        ages = torch.cat([clock.ages(log), clock.ages(guests.log) * clock.timed])
        return cls(
            EventLog.of_items(row, item, len(names)),
            torch.empty_like(names).index_copy_(0, order, user),
            ages.new_zeros(len(names)).scatter_reduce_(0, order, ages, "amin", include_self=False),
        )

    def __len__(self) -> int:
        return len(self.user)

    def take(self, rows: Tensor) -> Self:
        return type(self)(self.lines.histories(rows), self.user[rows], self.age[rows])
