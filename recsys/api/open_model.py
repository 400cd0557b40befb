"""A model with its journal, answering in Arrow: what Python, the command line, HTTP and nightly scoring share."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from recsys.api import inputs
from recsys.api.inputs import Ids
from recsys.api.live import journal_events
from recsys.api.options import request_time
from recsys.api.origin import Origin
from recsys.api.predicting import predictions
from recsys.bundle.journal import LAST_PLACE
from recsys.data import growth
from recsys.device import pick_device
from recsys.ingest.events import Events
from recsys.ingest.files import TableSource, read_table
from recsys.ingest.roles import ITEM
from recsys.ingest.tables import Table
from recsys.ingest.times import Moment
from recsys.model.model import Model
from recsys.pipeline.engine import Engine
from recsys.pipeline.explain import explain as explained
from recsys.pipeline.request import Request, UserBatch
from recsys.pipeline.similar import similar


class OpenModel:
    def __init__(self, model: Model, device: str = "auto", origin: Origin | None = None) -> None:
        self.model, self.device, self.origin = model, pick_device(device), origin or Origin()

    @cached_property
    def engine(self) -> Engine:
        return Engine(self.model, self.device)

    def people(
        self, users: "Ids | None", history: "Ids | None" = None, features: Mapping[str, Any] | None = None
    ) -> UserBatch:
        if users is None or history is not None or features:
            return self.with_live(inputs.one_person(self.model, users, history, features or {}))
        return self.with_live(inputs.people(self.model, users))

    def everybody(self, until: int = LAST_PLACE) -> UserBatch:
        """The model's users and the journal's, without their live events."""
        journal = self.origin.journal
        return inputs.everybody(self.model, journal.users(self.model.journal_place, until) if journal else pa.array([]))

    def with_live(self, people: UserBatch, until: int = LAST_PLACE) -> UserBatch:
        if not (journal := self.origin.journal) or until <= self.model.journal_place or not journal.exists():
            return people
        rows = journal.read(self.model.journal_place, until, inputs.stored_form(self.model, people.text))
        return replace(people, live=journal_events(self.model, rows))

    def lists(self, people: UserBatch, request: Request, titles: bool = False, explain: bool = False) -> pa.Table:
        if explain:
            return explained(self.engine, people, request, titles)
        return self.engine.recommend(people, request, titles)

    def neighbours(self, items: Ids, request: Request, titles: bool = False) -> pa.Table:
        ids = inputs.distinct_ids(inputs.id_table(self.model, items, ITEM), ITEM, self.model.items.ids.type)[1]
        return similar(self.engine, ids, request, titles)

    def predictions(self, table: Table, context: Mapping[str, Any] | None = None, at: Moment | None = None) -> pa.Table:
        given = inputs.named_values(self.model.schema.context, context or {}, "context")
        return predictions(self.engine, table, self.people(table), given, request_time(self.model, at))

    def exports(self, events: "TableSource | None") -> tuple[list[Events], int]:
        """These events and the journal's unread ones, and the place in the journal up to which that is."""
        model, journal, exports = self.model, self.origin.journal, []
        if events is not None and len(table := read_table(events, "events", model.schema.settings)):
            exports.append(growth.checked_export(model.data, table))
        place = max(journal.last_place() if journal else 0, model.journal_place)
        if journal and (live := journal_events(model, journal.read(model.journal_place, place))):
            exports.append(live)
        return exports, place
