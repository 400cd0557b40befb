"""Label windows: what was known at a cut-off, and what users did next."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor

from recsys.data.log import Clock, EventLog, latest_time
from recsys.ingest.times import DAY
from recsys.tensors.hashing import scramble
from recsys.tensors.ragged import lookup, sum_by, true_at

WINDOW_SHARE = 0.05  # of the events, in a log with timestamps
MAX_WINDOWS = 6
ENOUGH_QUERIES = 60_000
MAX_EVENTS_AHEAD = 5


@dataclass(frozen=True)
class Window:
    """Places in each user's history: events before `start` are known, and those up to `stop` are labels."""

    clock: Clock
    start: Tensor  # [users]
    stop: Tensor  # [users]

    def known(self, log: EventLog) -> EventLog:
        return log.histories(torch.arange(log.n_users, device=self.start.device), stop=self.start)

    def users(self) -> Tensor:
        return true_at(self.stop > self.start)

    def to(self, device: torch.device) -> Self:
        return replace(self, start=self.start.to(device), stop=self.stop.to(device))


def plan_windows(log: EventLog, timed: bool) -> tuple[Clock, list[Window]]:
    """The clock of the whole log, and its last windows, oldest first. A tiny log may have none."""
    clock, windows = _by_time(log) if timed else (None, [])
    if clock is None or len(windows) < 2:
        typical = int(log.lengths[log.lengths > 0].median())
        clock = Clock(False, latest_time(log.time) * timed, min(max(round(typical / 12), 1), MAX_EVENTS_AHEAD))
        # Users keep the first half of their history, or short histories would vanish from training.
        windows = _by_place(log, clock, (log.lengths + 1) // 2)
    queries = 0
    for count, window in enumerate(windows, start=1):
        queries += len(window.users())
        if count >= 2 and queries >= ENOUGH_QUERIES:
            return clock, windows[:count][::-1]
    return clock, windows[::-1]


def plan_fresh_windows(log: EventLog, clock: Clock, learnt_until: int, trained_lengths: Tensor) -> list[Window]:
    """Windows of only the events that came after an earlier training, oldest first."""
    if not clock.timed:
        return _by_place(log, clock, torch.minimum(trained_lengths, log.lengths))[::-1]
    span = clock.now - learnt_until
    count = min(max(round(span / clock.horizon), 1), MAX_WINDOWS) if span > 0 else 0
    cutoffs = [max(clock.now - step * clock.horizon, learnt_until) for step in range(1, count + 1)]
    return _cut_at(log, clock, cutoffs)[::-1]


def progress(log: EventLog, timed: bool) -> Tensor:
    """[events] from 0 to 1: how far through the log each is, or without timestamps through its user's history."""
    if timed:
        return torch.searchsorted(log.time.sort().values, log.time) / max(len(log), 1)
    # The jitter spreads users with one event, or with a few, over the whole range.
    return 1 - (log.steps_back + (scramble(log.user, 0) + 1) / 2**31) / lookup(log.lengths, log.user)


def _by_time(log: EventLog) -> tuple[Clock, list[Window]]:
    """One cut-off for everybody, as in production. Newest first."""
    times = log.time.sort().values
    now, places = latest_time(times), [int(len(log) * (1 - WINDOW_SHARE * step)) for step in range(1, MAX_WINDOWS + 1)]
    # A cut-off is a time, so it never falls inside a basket.
    before = (torch.searchsorted(times, times[places]) - 1).tolist()
    lags = [now - int(times[place]) for place in before if place >= len(log) // 4 and times[place] < now]
    # Demand has a rhythm, so cut-offs fall on the weekday and hour at which the log ends, as the model's will.
    unit = next((unit for unit in (7 * DAY, DAY) if max(lags, default=0) > 0.7 * unit * max(len(lags), 1)), 1)
    cutoffs = sorted({now - max(round(lag / unit), 1) * unit for lag in lags}, reverse=True)
    cutoffs = [cutoff for cutoff in cutoffs if cutoff >= times[len(log) // 5]]
    clock = Clock(True, now, max((now - min(cutoffs, default=now)) // max(len(cutoffs), 1), 1))
    return clock, _cut_at(log, clock, cutoffs)


def _cut_at(log: EventLog, clock: Clock, cutoffs: list[int]) -> list[Window]:
    known = [log.lengths, *(sum_by(log.user, (log.time <= cutoff).long(), log.n_users) for cutoff in cutoffs)]
    return [
        Window(replace(clock, now=cutoff), start, stop)
        for cutoff, (stop, start) in zip(cutoffs, pairwise(known), strict=True)
    ]


def _by_place(log: EventLog, clock: Clock, floor: Tensor) -> list[Window]:
    """Each user's last events past `floor`, for a log whose times cannot be cut. Newest first."""
    known = [torch.maximum(log.lengths - step * clock.horizon, floor) for step in range(MAX_WINDOWS + 1)]
    windows = [Window(clock, start, stop) for stop, start in pairwise(known)]
    return [window for window in windows if len(window.users())]
