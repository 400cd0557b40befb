"""The two towers. Neither knows a user's id, so a new event changes a list without training."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from recsys.config import TowerConfig
from recsys.data.features import Features, FeatureSet
from recsys.data.log import Clock, EventLog
from recsys.data.schema import Schema
from recsys.ingest.kinds import ACTION_BITS
from recsys.nn.layers import Dropout, FieldEmbedding, id_table
from recsys.tensors.containers import Rows
from recsys.tensors.ragged import lookup

HEADS = 2
ID_SCALE, FEATURE_SCALE = 0.02, 0.05  # of the starting weights
LEAST_ID_DROPOUT = 0.01  # without features, only so that the row of unknown items is learnt
ITEMS_AT_ONCE = 65_536
GAP_LEVELS, GRADE_LEVELS = 12, 4
START = -1  # the item of the step that opens every history


@dataclass(frozen=True)
class Steps(Rows):
    """What the user tower reads of each event."""

    item: Tensor
    kind: Tensor  # the gap since the event before, and the grade; 0 for START
    action: Tensor

    @classmethod
    def of(cls, log: EventLog, clock: Clock) -> Self:
        kind = (log.grade * (GRADE_LEVELS - 1)).ceil_().long() + 1
        if clock.timed:  # each level is four times the gap of the one before; 0 is within a basket
            gap = (log.time - log.time.roll(1)).clamp_(min=0) / clock.horizon
            level = (gap.log2_() / 2 + (GAP_LEVELS - 3)).clamp_(1, GAP_LEVELS - 1).long()
            kind += level * (log.starts_basket & ~log.starts_history) * GRADE_LEVELS
        return cls(log.item, kind, log.code & ACTION_BITS)


class ItemTower(nn.Module):
    def __init__(self, features: FeatureSet, n_ids: int, config: TowerConfig) -> None:
        super().__init__()
        self.ids = id_table(n_ids + 1, config.width, ID_SCALE)
        self.fields = FieldEmbedding(features, config.width, FEATURE_SCALE)
        self.id_dropout = config.id_dropout if len(features) else LEAST_ID_DROPOUT

    def forward(self, id_row: Tensor, features: Features) -> Tensor:
        """`id_row` is the item's row plus one, or 0 for an item that the tower has not learnt."""
        if self.training:  # so that an item without events lands well on its features alone
            id_row = id_row * (torch.rand(id_row.shape, device=id_row.device) >= self.id_dropout)
        vectors: Tensor = self.ids(id_row) + self.fields(features).sum(dim=1)
        return functional.normalize(vectors, dim=1)

    @torch.no_grad()
    def embed(self, features: Features, learnt: Tensor) -> Tensor:
        """[N, D] for all items. `learnt` marks those whose ids were trained."""
        chunks = torch.arange(len(learnt), device=learnt.device).split(ITEMS_AT_ONCE)
        return torch.cat([self((rows + 1) * learnt[rows], features.take(rows)) for rows in chunks])


class Block(nn.Module):
    """A pre-norm transformer layer."""

    def __init__(self, config: TowerConfig) -> None:
        super().__init__()
        width = config.width
        self.attention_norm, self.mix_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key_value = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.merge = nn.Linear(width, width)
        self.widen, self.narrow = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.dropout = Dropout(config.dropout)

    def forward(self, states: Tensor, bias: Tensor) -> Tensor:
        # B rows, L steps, Q last steps that are wanted, H heads; `bias` is [B, H, Q, L]
        n_rows, _, n_wanted, n_steps = bias.shape
        normed = self.attention_norm(states)
        key, value = self.key_value(normed).view(n_rows, n_steps, 2, HEADS, -1).permute(2, 0, 3, 1, 4).unbind()
        if n_wanted < n_steps:
            states, normed = states[:, -n_wanted:], normed[:, -n_wanted:]
        query = self.query(normed).view(n_rows, n_wanted, HEADS, -1).transpose(1, 2)  # [B, H, Q, D/H]
        if bias.requires_grad:  # the fused kernel has no gradient for a bias, and its fallback is slower than this
            logits = (query / math.sqrt(query.shape[3])) @ key.transpose(2, 3)
            attended = (logits + bias.to(logits.dtype)).softmax(dim=3) @ value
        else:
            attended = functional.scaled_dot_product_attention(query, key, value, bias)
        states = states + self.dropout(self.merge(attended.transpose(1, 2).flatten(2)))
        mixed: Tensor = states + self.dropout(self.narrow(self.widen(self.mix_norm(states)).relu_()))
        return mixed


