"""How old an item is at the time of the request, by each of its dates."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from recsys.data.schema import Schema
from recsys.ingest.times import DAY, NEVER
from recsys.signals.batch import Batch, CandidateItems
from recsys.signals.group import TASKS, SignalGroup, SignalNames
from recsys.signals.registry import register
from recsys.signals.statistics import Observations
from recsys.tensors.named import NamedColumns
from recsys.tensors.ragged import lookup

OLDEST_DAYS = 100_000  # an item without a date is that old
LINEAR_DAYS = 0.25  # the signal is about linear up to this age, and logarithmic beyond


@register
@dataclass(frozen=True)
class Ages(SignalGroup):
    name = "ages"
    tasks = TASKS
    is_saved = False

    dates: Tensor  # [N, date features]

    @classmethod
    def names(cls, schema: Schema) -> SignalNames:
        dates = (feature.name for feature in schema.item_features.features if feature.type == "date")
        return SignalNames(pair=tuple(dates) if schema.timed else ())

    @classmethod
    def count(cls, observed: Observations) -> Self:
        columns = [observed.data.items.attributes[name] for name in cls.names(observed.data.schema).pair]
        dates = np.stack([column.fill_null(NEVER).to_numpy() for column in columns], axis=1)
        return cls(torch.from_numpy(dates).to(observed.device))

    def pair_signals(self, batch: Batch, candidates: CandidateItems) -> NamedColumns:
        now = candidates.now[:, :, None] if isinstance(candidates.now, Tensor) else candidates.now
        days = ((now - lookup(self.dates, candidates.rows)) / DAY).clamp_(max=OLDEST_DAYS)
        return NamedColumns(self.names(batch.schema).pair, days.div_(LINEAR_DAYS).asinh_())
