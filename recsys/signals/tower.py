"""What the towers' vectors say of a pair."""

from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from recsys.data.schema import Schema
from recsys.nn.gather import gather_dot
from recsys.signals.batch import Batch, CandidateItems
from recsys.signals.group import SignalGroup, SignalNames
from recsys.signals.registry import register
from recsys.signals.statistics import Observations
from recsys.signals.taste import CLOSENESS, Taste
from recsys.tensors.named import NamedColumns
from recsys.tensors.ragged import lookup

TOWER_SCORE = "tower.score"
# An item that the towers have not learnt has a vector from its users and its features, or from its features alone.
UNLEARNT = ("is_folded_in", "is_unseen")
BLENDED = ("score", *UNLEARNT, "score_if_folded_in")


@register
@dataclass(frozen=True)
class TowerSignals(SignalGroup):
    name = "tower"
    formats: ClassVar = {"has_events": (torch.bool, 1)}

    has_events: Tensor  # [N], when the vectors were last made

    @classmethod
    def names(cls, schema: Schema) -> SignalNames:
        return SignalNames(blend=BLENDED, pair=CLOSENESS)

    @classmethod
    def count(cls, observed: Observations) -> Self:
        has_events = torch.zeros(observed.n_items, dtype=torch.bool)
        for shard in observed.shards():
            has_events.index_fill_(0, shard.interactions.log.item, True)
        return cls(has_events.to(observed.device))

    def blend_signals(self, batch: Batch, candidates: CandidateItems) -> NamedColumns:
        score = gather_dot(batch.user_vectors, batch.item_vectors, candidates.rows)
        score = score.masked_fill_(lookup(batch.known_by_content, candidates.rows), 0)[:, :, None]
        has_events = lookup(self.has_events, candidates.rows)
        marks = torch.stack([has_events, ~has_events], dim=2) & ~lookup(batch.learnt, candidates.rows)[:, :, None]
        return NamedColumns(BLENDED, torch.cat([score, marks, marks[:, :, :1] * score], dim=2))

    def pair_signals(self, batch: Batch, candidates: CandidateItems) -> NamedColumns:
        return closeness(batch, batch.once(Taste.of), candidates)


def closeness(batch: Batch, taste: Taste, candidates: CandidateItems) -> NamedColumns:
    """By the towers' vectors."""
    signals = taste.closeness(batch.item_vectors, candidates.rows).tensor
    return NamedColumns(CLOSENESS, signals.masked_fill_(lookup(batch.known_by_content, candidates.rows)[:, :, None], 0))
