"""What a click log says of each item and user as of a moment: the signals of the ranker that predicts clicks."""

from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

from recsys.data.features import Features
from recsys.data.log import EventLog
from recsys.data.schema import Schema
from recsys.data.splits import progress
from recsys.signals.attributes import by_field, shared_attributes
from recsys.signals.batch import Batch, CandidateItems
from recsys.signals.click_effects import ROUNDS, Effects, newton_step
from recsys.signals.factors import low_rank
from recsys.signals.group import SignalGroup, SignalNames
from recsys.signals.registry import register
from recsys.signals.statistics import Observations
from recsys.tensors.decay import FOREVER, at_each, half_life_weights
from recsys.tensors.named import NamedColumns, Names
from recsys.tensors.ragged import lookup, sum_by

RECENT_EVENTS = 512
USER_HALF_LIVES = (4.0, 1000.0)  # in events
ITEM_HALF_LIVES = (FOREVER, 0.15, 0.02)  # as shares of the log
RANK_BANDS = (2, 6, 16)  # factors, strongest first; each band is one signal, as the weak ones are mostly noise
TOKEN_SHRINKAGE = 5.0  # the precision of its prior, on the logit scale
DEGREE_SHRINKAGE = 20.0  # rows

ITEM_LOGIT, USER_LOGIT = "click_rates.item_logit", "click_rates.user_logit"
RATES = ("item_logit", "certainty", "by_attributes", "by_attributes_if_uncertain", "mean_user_logit")
SHIFTS, SHOWINGS = at_each("shift", ITEM_HALF_LIVES[1:]), at_each("showings", ITEM_HALF_LIVES)
OF_ITEM = RATES + SHIFTS + SHOWINGS
MATCHES = tuple(f"taste_{size}" for size in RANK_BANDS)
BY_ATTRIBUTE = at_each("surprise", USER_HALF_LIVES) + at_each("click_share", USER_HALF_LIVES)
EARLIER_SHOWINGS = ("own_showings", "own_clicks", "own_surprise")
USER_SURPRISES, USER_SHOWINGS, USER_CLICKS = (
    at_each(f"user_{stem}", USER_HALF_LIVES) for stem in ("surprise", "showings", "clicks")
)


@dataclass(frozen=True)
class RecentShowings:
    # E events, T half-lives
    log: EventLog  # with labels for grades
    user_logit: Tensor  # [B]: how much more they click than the items' rates predict
    surprise: Tensor  # [E]: the label, less its chance
    surprises: Tensor  # [E, T], by recency
    click_shares: Tensor  # [E, T]
    showings: Tensor  # [B, T]
    clicks: Tensor  # [B, T]

    @classmethod
    def of(cls, batch: Batch) -> Self:
        assert batch.queries.shown is not None
        log = batch.queries.shown.recent(RECENT_EVENTS)
        rates = batch.statistics[ClickRates]
        expected = lookup(rates.item_logits, log.item)
        user_logit = expected.new_zeros(log.n_users)
        for _ in range(ROUNDS):
            user_logit = newton_step(user_logit, log.user, expected, log.grade, rates.user_prior)
        surprise = log.grade - torch.sigmoid(expected + lookup(user_logit, log.user))
        recency = half_life_weights(log.steps_back, USER_HALF_LIVES)
        clicked = recency * log.grade[:, None]
        showings, clicks = sum_by(log.user, recency, log.n_users), sum_by(log.user, clicked, log.n_users)
        surprises = recency * surprise[:, None] / (lookup(showings, log.user) + 3).sqrt()
        return cls(log, user_logit, surprise, surprises, clicked / (lookup(clicks, log.user) + 1), showings, clicks)


