"""Label windows: what was known at a cut-off, and what users did next."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor

from recsys.data.dating import latest_time
from recsys.data.log import Clock, EventLog
from recsys.data.turnover import Turnover
from recsys.ingest.times import ALWAYS, DAY, NEVER
from recsys.tensors.hashing import scramble
from recsys.tensors.keys import in_order
from recsys.tensors.ragged import lookup, true_at

WINDOW_SHARE = 0.05  # of the events, in a log with timestamps
MAX_WINDOWS = 6
LEAST_DAYS = 6  # of a log that is cut into whole days
LEAST_KNOWN_SHARE = 0.25  # of the events, at the first cut-off before it is rounded
LEAST_OF_UNIT = 0.7  # windows this near a week or a day are rounded to it
ENOUGH_QUERIES = 60_000
MAX_EVENTS_AHEAD = 5
WINDOWS_PER_HISTORY = 12  # without timestamps, a window is about this part of a typical history


@dataclass(frozen=True)
class Cutoff:
    """Which events are known. Without timestamps, each user has a cut-off of their own."""

    lengths: Tensor  # [users]: of the known start of each history
    times: Tensor  # [users + 1]: the last known time; the last entry is for events by nobody

    @classmethod
    def at_time(cls, log: EventLog, time: int) -> Self:
        return cls(log.count_by_user(log.time <= time), log.time.new_tensor(time).expand(log.n_users + 1))

    @classmethod
    def at_times(cls, log: EventLog, times: Tensor) -> Self:
        return cls(log.count_by_user(log.time <= times[log.user]), times)

    @classmethod
    def at_lengths(cls, log: EventLog, lengths: Tensor) -> Self:
        """What a user was shown after their last known event is unknown, or it would always open with a click."""
        last_known = lookup(log.time, (log.offsets[:-1] + lengths - 1).clamp(min=0))
        times = last_known.masked_fill(lengths == 0, NEVER).masked_fill(lengths == log.lengths, ALWAYS)
        return cls(lengths, torch.constant_pad_nd(times, (0, 1), ALWAYS))

    def knows(self, user: Tensor, time: Tensor) -> Tensor:
        """User -1 is nobody."""
        return time <= self.times[user]


@dataclass(frozen=True)
class Window:
    clock: Clock
    cutoff: Cutoff
    stop: Tensor  # [users]: the events from the cut-off up to this place in each history are the labels
    end: int = ALWAYS  # with timestamps, the time of that

    def users(self) -> Tensor:
        return true_at(self.stop > self.cutoff.lengths)

    def within(self, sample: EventLog) -> Self:
        """For a log in which some users' histories are left out."""
        cutoff = replace(self.cutoff, lengths=self.cutoff.lengths.minimum(sample.lengths))
        return replace(self, cutoff=cutoff, stop=self.stop.minimum(sample.lengths))

    @property
    def n_horizons(self) -> int:
        """How many lists, one after the other, cover it. Only a fast catalogue has more than one."""
        return max(round((self.end - self.clock.now) / self.clock.horizon), 1) if self.clock.is_fast else 1


