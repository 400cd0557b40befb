"""Whether an item without events has just been launched, or is one that nobody wants."""

from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from recsys.data.availability import listing_times
from recsys.data.schema import Schema
from recsys.ingest.times import DAY, NEVER
from recsys.signals.arrivals import Arrivals
from recsys.signals.batch import Batch, CandidateItems
from recsys.signals.group import SignalGroup, SignalNames
from recsys.signals.registry import register
from recsys.signals.statistics import Observations
from recsys.tensors.named import NamedColumns
from recsys.tensors.ragged import lookup

DORMANCY = "dormancy.log_odds"
LEAST_WAKING_SHARE = 0.05  # per horizon


@register
@dataclass(frozen=True)
class Dormancy(SignalGroup):
    """A backtest cannot learn this, as no table says which items without events were on offer in the past."""

    name = "dormancy"
    formats: ClassVar = {"log_odds": (torch.float32, 1)}

    log_odds: Tensor  # [N]: by which its chance falls short of that of an item launched this moment

    @classmethod
    def names(cls, schema: Schema) -> SignalNames:
        return SignalNames(blend=("log_odds",) if schema.has_catalogue else ())

    @classmethod
    def count(cls, observed: Observations) -> Self:
        clock, data = observed.clock, observed.data
        counts = torch.zeros(2 * observed.n_items, dtype=torch.long)
        for log in (shard.everybody for shard in observed.shards()):
            counts += torch.bincount(2 * log.item + (clock.ages(log) < 1), minlength=len(counts))
        earlier, recent = counts.view(-1, 2).to(observed.device).unbind(1)
        listed, is_idle = (
            listing_times(data.items, data.schema.launch_column).to(observed.device),
            recent + earlier == 0,
        )
        # Each event that an average item would have had since it was listed speaks against it.
        waited = (clock.now - min(clock.horizon, DAY) - listed).clamp(min=0) / clock.horizon * clock.timed
        missed = waited * recent.sum() / (recent > 0).sum().clamp(min=1)
        # Of those that came nobody knows when, as many will wake as did in the last horizon.
        n_undated = (is_idle & (listed == NEVER) & data.items.in_catalogue.to(observed.device)).sum()
        waking = (((recent > 0) & (earlier == 0)).sum() / n_undated.clamp(min=1)).clamp(LEAST_WAKING_SHARE, 1)
        log_odds = torch.where(listed == NEVER, -waking.log(), missed.clamp(max=1 / LEAST_WAKING_SHARE).log1p())
        return cls(log_odds * is_idle)

    def caught_up(self, arrivals: Arrivals) -> Self:
        return type(self)(self.log_odds.index_fill(0, arrivals.after.item, 0))

    def blend_signals(self, batch: Batch, candidates: CandidateItems) -> NamedColumns:
        return NamedColumns(("log_odds",), lookup(self.log_odds, candidates.rows)[:, :, None])
