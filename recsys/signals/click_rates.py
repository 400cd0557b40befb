"""What a click log says of each item and user as of a moment: the signals of the ranker that predicts clicks."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from recsys.data.features import Features
from recsys.data.log import EventLog
from recsys.signals.factors import low_rank
from recsys.tensors.containers import Tensors
from recsys.tensors.decay import half_life_weights
from recsys.tensors.ragged import lookup, sum_by

RANK_BANDS = (2, 6, 16)  # factors, strongest first; each band is one signal, as the weak ones are mostly noise
ITEM_SHRINKAGE, USER_SHRINKAGE, TOKEN_SHRINKAGE = 0.5, 0.7, 5.0  # the precision of each prior, on the logit scale
ROUNDS = 6


@dataclass(frozen=True)
class ClickRates(Tensors):
    """An item's rate is taken net of who saw it, so being shown to eager users does not flatter it."""

    signals: Tensor  # [N + 1, S], beginning with the item's logit; the last row is for an item never shown
    factors: Tensor  # [N, R], of what the rates leave unexplained

    @classmethod
    def of(cls, shown: EventLog, progress: Tensor, features: Features, seed: int) -> Self:
        """`shown` has labels for grades. `progress` runs from 0 to 1 over its events."""
        n_items, label = len(features.tokens), shown.grade
        overall = ((label.sum() + 1) / (len(label) + 2)).logit()
        item, user = label.new_zeros(n_items + 1), label.new_zeros(shown.n_users)
        for _ in range(ROUNDS):
            item = newton_step(item, shown.item, overall + lookup(user, shown.user), label, ITEM_SHRINKAGE)
            user = newton_step(user, shown.user, overall + lookup(item, shown.item), label, USER_SHRINKAGE)
        chance = torch.sigmoid(overall + lookup(item, shown.item) + lookup(user, shown.user))
        surprise, doubt = label - chance, chance * (1 - chance)

        ages = 1 - progress / progress.max().clamp(min=1e-9) if len(label) else progress
        recency = half_life_weights(ages, (1e9, 0.15, 0.02))
        counts, surprises, doubts = (
            sum_by(shown.item, recency * values[:, None], n_items + 1)
            for values in (torch.ones_like(label), surprise, doubt)
        )
        certainty = doubts[:, 0] / (doubts[:, 0] + ITEM_SHRINKAGE)
        typical = counts.sum(dim=0).clamp(min=1e-9) / (counts[:, 0] > 0).sum().clamp(min=1)
        mean_user = sum_by(shown.item, lookup(user, shown.user), n_items + 1) / (counts[:, 0] + 3)
        like_items = functional.pad(_by_attributes(item[:-1], certainty[:-1], features), (0, 1))
        columns = [overall + item, certainty, like_items, like_items * (1 - certainty), mean_user]
        shifts = surprises[:, 1:] / (doubts[:, 1:] + ITEM_SHRINKAGE)
        signals = torch.cat([torch.stack(columns, dim=1), shifts, (counts / typical + 0.05).log()], dim=1)
        per_item = lookup(counts[:, 0], shown.item)
        values = surprise * (lookup(shown.lengths, shown.user) + 20.0).rsqrt() * (per_item + 20).rsqrt()
        factors = low_rank(shown.user, shown.item, values, (shown.n_users, n_items), sum(RANK_BANDS), seed)
        return cls(signals, factors)

    def padded(self, n_items: int) -> Self:
        n_new = n_items - len(self.factors)
        signals = torch.cat([self.signals, self.signals[-1:].expand(n_new, -1)])
        return type(self)(signals, functional.pad(self.factors, (0, 0, 0, n_new)))


def newton_step(effects: Tensor, owner: Tensor, rest: Tensor, label: Tensor, shrinkage: float) -> Tensor:
    """One step toward each owner's most likely shift of the logit."""
    chance = torch.sigmoid(rest + lookup(effects, owner))
    slope, curvature = sum_by(owner, torch.stack([label - chance, chance * (1 - chance)], dim=1), len(effects)).unbind(
        1
    )
    return effects + ((slope - shrinkage * effects) / (curvature + shrinkage)).clamp(-1, 1)


def _by_attributes(effects: Tensor, certainty: Tensor, features: Features) -> Tensor:
    """[N]: the mean effect of the other items with each item's tokens, which is all that a new item has."""
    if not features.tokens.shape[1]:
        return torch.zeros_like(effects)
    tokens, n_tokens = features.tokens.long(), int(features.tokens.max()) + 1
    own_sum, own_mass = features.weights * effects[:, None], features.weights.square() * certainty[:, None]
    sums, masses = (sum_by(tokens.flatten(), part.flatten(), n_tokens)[tokens] - part for part in (own_sum, own_mass))
    return (features.weights * sums / (masses + TOKEN_SHRINKAGE)).sum(dim=1)
