"""How often each item is clicked in each context."""

from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from recsys.data.schema import Schema
from recsys.signals.attributes import by_field
from recsys.signals.batch import Batch, CandidateItems
from recsys.signals.click_effects import Effects
from recsys.signals.group import SignalGroup, SignalNames
from recsys.signals.registry import register
from recsys.signals.statistics import Observations
from recsys.tensors.constants import constant
from recsys.tensors.keys import pair_key
from recsys.tensors.named import NamedColumns, Names
from recsys.tensors.ragged import lookup, sum_by

SIGNALS = ("shift", "showings", "clicks")
SHRINKAGE = 0.5  # the precision of the prior on a shift of the logit
ANY_ITEM = 2**31 - 1
END = 2**62  # a key after all others, so that every search lands on a row


@register
@dataclass(frozen=True)
class ClickContexts(SignalGroup):
    """A context's value is its feature's first token: a category, a number's range, or a list's rarest entry."""

    name = "click_contexts"
    tasks = ("clicks",)
    formats: ClassVar = {"keys": (torch.int64, 1), "signals": (torch.float32, 2)}

    keys: Tensor  # [K], rising: a token and an item that was shown with it, or ANY_ITEM
    signals: Tensor  # [K, S], named by SIGNALS

    @classmethod
    def names(cls, schema: Schema) -> SignalNames:
        return SignalNames(pair=_names(schema, ""), user=_names(schema, "overall_"))

    @classmethod
    def count(cls, observed: Observations) -> Self:
        effects, context = observed.once(Effects.of), observed.data.schema.request_context
        log, tokens = effects.shown.log, effects.shown.details.context.tokens
        totals = torch.stack([effects.surprise, effects.doubt, torch.ones_like(log.grade), log.grade], dim=1)
        keys, sums = [], []
        for slot in context.first_slots[:-1]:
            for item in (log.item, torch.full_like(log.item, ANY_ITEM)):
                distinct, row = pair_key(tokens[:, slot].long(), item).unique(return_inverse=True)
                keys.append(distinct)
                sums.append(sum_by(row, totals, len(distinct)))
        ordered, order = torch.cat([*keys, log.item.new_full((1,), END)]).sort()
        surprise, doubt, showings, clicks = torch.cat([*sums, totals.new_zeros(1, 4)])[order].unbind(1)
        return cls(ordered, torch.stack([(surprise / (doubt + SHRINKAGE)), showings.log1p(), clicks.log1p()], dim=1))

    def padded(self, n_items: int, schema: Schema) -> Self:
        return self

    def has_rows_for(self, n_items: int) -> bool:
        return self.signals.shape == (len(self.keys), len(SIGNALS)) and bool((self.keys[-1:] == END).any())

    def pair_signals(self, batch: Batch, candidates: CandidateItems) -> NamedColumns:
        keys = pair_key(_values(batch)[:, None], candidates.rows[:, :, None])
        return NamedColumns(_names(batch.schema, ""), self._find(keys))

    def user_signals(self, batch: Batch) -> NamedColumns:
        return NamedColumns(_names(batch.schema, "overall_"), self._find(_values(batch) << 32 | ANY_ITEM))

    def _find(self, keys: Tensor) -> Tensor:
        """[..., features * S] from [..., features]. They are 0 for a pair that was never shown."""
        row = torch.searchsorted(self.keys, keys)
        return (lookup(self.signals, row) * (lookup(self.keys, row) == keys)[..., None]).flatten(-2)


def _names(schema: Schema, prefix: str) -> Names:
    return by_field(tuple(schema.request_context.names), tuple(prefix + name for name in SIGNALS))


def _values(batch: Batch) -> Tensor:
    """[B, features], as tokens of the context alone."""
    tokens, users = batch.queries.features.tokens, batch.schema.users.features
    slots = tuple(users.first_slots[-1] + slot for slot in batch.schema.request_context.first_slots[:-1])
    return tokens.index_select(1, constant(slots, torch.long, tokens.device)).long() - users.first_tokens[-1]
