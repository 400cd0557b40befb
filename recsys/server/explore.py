"""What the page looks up: the model's summary, users, histories and items."""

from dataclasses import asdict
from typing import Any

import pyarrow.compute as pc
import torch
from torch import Tensor

from recsys.api.recommender import Recommender
from recsys.api.summary import what_was_learnt, what_was_read
from recsys.evaluation.verdict import conclusion, standing
from recsys.ingest.times import format_time
from recsys.model.model import Model
from recsys.signals.popularity import Popularity
from recsys.tensors.ragged import true_at

MATCHES, HISTORY_SHOWN = 24, 50


def summary(recommender: Recommender) -> dict[str, Any]:
    model, verdict = recommender.model, recommender.verdict
    busy = model.log.lengths.clamp(max=20).argmax()[None]
    return {
        "model": recommender.id,
        "conclusion": conclusion(verdict),
        "window": verdict.window if verdict else None,
        "results": [asdict(result) | {"standing": standing(result)} for result in verdict.overall] if verdict else [],
        "facts": [*what_was_read(model.data), *what_was_learnt(model)],
        "columns": {column.name: column.type for column in model.schema.items.columns if column.type != "vector"},
        "example_user": model.users.ids.text(busy)[0].as_py(),
    }


def users(recommender: Recommender, prefix: str) -> dict[str, Any]:
    ids = recommender.model.users.ids
    return {"users": ids.text(ids.starting_with(prefix, MATCHES)).to_pylist()}


def history(recommender: Recommender, user: str) -> dict[str, Any]:
    """Newest first, live events included."""
    engine, person = recommender.live.current, recommender.users.find(user)
    model, log = engine.model, engine.queries(person).history
    latest = log.recent(HISTORY_SHOWN)
    events = zip(_cards(model, latest.item), latest.time.tolist(), latest.grade.tolist(), strict=True)
    rows = [
        card | {"time": format_time(time) if model.schema.timed else None, "liked": grade > 0}
        for card, time, grade in events
    ]
    return {"items": rows[::-1], "events": len(log), "known": not engine.unknown_users(person)[0]}


def items(recommender: Recommender, words: str) -> dict[str, Any]:
    """By the start of the id or by part of the title, the most popular first."""
    model = recommender.live.current.model
    wanted = model.on_offer
    if words:
        found = torch.zeros_like(wanted).index_fill_(0, model.items.ids.starting_with(words, MATCHES), True)
        if title := model.schema.display.get("title"):
            matches = pc.match_substring(model.items.attributes[title], words, ignore_case=True).fill_null(False)
            found |= torch.from_numpy(matches.to_numpy(zero_copy_only=False))
        wanted = wanted & found
    trending = model.snapshot.statistics[Popularity].trending
    return {"items": _cards(model, trending[true_at(wanted[trending])[:MATCHES]])}


def _cards(model: Model, rows: Tensor) -> list[dict[str, Any]]:
    columns = (model.items.ids.text(rows), model.titles(rows.numpy()), model.titles(rows.numpy(), "image"))
    cells = zip(*(column.to_pylist() for column in columns), strict=True)
    return [{"item_id": id, "title": title, "image": image} for id, title, image in cells]
