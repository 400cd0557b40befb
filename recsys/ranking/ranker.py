"""The ranker: xDeepFM over the user's and the item's fields, with CAN's co-action among the DNN's inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from recsys.config import RankerConfig
from recsys.data.features import Features, FeatureSet
from recsys.data.tensors import Rows, lookup
from recsys.nn.layers import Dropout, FieldEmbedding, id_table
from recsys.ranking.can import CoAction
from recsys.ranking.xdeepfm import Side, Sizes, XDeepFM

Kernel = Callable[[CoAction, Tensor, Tensor, Tensor], Tensor]
VECTOR_FIELDS = 2  # fields made from each tower's vector
SIGNAL_LIMIT = 6.0  # standard deviations; a value never seen in training must not decide a list


@dataclass(frozen=True)
class ItemInputs(Rows):
    id_row: Tensor  # [N]; rare items share row 0
    features: Features
    vectors: Tensor  # [N, D], from the item tower


@dataclass(frozen=True)
class Requests(Rows):
    # B users, C candidates, H history
    features: Features
    vectors: Tensor  # [B, D], from the user tower
    history: Tensor  # [B, H] items, newest first, filled with -1
    user_signals: Tensor  # [B, U]
    candidates: Tensor  # [B, C] items, -1 in an empty slot
    retrieval_scores: Tensor  # [B, C]
    pair_signals: Tensor  # [B, C, S]


@dataclass(frozen=True)
class ItemParts(Rows):
    """Computed once per item."""

    side: Side
    as_history: Tensor  # [N, 2 * field width + units * CAN inputs]
    can_weights: Tensor  # [N, units * CAN weights]


class Standardise(nn.Module):
    mean: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def fit(self, values: Tensor) -> None:
        deviation = values.std(dim=0, correction=0)
        self.mean.copy_(values.mean(dim=0))
        self.scale.copy_(torch.where(deviation > 1e-5, 1 / deviation.clamp(min=0.02), 0))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean).mul_(self.scale).clamp_(-SIGNAL_LIMIT, SIGNAL_LIMIT)


class ItemEncoder(nn.Module):
    """One vector from the item's id and tower vector, and one from its features."""

    def __init__(self, features: FeatureSet, n_ids: int, vector_width: int, width: int, scale: float) -> None:
        super().__init__()
        self.ids, self.fields = id_table(n_ids, width, 0.01), FieldEmbedding(features, width, scale)
        self.project = nn.Parameter(torch.randn(vector_width, width) * scale)

    def forward(self, items: ItemInputs) -> Tensor:
        """[N, 1 + fields, width]."""
        own = self.ids(items.id_row) + items.vectors @ self.project
        return torch.cat([own[:, None], self.fields(items.features)], dim=1)


@dataclass(frozen=True)
class RankerShape:
    n_ids: int
    vector_width: int
    user_signals: int
    pair_signals: int


