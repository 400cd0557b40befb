"""Embedding and indexing the catalogue, and replacing it without training."""

from dataclasses import dataclass, replace

import pyarrow.compute as pc
import torch
from torch import Tensor
from torch.nn import functional

from recsys.config import Config
from recsys.data.dataset import Dataset
from recsys.data.entities import Items, KeyedTable
from recsys.data.log import Clock
from recsys.data.tensors import scramble, true_at
from recsys.errors import RefusedError
from recsys.index.build import build_index
from recsys.index.item_index import ItemIndex
from recsys.pipeline.model import ItemState, Model
from recsys.retrieval.retriever import Audience
from recsys.retrieval.towers import ItemTower, UserTower

MAX_LOSS = 0.2  # of the catalogue; more looks like an export that was cut short
TUNING_USERS = 500


@dataclass(frozen=True)
class CatalogueChange:
    added: int = 0
    changed: int = 0
    removed: int = 0


def replace_catalogue(model: Model, table: KeyedTable, force: bool) -> tuple[Model, CatalogueChange]:
    """The model with this table as its catalogue. It still needs `reindex`."""
    items = model.items.with_catalogue(table, model.schema.item_features, model.schema.title)
    change, n_before = _compare(model.items, items), int(model.items.in_catalogue.sum())
    if change.removed > MAX_LOSS * n_before and not force:
        raise RefusedError(
            f"{table.table.name} lacks {change.removed:,} of the catalogue's {n_before:,} items.\n"
            "Check that the export is whole and that its ids are written as before. If it is right, add --force."
        )
    state, n_new = model.state, len(items) - len(model.items)
    if n_new:
        learnt, ranker_row = (functional.pad(column, (0, n_new)) for column in (state.learnt, state.ranker_row))
        audience = Audience.of(model.log, model.clock, len(items), model.schema.repeats)
        state = ItemState(learnt, ranker_row, functional.pad(state.factors, (0, 0, 0, n_new)), audience)
    return replace(model, data=replace(model.data, items=items), state=state), change


def reindex(model: Model, device: torch.device) -> Model:
    with torch.random.fork_rng(devices=[]):
        tower = ItemTower(model.schema.item_features, len(model.item_tower["ids.weight"]) - 1, model.config.tower)
    tower.load_state_dict(model.item_tower)
    vectors = tower.eval().to(device).embed(model.items.features.to(device), model.state.learnt.to(device)).cpu()
    index = index_items(vectors, model.data, model.clock, model.user_tower, model.config)
    return replace(model, index=index)


@torch.no_grad()
def index_items(vectors: Tensor, data: Dataset, clock: Clock, tower: UserTower, config: Config) -> ItemIndex:
    active = true_at(data.log.lengths > 0)
    sample = active[scramble(active, config.seed).argsort(stable=True)[:TUNING_USERS]]
    user_vectors = tower.embed(data.log.histories(sample), data.users.features.take(sample), vectors, clock)
    return build_index(vectors, data.items.in_catalogue, user_vectors, config.index, config.seed)


def _compare(before: Items, after: Items) -> CatalogueChange:
    n_old = len(before)
    was, stays = before.in_catalogue, after.in_catalogue[:n_old]
    same_title = pc.equal(before.titles.fill_null(""), after.titles[:n_old].fill_null(""))
    differs = ~torch.from_numpy(same_title.to_numpy(zero_copy_only=False))
    for old, new in zip(before.features.leaves(), after.features.leaves(), strict=True):
        differs |= (old != new[:n_old]).any(dim=1)
    kept = was & stays
    return CatalogueChange(
        int(after.in_catalogue.sum() - kept.sum()), int((kept & differs).sum()), int((was & ~stays).sum())
    )
