"""Whom a request is for: users by their ids, with the events that wait for them in the journal."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from recsys.api import inputs
from recsys.api.inputs import Ids
from recsys.api.live import journal_events
from recsys.bundle.journal import LAST_PLACE, Journal
from recsys.model.model import Model
from recsys.pipeline.request import UserBatch


@dataclass(frozen=True)
class UserLookup:
    model: Model
    journal: Journal | None

    def find(
        self, users: "Ids | None", history: "Ids | None" = None, features: Mapping[str, Any] | None = None
    ) -> UserBatch:
        if users is None or history is not None or features:
            return self.with_live(inputs.one_person(self.model, users, history, features or {}))
        return self.with_live(inputs.people(self.model, users))

    def everybody(self, until: int = LAST_PLACE) -> UserBatch:
        """The model's users and the journal's, without their live events."""
        newcomers = self.journal.users(self.model.journal_place, until) if self.journal else pa.array([])
        return inputs.everybody(self.model, newcomers)

    def with_live(self, people: UserBatch, until: int = LAST_PLACE) -> UserBatch:
        if not self.journal or until <= self.model.journal_place or not self.journal.exists():
            return people
        rows = self.journal.read(self.model.journal_place, until, inputs.stored_form(self.model, people.text))
        return replace(people, live=journal_events(self.model, rows))
