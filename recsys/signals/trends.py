"""What is hot among the latest events, and whom it appeals to.

An article peaks before the towers or co-visitation have heard of it. But its first readers have histories, and those
say who else will want it.
"""

from dataclasses import dataclass, replace
from functools import reduce
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

from recsys.data.log import EventLog
from recsys.data.schema import Schema
from recsys.ingest.times import NEVER
from recsys.signals.arrivals import Arrivals
from recsys.signals.batch import Batch, CandidateItems
from recsys.signals.group import SignalGroup, SignalNames
from recsys.signals.registry import register
from recsys.signals.statistics import Observations
from recsys.tensors.decay import at_each, half_life_weights
from recsys.tensors.keys import in_order
from recsys.tensors.named import NamedColumns
from recsys.tensors.ragged import lookup, spans, sum_by, true_at

LATEST_EVENTS = (2000, 60_000)  # the least and the most; between them, as many as come in a turnover
HALF_LIVES = (1 / 128, 1 / 32, 1 / 8)  # as shares of those. Counted in events, they are as steady by night as by day.
LEAST_SHARE = 1e-3
N_HOT, N_TELLING = 64, 32_768  # items that get an audience, and items that tell who belongs to one
HISTORY_EVENTS = 64
LIFT_SHRINKAGE = 0.3  # users
SHARES = at_each("share", HALF_LIVES)
OF_ITEM = (*SHARES, "user_activity")
OF_PAIR = ("mean_lift", "lift", "like_activity")


@register
@dataclass(frozen=True)
class Trends(SignalGroup):
    name = "trends"
    formats: ClassVar = {
        "signals": (torch.float32, 2),
        "places": (torch.int32, 2),
        "lifts": (torch.float16, 2),
        "since": (torch.int64, 1),
    }

    signals: Tensor  # [N, S], named by OF_ITEM
    places: Tensor  # [N, 2]: each item's row and column in `lifts`, or 0, where there are only zeros
    lifts: Tensor  # the log of how much likelier a user of the row's item is to take the column's hot one
    since: Tensor  # [1]: the time of the oldest event that counts

    @classmethod
    def names(cls, schema: Schema) -> SignalNames:
        return SignalNames(blend=OF_ITEM + OF_PAIR if schema.turnover else ())

    @classmethod
    def count(cls, observed: Observations) -> Self:
        # Twice as many as are needed, since a user's repeats will count once.
        enough = 2 * _n_latest(observed.data.schema)
        logs = (shard.everybody for shard in observed.shards())
        log = reduce(lambda kept, more: _behind_latest(kept.with_users_of(more), enough), logs)
        log = _behind_latest(log, enough).to(observed.device)
        return cls._of(log, observed.n_items, observed.data.schema)

    def caught_up(self, arrivals: Arrivals) -> Self:
        return self._of(arrivals.active_since(int(self.since)), arrivals.n_items, arrivals.schema)

    @classmethod
    def _of(cls, log: EventLog, n_items: int, schema: Schema) -> Self:
        """`log` has the histories of at least those who are behind the latest events."""
        log = log.keep(log.grade > 0).recent(HISTORY_EVENTS)
        log = log.keep(torch.zeros_like(log.item, dtype=torch.bool).index_fill_(0, log.by_pair()[2], True))
        n_latest, times = _n_latest(schema), log.time.sort().values
        since = times[-n_latest:][:1] if len(times) else times.new_full((1,), NEVER)
        latest = log.keep(log.time >= since)
        n_later = len(times) - torch.searchsorted(times, latest.time, right=True)
        weights = half_life_weights(n_later / n_latest, HALF_LIVES) * latest.grade[:, None]
        counts = sum_by(latest.item, weights, n_items)
        shares = counts / counts.sum(dim=0).clamp(min=1e-9)

        activity, lasting = lookup(log.lengths, latest.user).log1p(), weights[:, -1]
        activity -= activity @ lasting / lasting.sum().clamp(min=1e-9)
        activity = sum_by(latest.item, activity * lasting, n_items) / (counts[:, -1] + 2)
        signals = torch.cat([(shares / LEAST_SHARE).log1p(), activity[:, None]], dim=1)
        return cls(signals, *_lifts(log, latest, shares.sum(dim=1)), since)

    def padded(self, n_items: int, schema: Schema) -> Self:
        rows = (0, 0, 0, n_items - len(self.signals))
        return replace(self, signals=functional.pad(self.signals, rows), places=functional.pad(self.places, rows))

    def has_rows_for(self, n_items: int) -> bool:
        in_range = (self.places >= 0) & (self.places < self.places.new_tensor(self.lifts.shape))
        return len(self.signals) == len(self.places) == n_items and len(self.since) == 1 and bool(in_range.all())

    def blend_signals(self, batch: Batch, candidates: CandidateItems) -> NamedColumns:
        history = batch.queries.liked.recent(HISTORY_EVENTS)
        rows = lookup(self.lifts, lookup(self.places, history.item)[:, 0]).float()
        columns = lookup(self.places, candidates.rows)[:, :, 1].long()
        lift, n_events = sum_by(history.user, rows, history.n_users).gather(1, columns), history.lengths[:, None]
        of_item = NamedColumns(OF_ITEM, lookup(self.signals, candidates.rows))
        of_pair = [lift / (n_events + 2), lift / (n_events + 2).sqrt(), of_item["user_activity"] * n_events.log1p()]
        return NamedColumns.join((OF_ITEM, of_item.tensor), (OF_PAIR, torch.stack(of_pair, dim=2)))


