"""Requests to answers, on the worker threads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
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
from recsys.pipeline.rank import ranked
from recsys.pipeline.related import related
from recsys.pipeline.request import Request
from recsys.pipeline.similar import similar
from recsys.server.bodies import Audience, Filtered, Predict, Rank, Recommend, Related, Similar, Steered

type Answer = dict[str, Any]
type Question = Recommend | Similar | Related | Rank | Audience | Predict
_OF_THE_ASKER = {"user_id", "user_ids", "item_id", "item_ids", "session_id", "history", "features", "explain"}


@dataclass(frozen=True)
class Answerer:
    """For one version of the model, as of one place in the journal."""

    recommender: Recommender
    engine: Engine
    users: UserLookup

    def all(self, questions: Sequence[Question], on_batch: Callable[[int], None]) -> list[Answer | Exception]:
        """Lists for single users with the same options are computed together."""
        answers: dict[int, Answer | Exception] = {}
        groups: dict[str, dict[int, Recommend]] = {}
        for at, question in enumerate(questions):
            if isinstance(question, Recommend) and _is_plain(question):
                groups.setdefault(_key(question), {})[at] = question
        for group in groups.values():
            on_batch(len(group))
            # If one of them is at fault, each is answered alone, so that only that one fails.
            if isinstance(together := attempt(self._together, list(group.values())), list):
                answers |= zip(group, together, strict=True)
        return [answers[at] if at in answers else attempt(self.alone, asked) for at, asked in enumerate(questions)]

    def _together(self, bodies: Sequence[Recommend]) -> list[Answer]:
        names = [str(body.user_id).strip() for body in bodies]
        with collecting_notes() as notes:
            table = self.engine.recommend(self.users.find(names), self._request(bodies[0]), titles=True)
        lists = {user: list(rows) for user, rows in groupby(self._rows(table), lambda row: row[USER])}
        return [
            self._answer([row | {USER: body.user_id} for row in lists.get(name, [])], notes)
            for body, name in zip(bodies, names, strict=True)
        ]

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


def _is_plain(body: Recommend) -> bool:
    return (
        body.user_id is not None
        and body.history is None
        and body.session_id is None
        and not body.features
        and not body.explain
    )


def _key(body: Filtered) -> str:
    return body.model_dump_json(exclude=_OF_THE_ASKER)


def attempt[Result](work: Callable[[Any], Result], argument: object) -> Result | Exception:
    try:
        with reporting_memory():
            return work(argument)
    except Exception as error:  # it is raised again in the request that it belongs to
        return error
