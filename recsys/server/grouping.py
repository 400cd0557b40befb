"""Which waiting requests can be answered together, so that each gets just what it would get alone."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import torch

from recsys.api import inputs
from recsys.api.histories import read_history
from recsys.api.inputs import Id
from recsys.api.users import UserLookup
from recsys.ingest.roles import USER
from recsys.model.model import Model
from recsys.pipeline.request import UserBatch
from recsys.server.bodies import HistoryEntry, Predict, Recommend, Similar

_OF_THE_ASKER = {"user_id", "session_id", "history", "features"}
_PLAIN_TYPES = {"category": (str, int), "list": (str,), "text": (str,), "number": (int, float)}
_ISO_TIME, _EPOCH = re.compile(r"\d{4}-\d\d-\d\d"), re.compile(r"(\d+)(\.\d+)?")


def group_of(question: object, model: Model) -> Hashable | None:
    """Equal for requests with the same options, whose values can be read as one column. None if it goes alone."""
    if isinstance(question, Predict):
        types = frozenset((type(pair.user_id), type(pair.item_id)) for pair in question.pairs)
        return (question.model_dump_json(exclude={"pairs"}), types) if len(types) == 1 else None
    if isinstance(question, Similar) and question.item_id is not None:
        return Similar.__name__, question.model_dump_json(exclude={"item_id"})
    if not isinstance(question, Recommend) or question.explain or question.user_ids is not None:
        return None
    entries = [_form_of_entry(entry, model) for entry in question.history or () if isinstance(entry, HistoryEntry)]
    features = tuple(_form_of_feature(*feature, model) for feature in (question.features or {}).items())
    options = question.model_dump_json(exclude=_OF_THE_ASKER)
    return options, question.session_id is None, frozenset().union(*entries), features


def _form_of_entry(entry: HistoryEntry, model: Model) -> frozenset[Hashable]:
    """A column of times has one unit and one order of day and month, and a new type of event gets a note."""
    form: set[Hashable] = {"rating"} if entry.rating is not None else set()
    if (name := entry.event_type) is not None:
        form.add(("type", None if name.lower() in model.schema.grading.event_types else name))
    if entry.timestamp is not None:
        epoch = _EPOCH.fullmatch(time := str(entry.timestamp))
        form.add(("time", len(epoch[1]) if epoch else None if _ISO_TIME.match(time) else time))
    return frozenset(form)


def _form_of_feature(name: str, value: object, model: Model) -> Hashable:
    """How a number or a date is read from text depends on the others in its column."""
    column = model.schema.users.column(name)
    plain_types = _PLAIN_TYPES.get(column.type, ()) if column else ()
    return name, type(value).__name__ if type(value) in plain_types else repr(value)


@dataclass(frozen=True)
class Askers:
    """The people behind some requests of one group."""

    people: UserBatch
    ids: list[Id | None]  # as each is to come back
    places: list[int | None]  # each request's place among them; None for one that must be answered alone

    @classmethod
    def of(cls, bodies: Sequence[Recommend], lookup: UserLookup) -> "Askers":
        model, ids = lookup.model, [body.user_id for body in bodies]
        given = [str(body.session_id) for body in bodies if body.session_id is not None]
        if sessions := lookup.sessions(given) if given else None:
            ids = [owner if id is None else id for id, owner in zip(ids, lookup.owners(sessions), strict=True)]
        text = _as_text(model, ids)
        places, firsts = _apart(bodies, model.users.ids.stored_form(text), sessions.names if sessions else None)
        text, bodies = text.take(firsts), [bodies[at] for at in firsts]
        people = UserBatch(text, model.users.ids.rows(text))
        if sessions:
            people = replace(people, login=sessions.take(firsts).logins(text))
        if any(histories := [body.entries() or [] for body in bodies]):
            entries = [entry for history in histories for entry in history]
            people = replace(people, history=read_history(model, entries, list(map(len, histories))))
        if bodies[0].features:
            features = inputs.named_rows(model.schema.users, [body.features or {} for body in bodies], "user feature")
            people = replace(people, features=features, described=torch.arange(len(people)))
        return cls(lookup.with_live(people), ids, places)


def _as_text(model: Model, ids: Sequence[Id | None]) -> pa.Array:
    named = iter(
        inputs.ids_in(inputs.id_table(model, [str(id) for id in ids if id is not None], USER), USER)[0].to_pylist()
    )
    return pa.array([None if id is None else next(named) for id in ids], pa.large_string())


def _apart(
    bodies: Sequence[Recommend], users: pa.Array, sessions: pa.Array | None
) -> tuple[list[int | None], list[int]]:
    """Each request's place in the batch, and each place's first request.

    What one request says of a user or a session must not reach another, so those share a place only if they are alike.
    """
    places: list[int | None] = []
    firsts, holders = list[int](), dict[str, int]()
    own = zip(users.to_pylist(), (users if sessions is None else sessions).to_pylist(), strict=True)
    for at, (body, names) in enumerate(zip(bodies, own, strict=True)):
        if taken := [holders[name] for name in names if name in holders]:
            places.append(taken[0] if bodies[firsts[taken[0]]] == body else None)
        else:
            holders |= {name: len(firsts) for name in names if name is not None}
            places.append(len(firsts))
            firsts.append(at)
    return places, firsts
