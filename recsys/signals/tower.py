"""What the towers' vectors say of a pair."""

from dataclasses import dataclass

from recsys.data.schema import Schema
from recsys.nn.gather import gather_dot
from recsys.signals.batch import Batch, CandidateItems
from recsys.signals.group import SignalGroup, SignalNames
from recsys.signals.registry import register
from recsys.signals.taste import CLOSENESS, Taste
from recsys.tensors.named import NamedColumns

TOWER_SCORE = "tower.score"


@register
@dataclass(frozen=True)
class TowerSignals(SignalGroup):
    name = "tower"

    @classmethod
    def names(cls, schema: Schema) -> SignalNames:
        return SignalNames(blend=("score",), pair=CLOSENESS)

    def blend_signals(self, batch: Batch, candidates: CandidateItems) -> NamedColumns:
        return NamedColumns(("score",), gather_dot(batch.user_vectors, batch.item_vectors, candidates.rows)[:, :, None])

    def pair_signals(self, batch: Batch, candidates: CandidateItems) -> NamedColumns:
        return batch.once(Taste.of).closeness(batch.item_vectors, candidates.rows)
