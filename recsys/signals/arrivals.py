"""Events that came after the statistics were counted: live ones, or those later in a window of the backtest."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from recsys.data.log import Clock, EventLog
from recsys.data.schema import Schema
from recsys.data.store import EventStore
from recsys.tensors.ragged import lookup, true_at


@dataclass(frozen=True)
class Arrivals:
    """Its logs are on `device`. An anonymous event is a user of its own in them."""

    counted: EventStore
    since: Clock  # as of which those were counted
    users: Tensor  # the rows of those who have new events; -1 for a newcomer
    events: EventStore  # all of theirs, old and new; but of the anonymous ones, only the new
    clock: Clock
    schema: Schema
    n_items: int
    device: torch.device

    @cached_property
    def before(self) -> EventLog:
        """Those users' histories, as they were counted."""
        return self._log(self.counted.of_users(self.users).without_anonymous(), self.since)

    @cached_property
    def after(self) -> EventLog:
        return self._log(self.events, self.clock)

    def active_since(self, time: int) -> EventLog:
        """The histories of everybody who has an event from that time on."""
        log, anonymous = self.counted.interactions.log, self.counted.anonymous
        is_active = (log.lengths > 0) & (lookup(log.time, (log.offsets[1:] - 1).clamp(min=0)) >= time)
        store = self.counted.of_users(true_at(is_active.index_fill_(0, self.users[self.users >= 0], False)))
        store = replace(store, anonymous=anonymous.keep(anonymous.log.time >= time))
        return self._log(store, self.since).with_users_of(self.after)

    def _log(self, store: EventStore, clock: Clock) -> EventLog:
        return store.well_dated(clock).to_learn_from().everybody.to(self.device)
