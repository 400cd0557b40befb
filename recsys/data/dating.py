"""When a log ends, though a few of its rows may be dated far beyond the rest."""

import torch
from torch import Tensor

from recsys.data.turnover import Turnover
from recsys.ingest.times import DAY, HOUR, wall_clock

ZONE_AHEAD = 14 * HOUR  # a time without a zone is read as UTC, so it may be this far in the future
USUAL_EVENTS = 100_000  # the latest, from which the log's usual pace is taken
STRAGGLERS_ONE_IN, MOST_STRAGGLERS = 20, 1000  # and one more for each thousand events
SPARSENESS = 10  # stragglers come this many times more slowly than usual
LONG_PAUSE = 2  # times the third longest: one outage or holiday does not make such pauses usual
MOST_PATIENCE, PATIENCE_PER_TURNOVER = 60 * DAY, 1 / 16


def latest_time(times: Tensor, turnover: Turnover | None = None) -> int:
    """The last event's time, passing over the future, and over stragglers that follow a long pause.

    No pause is long unless it outlasts a quarter of the log or two months; or on a catalogue that turns over
    within days, minutes to hours, as one row that far ahead would outweigh every trend.
    """
    if not len(times):
        return 0
    # A wholly future log is a simulation.
    if (past := times <= wall_clock() + ZONE_AHEAD).float().mean() > 0.5:
        times = times[past]
    most = min(len(times) // STRAGGLERS_ONE_IN + (len(times) > 2), MOST_STRAGGLERS + len(times) // 1000)
    latest = times.topk(min(most + USUAL_EVENTS, len(times))).values.double()  # newest first
    usual = latest[most : len(latest) - len(latest) // STRAGGLERS_ONE_IN]  # the oldest may be misdated too
    if not most or usual[0] == usual[-1]:
        return int(times.max())
    pauses, span = -usual.diff(), usual[0] - float(times.kthvalue(len(times) // 1000 + 1).values)
    patience = turnover.time * PATIENCE_PER_TURNOVER if turnover and turnover.is_within_days else MOST_PATIENCE
    long_pause = max(LONG_PAUSE * pauses.topk(min(3, len(pauses))).values[-1], min(patience, span / 4))
    # For each number of stragglers: how many more there could have been in their time.
    room = (latest[0] - latest[1 : most + 1]) / (SPARSENESS * pauses.mean()) - torch.arange(1, most + 1)
    room[-latest[: most + 1].diff() <= long_pause] = 0
    return int(latest[room.argmax() + 1 if room.max() > 0 else 0])
