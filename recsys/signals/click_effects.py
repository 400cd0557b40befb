"""The additive model of a click log, which its signals start from."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from recsys.data.features import Features
from recsys.data.stored_events import StoredEvents
from recsys.signals.click_priors import ClickPriors
from recsys.signals.statistics import Observations
from recsys.tensors.ragged import lookup, sum_by

ROUNDS, ROUNDS_WITH_POSITIONS = 6, 20  # good items get good positions, so the two part slowly
POSITION_SHRINKAGE = 1.0  # the precision of its prior, on the logit scale


@dataclass(frozen=True)
class Effects:
    """Each label's logit as the sum of an overall one, the item's, the user's and the position's."""

    shown: StoredEvents  # with labels for grades
    priors: ClickPriors
    overall: Tensor
    item: Tensor  # [N + 1]; the last is for an item never shown
    user: Tensor
    position: Tensor  # by its token; empty without one
    surprise: Tensor  # [events]: the label, less its chance
    doubt: Tensor  # [events]: the label's variance

    @classmethod
    def of(cls, observed: Observations) -> Self:
        shown = observed.store.shown(observed.seed).to(observed.device)
        log, label, schema = shown.log, shown.log.grade, observed.data.schema
        priors = ClickPriors.fit(log) if schema.fits_click_priors else ClickPriors()
        positions = schema.position(shown.details.context)
        overall = by_position = ((label.sum() + 1) / (len(label) + 2)).logit()
        item, user = label.new_zeros(observed.n_items + 1), label.new_zeros(log.n_users)
        position = label.new_zeros(schema.context.features.first_tokens[-1] - schema.request_context.first_tokens[-1])
        for _ in range(ROUNDS_WITH_POSITIONS if len(position) else ROUNDS):
            if len(position):
                rest = overall + lookup(item, log.item) + lookup(user, log.user)
                position = _position_step(position, positions, rest, label)
                by_position = overall + position_shifts(position, positions)
            item = newton_step(item, log.item, by_position + lookup(user, log.user), label, priors.item)
            user = newton_step(user, log.user, by_position + lookup(item, log.item), label, priors.user)
        chance = torch.sigmoid(by_position + lookup(item, log.item) + lookup(user, log.user))
        return cls(shown, priors, overall, item, user, position, label - chance, chance * (1 - chance))


def newton_step(effects: Tensor, owner: Tensor, rest: Tensor, label: Tensor, shrinkage: Tensor | float) -> Tensor:
    """One step toward each owner's most likely shift of the logit."""
    chance = torch.sigmoid(rest + lookup(effects, owner))
    terms = torch.stack([label - chance, chance * (1 - chance)], dim=1)
    slope, curvature = sum_by(owner, terms, len(effects)).unbind(1)
    return effects + ((slope - shrinkage * effects) / (curvature + shrinkage)).clamp(-1, 1)


def position_shifts(effects: Tensor, positions: Features) -> Tensor:
    return (lookup(effects, positions.tokens) * positions.weights).sum(dim=1)


def _position_step(effects: Tensor, positions: Features, rest: Tensor, label: Tensor) -> Tensor:
    """`newton_step` for rows that may lie between two tokens."""
    chance = torch.sigmoid(rest + position_shifts(effects, positions))
    slope, curvature = (
        sum_by(positions.tokens.flatten(), (values[:, None] * positions.weights).flatten(), len(effects))
        for values in (label - chance, chance * (1 - chance))
    )
    return effects + ((slope - POSITION_SHRINKAGE * effects) / (curvature + POSITION_SHRINKAGE)).clamp(-1, 1)
