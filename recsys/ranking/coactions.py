"""CAN over chosen pairs of fields, and the Cartesian-product feature that it stands in for."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from recsys.config import RankerConfig
from recsys.data.features import Features, FeatureSet
from recsys.errors import InputError, suggest
from recsys.nn.layers import FieldEmbedding, id_table
from recsys.ranking.can import CoAction
from recsys.ranking.inputs import IdEmbedding, ItemInputs, RankerShape
from recsys.tensors.containers import Rows
from recsys.tensors.hashing import mixed
from recsys.tensors.ragged import lookup

Kernel = Callable[[CoAction, Tensor, Tensor, Tensor], Tensor]
ID, ALL_FEATURES, PROFILE = "item_id", "features", "user."
CARTESIAN_ROWS = 2**20


@dataclass(frozen=True)
class Field:
    """One side of a pair: the item's id, all its features, one of them, or one of the user's."""

    name: str
    features: FeatureSet

    @property
    def of_user(self) -> bool:
        return self.name.startswith(PROFILE)

    @property
    def slots(self) -> slice:
        if self.name == ALL_FEATURES:
            return slice(0, self.features.first_slots[-1])
        at = self.features.names.index(self.name.removeprefix(PROFILE))
        return slice(*self.features.first_slots[at : at + 2])

    def from_main(self, fields: Tensor) -> Tensor:
        """[rows, D] from the main embeddings [rows, fields, D]. An item's begin with its id."""
        if self.name == ID:
            return fields[:, 0]
        fields = fields if self.of_user else fields[:, 1:]
        if self.name == ALL_FEATURES:
            return fields.sum(dim=1)
        return fields[:, sum(start <= self.slots.start for start in self.features.field_starts) - 1]

    def key(self, id_row: Tensor, features: Features) -> Tensor:
        """[rows]: the field's value as one integer."""
        return id_row if self.name == ID else mixed(*features.tokens[:, self.slots].long().unbind(1))


def field_pairs(items: FeatureSet, users: FeatureSet, config: RankerConfig) -> list[tuple[Field, Field]]:
    """The history's or the user's field, and then the candidate's."""
    of_items = [ID, ALL_FEATURES, *items.names]
    for pair in config.can_pairs:
        for name, choices in zip(pair, ([*of_items, *(PROFILE + name for name in users.names)], of_items), strict=True):
            if name not in choices:
                raise InputError(f'ranker.can_pairs names no field "{name}" in that place. {suggest(name, choices)}')
    pairs = [pair for pair in config.can_pairs if items or ALL_FEATURES not in pair]
    return [(Field(fed, users if fed.startswith(PROFILE) else items), Field(own, items)) for fed, own in pairs]


class FieldReader(nn.Module):
    """[rows, width] for one field, from a table of its own or else from the main embedding."""

    def __init__(self, field: Field, shape: RankerShape, config: RankerConfig, width: int) -> None:
        super().__init__()
        self.field = field
        self.source: nn.Module
        if "parameters" not in config.can_independence:
            self.source = nn.Linear(config.field_width, width, bias=False)
        elif field.name == ID:
            self.source = IdEmbedding(shape, width, 0.2)
        else:
            self.source = FieldEmbedding(field.features, width, 0.2, field.slots)

    def forward(self, rows: "ItemInputs | Features", main: Tensor) -> Tensor:
        if isinstance(self.source, FieldEmbedding):
            return self.source.forward(rows.features if isinstance(rows, ItemInputs) else rows).squeeze(1)
        values: Tensor = self.source(self.field.from_main(main) if isinstance(self.source, nn.Linear) else rows)
        return values


@dataclass(frozen=True)
class CoActionParts(Rows):
    # N items, P pairs, U units: one per pair, or one per pair and order
    inputs: Tensor  # [N, P, inputs], as an item of a history
    weights: Tensor  # [N, U * unit's weights], as a candidate
    biases: Tensor  # [N, U * outputs], of the second layer; or [N, 0]


