"""Requests to answers, on the worker threads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import pyarrow as pa

from recsys.api import inputs
from recsys.api.predicting import predictions
from recsys.api.recommender import Recommender
from recsys.api.users import UserLookup
from recsys.errors import collecting_notes, reporting_memory
from recsys.ingest.roles import ITEM, USER
from recsys.ingest.tables import Table
from recsys.pipeline.engine import Engine
from recsys.pipeline.explain import explained
from recsys.pipeline.request import Request
from recsys.pipeline.similar import similar
from recsys.server.bodies import Filtered, Predict, Recommend, Similar

type Answer = dict[str, Any]
type Question = Recommend | Similar | Predict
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
        recommender = self.recommender
        with collecting_notes() as notes:
            if isinstance(question, Recommend):
                users = question.user_id if question.user_ids is None else question.user_ids
                people = self.users.find(users, question.entries(), question.features, question.session_id)
                answer = explained if question.explain else Engine.recommend
                table = answer(self.engine, people, self._request(question), True)
            elif isinstance(question, Similar):
                items = (question.item_ids or []) if question.item_id is None else [question.item_id]
                request = question.options().request(recommender.engine)  # a live item has no vector of its own yet
                table = similar(
                    recommender.engine, inputs.distinct_items(recommender.model, items), request, titles=True
                )
            else:
                ids = {role: [getattr(pair, role) for pair in question.pairs] for role in (USER, ITEM)}
                columns = {
                    role: inputs.id_table(recommender.model, given, role).column(role) for role, given in ids.items()
                }
                table = predictions(
                    self.engine, self.users, Table("the pairs", pa.table(columns)), question.context, question.at
                )
        return self._answer(self._rows(table), notes)

    def _request(self, body: Filtered) -> Request:
        return body.options().request(self.engine)

    def _rows(self, table: pa.Table) -> list[dict[str, Any]]:
        model = self.engine.model
        if "image" in model.schema.display and "rank" in table.column_names:
            items = model.items.ids.rows(table[ITEM].combine_chunks().cast(pa.large_string()))
            table = table.append_column("image", model.titles(items.numpy(), "image"))
        return list(table.to_pylist())

    def _answer(self, rows: list[dict[str, Any]], notes: list[str]) -> Answer:
        return {"items": rows, "model": self.recommender.id, "notes": notes}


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
