"""When a log ends, though a few of its rows may be dated far beyond the rest."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from recsys.data.turnover import Turnover
from recsys.ingest.times import ALWAYS, DAY, HOUR, wall_clock
from recsys.tensors.keys import in_order

ZONE_AHEAD = 14 * HOUR  # a time without a zone is read as UTC, so it may be this far in the future
USUAL_EVENTS = 100_000  # the latest, from which the log's usual pace is taken
STRAGGLERS_ONE_IN, MOST_STRAGGLERS = 20, 1000  # and one more for each thousand events
WHOLE_UP_TO, TIME_SAMPLE = 1_000_000, 200_000  # events
SPARSENESS = 10  # stragglers come this many times more slowly than usual
LONG_PAUSE = 2  # times the third longest: one outage or holiday does not make such pauses usual
MOST_PATIENCE, PATIENCE_PER_TURNOVER = 60 * DAY, 1 / 16


@dataclass(frozen=True)
class Timeline:
    """As much of a log's times as tells when it ends."""

    times: Tensor  # all of them, or in a long log the latest
    n_earlier: int = 0  # that are left out
    sample: Tensor | None = None  # of all, if any are

    @classmethod
    def of(cls, *columns: Tensor) -> Self:
        if (count := sum(map(len, columns))) <= WHOLE_UP_TO:
            return cls(torch.cat(columns))
        step = count // TIME_SAMPLE + 1
        sample = torch.cat([times[::step] for times in columns])
        past, n_wanted = in_order(sample[sample <= _present(sample)]), 2 * (_most_stragglers(count) + USUAL_EVENTS)
        since = past[-min(n_wanted // step, len(past))]
        latest = torch.cat([times[times >= since] for times in columns])
        return cls(latest, count - len(latest), sample)

    def plus(self, *columns: Tensor) -> Self:
        return replace(self, times=torch.cat([self.times, *columns]))

    def end(self, turnover: Turnover | None = None) -> int:
        """The last event's time, passing over the future, and over stragglers that follow a long pause.

        No pause is long unless it outlasts a quarter of the log or two months; or on a catalogue that turns over
        within days, minutes to hours, as one row that far ahead would outweigh every trend.
        """
        if not len(self.times):
            return 0
        sample = self.times if self.sample is None else self.sample
        times, sample = (values[values <= _present(sample)] for values in (self.times, sample))
        most = _most_stragglers(len(times) + self.n_earlier)
        latest = in_order(times)[-most - USUAL_EVENTS :].flip(0).double()  # newest first
        usual = latest[most : len(latest) - len(latest) // STRAGGLERS_ONE_IN]  # the oldest may be misdated too
        if not most or usual[0] == usual[-1]:
            return int(times.max())
        pauses, span = -usual.diff(), usual[0] - float(sample.kthvalue(len(sample) // 1000 + 1).values)
        patience = turnover.time * PATIENCE_PER_TURNOVER if turnover and turnover.is_within_days else MOST_PATIENCE
        long_pause = max(LONG_PAUSE * pauses.topk(min(3, len(pauses))).values[-1], min(patience, span / 4))
        # For each number of stragglers: how many more there could have been in their time.
        room = (latest[0] - latest[1 : most + 1]) / (SPARSENESS * pauses.mean()) - torch.arange(1, most + 1)
        room[-latest[: most + 1].diff() <= long_pause] = 0
        return int(latest[room.argmax() + 1 if room.max() > 0 else 0])


def latest_time(times: Tensor, turnover: Turnover | None = None) -> int:
    return Timeline.of(times).end(turnover)


def _present(times: Tensor) -> int:
    """No real event is later. A log that is mostly in the future is a simulation."""
    now = wall_clock() + ZONE_AHEAD
    return now if (times <= now).float().mean() > 0.5 else ALWAYS


def _most_stragglers(count: int) -> int:
    return min(count // STRAGGLERS_ONE_IN + (count > 2), MOST_STRAGGLERS + count // 1000)
