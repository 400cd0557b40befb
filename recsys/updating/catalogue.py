"""Embedding and indexing the catalogue, and changing it without training."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from recsys.data.entities import Items
from recsys.errors import RefusedError
from recsys.index.build import refill_index
from recsys.ingest.tables import is_list
from recsys.model.fold_in import folded_in
from recsys.model.indexing import index_items, item_tower
from recsys.model.model import Model

MAX_LOSS = 0.2  # of the catalogue; more looks like an export that was cut short


@dataclass(frozen=True)
class CatalogueChange:
    added: int = 0
    changed: int = 0
    removed: int = 0


def catalogue_loss(was: Tensor, stays: Tensor) -> str | None:
    """In words, if it is too large. Both mark the old model's items."""
    if (removed := int((was & ~stays).sum())) > MAX_LOSS * was.sum():
        return f"would remove {removed:,} of the catalogue's {int(was.sum()):,} items"
    return None


def compare_catalogues(earlier: Model, later: Model, force: bool) -> tuple[CatalogueChange, Tensor]:
    """The change, and marks for those of the earlier items whose features differ."""
    before, after, n_old = earlier.items, later.items, len(earlier.items)
    was, stays = earlier.on_offer, later.on_offer[:n_old]
    if (loss := catalogue_loss(was, stays)) and not force:
        raise RefusedError(
            f"This {loss}.\nCheck that the export is whole and that its ids are written as before. "
            "If it is right, add --force."
        )
    differs = torch.zeros_like(was)
    for name, values in after.attributes.items():
        if values is not before.attributes.get(name):
            differs |= _differs(before.attributes.get(name, pa.nulls(n_old, values.type)), values[:n_old])
    has_other_features, kept = _other_features(before, after), was & stays
    change = CatalogueChange(
        added=int(later.on_offer.sum() - kept.sum()),
        changed=int((kept & (differs | has_other_features)).sum()),
        removed=int((was & ~stays).sum()),
    )
    return change, has_other_features


def _other_features(before: Items, after: Items) -> Tensor:
    differs = torch.zeros_like(before.in_catalogue)
    for old, new in zip(before.features.leaves(), after.features.leaves(), strict=True):
        if new is not old:
            differs[(old != new[: len(old)]).nonzero()[:, 0]] = True
    return differs


def _differs(old: pa.Array, new: pa.Array) -> Tensor:
    if is_list(old):
        old, new = (pc.binary_join(lists, pa.scalar("|", pa.large_string())) for lists in (old, new))
    differs = pc.coalesce(pc.not_equal(old, new), pc.xor(old.is_null(), new.is_null()))
    return torch.from_numpy(np.array(differs, bool))


def reindex(model: Model, device: torch.device, retune: bool) -> Model:
    """Unless `retune`, an approximate index keeps its clusters and its settings while they fit."""
    features, learnt = model.items.features.to(device), model.networks.id_rows.in_tower.to(device)
    vectors = item_tower(model).to(device).embed(features, learnt)
    vectors = (folded_in(vectors, learnt, model.log, model.clock) if model.networks.plan.catches_up else vectors).cpu()
    index = None if retune else refill_index(model.index, vectors, model.items.in_catalogue)
    return model.with_index(index or index_items(vectors, model.snapshot, model.networks.user_tower, model.config))
