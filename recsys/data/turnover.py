"""How fast demand moves on from one item to the next: in hours on a news site, and never for furniture."""

from dataclasses import dataclass

import numpy as np
import torch

from recsys.data.log import EventLog
from recsys.ingest.times import DAY

LEAST_EVENTS, SAMPLE = 1000, 50_000
LEAST_LAG = 8  # events
LEAST_MATCHES = 300  # for a chance to be trusted as the highest
FADED = 1 / 6  # where the chance never falls this far, the same items stay popular
TURNOVERS_TO_LIVE = 4  # before and after an item's median event


@dataclass(frozen=True)
class Turnover:
    """After this long, two users are half as likely to take the same item as two who come at once."""

    time: int
    events: int  # that come in that time, on average

    @property
    def is_within_days(self) -> bool:
        """Then a nightly list is stale before the next."""
        return self.time < 2 * DAY

    @property
    def hold(self) -> int:
        """How long a list can be left."""
        return self.time // 4 if self.is_within_days else self.time


def measure_turnover(log: EventLog) -> Turnover | None:
    """`log` has timestamps. None where what is popular stays so for most of it."""
    log = log.keep(log.first_touches()[0])
    if (n_events := len(log)) < LEAST_EVENTS:
        return None
    times, order = log.time.sort(stable=True)
    # In this order, an item's events within some span are found by two binary searches.
    keys = (log.item[order] * n_events + torch.arange(n_events)).sort().values
    sample = keys[:: n_events // SAMPLE + 1].contiguous()
    lags = [lag for step in reversed(range(2, 40)) if (lag := n_events >> step) >= LEAST_LAG]
    matches, chances = np.zeros((2, len(lags)))
    for at, lag in enumerate(lags):
        asked = sample[sample % n_events + 2 * lag < n_events]
        matches[at] = (torch.searchsorted(keys, asked + 2 * lag) - torch.searchsorted(keys, asked + lag)).sum()
        chances[at] = matches[at] / (lag * len(asked))
    peak = int((chances * (matches >= LEAST_MATCHES)).argmax())
    falling, log_lags = np.minimum.accumulate(chances[peak:]), np.log(lags[peak:])
    halved = np.interp(-chances[peak] / 2, -falling, log_lags)
    if matches[peak] < LEAST_MATCHES or falling[-1] > FADED * chances[peak]:
        return None
    events = 1.5 * float(np.exp(halved))  # the middle of its span
    # A few flash sales make such a curve too. Most of the demand must be that short-lived.
    counts = (keys // n_events).unique_consecutive(return_counts=True)[1]
    medians = keys[counts.cumsum(0) - 1 - counts // 2].repeat_interleave(counts)
    if (keys - medians)[keys != medians].abs().median() > TURNOVERS_TO_LIVE * events:
        return None
    edge = n_events // 100
    pace = int(times[-1 - edge] - times[edge]) / (n_events - 2 * edge)
    return Turnover(round(events * pace), round(events)) if events * pace >= 1 else None
