"""Where a user stands with an item: how long since they viewed, carted or converted on it, or were shown it in vain."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from recsys.data.log import EventLog
from recsys.data.schema import Schema
from recsys.data.visits import VISIT_GAP
from recsys.ingest.kinds import ACTIONS, FINAL, Action, has_bit, is_action
from recsys.signals.batch import Batch, CandidateItems
from recsys.signals.group import SignalGroup, SignalNames
from recsys.signals.registry import register
from recsys.signals.taste import CLOSENESS, Taste
from recsys.signals.tower import closeness
from recsys.tensors.decay import FOREVER, at_each, half_life_weights
from recsys.tensors.named import NamedColumns, Names
from recsys.tensors.ragged import is_followed, lookup, sum_by
from recsys.tensors.selection import best_items

RECENT_EVENTS = 512
TIME_HALF_LIVES = (0.02, 0.25, 2.0, FOREVER)  # in horizons
STEP_HALF_LIVES = (0.7, 5.0)  # in events; they still tell events apart that came after the model's clock
LEAST_AGE = 0.002
_OPEN_STAGES = {
    "intent": ACTIONS["intent"],
    "saved": (Action.SAVE,),
    "view": ACTIONS["view"],
    "other": ACTIONS["other"],
}
STAGES = (*_OPEN_STAGES, "conversion")


def _recencies(stage: str) -> Names:
    return *at_each(stage, TIME_HALF_LIVES), *at_each(f"{stage}_steps", STEP_HALF_LIVES)


RECENCIES = tuple(name for stage in STAGES for name in _recencies(stage))
HAS = tuple(f"has_{stage}" for stage in STAGES)
BLENDED = (*HAS, *_recencies("intent"), *_recencies("view"), "saved_2", "other_0.25", "conversion_0.25")
UNDONE = ("returned", "removed")  # from the cart
LATEST = ("age", "steps_back", "later_intents", "later_conversions", "in_last_visit", "share_of_history")
OF_PAIR = (*(name for name in RECENCIES if name not in BLENDED), *LATEST)
IN_VAIN = at_each("shown_in_vain", TIME_HALF_LIVES[1:])
CONVERTED = tuple(f"converted_{name}" for name in CLOSENESS)
OF_USER = (*(f"user_{name}" for name in RECENCIES), "user_intents_converted", "user_views_converted")


@dataclass(frozen=True)
class OwnFunnel:
    """One row for each pair of a user and an item with a recent event that counts."""

    user: Tensor
    item: Tensor
    signals: NamedColumns
    of_user: NamedColumns

    @classmethod
    def of(cls, batch: Batch) -> Self:
        log = batch.queries.liked.recent(RECENT_EVENTS)
        order, pair, last = log.by_pair()
        is_final, ages = has_bit(log.code, FINAL), batch.clock.ages(log)
        # A cart that was bought is no longer open.
        is_spent = torch.empty_like(is_final).index_copy_(0, order, is_followed(lookup(is_final, order), pair))
        stage = torch.stack(
            [*(is_action(log.code, *actions) & ~is_final for actions in _OPEN_STAGES.values()), is_final], dim=1
        )
        is_open = stage & (is_final | ~is_spent)[:, None]
        decays = [half_life_weights(ages, TIME_HALF_LIVES), half_life_weights(log.steps_back, STEP_HALF_LIVES)]
        recencies = (is_open[:, :, None] * torch.cat(decays, dim=1)[:, None, :]).flatten(1)

        user, end = lookup(log.user, last), lookup(log.offsets[1:] - 1, lookup(log.user, last))
        sums = NamedColumns(RECENCIES, sum_by(pair, lookup(recencies, order), len(last)))
        counts = NamedColumns(STAGES, is_open.cumsum(0).float())
        later = NamedColumns(STAGES, lookup(counts.tensor, end) - lookup(counts.tensor, last))
        latest = {
            "age": (lookup(ages, last) / LEAST_AGE).log1p(),
            "steps_back": lookup(log.steps_back, last).log1p(),
            "later_intents": later["intent"].log1p(),
            "later_conversions": later["conversion"].log1p(),
            "in_last_visit": (lookup(log.time, end) - lookup(log.time, last) < VISIT_GAP) & batch.clock.timed,
            "share_of_history": sum_by(pair, torch.ones_like(pair), len(last)) / lookup(log.lengths, user),
        }
        signals = NamedColumns.join(
            (HAS, (sums.select(tuple(f"{name}_ever" for name in STAGES)) > 0).float()),
            (RECENCIES, sums.tensor.log1p()),
            (LATEST, NamedColumns.of(latest).select(LATEST)),
        )
        steps = NamedColumns(STAGES, stage.float()).select(("intent", "view"))
        taken, offered = sum_by(log.user, steps * is_spent[:, None], log.n_users), sum_by(log.user, steps, log.n_users)
        of_user = torch.cat([sum_by(log.user, recencies, log.n_users).log1p(), (taken + 0.3) / (offered + 2)], dim=1)
        return cls(user, lookup(log.item, last), signals, NamedColumns(OF_USER, of_user))

    def spread(self, names: Names, candidates: CandidateItems) -> Tensor:
        return candidates.slots.spread(self.user, self.item, self.signals.select(names))

    def open_items(self, allowed: Tensor, n_users: int, count: int) -> Tensor:
        """[B, count]: the allowed items that each user has shown most interest in, and not converted on since."""
        strength = 4 * self.signals["intent_2"] + self.signals["view_2"] + self.signals["other_2"]
        is_open = self.signals["has_intent"] + self.signals["has_view"] + self.signals["has_other"] > 0
        wanted = is_open & lookup(allowed, self.item)
        return best_items(self.user, self.item.masked_fill(~wanted, -1), strength * wanted, n_users, count)


@register
@dataclass(frozen=True)
class Funnel(SignalGroup):
    name = "funnel"

    @classmethod
    def names(cls, schema: Schema) -> SignalNames:
        return (
            SignalNames(BLENDED + UNDONE, OF_PAIR + IN_VAIN + CONVERTED, OF_USER)
            if schema.has_funnel
            else SignalNames()
        )

    def blend_signals(self, batch: Batch, candidates: CandidateItems) -> NamedColumns:
        own = batch.once(OwnFunnel.of).spread(BLENDED, candidates)
        return NamedColumns.join((BLENDED, own), (UNDONE, _undone(batch.queries.undone, candidates)))

    def pair_signals(self, batch: Batch, candidates: CandidateItems) -> NamedColumns:
        assert batch.queries.impressions is not None
        shown = batch.queries.impressions.recent(RECENT_EVENTS)
        in_vain = half_life_weights(batch.clock.ages(shown), TIME_HALF_LIVES[1:])
        converted = Taste.of_events(batch.queries.liked.final_events(), batch.ranker_history)
        return NamedColumns.join(
            (OF_PAIR, batch.once(OwnFunnel.of).spread(OF_PAIR, candidates)),
            (IN_VAIN, candidates.slots.spread(shown.user, shown.item, in_vain).log1p()),
            (CONVERTED, closeness(batch, converted, candidates).tensor),
        )

    def user_signals(self, batch: Batch) -> NamedColumns:
        return batch.once(OwnFunnel.of).of_user


def _undone(undone: EventLog | None, candidates: CandidateItems) -> Tensor:
    """[B, C, 2]. The history has no trace of these items, so they would pass for new ones that suit the user."""
    if undone is None:
        return torch.zeros(*candidates.item.shape, len(UNDONE), device=candidates.item.device)
    marks = [is_action(undone.code, action) for action in (Action.UNDO_CONVERSION, Action.UNDO_INTENT)]
    return candidates.slots.spread(undone.user, undone.item, torch.stack(marks, dim=1).float()).clamp_(max=1)
