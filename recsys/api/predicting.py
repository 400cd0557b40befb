"""A table of user-item rows to their scores."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from recsys.api import inputs
from recsys.api.options import request_time
from recsys.api.users import UserLookup
from recsys.data.context import encode_context
from recsys.data.growth import with_items
from recsys.evaluation.clicks import judge_clicks
from recsys.ingest.events import Events
from recsys.ingest.ids import canonical, id_type
from recsys.ingest.keyed import KeyedTable
from recsys.ingest.roles import ITEM, TIME, USER, find_column
from recsys.ingest.tables import Table
from recsys.ingest.times import Moment, to_times
from recsys.model.live import with_unknown_items
from recsys.model.record import ClickResult
from recsys.pipeline.engine import Engine
from recsys.pipeline.pairs import Pairs, predict
from recsys.signals.click_rates import ClickRates

PREDICTION_COLUMNS = [USER, ITEM, "score", "unknown"]
UNKNOWN = (None, "user", "item", "user+item")


def predictions(
    engine: Engine,
    lookup: UserLookup,
    table: Table,
    circumstances: Mapping[str, Any] | None = None,
    moment: Moment | None = None,
) -> pa.Table:
    """The context in `circumstances`, and `moment`, serve where the table lacks such columns."""
    model = engine.model
    given, at = inputs.named_values(model.schema.context, circumstances or {}, "context"), request_time(model, moment)
    people = lookup.find(table)
    (users, _), (items, item_type) = inputs.ids_in(table, USER), inputs.ids_in(table, ITEM)
    person = torch.from_numpy(np.array(pc.index_in(users, people.text), np.int64))
    item, scores = model.items.ids.rows(items), torch.empty(0)
    unknown_item = item < 0
    if len(table):
        if unknown_item.any():
            engine, item = _with_unknown(engine, table, items, item)
        times = _times(engine, table, at)
        columns = {name: values.take(np.zeros(len(table), int)) for name, values in given.items()}
        context = encode_context(
            model.schema.context.features, columns | model.schema.context.read(table), times, len(table)
        )
        times = torch.full_like(person, model.clock.now) if times is None else times
        scores = predict(engine, Pairs(people, person, item, context, times), at)
    marks = engine.unknown_users(people)[person.numpy()] + 2 * unknown_item.numpy()
    return pa.table(
        [
            people.ids.take(person.numpy()),
            items.cast(id_type(item_type) if len(items) else model.items.ids.type),
            scores.numpy(),
            pa.array(UNKNOWN, pa.string()).take(marks),
        ],
        PREDICTION_COLUMNS,
    )


def judge_predictions(engine: Engine, events: Events) -> tuple[ClickResult, ...]:
    """Without the journal, which may hold these very events."""
    model, events = engine.model, events.where(events.by_someone)
    if not model.clicks or events.clicked.all():
        return ()
    # The events' own ids, in which sessions stand in for users.
    keys, columns = {role: f"{role} as read" for role in (USER, ITEM)}, events.table.columns
    for name, ids in zip(keys.values(), (events.user, events.item), strict=True):
        columns = columns.append_column(name, ids.dictionary_decode())
    table = replace(events.table, columns=columns, settings=replace(events.table.settings, columns=keys))
    chances = torch.tensor(predictions(engine, UserLookup(model, None), table)["score"].to_numpy())
    user, item = torch.tensor(events.user.indices.to_numpy()), model.items.ids.rows(events.item)
    return judge_clicks(chances, events.clicked, user, item, model.snapshot.statistics[ClickRates])


def _with_unknown(engine: Engine, table: Table, items: pa.Array, rows: Tensor) -> tuple[Engine, Tensor]:
    """An engine that has the unknown items, with whatever their first rows say of them; and every item's row there."""
    model = engine.model
    if not (names := [found for column in model.schema.items.columns if (found := table.find(column.name))]):
        return engine.with_blank_item, rows.masked_fill(rows < 0, len(model.items))
    ids = pc.unique(canonical(items).filter((rows < 0).numpy()))
    described = replace(table, columns=table.columns.select(names).take(pc.index_in(ids, canonical(items))))
    data = with_items(model.data, KeyedTable(described, "", ids), listed=False)
    return Engine(with_unknown_items(model, data), engine.device), data.items.ids.rows(items)


def _times(engine: Engine, table: Table, at: int | None) -> Tensor | None:
    schema = engine.model.schema
    if not schema.timed or not (name := find_column(table, TIME, schema.columns[TIME])):
        return None if at is None else torch.full((len(table),), at)
    times = to_times(table.column(name), table.where(name), table.settings.date_order)[0]
    return torch.from_numpy(np.array(times.fill_null(engine.model.clock.now if at is None else at)))
