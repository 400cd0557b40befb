"""What a training keeps of the data of the model that it replaces."""

from dataclasses import replace

import pyarrow as pa
import torch
from torch import Tensor

from recsys.data.dataset import Dataset
from recsys.data.entities import Items, Users
from recsys.data.ids import IdMap
from recsys.data.layout import Layout, Remarks
from recsys.data.tables import MIN_CATALOGUE_MATCH
from recsys.ingest.ids import IdType, fitting
from recsys.ingest.times import NEVER
from recsys.tensors.ragged import true_at

MOST = 0.5  # of the ids; with fewer integers among them, the others are no strays


def has_catalogue_for(earlier: Dataset, ids: IdMap, item: Tensor) -> bool:
    """`item` are the events' rows among `ids`."""
    rows = earlier.items.ids.rows(ids.all_text())
    is_listed = earlier.items.in_catalogue[rows] & (rows >= 0)
    return earlier.schema.has_catalogue and bool(is_listed[item].sum() > MIN_CATALOGUE_MATCH * len(item))


def has_users_for(earlier: Dataset, ids: IdMap) -> bool:
    return earlier.findings.described_users is not None and bool((earlier.users.ids.rows(ids.all_text()) >= 0).any())


def kept_items(ids: IdMap, earlier: Dataset) -> tuple[Layout, Items, dict[str, str], Remarks]:
    """As `described_items`, from the earlier catalogue."""
    old, layout = earlier.items, earlier.schema.items
    ids = replace(ids.extended(old.ids.text(true_at(old.in_catalogue))), type=old.ids.type)
    rows = old.ids.rows(ids.all_text())
    places = pa.array(rows.numpy(), mask=rows.numpy() < 0)
    items = Items(
        ids=ids,
        features=layout.features.rows_or_blank(old.features, rows),
        in_catalogue=old.in_catalogue[rows] & (rows >= 0),
        attributes={name: values.take(places) for name, values in old.attributes.items()},
        listed=torch.full_like(rows, NEVER),
    )
    return layout, items, earlier.schema.display, Remarks()


def kept_users(ids: IdMap, earlier: Dataset) -> tuple[Layout, Users, int, Remarks]:
    """As `described_users`, from the earlier features."""
    old, layout = earlier.users, earlier.schema.users
    described = old.ids.text(old.described_rows(layout.features))
    n_active, ids = int((ids.rows(described) >= 0).sum()), ids.extended(described)
    features = old.features_of(old.ids.rows(ids.all_text()), layout.features)
    return layout, Users(ids, features, torch.zeros(len(ids), dtype=torch.long)), n_active, Remarks()


def with_id_types(items: Items, users: Users, has_catalogue: bool, earlier: Dataset | None) -> tuple[Items, Users]:
    """Whatever reads the lists expects the earlier types. A first training takes any that holds every id."""
    if earlier:
        user_type = _id_type(earlier.users.ids.type, users.ids, users.session == 0, MOST)
        item_type = _id_type(earlier.items.ids.type, items.ids, items.in_catalogue, 1 if has_catalogue else MOST)
    else:
        user_type = _id_type(users.ids.type, users.ids, torch.ones(len(users.ids), dtype=torch.bool), 1)
        item_type = _id_type(items.ids.type, items.ids, items.in_catalogue, 1)
    fits = torch.from_numpy(fitting(item_type, items.ids.all_text()))
    items = replace(items, ids=replace(items.ids, type=item_type), in_catalogue=items.in_catalogue & fits)
    return items, replace(users, ids=replace(users.ids, type=user_type))


def _id_type(wanted: IdType, ids: IdMap, counts: Tensor, least_share: float) -> IdType:
    """`wanted`, if it holds that share of the ids that `counts` marks."""
    fits = fitting(wanted, ids.text(true_at(counts) if counts.any() else torch.arange(len(ids))))
    return wanted if fits.mean() >= least_share else "string"
