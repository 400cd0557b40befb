"""The signals of the ranker that predicts clicks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from recsys.data.features import Features
from recsys.data.log import EventLog
from recsys.ranking.inputs import RankerInputs
from recsys.signals.attributes import Attributes
from recsys.signals.click_rates import RANK_BANDS, ROUNDS, USER_SHRINKAGE, ClickRates, newton_step
from recsys.tensors.decay import half_life_weights
from recsys.tensors.ragged import lookup, sum_by
from recsys.tensors.slots import Slots

RECENT_EVENTS = 512
HALF_LIVES = (4.0, 1000.0)  # in events


@dataclass(frozen=True)
class ClickSignals:
    rates: ClickRates
    attributes: Attributes
    history_length: int

    def requests(self, shown: EventLog, features: Features, candidates: Tensor, now: Tensor | int) -> RankerInputs:
        """`shown` is what each of B users was shown before. `candidates` are distinct within a row."""
        # E recent events, T half-lives
        item, recent, n_users = candidates.clamp(min=0), shown.recent(RECENT_EVENTS), len(candidates)
        expected = lookup(self.rates.signals[:, 0], recent.item)
        eagerness = expected.new_zeros(n_users)
        for _ in range(ROUNDS):
            eagerness = newton_step(eagerness, recent.user, expected, recent.grade, USER_SHRINKAGE)
        surprise = recent.grade - torch.sigmoid(expected + lookup(eagerness, recent.user))
        recency = half_life_weights(recent.steps_back, HALF_LIVES)
        totals = sum_by(recent.user, recency, n_users)
        surprises = recency * surprise[:, None] / (lookup(totals, recent.user) + 3).sqrt()  # [E, T]
        shares = recency * recent.grade[:, None]
        clicks = sum_by(recent.user, shares, n_users)
        shares = shares / (lookup(clicks, recent.user) + 1)

        tastes = sum_by(recent.user, surprises[:, 1:] * lookup(self.rates.factors, recent.item), n_users)
        matches = (lookup(self.rates.factors, item) * tastes[:, None]).split(list(RANK_BANDS), dim=2)
        of_item = lookup(self.rates.signals, item)
        own = torch.stack([torch.ones_like(surprise), recent.grade, surprise], dim=1)
        pair = [
            of_item,
            torch.stack([band.sum(dim=2) for band in matches], dim=2).asinh(),
            self.attributes.shared(recent, torch.cat([surprises, shares], dim=1), item),
            Slots(candidates, len(self.rates.factors)).spread(recent.user, recent.item, own).asinh(),
            self.attributes.ages(item, now),
        ]
        user = [eagerness[:, None], sum_by(recent.user, surprises, n_users), totals.log1p(), clicks.log1p()]
        clicked = recent.keep(recent.grade > 0)
        return RankerInputs(
            features,
            expected.new_zeros(n_users, 0),
            clicked.latest(clicked.item, self.history_length, -1),
            torch.cat([*user, shown.lengths[:, None] == 0], dim=1),
            candidates,
            of_item[:, :, 0] + eagerness[:, None],
            torch.cat(pair, dim=2).masked_fill_(candidates[:, :, None] < 0, 0),
        )
