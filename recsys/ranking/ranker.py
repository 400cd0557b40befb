"""The ranker: xDeepFM over the user's and the item's fields, with CAN and DIEN among the DNN's inputs."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from recsys.config import RankerConfig
from recsys.data.features import FeatureSet
from recsys.nn.layers import Dropout, FieldEmbedding
from recsys.ranking.can import CoAction
from recsys.ranking.coactions import Cartesian, CoActionParts, CoActions, Kernel, field_pairs
from recsys.ranking.dien import InterestEvolution
from recsys.ranking.inputs import IdEmbedding, ItemInputs, RankerInputs, RankerShape
from recsys.ranking.user_ids import UserIds
from recsys.ranking.xdeepfm import Side, Sizes, XDeepFM
from recsys.tensors.containers import Rows
from recsys.tensors.keys import distinct
from recsys.tensors.ragged import lookup

VECTOR_FIELDS = 2  # fields made from each tower's vector
ITEM_SCALE, USER_SCALE, PROJECTION_SCALE = 0.3, 0.075, 0.2  # of the starting weights
DROPOUT = 0.25
SIGNAL_LIMIT = 6.0  # standard deviations; a value never seen in training must not decide a list


@dataclass(frozen=True)
class ItemParts(Rows):
    """Computed once per item."""

    side: Side
    summary: Tensor  # [N, 2, field width]: its id's field, and the sum of its features'
    coaction: CoActionParts | None
    keys: Tensor | None  # for the Cartesian feature


@dataclass(frozen=True)
class Kernels:
    """What does the work for each pair. The defaults run anywhere, and have gradients."""

    coaction: Kernel = CoAction.gathered
    pairs: Callable[[XDeepFM, Side, Side, Tensor, Tensor], Tensor] = XDeepFM.forward


PLAIN = Kernels()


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


class Ranker(nn.Module):
    def __init__(self, items: FeatureSet, users: FeatureSet, shape: RankerShape, config: RankerConfig) -> None:
        super().__init__()
        config = replace(config, field_width=shape.field_width or config.field_width)
        self.shape, self.width = shape, config.field_width
        pairs, n_projected = field_pairs(items, users, config), VECTOR_FIELDS if shape.vector_width else 0
        self.tables = nn.ModuleDict(
            {
                "ids": IdEmbedding(shape, self.width, ITEM_SCALE),
                "item": FieldEmbedding(items, self.width, ITEM_SCALE),
                "user": FieldEmbedding(users, self.width, USER_SCALE),
            }
        )
        self.user_ids = UserIds(shape.n_user_ids, self.width, USER_SCALE) if shape.n_user_ids else None
        self.can = CoActions(pairs, shape, config) if config.can_orders and pairs else None
        self.cartesian = Cartesian(pairs, config.can[2]) if config.cartesian and pairs else None
        self.dien = InterestEvolution(2 * self.width, config.dien) if config.dien else None
        self.item_project = nn.Parameter(torch.randn(shape.vector_width, n_projected * self.width) * PROJECTION_SCALE)
        self.user_project = nn.Parameter(torch.randn(shape.vector_width, n_projected * self.width) * PROJECTION_SCALE)
        self.user_scaling, self.pair_scaling = (Standardise(shape.user_signals), Standardise(shape.pair_signals))
        sizes = Sizes(
            user_fields=len(users.field_starts) + n_projected + 2 + bool(shape.n_user_ids),
            item_fields=len(items.field_starts) + n_projected + 1,
            field_width=self.width,
            user_signals=shape.user_signals,
            pair_signals=shape.pair_signals + sum(part.width for part in (self.can, self.cartesian, self.dien) if part),
        )
        self.xdeepfm = XDeepFM(sizes, config.cin, config.dnn, config.linear)
        if shape.pair_signals:
            self.xdeepfm.mute_all_but_signals(shape.pair_signals)
        self.dropout = Dropout(DROPOUT)

    def with_users_at(self, new_rows: Tensor) -> Self:
        """For a model whose users have moved to these rows. Those at -1 lose their vectors."""
        ranker = deepcopy(self)
        if ranker.user_ids:
            ranker.user_ids.renumber(new_rows)
            ranker.shape = replace(self.shape, n_user_ids=len(ranker.user_ids.users))
        return ranker

    def item_parts(self, folded: Sequence[Tensor], items: ItemInputs) -> ItemParts:
        return self._encode_items(folded, items)[1]

    def with_own_items(
        self, folded: Sequence[Tensor], requests: RankerInputs, items: ItemInputs
    ) -> tuple[RankerInputs, ItemParts]:
        """The parts of these requests' items alone, each encoded once; and the requests, which now point to those."""
        named = torch.cat([requests.candidates, requests.history], dim=1)
        rows, place = distinct(named.clamp(min=0))
        candidates, history = place.masked_fill(named < 0, -1).tensor_split([requests.candidates.shape[1]], dim=1)
        return replace(requests, candidates=candidates, history=history), self.item_parts(folded, items.take(rows))

    def forward(
        self, folded: Sequence[Tensor], requests: RankerInputs, parts: ItemParts, kernels: Kernels = PLAIN
    ) -> Tensor:
        """[B, C] scores. The requests' items are rows of `parts`."""
        fields, pair = self._encode_requests(requests, parts, kernels.coaction)
        users = self.xdeepfm.users(folded, fields, self.user_scaling(requests.user_signals))
        return requests.base_scores + kernels.pairs(
            self.xdeepfm, users, parts.side, requests.candidates.clamp(min=0), pair
        )

    def by_signals(self, requests: RankerInputs) -> Tensor:
        """What `forward` computes while everything but the signals still has no weight, at a third of the cost."""
        signals = self.user_scaling(requests.user_signals), self.pair_scaling(requests.pair_signals)
        return requests.base_scores + self.xdeepfm.by_signals(*signals)

    def reference(self, requests: RankerInputs, items: ItemInputs) -> Tensor:
        """What `forward` computes, by the papers' formulas, pair by pair."""
        item_fields, parts = self._encode_items(self.xdeepfm.fold(), items)
        item = requests.candidates.clamp(min=0).flatten()
        pairs = requests.take(torch.arange(len(item), device=item.device) // requests.candidates.shape[1])
        pairs = replace(pairs, candidates=item[:, None], pair_signals=requests.pair_signals.flatten(0, 1)[:, None])
        user_fields, pair = self._encode_requests(pairs, parts, None)
        signals = self.user_scaling(pairs.user_signals)
        scores = self.xdeepfm.reference(user_fields, signals, item_fields[item], pair.squeeze(1))
        return requests.base_scores + scores.view_as(requests.base_scores)

    def auxiliary_loss(self, requests: RankerInputs, parts: ItemParts) -> Tensor:
        assert self.dien
        summary, history = parts.summary.flatten(1), requests.history
        others = lookup(summary, torch.randint_like(history, len(summary)))
        return self.dien.auxiliary_loss(lookup(summary, history.clamp(min=0)), history >= 0, others)

    def _encode_items(self, folded: Sequence[Tensor], items: ItemInputs) -> tuple[Tensor, ItemParts]:
        items = items.as_read()
        own, features = self.tables["ids"](items), self.tables["item"](items.features)
        main = torch.cat([own[:, None], features], dim=1)
        projected = (items.vectors @ self.item_project).view(
            len(own), self.item_project.shape[1] // self.width, self.width
        )
        fields = self.dropout(torch.cat([main, projected], dim=1))
        return fields, ItemParts(
            self.xdeepfm.items(folded, fields),
            torch.stack([own, features.sum(dim=1)], dim=1),
            self.can.item_parts(items, main) if self.can else None,
            self.cartesian.item_keys(items) if self.cartesian else None,
        )

    def _encode_requests(
        self, requests: RankerInputs, parts: ItemParts, kernel: Kernel | None
    ) -> tuple[Tensor, Tensor]:
        """The users' fields, and all that the DNN reads of each pair. With no `kernel`, CAN takes its plain form."""
        candidates, had, present = (
            requests.candidates.clamp(min=0),
            requests.history.clamp(min=0),
            requests.history >= 0,
        )
        summary = parts.summary.flatten(1)
        history = self.dropout(lookup(summary, had)) * present[:, :, None]
        pooled = history.sum(dim=1) * present.sum(dim=1, keepdim=True).clamp_(min=1).rsqrt()
        projected = (
            requests.vectors / torch.linalg.vector_norm(requests.vectors, dim=1, keepdim=True).clamp_(min=1e-12)
        ) @ self.user_project
        profile = self.tables["user"](requests.features)
        own = [self.user_ids(requests.user)] if self.user_ids else []
        fields = torch.cat([profile, torch.cat([projected, pooled, *own], dim=1).unflatten(1, (-1, self.width))], dim=1)

        pair = [self.pair_scaling(requests.pair_signals)]
        if self.can and parts.coaction:
            fed = self.can.fed(self.dropout(lookup(parts.coaction.inputs, had)), present, requests.features, profile)
            arguments = (*fed, parts.coaction, candidates)
            pair.append(self.can(*arguments, kernel) if kernel else self.can.reference(*arguments))
        if self.cartesian:
            pair.append(self.cartesian(parts.keys, requests.history, requests.features, candidates))
        if self.dien:
            pair.append(self.dien(history, present, lookup(summary, candidates)))
        return self.dropout(fields), torch.cat(pair, dim=2)