class Ranker(nn.Module):
    def __init__(self, items: FeatureSet, users: FeatureSet, shape: RankerShape, config: RankerConfig) -> None:
        super().__init__()
        self.shape, self.width = shape, config.field_width
        self.can = CoAction(*config.can, config.can_orders)
        # One unit pairs item with item, and one features with features.
        self.n_units = (2 if len(items) else 1) if config.can_orders else 0
        self.tables = nn.ModuleDict(
            {
                "item": ItemEncoder(items, shape.n_ids, shape.vector_width, self.width, 0.3),
                "user": FieldEmbedding(users, self.width, 0.3 / 4),
                "can": ItemEncoder(items, shape.n_ids, shape.vector_width, self.can.inputs + self.can.n_weights, 0.2),
            }
        )
        self.item_project = nn.Parameter(torch.randn(shape.vector_width, VECTOR_FIELDS * self.width) * 0.2)
        self.user_project = nn.Parameter(torch.randn(shape.vector_width, VECTOR_FIELDS * self.width) * 0.2)
        self.user_scaling, self.pair_scaling = (Standardise(shape.user_signals), Standardise(shape.pair_signals))
        sizes = Sizes(
            user_fields=len(users.field_starts) + VECTOR_FIELDS + 2,
            item_fields=len(items.field_starts) + VECTOR_FIELDS + 1,
            field_width=self.width,
            user_signals=shape.user_signals,
            pair_signals=shape.pair_signals + self.n_units * self.can.outputs,
        )
        self.xdeepfm = XDeepFM(sizes, config.cin, config.dnn)
        self.xdeepfm.mute_all_but_signals(shape.pair_signals)
        self.dropout = Dropout(0.25)

    def item_parts(self, folded: Sequence[Tensor], items: ItemInputs) -> ItemParts:
        fields, as_history, can_weights = self._encode_items(items)
        return ItemParts(self.xdeepfm.items(folded, fields), as_history, can_weights)

    def forward(
        self, folded: Sequence[Tensor], requests: Requests, parts: ItemParts, coact: Kernel = CoAction.gathered
    ) -> Tensor:
        """[B, C] scores. The requests' items are rows of `parts`."""
        candidates, present = requests.candidates.clamp(min=0), requests.history >= 0
        fields, histories = self._encode_users(requests, parts.as_history)
        users = self.xdeepfm.users(folded, fields, self.user_scaling(requests.user_signals))
        pair = self.pair_scaling(requests.pair_signals)
        if self.n_units:
            coactions = coact(self.can, parts.can_weights, candidates, self.can.powers(histories, present[:, None]))
            pair = torch.cat([pair, coactions * self._can_scale(present)[:, None]], dim=2)
        scores: Tensor = requests.retrieval_scores + self.xdeepfm(users, parts.side, candidates, pair)
        return scores

    def by_signals(self, requests: Requests) -> Tensor:
        """What `forward` computes while the fields and CAN still have no weight, at a third of the cost."""
        signals = self.user_scaling(requests.user_signals), self.pair_scaling(requests.pair_signals)
        return requests.retrieval_scores + self.xdeepfm.by_signals(*signals)

    def reference(self, requests: Requests, items: ItemInputs) -> Tensor:
        """What `forward` computes, by the papers' formulas, pair by pair."""
        item_fields, as_history, can_weights = self._encode_items(items)
        user_fields, histories = self._encode_users(requests, as_history)
        item = requests.candidates.clamp(min=0).flatten()
        user = torch.arange(len(item), device=item.device) // requests.candidates.shape[1]
        present = requests.history[user] >= 0
        coactions = [
            self.can.per_pair(weights, history[user], present) * self._can_scale(present)
            for weights, history in zip(
                can_weights[item].split(self.can.n_weights, dim=1)[: self.n_units], histories.unbind(1), strict=True
            )
        ]
        pair = torch.cat([self.pair_scaling(requests.pair_signals).flatten(0, 1), *coactions], dim=1)
        signals = self.user_scaling(requests.user_signals)
        scores = self.xdeepfm.reference(user_fields[user], signals[user], item_fields[item], pair)
        return requests.retrieval_scores + scores.view_as(requests.retrieval_scores)

    def _encode_items(self, items: ItemInputs) -> tuple[Tensor, Tensor, Tensor]:
        own = self.tables["item"](items)
        projected = (items.vectors @ self.item_project).unflatten(1, (VECTOR_FIELDS, self.width))
        units = _own_and_features(self.tables["can"](items))[:, : self.n_units]
        inputs, weights = units.split([self.can.inputs, self.can.n_weights], dim=2)
        as_history = torch.cat([_own_and_features(own).flatten(1), inputs.flatten(1)], dim=1)
        return (self.dropout(torch.cat([own, projected], dim=1)), as_history, weights.flatten(1).contiguous())

    def _encode_users(self, requests: Requests, as_history: Tensor) -> tuple[Tensor, Tensor]:
        present = (requests.history >= 0)[:, :, None]
        history = self.dropout(lookup(as_history, requests.history.clamp(min=0))) * present
        own, inputs = history.split([2 * self.width, self.n_units * self.can.inputs], dim=2)
        pooled = own.sum(dim=1) / present.sum(dim=1).clamp(min=1).sqrt()
        projected = nn.functional.normalize(requests.vectors, dim=1) @ self.user_project
        derived = torch.cat([projected, pooled], dim=1).unflatten(1, (-1, self.width))
        fields = torch.cat([self.tables["user"](requests.features), derived], dim=1)
        return self.dropout(fields), inputs.unflatten(2, (self.n_units, self.can.inputs)).transpose(1, 2)

    @staticmethod
    def _can_scale(present: Tensor) -> Tensor:
        """A sum over a long history would drown the other inputs."""
        return present.sum(dim=1, keepdim=True).clamp(min=1) ** -0.5


def _own_and_features(fields: Tensor) -> Tensor:
    return torch.stack([fields[:, 0], fields[:, 1:].sum(dim=1)], dim=1)
