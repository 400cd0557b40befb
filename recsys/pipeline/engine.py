"""Ids in, ids out. The command line, Python, HTTP and nightly scoring all ask for lists here."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, reduce
from typing import Self, get_args

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from recsys.config import Seen
from recsys.data.context import encode_context
from recsys.data.layout import Values
from recsys.data.log import EventLog
from recsys.data.products import Products
from recsys.data.shards import shards
from recsys.data.standing import standing_events
from recsys.device import CPU
from recsys.errors import collecting_notes, note
from recsys.ingest.times import DAY, wall_clock
from recsys.model.live import with_unknown_items
from recsys.model.model import Model
from recsys.model.networks import ShelfNetworks
from recsys.pipeline.build import build_pipeline, placed
from recsys.pipeline.histories import events_of, places_among
from recsys.pipeline.lists import GIVEN, OTHER_SOURCES, Lists
from recsys.pipeline.request import Filters, Request, UserBatch, check_k, check_offset, standing_rules
from recsys.pipeline.steering import Steering
from recsys.retrieval.retriever import EligibleItems
from recsys.retrieval.sources import TrendingSource
from recsys.rules.caps import named_caps
from recsys.shelves.complements import Complements
from recsys.shelves.prospects import Profiles, item_signals, recent_goals
from recsys.signals.batch import Queries
from recsys.signals.popularity import Popularity

NO_FILTERS = Filters()
KEPT_RULES = 8  # each may hold a copy of the allowed items' vectors


class Engine:
    def __init__(self, model: Model, device: torch.device) -> None:
        self.model, self.device = model, device
        self.pipeline = build_pipeline(model.snapshot, model.networks, model.config.ranker, device)
        popular = "trending" if model.clock.timed else "popular"
        names = [popular if source == TrendingSource.name else source for source in model.networks.plan.sources]
        names += [*[""] * (GIVEN - len(names)), *reversed(OTHER_SOURCES)]
        marks = ("", "+new_user", "+new_item", "+new_user+new_item")
        self.source_names = pa.array([name + mark for name in names for mark in marks])
        self._is_new = model.snapshot.statistics[Popularity].columns(model.schema)["is_new"].numpy()
        self._standing = standing_rules(model.config)
        self._prepared: dict[object, tuple[Request, list[str]]] = {}

    @cached_property
    def with_blank_item(self) -> Self:
        """With one more item, in the last row, of which nothing is known. Making it copies the items' tables."""
        model = self.model
        ids = model.items.ids.extended(pa.array([" "], pa.large_string()))  # ids are trimmed, so this is none
        items = model.items.grown(ids, model.schema.item_features, in_catalogue=False)
        return type(self)(with_unknown_items(model, replace(model.data, items=items)), self.device)

    @cached_property
    def products(self) -> Products:
        return self.model.data.products.to(self.device)

    @cached_property
    def everything(self) -> EligibleItems:
        """The catalogue under no rule."""
        return self.pipeline.retriever.eligible(self.model.on_offer.to(self.device))

    @cached_property
    def shelves(self) -> ShelfNetworks:
        networks = self.model.networks.shelves or ShelfNetworks.untrained()
        return ShelfNetworks(placed(networks.related, self.device), placed(networks.audience, self.device))

    @cached_property
    def complements(self) -> Complements:
        table = self.model.snapshot.copurchases().to(self.device)
        return Complements(table, self.products, self.pipeline.retriever.index, self.pipeline.clock)

    def profiles(self) -> Iterable[Profiles]:
        """Of every user, in order. Making them reads the whole log, and a long one's are too large to keep."""
        data = self.model.data
        return self._kept_profiles if len(data.events) <= data.schema.settings.sample_events else self._each_profile()

    @cached_property
    def _kept_profiles(self) -> list[Profiles]:
        return list(self._each_profile())

    def _each_profile(self) -> Iterator[Profiles]:
        view, clock = self.pipeline.retriever.view, self.pipeline.clock
        return (Profiles.of(log.to(self.device), view, self.products, clock) for log in self._histories())

    def _histories(self) -> Iterator[EventLog]:
        return (standing_events(shard.interactions.log) for shard in shards(self.model.data.store) if shard.n_users)

    @cached_property
    def item_demand(self) -> Tensor:
        counts = (recent_goals(log, self.pipeline.clock, len(self.model.items)) for log in self._histories())
        return item_signals(self.pipeline.retriever.view, reduce(torch.add, counts).to(self.device))

    def request(
        self,
        k: int = 10,
        rerank: bool = True,
        filters: Filters = NO_FILTERS,
        at: int | None = None,
        context: Values | None = None,
        offset: int | None = None,
    ) -> Request:
        """The standing rules, narrowed by `filters`."""
        k, model, schema = check_k(k), self.model, self.model.schema
        offset = check_offset(model.config.rules.offset if offset is None else offset, k)
        now = at if at is not None else model.clock.now if schema.timed else wall_clock()
        request = replace(self._rules(filters, now), k=k, rerank=rerank, at=at, offset=offset, day=now // DAY)
        if not schema.context.features or (not context and at is None):
            return request
        times = None if at is None else torch.tensor([at])
        return replace(request, context=encode_context(schema.context.features, context or {}, times, 1))

    def _rules(self, filters: Filters, now: int) -> Request:
        """The latest few are kept, since preparing them reads the whole catalogue."""
        key = filters.key(), now if filters.mention_now or self._standing.mention_now else None
        if (kept := self._prepared.get(key)) is None:
            with collecting_notes() as notes:
                kept = self._prepare(filters, now), notes
            self._prepared = dict([*self._prepared.items(), (key, kept)][-KEPT_RULES:])
        for message in kept[1]:
            note(message)
        return kept[0]

    def _prepare(self, filters: Filters, now: int) -> Request:
        data, standing = self.model.data, self._standing
        allowed = filters.narrow(standing.narrow(self.model.on_offer, data, now), data, now)
        caps = named_caps(data, [*standing.max_per.items(), *filters.max_per.items()], allowed)
        seen = max(filter(None, (standing.seen, filters.seen)), key=get_args(Seen).index, default=None)
        if filters.seen and filters.seen != seen:
            note(f'The standing rule seen = "{seen}" holds, since a request can only narrow it.')
        eligible = self.pipeline.retriever.eligible(allowed.to(self.device), seen)
        steering = Steering.of(filters.steering.over(standing.steering), data, self.pipeline.retriever, eligible, now)
        steering = replace(steering, caps={name: cap.to(self.device) for name, cap in caps.items()})
        return Request(eligible, steering=steering, exclusions=filters.exclusions(data))

    def queries(self, people: UserBatch, request: Request | None = None) -> Queries:
        model, schema = self.model, self.model.schema
        features = model.users.features_of(people.rows, schema.users.features)
        if people.described is not None and len(people.described):
            features = schema.users.features.overlay(features, people.described, people.features)
        context = request.context.take(torch.zeros_like(people.rows)) if request and request.context else None
        exclusions, features = request.exclusions if request else None, schema.query(features, context)
        banned = exclusions.items.histories(exclusions.users.rows(people.text)) if exclusions else None
        if people.live is None and people.history is None and people.login is None:
            store, rows = model.data.events.locate(people.rows)
        else:
            store, rows = events_of(model, people), torch.arange(len(people))
        return Queries.of(store, rows, features, schema, model.config.seed, banned, known_as=people.rows)

    def lists(self, people: UserBatch, request: Request) -> Lists:
        if not (k := request.longest) or not len(people):
            return no_lists()
        queries, seeds = self.queries(people, request).to(self.device), request.seeds(people.text).to(self.device)
        pipeline = self.pipeline.at(request.at)
        return pipeline.lists(queries, request.eligible, k, request.rerank, request.steering, seeds).to(CPU)

    def recommend(self, people: UserBatch, request: Request, titles: bool = False) -> pa.Table:
        lists = self.lists(people, request)
        return self.rows("user_id", people.ids, lists, self.unknown_users(people), titles, request.offset)

    def user_vectors(self, people: UserBatch) -> Tensor:
        def embed(_: Tensor, batch: Queries) -> Tensor:
            return self.pipeline.retriever.user_vectors(batch, self.pipeline.clock)

        if not len(people):
            return self.model.index.vectors[:0]
        return self.pipeline.by_query(embed, self.queries(people).to(self.device)).cpu()

    def unknown_users(self, people: UserBatch) -> NDArray[np.bool_]:
        """Who is neither in the model nor in the journal."""
        is_new = people.rows.numpy() < 0
        if (live := people.live) is not None:
            for ids in (live.user, *([live.logins.user] if live.logins else [])):
                place = places_among(people.text, ids)
                is_new[place[place >= 0].numpy()] = False
        return is_new

    def rows(
        self, key: str, ids: pa.Array, lists: Lists, is_new: NDArray[np.bool_], titles: bool, offset: int
    ) -> pa.Table:
        owner, place = (lists.item.numpy()[:, offset:] >= 0).nonzero()
        place += offset
        item, score, source = (column.numpy()[owner, place] for column in lists.leaves())
        marked = 4 * source.astype(int) + is_new[owner] + 2 * (self._is_new[item] > 0)
        columns = {
            key: ids.take(owner),
            "item_id": self.model.items.ids.ids(item),
            "rank": place + 1,
            "score": score,
            "source": self.source_names.take(marked),
        }
        if titles and "title" in self.model.schema.display:
            columns["title"] = self.model.titles(item)
        return pa.table(columns)


def no_lists() -> Lists:
    return Lists(*(torch.empty(0, 1, dtype=kind) for kind in (torch.long, torch.float32, torch.uint8)))