class UserTower(nn.Module):
    """A causal transformer over the item vectors of a history, joined by the user's features."""

    def __init__(self, schema: Schema, config: TowerConfig) -> None:
        super().__init__()
        self.history, features = config.history, schema.query_features
        self.actions = id_table(ACTION_BITS + 1, config.width, ID_SCALE) if schema.has_funnel else None
        self.kinds = id_table(1 + GAP_LEVELS * GRADE_LEVELS, config.width, ID_SCALE)
        self.fields = FieldEmbedding(features, config.width, ID_SCALE)
        self.input_norm, self.output_norm = nn.LayerNorm(config.width), nn.LayerNorm(config.width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        # Attention is biased by distance and knows no positions, so a history may start anywhere in a row.
        slopes = torch.linspace(1.5, 0.25, HEADS).repeat(config.layers)
        self.distance_bias = nn.Parameter(-torch.arange(config.history).log1p()[:, None] * slopes)
        self.dropout = Dropout(config.dropout)

    def forward(self, vectors: Tensor, steps: Steps, profile: Tensor, visible: Tensor) -> Tensor:
        """[B, Q, D] from item vectors [B, L, D]. `visible` is [B, L, L]; `profile` sets Q, the steps wanted."""
        vectors = self.input_norm(vectors) * (steps.item != START)[..., None]
        if self.actions is not None:
            vectors = vectors + self.actions(steps.action.long()) * (steps.item != START)[..., None]
        states = self.dropout(vectors + self.kinds(steps.kind))
        place = torch.arange(visible.shape[2], device=visible.device)
        by_distance = lookup(self.distance_bias, (place[:, None] - place).clamp_(min=0)).permute(2, 0, 1)
        hidden = torch.where(visible[:, None], 0, -1e4)
        *earlier, (last, last_bias) = zip(self.blocks, by_distance.contiguous().split(HEADS), strict=True)
        for block, bias in earlier:
            states = block(states, bias + hidden)
        states = last(states, last_bias[:, -profile.shape[1] :] + hidden[:, :, -profile.shape[1] :])
        users: Tensor = self.output_norm(states + self.dropout(profile))
        return users

    def embed(self, history: EventLog, features: Features, item_vectors: Tensor, clock: Clock) -> Tensor:
        """[B, D]: one vector per user, as of the end of their history."""
        length = min(history.longest + 1, self.history)
        events = Steps.of(history, clock)

        def oldest_first(values: Tensor, fill: int) -> Tensor:
            return history.latest(values, length, fill).flip(1)

        item, kind = oldest_first(events.item, START), oldest_first(events.kind, 0)
        steps = Steps(item, kind, kind if self.actions is None else oldest_first(events.action, 0))
        back = torch.arange(length - 1, -1, -1, device=item_vectors.device)
        visible = (back <= history.lengths[:, None])[:, None, :] & (back >= back[:, None])
        profile = self.fields(features).sum(dim=1, keepdim=True)
        vectors: Tensor = self(lookup(item_vectors, steps.item.clamp(min=0)), steps, profile, visible)
        return vectors.squeeze(1)


class Towers(nn.Module):
    def __init__(self, schema: Schema, n_ids: int, config: TowerConfig) -> None:
        super().__init__()
        self.item = ItemTower(schema.item_features, n_ids, config)
        self.user = UserTower(schema, config)
