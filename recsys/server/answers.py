"""Requests to answers, on the worker threads."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import compress, groupby, islice
from typing import Any

import pyarrow as pa

from recsys.api import inputs
from recsys.api.audience import audience_of
from recsys.api.predicting import predictions
from recsys.api.recommender import Recommender
from recsys.api.users import UserLookup
from recsys.errors import collecting_notes, reporting_memory
from recsys.ingest.roles import ITEM, USER
from recsys.ingest.tables import Table
from recsys.model.model import Model
from recsys.pipeline.engine import Engine
from recsys.pipeline.explain import explained
from recsys.pipeline.histories import notes_on_each
from recsys.pipeline.rank import ranked
from recsys.pipeline.related import related
from recsys.pipeline.request import Request
from recsys.pipeline.similar import KEY as SIMILAR_TO
from recsys.pipeline.similar import similar
from recsys.server.bodies import Audience, Predict, Rank, Recommend, Related, Similar, Steered
from recsys.server.grouping import Askers, group_of

type Answer = dict[str, Any]
type Question = Recommend | Similar | Related | Rank | Audience | Predict


@dataclass(frozen=True)
class Answerer:
    """For one version of the model, as of one place in the journal."""

    recommender: Recommender
    engine: Engine
    users: UserLookup

    def all(self, questions: Sequence[Question], on_batch: Callable[[int], None]) -> list[Answer | Exception]:
        """Requests for one person's list, one item's or a few pairs are computed together if their options agree."""
        answers: dict[int, Answer | None] = {}
        groups: dict[Hashable, dict[int, Any]] = {}
        for at, question in enumerate(questions):
            if (key := group_of(question, self.engine.model)) is not None:
                groups.setdefault(key, {})[at] = question
        for group in groups.values():
            on_batch(len(bodies := list(group.values())))
            work = self._work_for(bodies[0])
            # If one of them is at fault, each is answered alone, so that only that one fails.
            if len(bodies) > 1 and isinstance(together := attempt(work, bodies), list):
                answers |= zip(group, together, strict=True)
        return [answers.get(at) or attempt(self.alone, question) for at, question in enumerate(questions)]

    def _work_for(self, body: Question) -> Callable[[Any], list[Answer | None]]:
        if isinstance(body, Predict):
            return self._predictions
        return self._similar if isinstance(body, Similar) else self._lists

    def _similar(self, bodies: Sequence[Similar]) -> list[Answer | None]:
        """An unknown item gets a note, which is for its own request alone."""
        names, items = [str(body.item_id) for body in bodies], self.recommender.live.catalogue().model.items
        known = list(compress(names, items.ids.rows(pa.array(names, pa.large_string())) >= 0))
        together = self.alone(bodies[0].model_copy(update={"item_id": None, "item_ids": known}))
        rows = {name: list(own) for name, own in groupby(together["items"], lambda row: row[SIMILAR_TO])}
        return [
            self._answer([row | {SIMILAR_TO: body.item_id} for row in rows[name]], together["notes"])
            if name in rows
            else None
            for body, name in zip(bodies, names, strict=True)
        ]

    def _lists(self, bodies: Sequence[Recommend]) -> list[Answer | None]:
        engine = self.engine
        with collecting_notes() as notes:
            askers, request = Askers.of(bodies, self.users), self._request(bodies[0])
            people, numbers = askers.people, pa.array(range(len(askers.people)))
            lists = engine.lists(people, request)
            table = engine.rows(USER, numbers, lists, engine.unknown_users(people), True, request.offset)
        rows = {place: list(own) for place, own in groupby(self._rows(table), lambda row: row[USER])}
        remarks = notes_on_each(engine.model, people)
        return [
            None
            if place is None
            else self._answer([row | {USER: id} for row in rows.get(place, [])], notes + remarks.get(place, []))
            for id, place in zip(askers.ids, askers.places, strict=True)
        ]

    def _predictions(self, bodies: Sequence[Predict]) -> list[Answer | None]:
        together = self.alone(bodies[0].model_copy(update={"pairs": [pair for body in bodies for pair in body.pairs]}))
        rows = iter(together["items"])
        return [self._answer(list(islice(rows, len(body.pairs))), together["notes"]) for body in bodies]

    def alone(self, question: Question) -> Answer:
        with collecting_notes() as notes:
            table = self._table(question)
        return self._answer(self._rows(table), notes)

    def _table(self, question: Question) -> pa.Table:
        engine, users, model = self.engine, self.users, self.engine.model
        match question:
            case Recommend():
                ids = question.user_id if question.user_ids is None else question.user_ids
                people = users.find(ids, question.entries(), question.features, question.session_id)
                return (explained if question.explain else Engine.recommend)(
                    engine, people, self._request(question), True
                )
            case Similar():
                engine = self.recommender.live.catalogue()  # an item that only events name has no vector of its own yet
                return similar(engine, _items(model, question), question.options().request(engine), titles=True)
            case Related():
                person = users.one(question.user_id, question.entries(), session=question.session_id)
                return related(engine, _items(model, question), person, self._request(question), titles=True)
            case Rank():
                person = users.one(question.user_id, question.entries(), question.features, question.session_id)
                items = inputs.distinct_items(model, question.item_ids)
                return ranked(engine, person, items, self._request(question), titles=True)
            case Audience():
                return audience_of(
                    self.recommender.live.catalogue(), users, question.item_id, question.k, question.seen
                )
            case Predict():
                given = {role: [getattr(pair, role) for pair in question.pairs] for role in (USER, ITEM)}
                columns = {role: inputs.id_table(model, ids, role).column(role) for role, ids in given.items()}
                return predictions(engine, users, Table("the pairs", pa.table(columns)), question.context, question.at)

    def _request(self, body: Steered) -> Request:
        return body.options().request(self.engine)

    def _rows(self, table: pa.Table) -> list[dict[str, Any]]:
        model = self.engine.model
        if "image" in model.schema.display and table.column_names[1:3] == [ITEM, "rank"]:
            items = model.items.ids.rows(table[ITEM].combine_chunks().cast(pa.large_string()))
            table = table.append_column("image", model.titles(pa.array(items.numpy(), mask=items.numpy() < 0), "image"))
        return list(table.to_pylist())

    def _answer(self, rows: list[dict[str, Any]], notes: list[str]) -> Answer:
        return {"items": rows, "model": self.recommender.id, "notes": notes}


def _items(model: Model, body: Similar | Related) -> pa.Array:
    return inputs.distinct_items(model, (body.item_ids or []) if body.item_id is None else [body.item_id])


def attempt[Result](work: Callable[[Any], Result], argument: object) -> Result | Exception:
    try:
        with reporting_memory():
            return work(argument)
    except Exception as error:  # it is raised again in the request that it belongs to
        return error
