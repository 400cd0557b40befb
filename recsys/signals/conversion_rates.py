"""How often interest in an item ends in the goal, and how many of its users are at each step of the way."""

from dataclasses import dataclass
from functools import reduce
from typing import ClassVar, Self

import torch
from torch import Tensor

from recsys.data.schema import Schema
from recsys.data.store import EventStore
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
STEPS = ("shown", "met", "touched", "viewed", "intended", "rejected", "reached", "reached_by_view", "reached_by_intent")
TOTALS = (*GOAL_USERS, *OPEN_USERS, *STEPS)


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
        totals = reduce(torch.add, (_users(shard.to(observed.device), observed) for shard in observed.shards()))
        users = NamedColumns(TOTALS, totals)
        signals = {
            **NamedColumns(GOAL_USERS + OPEN_USERS, users.select(GOAL_USERS + OPEN_USERS).log1p()),
            "touch_rate": _lift(users["reached"], users["touched"]),
            "intent_rate": _lift(users["reached_by_intent"], users["intended"]),
            "view_rate": _lift(users["reached_by_view"], users["viewed"]),
            "shown_rate": _lift(users["reached"], users["touched"] + users["shown"]),
            "rejection_rate": _lift(users["rejected"], users["met"]),
        }
        return cls(NamedColumns.of(signals).select(BLENDED + OTHERS))

    def blend_signals(self, batch: Batch, candidates: CandidateItems) -> NamedColumns:
        return NamedColumns(BLENDED + OTHERS, lookup(self.signals, candidates.rows))

    pair_signals = blend_signals


def _users(store: EventStore, observed: Observations) -> Tensor:
    """[N, TOTALS]. A user counts once per item."""
    log, shown, n_items = store.interactions.log, store.unclicked.log, observed.n_items
    order, pair, last = log.by_pair()
    recency = half_life_weights(lookup(observed.clock.ages(log), last), HALF_LIVES)

    def any_event(wanted: Tensor) -> Tensor:
        return sum_by(pair, lookup(wanted, order), len(last))

    reached, touched = any_event(has_bit(log.code, GOAL)), any_event(log.grade > 0)
    intended, viewed, rejected = (any_event(is_kind(log.code, kind)) for kind in ("intent", "view", "rejection"))
    by_pair = {
        **NamedColumns(GOAL_USERS, recency * reached[:, None]),
        **NamedColumns(OPEN_USERS, recency * (intended & ~reached)[:, None]),
        "reached": reached,
        "touched": touched,
        "intended": intended,
        "reached_by_intent": reached & intended,
        "viewed": viewed,
        "reached_by_view": reached & viewed,
        "rejected": rejected,
        "met": touched | rejected,
    }
    totals = {name: sum_by(lookup(log.item, last), values.float(), n_items) for name, values in by_pair.items()}
    totals["shown"] = torch.bincount(split_key(pair_key(shown.user, shown.item).unique())[1], minlength=n_items)
    return NamedColumns.of(totals).select(TOTALS)


def _lift(successes: Tensor, trials: Tensor) -> Tensor:
    """The log of each item's rate over the overall one."""
    overall = (successes.sum() + 1) / (trials.sum() + 1)
    return ((successes / overall + SHRINKAGE) / (trials + SHRINKAGE)).log()