@register
@dataclass(frozen=True)
class ClickRates(SignalGroup):
    """An item's rate is taken net of who saw it, so being shown to eager users does not flatter it."""

    name = "click_rates"
    tasks = ("clicks",)
    formats: ClassVar = {"signals": (torch.float32, 2), "factors": (torch.float16, 2), "user_prior": (torch.float32, 1)}

    signals: Tensor  # [N + 1, S], named by OF_ITEM; the last row is for an item never shown
    factors: Tensor  # [N, R], of what the rates leave unexplained
    user_prior: Tensor  # [1]: its precision

    @classmethod
    def names(cls, schema: Schema) -> SignalNames:
        by_attribute = by_field(schema.item_features.field_names, BY_ATTRIBUTE)
        user = ("user_logit", *USER_SURPRISES, *USER_SHOWINGS, *USER_CLICKS, "user_is_new")
        return SignalNames(pair=OF_ITEM + MATCHES + by_attribute + EARLIER_SHOWINGS, user=user)

    @classmethod
    def layout(cls, schema: Schema) -> Names:
        return OF_ITEM + MATCHES

    @classmethod
    def count(cls, observed: Observations) -> Self:
        effects, n_items = observed.once(Effects.of), observed.n_items
        shown, item, user, surprise = effects.shown.log, effects.item, effects.user, effects.surprise
        label, shrinkage = shown.grade, effects.priors.item
        place = progress(shown, observed.data.schema.timed)
        recency = half_life_weights(1 - place / place.max().clamp(min=1e-9) if len(label) else place, ITEM_HALF_LIVES)
        counts, surprises, doubts = (
            sum_by(shown.item, recency * values[:, None], n_items + 1)
            for values in (torch.ones_like(label), surprise, effects.doubt)
        )
        ever, all_doubt = counts[:, 0], doubts[:, 0]
        certainty = all_doubt / (all_doubt + shrinkage)
        typical = counts.sum(dim=0).clamp(min=1e-9) / (ever > 0).sum().clamp(min=1)
        features = observed.data.items.features.to(observed.device)
        by_attributes = functional.pad(_by_attributes(item[:-1], certainty[:-1], features), (0, 1))
        signals = {
            "item_logit": effects.overall + item,
            "certainty": certainty,
            "by_attributes": by_attributes,
            "by_attributes_if_uncertain": by_attributes * (1 - certainty),
            "mean_user_logit": sum_by(shown.item, lookup(user, shown.user), n_items + 1) / (ever + 3),
            **NamedColumns(SHIFTS, (surprises / (doubts + shrinkage))[:, 1:]),
            **NamedColumns(SHOWINGS, (counts / typical + 0.05).log()),
        }
        per_user, per_item = lookup(shown.lengths, shown.user), lookup(ever, shown.item)
        values = surprise * (per_user + DEGREE_SHRINKAGE).rsqrt() * (per_item + DEGREE_SHRINKAGE).rsqrt()
        factors = low_rank(shown.user, shown.item, values, (shown.n_users, n_items), sum(RANK_BANDS), observed.seed)
        return cls(NamedColumns.of(signals).select(OF_ITEM), factors, label.new_full((1,), effects.priors.user))

    def padded(self, n_items: int, schema: Schema) -> Self:
        n_new = n_items - len(self.factors)
        signals = torch.cat([self.signals, self.signals[-1:].expand(n_new, -1)])
        return type(self)(signals, functional.pad(self.factors, (0, 0, 0, n_new)), self.user_prior)

    def has_rows_for(self, n_items: int) -> bool:
        return len(self.signals) - 1 == len(self.factors) == n_items and len(self.user_prior) == 1

    @property
    def item_logits(self) -> Tensor:
        return NamedColumns(OF_ITEM, self.signals)["item_logit"]

    def pair_signals(self, batch: Batch, candidates: CandidateItems) -> NamedColumns:
        recent, item = batch.once(RecentShowings.of), candidates.rows
        log, lasting = recent.log, recent.surprises[:, -1:]
        tastes = sum_by(log.user, lasting * lookup(self.factors, log.item), log.n_users)
        matches = (lookup(self.factors, item) * tastes[:, None]).split(list(RANK_BANDS), dim=2)
        by_attribute = shared_attributes(batch, log, torch.cat([recent.surprises, recent.click_shares], dim=1), item)
        own = torch.stack([torch.ones_like(log.grade), log.grade, recent.surprise], dim=1)
        return NamedColumns.join(
            (OF_ITEM, lookup(self.signals, item)),
            (MATCHES, torch.stack([band.sum(dim=2) for band in matches], dim=2).asinh()),
            (by_field(batch.schema.item_features.field_names, BY_ATTRIBUTE), by_attribute),
            (EARLIER_SHOWINGS, candidates.slots.spread(log.user, log.item, own).asinh()),
        )

    def user_signals(self, batch: Batch) -> NamedColumns:
        recent = batch.once(RecentShowings.of)
        return NamedColumns.join(
            (("user_logit",), recent.user_logit[:, None]),
            (USER_SURPRISES, sum_by(recent.log.user, recent.surprises, recent.log.n_users)),
            (USER_SHOWINGS, recent.showings.log1p()),
            (USER_CLICKS, recent.clicks.log1p()),
            (("user_is_new",), recent.log.lengths[:, None] == 0),
        )


def _by_attributes(effects: Tensor, certainty: Tensor, features: Features) -> Tensor:
    """[N]: the mean effect of the other items with each item's tokens, which is all that a new item has."""
    if not features.tokens.shape[1]:
        return torch.zeros_like(effects)
    tokens, n_tokens = features.tokens.long(), int(features.tokens.max()) + 1
    own_sum, own_mass = features.weights * effects[:, None], features.weights.square() * certainty[:, None]
    sums, masses = (sum_by(tokens.flatten(), part.flatten(), n_tokens)[tokens] - part for part in (own_sum, own_mass))
    return (features.weights * sums / (masses + TOKEN_SHRINKAGE)).sum(dim=1)
