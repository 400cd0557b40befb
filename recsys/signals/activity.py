"""How active a user is."""

from dataclasses import dataclass

import torch

from recsys.data.schema import Schema
from recsys.signals.batch import Batch
from recsys.signals.group import SignalGroup, SignalNames
from recsys.signals.registry import register
from recsys.tensors.decay import FOREVER, at_each, half_life_weights
from recsys.tensors.named import NamedColumns
from recsys.tensors.ragged import sum_by

HALF_LIVES = (0.25, 2.0, FOREVER)  # in horizons
COUNTS = (*at_each("events", HALF_LIVES), *at_each("baskets", HALF_LIVES))


@register
@dataclass(frozen=True)
class Activity(SignalGroup):
    name = "activity"

    @classmethod
    def names(cls, schema: Schema) -> SignalNames:
        return SignalNames(user=(*COUNTS, "last_age", "is_new"))

    def user_signals(self, batch: Batch) -> NamedColumns:
        history = batch.queries.history
        ages = batch.clock.ages(history)
        lately = half_life_weights(ages, HALF_LIVES)
        counts = torch.cat([lately, lately * history.starts_basket[:, None]], dim=1)
        return NamedColumns.join(
            (COUNTS, sum_by(history.user, counts, history.n_users).log1p()),
            (("last_age",), history.latest(ages, 1, 0).log1p()),
            (("is_new",), history.lengths[:, None] == 0),
        )
