"""Embedding and indexing a model's items."""

import torch
from torch import Tensor

from recsys.config import Config
from recsys.errors import InputError
from recsys.index.build import build_index
from recsys.index.item_index import ItemIndex
from recsys.model.model import Model
from recsys.model.snapshot import Snapshot
from recsys.retrieval.towers import ItemTower, UserTower
from recsys.tensors.hashing import scramble
from recsys.tensors.ragged import true_at

TUNING_USERS = 500


def item_tower(model: Model) -> ItemTower:
    try:
        with torch.random.fork_rng(devices=[]):
            tower = ItemTower(model.schema.item_features, len(model.item_tower["ids.weight"]) - 1, model.config.tower)
        tower.load_state_dict(model.item_tower)
    except (KeyError, RuntimeError) as error:
        raise InputError("The model's item tower is damaged. Restore the folder from a copy.") from error
    return tower.eval()


@torch.no_grad()
def index_items(vectors: Tensor, snapshot: Snapshot, tower: UserTower, config: Config) -> ItemIndex:
    data = snapshot.data
    active = true_at(data.log.lengths > 0) if len(data.log) else torch.zeros(1, dtype=torch.long)
    sample = active[scramble(active, config.seed).argsort(stable=True)[:TUNING_USERS]]
    features = data.schema.query(data.users.features.take(sample))
    user_vectors = tower.embed(data.log.histories(sample), features, vectors, snapshot.clock)
    return build_index(vectors, data.items.in_catalogue, user_vectors, config.index, config.seed)