class CoActions(nn.Module):
    def __init__(self, pairs: list[tuple[Field, Field]], shape: RankerShape, config: RankerConfig) -> None:
        super().__init__()
        inputs, hidden, outputs = config.can
        self.pairs, self.has_biases = pairs, config.can_biases
        # Independent orders are units of their own, which are each fed one power.
        self.copies = config.can_orders if "orders" in config.can_independence else 1
        # The first layer's bias is the weight of one more input, which is always 1.
        self.unit = CoAction(inputs + self.has_biases, hidden, outputs, config.can_orders // self.copies)
        self.sizes = [self.unit.n_weights, outputs * self.has_biases]
        self.width = len(pairs) * self.copies * outputs
        # Without independent combinations, a field has one table for all the pairs that it is in.
        apart = "combinations" in config.can_independence
        self.keys = [
            [
                f"{side}{at if apart else [other[side].name for other in pairs].index(pair[side].name)}"
                for side in (0, 1)
            ]
            for at, pair in enumerate(pairs)
        ]
        self.readers = nn.ModuleDict()
        for keys, pair in zip(self.keys, pairs, strict=True):
            for key, field, width in zip(keys, pair, (inputs, self.copies * sum(self.sizes)), strict=True):
                if key not in self.readers:
                    self.readers[key] = FieldReader(field, shape, config, width)

    def item_parts(self, items: ItemInputs, main: Tensor) -> CoActionParts:
        inputs = [
            main.new_zeros(len(main), self.unit.inputs - self.has_biases)
            if fed.of_user
            else self.readers[key](items, main)
            for (key, _), (fed, _) in zip(self.keys, self.pairs, strict=True)
        ]
        own = torch.stack([self.readers[key](items, main) for _, key in self.keys], dim=1)
        weights, biases = own.view(len(own), -1, sum(self.sizes)).split(self.sizes, dim=2)
        return CoActionParts(torch.stack(inputs, dim=1), weights.flatten(1).contiguous(), biases.flatten(1))

    def fed(self, history: Tensor, present: Tensor, user: Features, main: Tensor) -> tuple[Tensor, Tensor]:
        """What each unit reads, [B, U, H, inputs], and which of that is there, [B, U or 1, H].

        `history` is [B, H, P, inputs]. A field of the user is a history of one.
        """
        history, present = history.transpose(1, 2), present[:, None]
        if any(fed.of_user for fed, _ in self.pairs):
            history, present = history.clone(), present.repeat(1, len(self.pairs), 1)
            for at, ((key, _), (fed, _)) in enumerate(zip(self.keys, self.pairs, strict=True)):
                if fed.of_user:
                    history[:, at, 0] = self.readers[key](user, main)
                    present[:, at] = torch.arange(present.shape[2], device=present.device) == 0
        if self.has_biases:
            history = nn.functional.pad(history, (0, 1), value=1)
        if self.copies > 1:
            history = torch.stack([history**order for order in range(1, self.copies + 1)], dim=2).flatten(1, 2)
            present = present.expand(-1, len(self.pairs), -1).repeat_interleave(self.copies, dim=1)
        return history, present

    def forward(self, fed: Tensor, present: Tensor, parts: CoActionParts, candidates: Tensor, kernel: Kernel) -> Tensor:
        """[B, C, width]."""
        sums = kernel(self.unit, parts.weights, candidates, self.unit.powers(fed, present))
        return self._finish(sums, present, parts, candidates)

    def reference(self, fed: Tensor, present: Tensor, parts: CoActionParts, candidates: Tensor) -> Tensor:
        """`forward` by the paper's formula, for one candidate per row."""
        weights = parts.weights[candidates.squeeze(1)].split(self.unit.n_weights, dim=1)
        units = zip(weights, fed.unbind(1), present.expand(fed.shape[:3]).unbind(1), strict=True)
        sums = torch.cat([self.unit.per_pair(*unit) for unit in units], dim=1)
        return self._finish(sums[:, None], present, parts, candidates)

    def _finish(self, sums: Tensor, present: Tensor, parts: CoActionParts, candidates: Tensor) -> Tensor:
        counts, by_unit = present.sum(dim=2)[:, None, :, None], sums.unflatten(2, (-1, self.unit.outputs))
        if self.has_biases:
            by_unit = by_unit + lookup(parts.biases, candidates).view_as(by_unit) * (counts * self.unit.orders)
        # A sum over a long history would drown the other inputs.
        return torch.flatten(by_unit * counts.clamp(min=1).rsqrt(), 2)


class Cartesian(nn.Module):
    """A vector for each combination of two fields' values. It has nothing to say of a combination it never saw."""

    def __init__(self, pairs: list[tuple[Field, Field]], outputs: int) -> None:
        super().__init__()
        self.pairs, self.width = pairs, len(pairs) * outputs
        self.table = id_table(CARTESIAN_ROWS, outputs, 0.001)

    def item_keys(self, items: ItemInputs) -> Tensor:
        """[N, P, 2]."""
        keys = [
            [items.id_row if field.of_user else field.key(items.id_row, items.features) for field in pair]
            for pair in self.pairs
        ]
        return torch.stack([torch.stack(pair, dim=1) for pair in keys], dim=1)

    def forward(self, keys: Tensor, history: Tensor, user: Features, candidates: Tensor) -> Tensor:
        """[B, C, width]."""
        sums = []
        for at, (fed, _) in enumerate(self.pairs):
            left, present = lookup(keys[:, at, 0], history.clamp(min=0)), history >= 0
            if fed.of_user:
                left, present = fed.key(history, user)[:, None], torch.ones_like(present[:, :1])
            rows = mixed(left[:, None] + (at << 40), lookup(keys[:, at, 1], candidates)[:, :, None]) % CARTESIAN_ROWS
            weights = present / present.sum(dim=1, keepdim=True).clamp(min=1).sqrt()
            sums.append((self.table(rows) * weights[:, None, :, None]).sum(dim=2))
        return torch.cat(sums, dim=2)
