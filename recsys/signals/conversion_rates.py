"""How often interest in an item ends in the goal, and how many of its users are at each step of the way."""

from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from recsys.data.schema import Schema
from recsys.ingest.kinds import GOAL, has_bit, is_kind
from recsys.signals.batch import Batch, CandidateItems
from recsys.signals.group import SignalGroup, SignalNames
from recsys.signals.registry import register
from recsys.signals.statistics import Observations
from recsys.tensors.decay import FOREVER, at_each, half_life_weights
from recsys.tensors.keys import pair_key, split_key
from recsys.tensors.named import NamedColumns, Names
from recsys.tensors.ragged import lookup, sum_by

HALF_LIVES = (0.5, 4.0, FOREVER)  # in horizons
SHRINKAGE = 5.0  # users, toward the overall rate
GOAL_USERS, OPEN_USERS = at_each("goal_users", HALF_LIVES), at_each("open_intents", HALF_LIVES)
BLENDED = (*GOAL_USERS, "touch_rate")
OTHERS = (*OPEN_USERS, "intent_rate", "view_rate", "shown_rate", "rejection_rate")


@register
@dataclass(frozen=True)
class ConversionRates(SignalGroup):
    name = "conversion_rates"
    formats: ClassVar = {"signals": (torch.float32, 2)}

    signals: Tensor  # [N, S], named by `layout`; all are 0 for an item without events

    @classmethod
    def names(cls, schema: Schema) -> SignalNames:
        return SignalNames(BLENDED, OTHERS) if schema.has_funnel else SignalNames()

    @classmethod
    def layout(cls, schema: Schema) -> Names:
        return BLENDED + OTHERS

    @classmethod
    def count(cls, observed: Observations) -> Self:
        """A user counts once per item."""
        log, n_items = observed.log, observed.n_items
        order, pair, last = log.by_pair()
        item, recency = lookup(log.item, last), half_life_weights(lookup(observed.clock.ages(log), last), HALF_LIVES)

        def any_event(wanted: Tensor) -> Tensor:
            return sum_by(pair, lookup(wanted, order), len(last))

        def users(wanted: Tensor) -> Tensor:
            return sum_by(item, wanted.float(), n_items)

        reached, touched = any_event(has_bit(log.code, GOAL)), any_event(log.grade > 0)
        intended, viewed, rejected = (any_event(is_kind(log.code, kind)) for kind in ("intent", "view", "rejection"))
        shown = observed.store.unclicked.log.to(observed.device)
        shown_to = torch.bincount(split_key(pair_key(shown.user, shown.item).unique())[1], minlength=n_items)
        signals = {
            **NamedColumns(GOAL_USERS, users(recency * reached[:, None]).log1p()),
            **NamedColumns(OPEN_USERS, users(recency * (intended & ~reached)[:, None]).log1p()),
            "touch_rate": _lift(users(reached), users(touched)),
            "intent_rate": _lift(users(reached & intended), users(intended)),
            "view_rate": _lift(users(reached & viewed), users(viewed)),
            "shown_rate": _lift(users(reached), users(touched) + shown_to),
            "rejection_rate": _lift(users(rejected), users(touched | rejected)),
        }
        return cls(NamedColumns.of(signals).select(BLENDED + OTHERS))

    def blend_signals(self, batch: Batch, candidates: CandidateItems) -> NamedColumns:
        return NamedColumns(BLENDED + OTHERS, lookup(self.signals, candidates.rows))

    pair_signals = blend_signals


def _lift(successes: Tensor, trials: Tensor) -> Tensor:
    """The log of each item's rate over the overall one."""
    overall = (successes.sum() + 1) / (trials.sum() + 1)
    return ((successes / overall + SHRINKAGE) / (trials + SHRINKAGE)).log()
