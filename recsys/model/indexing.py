"""Embedding and indexing a model's items."""

from dataclasses import replace

import torch
from torch import Tensor

from recsys.config import Config
from recsys.errors import InputError
from recsys.index.build import build_index
from recsys.index.item_index import ItemIndex
from recsys.model.model import Model
from recsys.model.snapshot import Snapshot
from recsys.retrieval.towers import ItemTower, UserTower
from recsys.tensors.hashing import random_few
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


def with_embedded(model: Model, rows: Tensor) -> Tensor:
    """A copy of the items' vectors, with these rows made afresh. They include all that it lacks."""
    learnt, vectors = model.networks.id_rows.in_tower[rows], model.index.vectors
    # The tower gets only their ids, as its whole table is large.
    ids = model.item_tower["ids.weight"][torch.constant_pad_nd((rows + 1) * learnt, (1, 0))]
    tower = item_tower(replace(model, item_tower=model.item_tower | {"ids.weight": ids}))
    vectors = torch.cat([vectors, vectors.new_empty(len(model.items) - len(vectors), vectors.shape[1])])
    return vectors.index_copy_(0, rows, tower.embed(model.items.features.take(rows), learnt))


@torch.no_grad()
def index_items(vectors: Tensor, snapshot: Snapshot, tower: UserTower, config: Config) -> ItemIndex:
    data = snapshot.data
    active = true_at(data.events.lengths > 0) if data.events.lengths.any() else torch.zeros(1, dtype=torch.long)
    sample = random_few(active, TUNING_USERS, config.seed)
    features = data.schema.query(data.users.features.take(sample))
    user_vectors = tower.embed(data.events.of_users(sample).interactions.log, features, vectors, snapshot.clock)
    return build_index(vectors, data.items.in_catalogue, user_vectors, config.index, config.seed)
