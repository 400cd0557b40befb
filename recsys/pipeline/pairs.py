"""Scores for given pairs of a user and an item."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from recsys.data.features import Features
from recsys.pipeline.engine import Engine
from recsys.pipeline.request import UserBatch
from recsys.signals.batch import Queries
from recsys.signals.click_positions import shifts_by_position
from recsys.tensors.chunks import chunked, in_cells
from recsys.tensors.hashing import mixed

PAIRS_PER_QUERY = 32


@dataclass(frozen=True)
class Pairs:
    people: UserBatch
    person: Tensor  # [R], a place among them
    item: Tensor  # [R]
    context: Features  # [R]
    time: Tensor  # [R]


def by_circumstances(user: Tensor, context: Features, item: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Pairs with one user and one context share a query. Each pair's query and slot, and each query's first pair."""
    columns = torch.cat([context.tokens, context.weights.view(torch.int32)], dim=1).long().unbind(1)
    row, slot = chunked(mixed(user, *columns), item, width)
    return row, slot, in_cells(torch.arange(len(row), device=row.device), row, slot, 0)[:, 0]


def predict(engine: Engine, pairs: Pairs, at: int | None) -> Tensor:
    """[R]: the chance of a click where the model has labels, and otherwise the score that a list would give."""
    schema, device, pipeline = engine.model.schema, engine.device, engine.pipeline.at(at)
    row, slot, first = by_circumstances(
        pairs.person, schema.without_position(pairs.context), pairs.item, PAIRS_PER_QUERY
    )
    items, times = (in_cells(values, row, slot, -1).to(device) for values in (pairs.item, pairs.time))
    queries = engine.queries(pairs.people).take(pairs.person[first])
    own = queries.features.map(lambda values: values[:, : schema.users.features.first_slots[-1]])
    queries = replace(queries, features=schema.query(own, pairs.context.take(first))).to(device)
    eligible = engine.request(at=at).eligible

    def score(rows: Tensor, batch: Queries) -> Tensor:
        if pipeline.clicks:
            return pipeline.clicks.logits(batch, pipeline.clock, items[rows], times[rows])
        return pipeline.scores(batch, eligible, items[rows], rerank=True)

    scores = pipeline.by_query(score, queries).cpu()[row, slot]
    if not pipeline.clicks:
        return scores
    return torch.sigmoid(scores + shifts_by_position(engine.model.snapshot.statistics, schema, pairs.context))
