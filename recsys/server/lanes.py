"""Where each request waits. Small ones share a thread, and whatever could keep that busy goes elsewhere."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from pydantic_core import to_json

from recsys.bundle.journal import TooManyEventsError
from recsys.errors import collecting_notes
from recsys.pipeline.request import Request
from recsys.server.answers import Answer, Answerer, Question, attempt
from recsys.server.batcher import Batcher
from recsys.server.bodies import Filtered, NewEvents, NewItems, Similar
from recsys.server.costly import CostlyLane, Sent, is_costly, reads_the_catalogue
from recsys.server.current import CurrentModel
from recsys.server.events import store_events, store_new_items
from recsys.server.metrics import Metrics


class Lanes:
    """Answers are JSON."""

    def __init__(self, current: CurrentModel, metrics: Metrics) -> None:
        self.current, self.metrics = current, metrics
        self.questions, self.arrivals = Batcher(self._answer_all), Batcher(self._store_all)
        # Events must not wait behind other costly requests.
        self.costly, self.bulk_events = CostlyLane(current), CostlyLane(current)
        self.preparing, self.restocking = Batcher(self._prepare_all), Batcher(self._restock_all)

    async def answer(self, question: Question, content: bytes) -> bytes:
        """`content` is the question as it was sent."""
        engine = self.current.recommender.live.current
        if is_costly(question, engine.model):
            return await self.aside(type(question), content)
        if isinstance(question, Filtered) and reads_the_catalogue(question, engine.model):
            await self.preparing.ask(question)
        try:
            return to_json(await self.questions.ask(question))
        except TooManyEventsError:
            return await self.aside(type(question), content)

    async def store(self, events: NewEvents) -> bytes:
        answer = await self.arrivals.ask(events)
        self.metrics.events.inc(answer["stored"])
        return to_json(answer)

    async def store_items(self, items: NewItems) -> bytes:
        return to_json(await self.restocking.ask(items))

    async def aside(self, kind: type[Sent], content: bytes) -> bytes:
        """In another process."""
        if kind not in (NewEvents, NewItems):
            return await self.costly.ask(kind, content)
        answer = await self.bulk_events.ask(kind, content)
        self.metrics.events.inc(json.loads(answer)["stored"] * (kind is NewEvents))
        await asyncio.to_thread(self.current.catch_up if kind is NewEvents else self.current.take_items)
        return answer

    def _answer_all(self, questions: Sequence[Question]) -> list[Answer | Exception]:
        recommender = self.current.recommender
        users = replace(recommender.users, is_hurried=True)
        return Answerer(recommender, recommender.live.current, users).all(questions, self.metrics.batches.observe)

    def _store_all(self, requests: Sequence[NewEvents]) -> list[Answer | Exception]:
        answers = store_events(self.current.recommender, requests)
        self.current.catch_up()
        return answers

    def _restock_all(self, requests: Sequence[NewItems]) -> list[Answer | Exception]:
        answers = [attempt(partial(store_new_items, self.current.recommender), body) for body in requests]
        self.current.take_items()
        return answers

    def _prepare_all(self, questions: Sequence[Filtered]) -> list[Request | Exception]:
        """New rules read the whole catalogue, mostly without the interpreter's lock. The engine then keeps them."""
        recommender = self.current.recommender

        def prepare(question: Filtered) -> Request:
            with collecting_notes():
                engine = recommender.live.catalogue() if isinstance(question, Similar) else recommender.live.current
                return question.options().request(engine)

        return [attempt(prepare, question) for question in questions]
