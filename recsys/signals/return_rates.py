"""Whether people come back to an item once they have converted on it: to milk, but not to a fridge."""

from dataclasses import dataclass
from functools import reduce
from typing import ClassVar, Self

import torch
from torch import Tensor

from recsys.data.features import Features
from recsys.data.schema import Schema
from recsys.data.store import EventStore
from recsys.signals.batch import Batch, CandidateItems
from recsys.signals.group import SignalGroup, SignalNames
from recsys.signals.own_items import UserItems
from recsys.signals.registry import register
from recsys.signals.statistics import Observations
from recsys.tensors.named import NamedColumns
from recsys.tensors.ragged import lookup, sum_by

# An item's rate is shrunk toward that of the items like it, as if by some more customers. Where few people come back to
# anything, it takes the most evidence, and a higher rate.
LEAST_SHRINKAGE, MOST_SHRINKAGE = 0.3, 10.0
LEAST_RATE, LEAST_RATE_WITHOUT_REPEATS = 0.05, 0.2
TOKEN_SHRINKAGE = 10.0  # customers
SURE = 50.0  # customers, beyond which one item does not count for more in the rates of its attributes


@register
@dataclass(frozen=True)
class ReturnRates(SignalGroup):
    name = "return_rates"
    formats: ClassVar = {"rates": (torch.float32, 1), "comes_back": (torch.bool, 1)}

    rates: Tensor  # [N]: the share of an item's customers who convert on it again, given time
    comes_back: Tensor  # [N]

    @classmethod
    def names(cls, schema: Schema) -> SignalNames:
        return SignalNames(pair=("rate",) if schema.offers_own_items else ())

    @classmethod
    def count(cls, observed: Observations) -> Self:
        def customers_of(store: EventStore) -> UserItems:
            return UserItems.of(store.interactions.log.to(observed.device).goal_events().final_events(), observed.clock)

        waits, repeats = _waits(customers_of(observed.store)), observed.data.schema.repeats
        totals = (_returns(customers_of(shard), waits, observed.n_items) for shard in observed.shards())
        returns, customers = reduce(torch.add, totals).unbind()
        prior = _by_attributes(returns, customers, observed.data.items.features.to(observed.device))
        shrinkage = _shrinkage(returns, customers, prior) if repeats else MOST_SHRINKAGE
        rates = (returns + shrinkage * prior) / (customers + shrinkage)
        return cls(rates, rates >= (LEAST_RATE if repeats else LEAST_RATE_WITHOUT_REPEATS))

    def padded(self, n_items: int, schema: Schema) -> Self:
        n_new = (0, n_items - len(self.rates))
        rates = torch.constant_pad_nd(self.rates, n_new, float(self.rates.median()))
        return type(self)(rates, torch.constant_pad_nd(self.comes_back, n_new, schema.repeats))

    def pair_signals(self, batch: Batch, candidates: CandidateItems) -> NamedColumns:
        return NamedColumns(("rate",), lookup(self.rates, candidates.rows).sqrt()[:, :, None])


def _waits(pairs: UserItems) -> Tensor:
    """In order: how long those who came back took."""
    returned = pairs.visits > 1
    return (pairs.first_age - lookup(pairs.ages, pairs.order[pairs.offsets[:-1] + returned]))[returned].sort().values


def _returns(pairs: UserItems, waits: Tensor, n_items: int) -> Tensor:
    """[2, N]: those who came back, and all customers. One counts by how many would have come back by now."""
    returned = pairs.visits > 1
    had_time = (torch.searchsorted(waits, pairs.first_age, right=True) + 1) / (len(waits) + 1)
    return torch.stack(
        [sum_by(pairs.item, part, n_items) for part in (returned.float(), had_time.masked_fill(returned, 1))]
    )


def _by_attributes(returns: Tensor, customers: Tensor, features: Features) -> Tensor:
    """[N]: the rate of the other items that share each item's tokens. A token counts by how much it tells."""
    overall = returns.sum() / customers.sum().clamp(min=1)
    if not features.tokens.shape[1]:
        return overall.expand_as(returns)
    share = (SURE / customers.clamp(min=SURE))[:, None] * features.weights.clamp(min=0)
    tokens, n_tokens = features.tokens.long(), int(features.tokens.max()) + 1
    others_returns, others_customers = (
        sum_by(tokens.flatten(), own.flatten(), n_tokens)[tokens] - own
        for own in (share * returns[:, None], share * customers[:, None])
    )
    rates = ((others_returns + TOKEN_SHRINKAGE * overall) / (others_customers + TOKEN_SHRINKAGE)).clamp(min=1e-4)
    # A colour has about the overall rate, and so must not outvote a category that has none or twice as much.
    telling = features.weights.clamp(min=0) * (rates / overall.clamp(min=1e-4)).log().square() + 1e-6
    return (telling * rates).sum(dim=1) / telling.sum(dim=1)


def _shrinkage(returns: Tensor, customers: Tensor, prior: Tensor) -> float:
    """By the beta-binomial's moments: the more items differ from their priors, the more their own rates count."""
    weight, variance = (customers > 1) / customers.clamp(min=1).square(), prior * (1 - prior)
    excess = ((returns - customers * prior).square() - customers * variance) @ weight
    correlation = excess / ((customers * (customers - 1) * variance) @ weight).clamp(min=1e-9)
    return float((1 / correlation.clamp(min=1e-3) - 1).clamp(LEAST_SHRINKAGE, MOST_SHRINKAGE))
