"""Ids in, ids out. The command line, Python and nightly scoring all ask for lists here."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import pyarrow as pa
import torch
from torch import Tensor

from recsys.data.ids import IdMap
from recsys.data.log import EventLog
from recsys.data.tensors import true_at
from recsys.device import CPU
from recsys.errors import InputError, RecsysWarning
from recsys.pipeline.model import Model
from recsys.pipeline.stages import Lists
from recsys.retrieval.popularity import IS_NEW
from recsys.retrieval.retriever import SOURCES, Offer, Queries

MAX_K = 10_000


@dataclass(frozen=True)
class People:
    """Whom to recommend for."""

    ids: pa.Array  # as they are to come back; null for a visitor
    rows: Tensor  # -1 for someone whom the model does not know
    history: pa.Array | None = None  # of one person: item ids to add to their own, oldest first
    features: Mapping[str, pa.Array] = field(default_factory=dict)
    described: Tensor | None = None  # whom `features` are about, as places in `rows`

    def part(self, start: int, stop: int) -> "People":
        ids, rows = self.ids[start:stop], self.rows[start:stop]
        if self.described is None:
            return People(ids, rows, self.history)
        first, last = torch.searchsorted(self.described, torch.tensor([start, stop])).tolist()
        features = {name: values[first:last] for name, values in self.features.items()}
        return People(ids, rows, self.history, features, self.described[first:last] - start)


@dataclass(frozen=True)
class Request:
    k: int
    rerank: bool
    offer: Offer


class Engine:
    def __init__(self, model: Model, device: torch.device) -> None:
        self.model, self.device = model, device
        self.pipeline = model.pipeline(device)
        popular = "trending" if model.clock.timed else "popular"
        names = [popular if source == "trending" else source for source in SOURCES]
        marks = ("", "+new_user", "+new_item", "+new_user+new_item")
        self.source_names = pa.array([name + mark for mark in marks for name in names])

    def request(self, k: int, rerank: bool, only: pa.Array | None = None, exclude: pa.Array | None = None) -> Request:
        """`only` and `exclude` are item ids as text."""
        if isinstance(k, bool) or not hasattr(k, "__index__") or not 1 <= k <= MAX_K:
            raise InputError(f"k must be a whole number from 1 to {MAX_K:,}, not {k!r}.")
        if only is None and exclude is None:
            return Request(k, rerank, self._whole_catalogue)
        allowed = self.model.items.in_catalogue.clone()
        if only is not None:
            allowed &= torch.zeros_like(allowed).index_fill_(0, _known(self.model.items.ids, only, "to keep"), True)
        if exclude is not None:
            allowed.index_fill_(0, _known(self.model.items.ids, exclude, "to exclude"), False)
        return Request(k, rerank, self.pipeline.retriever.offer(allowed.to(self.device)))

    @cached_property
    def _whole_catalogue(self) -> Offer:
        return self.pipeline.retriever.offer(self.model.items.in_catalogue.to(self.device))

    def queries(self, people: People) -> Queries:
        model = self.model
        history = model.log.histories(people.rows)
        if people.history is not None:
            history = self._extended(history, _known(model.items.ids, people.history, "in the history"))
        features, schema = model.users.features.take(people.rows.clamp(min=0)), model.schema.user_features
        if schema and len(strangers := true_at(people.rows < 0)):
            for column, blank in zip(features.leaves(), schema.blank(len(strangers)).leaves(), strict=True):
                column[strangers] = blank
        if people.described is not None and len(people.described):
            features = schema.overlay(features, people.described, people.features)
        return Queries(history, features)

    def _extended(self, history: EventLog, items: Tensor) -> EventLog:
        """One person's history, then these items, one by one, as of the model's latest event."""
        times = torch.arange(len(items)) + (self.model.clock.now + 1 if self.model.schema.timed else len(history))
        item, time = torch.cat([history.item, items]), torch.cat([history.time, times])
        return EventLog(torch.tensor([0, len(item)]), item, time, torch.cat([history.grade, torch.ones(len(items))]))

    def recommend(self, people: People, request: Request, titles: bool = False) -> pa.Table:
        k = min(request.k, len(request.offer.scope.items))
        if k and len(people.rows):
            queries = self.queries(people).to(self.device)
            lists = self.pipeline.lists(queries, request.offer, k, request.rerank).to(CPU)
        else:
            lists = Lists(*(torch.empty(0, 1, dtype=kind) for kind in (torch.long, torch.float32, torch.uint8)))

        person, place = (lists.item.numpy() >= 0).nonzero()
        item, score, source = (column.numpy()[person, place] for column in lists.leaves())
        marks = (people.rows.numpy()[person] < 0) + 2 * (self.model.state.audience.signals.numpy()[item, IS_NEW] > 0)
        columns = {
            "user_id": people.ids.take(person),
            "item_id": self.model.items.ids.ids(item),
            "rank": place + 1,
            "score": score,
            "source": self.source_names.take(marks * len(SOURCES) + source),
        }
        if titles and self.model.schema.title:
            columns["title"] = self.model.items.titles.take(item)
        return pa.table(columns)


def _known(items: IdMap, ids: pa.Array, purpose: str) -> Tensor:
    rows = items.rows(ids)
    if len(unknown := true_at(rows < 0)):
        first = ids[int(unknown[0])].as_py()
        message = f"The model does not know {len(unknown):,} of the {len(ids):,} items {purpose} (first: {first!r})."
        warnings.warn(message, RecsysWarning, stacklevel=2)
    return rows[rows >= 0]
