"""What training makes, and a pipeline runs."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor
from torch.nn import functional

from recsys.index.item_index import ItemIndex
from recsys.model.plan import SignalPlan
from recsys.ranking.ranker import Ranker
from recsys.retrieval.blend import Blend
from recsys.retrieval.towers import UserTower
from recsys.shelves import complements, prospects
from recsys.shelves.network import SignalNetwork
from recsys.tensors.containers import Rows

SHELF_SIGNALS = (*complements.SIGNALS, *prospects.SIGNALS)


@dataclass(frozen=True)
class IdRows(Rows):
    """[N]: each item's row in the networks' id tables. Items that have none of their own share row 0."""

    in_tower: Tensor  # bool, as an item's row there is its own plus one
    ranker: Tensor
    click_ranker: Tensor

    def padded(self, n_items: int) -> Self:
        return self.map(lambda rows: functional.pad(rows, (0, n_items - len(rows))))


@dataclass(frozen=True)
class ShelfNetworks:
    related: SignalNetwork
    audience: SignalNetwork

    @classmethod
    def untrained(cls) -> Self:
        return cls(
            complements.related_network().requires_grad_(False), prospects.audience_network().requires_grad_(False)
        )


@dataclass(frozen=True)
class Networks:
    plan: SignalPlan
    user_tower: UserTower
    index: ItemIndex  # of the item tower's vectors
    blend: Blend
    id_rows: IdRows
    ranker: Ranker | None = None  # None where re-ranking did not help, or the log was too small to learn it
    click_ranker: Ranker | None = None  # None without labels, or with too few
    shelves: ShelfNetworks | None = None  # None until training's end, and in a model of format 1
