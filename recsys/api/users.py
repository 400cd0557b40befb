"""Whom a request is for: users by their ids, with the events that wait for them in the journal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import torch

from recsys.api import inputs
from recsys.api.histories import HistoryEntries, read_history
from recsys.api.inputs import Id, Ids
from recsys.api.live import journal_events, name_sessions
from recsys.bundle.journal import LAST_PLACE, Journal
from recsys.errors import InputError, note
from recsys.ingest.ids import canonical, fingerprints, fitting
from recsys.ingest.roles import USER
from recsys.ingest.sessions import LoginRows
from recsys.ingest.times import ALWAYS
from recsys.model.model import Model
from recsys.pipeline.request import UserBatch
from recsys.tensors.ragged import true_at

FEW_LIVE_EVENTS, FEW_LIVE_EVENTS_PER_USER = 3000, 100


@dataclass(frozen=True)
class Sessions:
    ids: pa.Array
    names: pa.Array  # their ids as users

    def take(self, places: list[int]) -> "Sessions":
        return Sessions(self.ids.take(places), self.names.take(places))

    def logins(self, users: pa.Array) -> LoginRows | None:
        """For one request each, which gives all the session's anonymous events to that user."""
        if users.equals(self.names):  # nobody has logged in to them
            return None
        order = torch.full((len(users),), ALWAYS)
        return LoginRows(fingerprints(self.ids), self.names.dictionary_encode(), users.dictionary_encode(), order)


@dataclass(frozen=True)
class UserLookup:
    model: Model
    journal: Journal | None
    is_hurried: bool = False  # it raises `TooManyEventsError` rather than read very many live events

    def find(
        self,
        users: Ids | None,
        history: HistoryEntries | None = None,
        features: Mapping[str, Any] | None = None,
        session: Id | None = None,
    ) -> UserBatch:
        """A session adds its anonymous events to the user's. Alone, it stands for whoever last logged in to it."""
        if users is not None and history is None and not features and session is None:
            return self.with_live(inputs.people(self.model, users))
        sessions = None if session is None else self.sessions([session])
        users = self.owners(sessions)[0] if sessions and users is None else users
        person = inputs.one_person(self.model, users, features or {})
        login = sessions.logins(person.text) if sessions else None
        return self.with_live(
            replace(person, login=login, history=None if history is None else read_history(self.model, history))
        )

    def sessions(self, ids: Sequence[Id]) -> Sessions:
        text = canonical(inputs.ids_in(inputs.id_table(self.model, ids, USER), USER)[0])
        return Sessions(text, name_sessions(self.model, self.journal, text))

    def owners(self, sessions: Sessions) -> list[Id]:
        """Whoever last logged in to each, or else its own id as a user; in the type of the model's ids if it fits."""
        ids, rows = self.model.users.ids, self.model.data.logins.owners(fingerprints(sessions.ids))
        text = pc.if_else(pa.array((rows >= 0).numpy()), ids.text(rows.clamp(min=0)), sessions.names)
        if self.journal and (live := self.journal.owners(sessions.ids, self.model.journal_place)):
            text = pc.coalesce(pa.array(map(live.get, sessions.ids.to_pylist()), text.type), text)
        is_number = fitting(ids.type, text) & (ids.type != "string")
        return [int(id) if fits else id for id, fits in zip(text.to_pylist(), is_number, strict=True)]

    def one(
        self,
        user: Id | None,
        history: HistoryEntries | None = None,
        features: Mapping[str, Any] | None = None,
        session: Id | None = None,
    ) -> UserBatch:
        if len(person := self.find(user, history, features, session)) != 1:
            raise InputError(f"This takes one user, but {len(person):,} were given.")
        return person

    def everybody(self, until: int = LAST_PLACE) -> UserBatch:
        """The model's users and the journal's, without their live events, or the sessions that belong to a user."""
        data, place, ids = self.model.data, self.model.journal_place, self.model.users.ids
        owned = data.logins.session
        if self.journal and len(newcomers := self.journal.users(place, until)):
            sessions, has_login = self.journal.sessions(place, until)
            sessions = sessions.filter((has_login | torch.isin(fingerprints(sessions), owned)).numpy())
            owned = torch.cat([owned, fingerprints(sessions)])
            ids = ids.extended(
                newcomers.filter(pc.invert(pc.is_in(newcomers, name_sessions(self.model, self.journal, sessions))))
            )
        n_known = len(data.users.ids)
        rows = torch.cat([true_at(~torch.isin(data.users.session, owned)), torch.arange(n_known, len(ids))])
        if not (fits := fitting(ids.type, ids.text(rows))).all():
            note(
                f"Left out {(~fits).sum():,} guests and users whose ids are not integers, so that user_id stays an "
                "integer. To get their lists, ask for them by id."
            )
            rows = rows[torch.from_numpy(fits)]
        return UserBatch(ids.ids(rows), rows.masked_fill(rows >= n_known, -1))

    def with_live(self, people: UserBatch, until: int = LAST_PLACE) -> UserBatch:
        if not self.journal or until <= self.model.journal_place or not self.journal.exists():
            return people
        names = self.model.users.ids.stored_form(people.text)
        if people.login:
            names = pa.concat_arrays([names, people.login.session_name.dictionary])
        most = FEW_LIVE_EVENTS + FEW_LIVE_EVENTS_PER_USER * len(people) if self.is_hurried else None
        rows = self.journal.read(self.model.journal_place, until, names, most)
        return replace(people, live=journal_events(self.model, self.journal, rows))
