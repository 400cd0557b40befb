"""What a ranker reads."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from recsys.data.features import Features
from recsys.nn.layers import id_table
from recsys.tensors.containers import Rows


@dataclass(frozen=True)
class RankerShape:
    n_ids: int
    vector_width: int  # 0 for a ranker that does without the towers
    user_signals: int
    pair_signals: int
    n_user_ids: int = 0  # with the row for everybody else; 0 for a ranker without a user id field
    field_width: int | None = None  # in place of the settings'


@dataclass(frozen=True)
class ItemInputs(Rows):
    id_row: Tensor  # [N]; rare items share row 0
    features: Features
    vectors: Tensor  # [N, D], from the item tower
    is_blank: Tensor  # [N]: the ranker reads neither its features nor its vector

    def as_read(self) -> Self:
        kept = ~self.is_blank[:, None]
        return replace(
            self, features=replace(self.features, weights=self.features.weights * kept), vectors=self.vectors * kept
        )


@dataclass(frozen=True)
class RankerInputs(Rows):
    # B users, C candidates, H history
    features: Features  # the user's and the context's
    vectors: Tensor  # [B, D], from the user tower
    history: Tensor  # [B, H] items, newest first, filled with -1
    user_signals: Tensor  # [B, U]
    candidates: Tensor  # [B, C] items, -1 in an empty slot
    base_scores: Tensor  # [B, C], which the ranker corrects
    pair_signals: Tensor  # [B, C, S]
    user: Tensor | None = None  # [B] rows of the model's users, or -1, for a ranker with a user id field


class IdEmbedding(nn.Module):
    """A vector from the item's id and its tower vector, so that a rare item has one too."""

    def __init__(self, shape: RankerShape, width: int, scale: float) -> None:
        super().__init__()
        self.ids = id_table(shape.n_ids, width, 0.01 if shape.vector_width else scale / 2)
        self.project = nn.Parameter(torch.randn(shape.vector_width, width) * scale)

    def forward(self, items: ItemInputs) -> Tensor:
        vectors: Tensor = self.ids(items.id_row) + items.vectors @ self.project
        return vectors
