"""That a loaded model's parts fit one another, so that a crafted folder fails here and not in the middle of a list."""

import torch
from torch import Tensor

from recsys.bundle.folder import QUICK_CHECK_BYTES
from recsys.data.features import Features, FeatureSet
from recsys.device import CPU
from recsys.ingest.roles import ITEM
from recsys.model.model import Model
from recsys.pipeline.engine import Engine
from recsys.pipeline.request import UserBatch
from recsys.tensors.containers import Tensors, field_names
from recsys.tensors.ragged import true_at

HORIZONS = (1, 2**60)
# Each array's type and number of axes, by the name of its field. Any other is a column of int64.
_KINDS = {
    "grade": (torch.float32, 1),
    "code": (torch.uint8, 1),
    "type": (torch.int16, 1),
    "order_id": (torch.int32, 1),
    "in_tower": (torch.bool, 1),
    "tokens": (torch.int32, 2),
    "weights": (torch.float32, 2),
}


def check_model(model: Model, thorough: bool) -> None:
    """Unless `thorough`, the values of large arrays are not read."""

    def require(holds: object, what: str) -> None:
        if not holds:
            raise ValueError(f"its {what} do not fit the rest")

    def within(values: Tensor, low: int, high: int, what: str) -> None:
        require(not values.is_floating_point(), what)
        if values.numel() and (thorough or values.nbytes <= QUICK_CHECK_BYTES):
            least, most = values.aminmax()
            require(low <= least and most < high, what)

    def features(values: Features, known: FeatureSet, n_rows: int, what: str) -> None:
        require(values.tokens.shape == values.weights.shape == (n_rows, known.first_slots[-1]), what)
        within(values.tokens, 0, known.first_tokens[-1], what)

    schema, items, networks = model.schema, model.items, model.networks
    n_users, n_items = len(model.users.ids), len(items)
    base, changed, changed_users = model.data.events.base, model.data.events.changed, model.data.events.users
    for group in (base, changed, model.data.logins, model.users.features, items.features, networks.id_rows):
        require(_is_well_typed(group), "arrays")
    require(ITEM in schema.columns and HORIZONS[0] <= model.clock.horizon < HORIZONS[1], "columns and clock")
    require(
        abs(model.clock.now) < HORIZONS[1]
        and all(0 <= place < 2**63 for place in (model.journal_place, model.item_place)),
        "times",
    )
    for ids in (model.users.ids, items.ids):
        require(ids.keys.dtype.kind == ids.long.dtype.kind == "S" and ids.keys.shape == ids.order.shape, "ids")
        within(torch.from_numpy(ids.order), 0, len(ids), "ids")
        ids.text(ids.order[: len(ids.long) + 1])  # the stand-ins come first
    features(model.users.features, schema.users.features, n_users, "user features")
    features(items.features, schema.item_features, n_items, "item features")
    require((changed_users.dtype, changed_users.dim()) == (torch.int64, 1) and base.n_users <= n_users, "events")
    require((changed_users.diff() > 0).all(), "events")
    within(changed_users, 0, n_users, "events")
    sizes = (base.n_users, base.n_users, 1, len(changed_users), len(changed_users), 1)
    for stored, n_rows in zip(base.all + changed.all, sizes, strict=True):
        log = stored.log
        require(
            log.n_users == n_rows
            and log.offsets[-1] == len(log)
            and all(len(column) == len(log) for column in log.columns),
            "events",
        )
        within(log.offsets, 0, len(log) + 1, "events")
        within(log.item, 0, n_items, "events")
        features(stored.details.context, schema.context.features, len(log), "events")
    by_item = [items.in_catalogue, items.listed, model.index.vectors, *networks.id_rows.leaves()]
    require(all(len(values) == n_items for values in by_item), "item tables")
    for by_user in (model.trained_lengths, model.users.session):
        require((by_user.shape, by_user.dtype) == ((n_users,), torch.int64), "user tables")
    require(len({len(column) for column in model.data.logins.leaves()}) == 1, "logins")
    within(model.data.logins.user, 0, n_users, "logins")
    require(
        items.in_catalogue.dtype == torch.bool and model.index.vectors.shape[1] == model.config.tower.width, "vectors"
    )
    for tables in model.snapshot.statistics:
        for name, wanted in tables.formats.items():
            require((getattr(tables, name).dtype, getattr(tables, name).dim()) == wanted, "statistics")
        for name in tables.item_references:
            within(getattr(tables, name), -1, n_items, "statistics")
    for ranker, rows in (
        (networks.ranker, networks.id_rows.ranker),
        (networks.click_ranker, networks.id_rows.click_ranker),
    ):
        within(rows, 0, ranker.shape.n_ids if ranker else n_items + 1, "ranker's ids")
    if networks.click_ranker and (user_ids := networks.click_ranker.user_ids):
        within(user_ids.users[1:], 0, n_users, "ranker's ids")
    columns = {column.name: column for column in schema.items.columns}
    dates = [feature.name for feature in schema.item_features.features if feature.type == "date"]
    dates += [schema.launch_column] if schema.launch_column else []
    require(all(name in columns and columns[name].type == "date" for name in dates), "item columns")
    require({*schema.display.values(), *dates} <= set(items.attributes) <= set(columns), "item columns")
    for name, values in items.attributes.items():
        require(len(values) == n_items and values.type == columns[name].blank(0).type, "item columns")
        values.validate(full=thorough or values.nbytes <= QUICK_CHECK_BYTES)
    facts = model.index.facts
    require(0 <= facts.probes <= facts.n_lists <= n_items and 1 <= facts.shortlist <= 100, "index settings")
    _try_a_list(model)
    require(facts.kind == "exact" or min(facts.probes, facts.n_tuned) > 0, "index settings")


def _is_well_typed(group: Tensors) -> bool:
    return all(
        (part.dtype, part.dim()) == _KINDS.get(name, (torch.int64, 1))
        if isinstance(part, Tensor)
        else _is_well_typed(part)
        for name, part in zip(field_names(type(group)), group.parts(), strict=True)
        if part is not None
    )


def _try_a_list(model: Model) -> None:
    """For one user among a few items, which shows whether the networks fit the tables."""
    engine, first = Engine(model, CPU), torch.zeros(1, dtype=torch.long)
    few = torch.zeros(len(model.items), dtype=torch.bool).index_fill_(0, first, True)
    queries = engine.queries(UserBatch(model.users.ids.ids(first), first))
    engine.pipeline.scores(queries, engine.pipeline.retriever.eligible(few), first[None], rerank=True)
    model.items.ids.ids(true_at(model.items.in_catalogue)[:1])