def plan_windows(
    log: EventLog,
    timed: bool,
    whole_days: bool = False,
    turnover: Turnover | None = None,
    sample: EventLog | None = None,
) -> tuple[Clock, list[Window]]:
    """The clock of the whole log, and its last windows, oldest first. A tiny log may have none.

    With `whole_days`, a window is at least a day, if the log is long enough.
    A list should hold for a window, unless the items turn over well within one. A `sample` may set the times.
    """
    clock, windows = _by_time(log, sample or log, whole_days) if timed else (None, [])
    if clock is None or len(windows) < 2:
        typical = int(log.lengths[log.lengths > 0].median())
        horizon = min(max(round(typical / WINDOWS_PER_HISTORY), 1), MAX_EVENTS_AHEAD)
        clock = Clock(False, latest_time(log.time) * timed, horizon)
        # Users keep the first half of their history, or short histories would vanish from training.
        windows = _by_place(log, clock, (log.lengths + 1) // 2)
    elif turnover and 2 * turnover.hold < clock.horizon:
        clock = replace(clock, horizon=max(turnover.hold, min(DAY, clock.horizon) * whole_days, 1), is_fast=True)
        return clock, [replace(window, clock=replace(clock, now=window.clock.now)) for window in windows[::-1]]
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


def window_from(log: EventLog, clock: Clock, time: int, until: int) -> Window:
    """For lists that are made at `time` and hold for a horizon, but no longer than `until`."""
    end = min(time + clock.horizon, until)
    return Window(replace(clock, now=time), Cutoff.at_time(log, time), Cutoff.at_time(log, end).lengths, end)


def request_times(times: Tensor, start: int, last: int, count: int) -> list[int]:
    """`start`, and up to `count - 1` moments until `last` that lie as the demand does."""
    times = times[(times > start) & (times <= last)].sort().values
    return [start, *times[torch.arange(1, count) * len(times) // count].unique().tolist()] if len(times) else [start]


def progress(log: EventLog, timed: bool) -> Tensor:
    """[events] from 0 to 1: how far through the log each is, or without timestamps through its user's history."""
    if timed:
        return torch.searchsorted(log.time.sort().values, log.time) / max(len(log), 1)
    # The jitter spreads users with one event, or with a few, over the whole range.
    return 1 - (log.steps_back + (scramble(log.user, 0) + 1) / 2**31) / lookup(log.lengths, log.user)


def _by_time(log: EventLog, sample: EventLog, whole_days: bool) -> tuple[Clock, list[Window]]:
    """One cut-off for everybody, as in production. Newest first."""
    times = in_order(sample.time[~sample.is_excess])
    now = latest_time(times)
    places = [int(len(times) * (1 - WINDOW_SHARE * step)) for step in range(1, MAX_WINDOWS + 1)]
    # A cut-off is a time, so it never falls inside a basket.
    before = (torch.searchsorted(times, times[places]) - 1).tolist()
    lags = [
        now - int(times[place]) for place in before if place >= len(times) * LEAST_KNOWN_SHARE and times[place] < now
    ]
    # Demand has a rhythm, so cut-offs fall on the weekday and hour at which the log ends, as the model's will.
    unit = next((unit for unit in (7 * DAY, DAY) if max(lags, default=0) > LEAST_OF_UNIT * unit * max(len(lags), 1)), 1)
    n_days = round((now - int(times[len(times) // 1000])) / DAY)  # but for a few stragglers
    if whole_days and unit < DAY and n_days >= LEAST_DAYS:
        unit, lags = DAY, [DAY * step for step in range(1, min(n_days // 2, MAX_WINDOWS) + 1)]
    cutoffs = sorted({now - max(round(lag / unit), 1) * unit for lag in lags}, reverse=True)
    cutoffs = [cutoff for cutoff in cutoffs if cutoff >= times[len(times) // 5]]
    clock = Clock(True, now, max((now - min(cutoffs, default=now)) // max(len(cutoffs), 1), 1))
    return clock, _cut_at(log, clock, cutoffs)


def _cut_at(log: EventLog, clock: Clock, times: list[int]) -> list[Window]:
    cutoffs = [Cutoff.at_time(log, time) for time in times]
    stops = [log.lengths, *(cutoff.lengths for cutoff in cutoffs)]
    return [
        Window(replace(clock, now=time), cutoff, stop, end)
        for time, cutoff, stop, end in zip(times, cutoffs, stops, [clock.now, *times], strict=False)
    ]


def _by_place(log: EventLog, clock: Clock, floor: Tensor) -> list[Window]:
    """Each user's last events past `floor`, for a log whose times cannot be cut. Newest first."""
    known = [torch.maximum(log.lengths - step * clock.horizon, floor) for step in range(MAX_WINDOWS + 1)]
    windows = [Window(clock, Cutoff.at_lengths(log, start), stop) for stop, start in pairwise(known)]
    return [window for window in windows if len(window.users())]
