"""Events that came after the statistics were counted: live ones, or those later in a window of the backtest."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from recsys.data.log import Clock, EventLog
from recsys.data.schema import Schema
from recsys.data.segments import SegmentedStore
from recsys.data.store import EventStore
from recsys.tensors.ragged import lookup


@dataclass(frozen=True)
class Arrivals:
    """Its logs are on `device`. An anonymous event is a user of its own in them."""

    counted: SegmentedStore
    since: Clock  # as of which those were counted
    users: Tensor  # the rows of those who have new events; -1 for a newcomer
    events: EventStore  # all of theirs, old and new; but of the anonymous ones, only the new
    clock: Clock
    schema: Schema
    n_items: int
    device: torch.device
    is_update: bool  # it comes seldom and is kept, so more is worth doing

    @cached_property
    def before(self) -> EventLog:
        """Those users' histories, as they were counted."""
        return self._log(self.counted.of_users(self.users), self.since)

    @cached_property
    def after(self) -> EventLog:
        return self._log(self.events, self.clock)

    def is_new(self, log: EventLog) -> Tensor:
        """For some of the events of `after`. One that came late is missed, until the next count."""
        if self.schema.timed:
            return log.time > self.since.now
        ends = self.before.latest(self.before.time, 1, -1).squeeze(1)
        return log.time > lookup(torch.constant_pad_nd(ends, (0, log.n_users - len(ends)), -1), log.user)

    def active_since(self, time: int) -> EventLog:
        """The histories of everybody who has an event from that time on."""
        store = self.counted.active_since(time, but_for=self.users[self.users >= 0])
        return self._log(store, self.since).with_users_of(self.after)

    def _log(self, store: EventStore, clock: Clock) -> EventLog:
        return store.well_dated(clock).to_learn_from().everybody.to(self.device)
