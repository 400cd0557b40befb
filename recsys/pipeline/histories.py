"""A batch's own events: those that the model holds, those of the journal, and those that came with the request."""

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from recsys.data.growth import event_context
from recsys.data.identity import Logins, handed_over
from recsys.data.ids import IdMap
from recsys.data.store import EventStore
from recsys.data.stored_events import EventDetails, EventRows
from recsys.errors import collecting_notes
from recsys.ingest.kinds import is_kind
from recsys.ingest.times import NEVER
from recsys.model.model import Model
from recsys.pipeline.request import GivenHistory, UserBatch, known
from recsys.tensors.ragged import offsets_of, spans, true_at


def events_of(model: Model, people: UserBatch) -> EventStore:
    """Its first users are `people`."""
    live, timed, seed = people.live, model.schema.timed, model.config.seed
    given = [rows for rows in (None if live is None else live.logins, people.login) if rows]
    names, rows = people.text, people.rows
    if given:  # then come the sessions that are logged in to, and one row for anybody else who shares those
        sessions = pc.unique(pa.concat_arrays([login.session_name.dictionary_decode() for login in given]))
        sessions = sessions.filter(places_among(names, sessions).numpy() < 0)
        names = pa.concat_arrays([names, sessions])
        rows = torch.cat([rows, model.users.ids.rows(sessions), torch.tensor([-1])])
    store, logins = model.data.events.of_users(rows), Logins.none()

    def row_of(ids: pa.Array) -> Tensor:
        return places_among(names, ids) % len(rows)

    if given:
        for login in given:
            logins = logins.plus(Logins.of(login, row_of))
        store = handed_over(store, model.users.session[rows] * (rows >= 0), logins, timed, seed)
    if live:
        user = logins.attributed(places_among(names, live.user), live.session, live.order)
        item = model.items.ids.rows(live.item)
        added = EventRows.of(live, user, item, event_context(model.schema, live))
        usable = (item >= 0) & (user >= 0)
        store = store.plus(added.where(usable), live.clicked[usable], len(rows), timed, seed)
    return store if people.history is None else _with_given(model, store, people.history)


def _with_given(model: Model, store: EventStore, history: GivenHistory) -> EventStore:
    if len(history.lengths) == 1:  # a note on several would tell each of the others' items
        _note_unknown(model, history.item)
    item, log = model.items.ids.rows(history.item), store.interactions.log
    # Those without a time come one by one, after the model's latest event, the user's own and the entries before them.
    person, place = spans(torch.zeros_like(history.lengths), history.lengths)
    latest = log.latest(log.time, 1, NEVER).clamp(min=model.clock.now).repeat(1, int(history.lengths.max()))
    latest[person, place] = latest[person, place].maximum(history.time)
    following = latest.cummax(1).values[person, place] + place + 1
    zeros, time = torch.zeros_like(item), torch.where(history.time > NEVER, history.time, following)
    details = EventDetails(zeros.short(), zeros, zeros.int(), model.schema.context.features.blank(len(item)))
    rows = EventRows(person, item, time, history.grade, history.code, details).where(item >= 0)
    return store.plus(rows, ~is_kind(rows.code, "shown"), log.n_users, model.schema.timed, model.config.seed)


def notes_on_each(model: Model, people: UserBatch) -> dict[int, list[str]]:
    """For several people: by place, the notes that their histories would get alone."""
    if not (history := people.history) or len(people) == 1:
        return {}
    ends, notes = offsets_of(history.lengths).tolist(), dict[int, list[str]]()
    for place in torch.repeat_interleave(history.lengths)[model.items.ids.rows(history.item) < 0].unique().tolist():
        with collecting_notes() as notes[place]:
            _note_unknown(model, history.item[ends[place] : ends[place + 1]])
    return notes


def _note_unknown(model: Model, history: pa.Array) -> None:
    known(model.items.ids, history, "in the history")


def places_among(names: pa.Array, ids: pa.Array) -> Tensor:
    """Where each id stands among `names`, or -1."""
    asked = IdMap.of(names, "string")
    rows = asked.rows(names)
    places = torch.full((len(asked) + 1,), -1).index_copy_(0, rows[rows >= 0], true_at(rows >= 0))
    return places[asked.rows(ids)]
