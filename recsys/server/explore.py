"""What the page looks up: the model's summary, users, histories and items."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from recsys.api import inputs
from recsys.api.options import Options
from recsys.api.recommender import Recommender
from recsys.api.summary import what_was_learnt, what_was_read
from recsys.bundle.folder import ModelFolder
from recsys.errors import collecting_notes
from recsys.evaluation.verdict import conclusion, standing
from recsys.ingest.columns import Column
from recsys.ingest.kinds import ACTION_BITS, Action, kind_of
from recsys.ingest.roles import ITEM
from recsys.ingest.times import format_time
from recsys.model.model import Model
from recsys.pipeline.histories import events_of
from recsys.server.bodies import Cards, ItemSearch
from recsys.signals.popularity import Popularity
from recsys.tensors.hashing import mixed
from recsys.tensors.ragged import true_at

MATCHES, VALUES, SEARCH_WORDS = 24, 200, 8
COLUMNS_SHOWN, CHARACTERS_SHOWN = 8, 60
QUARTILES = [0.5, 0.25, 0.75]
_RATINGS = {Action.GOOD_RATING: "good rating", Action.BAD_RATING: "bad rating"}


def summary(recommender: Recommender) -> dict[str, Any]:
    model, verdict, origin = recommender.model, recommender.verdict, recommender.origin
    assert origin.path and origin.generation
    busy, changed = model.data.events.lengths.clamp(max=20).argmax()[None], origin.generation.created
    kept = [origin.generation, *ModelFolder(origin.path).generations()]
    trainings = (entry for entry in kept if entry.is_training and entry.created <= changed)
    return {
        "model": recommender.id,
        "trained": next((entry.created for entry in trainings), None),
        "changed": changed,
        "conclusion": conclusion(verdict),
        "window": verdict.window if verdict else None,
        "results": [asdict(result) | {"standing": standing(result)} for result in verdict.overall] if verdict else [],
        "facts": [*what_was_read(model.data), *what_was_learnt(model)],
        "columns": {
            column.name: {"type": column.type, "values": _usual_values(model, column)} for column in _columns(model)
        },
        "example_user": model.users.ids.text(busy)[0].as_py(),
    }


def users(recommender: Recommender, prefix: str) -> dict[str, Any]:
    ids = recommender.model.users.ids
    return {"users": ids.text(ids.starting_with(prefix, MATCHES)).to_pylist()}


def history(recommender: Recommender, user: str, offset: int, count: int) -> dict[str, Any]:
    """Newest first. Those that wait in the journal are pending."""
    engine, person = recommender.live.current, recommender.users.find(user)
    model, first = engine.model, torch.zeros(1, dtype=torch.long)
    log, stored = (
        events_of(model, who).interactions.log.histories(first) for who in (person, replace(person, live=None))
    )
    page = log.keep((log.steps_back >= offset) & (log.steps_back < offset + count))
    is_stored = torch.isin(mixed(page.item, page.time, page.code), mixed(stored.item, stored.time, stored.code))
    events = zip(
        _cards(model, page.item),
        page.time.tolist(),
        (page.code & ACTION_BITS).tolist(),
        is_stored.tolist(),
        strict=True,
    )
    rows = [
        card
        | {
            "time": format_time(time) if model.schema.timed else None,
            "kind": _RATINGS.get(action, kind_of(action)),
            "pending": not is_held,
        }
        for card, time, action, is_held in events
    ]
    return {"items": rows[::-1], "events": len(log), "known": not engine.unknown_users(person)[0]}


def items(recommender: Recommender, search: ItemSearch) -> dict[str, Any]:
    """By the start of the id, or by words of the title in any order. The most popular come first."""
    engine = recommender.live.current
    model, wanted = engine.model, engine.model.on_offer
    if search.where:
        with collecting_notes():  # a list gives them
            wanted = Options(where=search.where).request(engine).eligible.scope.allowed.cpu()
    if words := search.words.split()[:SEARCH_WORDS]:
        found = torch.zeros_like(wanted).index_fill_(0, model.items.ids.starting_with(search.words, search.count), True)
        if title := model.schema.display.get("title"):
            matches = [
                pc.match_substring(model.items.attributes[title], word, ignore_case=True).fill_null(False)
                for word in words
            ]
            found |= torch.from_numpy(np.logical_and.reduce(matches))
        wanted = wanted & found
    trending = model.snapshot.statistics[Popularity].trending
    return {"items": _cards(model, trending[true_at(wanted[trending])[: search.count]])}


def cards(recommender: Recommender, wanted: Cards) -> dict[str, Any]:
    """One for each id. That of an unknown item is empty."""
    model = recommender.live.current.model
    rows = model.items.ids.rows(inputs.ids_in(inputs.id_table(model, wanted.item_ids, ITEM), ITEM)[0])
    found = _cards(model, rows.clamp(min=0))
    return {"items": [card if row >= 0 else {} for card, row in zip(found, rows.tolist(), strict=True)]}


def _columns(model: Model) -> list[Column]:
    image, attributes = model.schema.display.get("image"), model.items.attributes
    return [column for column in model.schema.items.columns if column.name in attributes and column.name != image]


def _usual_values(model: Model, column: Column) -> list[str]:
    values = model.items.attributes[column.name].filter(model.on_offer.numpy())
    if column.type == "text":
        return []
    if column.type in ("number", "date"):
        quartiles = pc.quantile(values, QUARTILES, interpolation="nearest").drop_null()
        return [_in_words(column, value) for value in quartiles.unique().to_pylist()]
    counts = pc.value_counts((pc.list_flatten(values) if column.type == "list" else values).drop_null())
    return list(
        counts.field("values").take(pc.array_sort_indices(counts.field("counts"), "descending")[:VALUES]).to_pylist()
    )


def _cards(model: Model, rows: Tensor) -> list[dict[str, Any]]:
    places, title = rows.numpy(), model.schema.display.get("title")
    shown = sorted(
        (column for column in _columns(model) if column.name != title), key=lambda column: column.type == "text"
    )[:COLUMNS_SHOWN]
    cells = {column: model.items.attributes[column.name].take(places).to_pylist() for column in shown}
    table = pa.table(
        [model.items.ids.text(rows), model.titles(places), model.titles(places, "image")], [ITEM, "title", "image"]
    )
    return [
        card
        | {
            "columns": {
                column.name: _in_words(column, values[at]) for column, values in cells.items() if values[at] is not None
            }
        }
        for at, card in enumerate(table.to_pylist())
    ]


def _in_words(column: Column, value: Any) -> str:
    if column.type in ("number", "date"):
        return f"{value:.10g}" if column.type == "number" else format_time(value)
    text = ", ".join(filter(None, value)) if column.type == "list" else str(value)
    return text if len(text) <= CHARACTERS_SHOWN else f"{text[:CHARACTERS_SHOWN]}…"