def _behind_latest(log: EventLog, count: int) -> EventLog:
    """The histories of the users who are behind that many of the latest likes."""
    if len(liked := log.time[log.grade > 0]) <= count:
        return log
    return log.histories(log.user[log.time >= in_order(liked)[-count]].unique())


def _n_latest(schema: Schema) -> int:
    assert schema.turnover
    return min(max(schema.turnover.events, LATEST_EVENTS[0]), LATEST_EVENTS[1])


def _lifts(log: EventLog, latest: EventLog, heat: Tensor) -> tuple[Tensor, Tensor]:
    """`Trends.places` and `Trends.lifts`. A user has each item once in `log`, of which `latest` is a part."""
    n_items, own = len(heat), torch.bincount(latest.item, minlength=len(heat))
    # How often each item is in the history behind one of the latest events, that event aside.
    exposure = sum_by(log.item, lookup(latest.lengths, log.user), n_items) - own
    (row, telling), (column, hot) = _numbered(exposure, N_TELLING), _numbered(heat, N_HOT)
    events = true_at(lookup(column, latest.item))
    users, taken = lookup(latest.user, events), lookup(latest.item, events)
    event, place = spans(lookup(log.offsets, users), lookup(log.lengths, users))
    had, taken = lookup(log.item, place), lookup(taken, event)
    cells = (lookup(row, had) * (len(hot) + 1) + lookup(column, taken))[had != taken]
    together = torch.bincount(cells, minlength=(len(telling) + 1) * (len(hot) + 1)).view(len(telling) + 1, -1)
    expected = (exposure[telling] / exposure.sum())[:, None] * together.sum(dim=0)[1:]
    lifts = ((together[1:, 1:] + LIFT_SHRINKAGE) / (expected + LIFT_SHRINKAGE)).log()
    lifts = functional.pad(lifts.masked_fill_(telling[:, None] == hot, 0), (1, 0, 1, 0))
    return torch.stack([row, column], dim=1).int(), lifts.half()


def _numbered(strength: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each item's number from 1 if it is among the strongest, or else 0; and those items."""
    items = true_at(strength > 0)
    items = items[strength[items].argsort(descending=True, stable=True)[:count]]
    numbers = torch.arange(1, len(items) + 1, device=items.device)
    return items.new_zeros(len(strength)).index_copy_(0, items, numbers), items
