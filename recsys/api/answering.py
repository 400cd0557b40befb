"""Asking a model: lists, predictions, evaluations and vectors."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd
import pyarrow as pa
from torch import Tensor

from recsys.api import inputs
from recsys.api.audience import audience_of
from recsys.api.frames import as_frame
from recsys.api.histories import HistoryEntries
from recsys.api.inputs import Id, Ids
from recsys.api.live_engine import LiveEngine
from recsys.api.options import Options, SteeringOptions, goal_names
from recsys.api.origin import Origin
from recsys.api.predicting import judge_predictions, predictions
from recsys.api.summary import what_was_learnt, what_was_read
from recsys.api.users import UserLookup
from recsys.data import growth
from recsys.device import pick_device
from recsys.evaluation import later
from recsys.ingest.columns import vector_column
from recsys.ingest.reading import TableSource, read_table
from recsys.ingest.roles import ITEM, USER
from recsys.ingest.times import SECOND, Moment, wall_clock
from recsys.model.model import Model
from recsys.model.record import Evaluation
from recsys.pipeline.engine import Engine
from recsys.pipeline.explain import explained
from recsys.pipeline.rank import ranked
from recsys.pipeline.related import related
from recsys.pipeline.similar import similar
from recsys.tensors.ragged import true_at

type Conditions = str | Sequence[str] | None
LISTS_WORTH_A_GPU = 20_000  # starting one takes a few seconds


class Answering:
    """The part of a `Recommender` that changes nothing."""

    def __init__(self, model: Model, device: str = "auto", origin: Origin | None = None) -> None:
        self.model, self.origin, self._device_name = model, origin or Origin(), device
        self.device = pick_device(device, is_large=False)

    @cached_property
    def engine(self) -> Engine:
        """Without the journal's events in its trends."""
        return Engine(self.model, self.device)

    @cached_property
    def live(self) -> LiveEngine:
        return LiveEngine(self.engine, self.origin.journal)

    def live_for(self, n_lists: int) -> LiveEngine:
        """`live`, or under "auto" one on the GPU for a job that repays it."""
        return self._live_for_large_jobs if n_lists >= LISTS_WORTH_A_GPU else self.live

    @cached_property
    def _live_for_large_jobs(self) -> LiveEngine:
        device = pick_device(self._device_name)
        return self.live if device == self.device else LiveEngine(Engine(self.model, device), self.origin.journal)

    @property
    def users(self) -> UserLookup:
        return UserLookup(self.model, self.origin.journal)

    def __repr__(self) -> str:
        items, users = int(self.model.on_offer.sum()), len(self.model.users.ids)
        events = int(self.model.data.events.lengths.sum())
        return f"<Recommender {self.id or '(not saved)'}: {users:,} users, {items:,} items, {events:,} events>"

    @property
    def id(self) -> str | None:
        """The id under which the model was loaded or last saved."""
        return self.origin.generation.id if self.origin.generation else None

    @property
    def verdict(self) -> Evaluation | None:
        """How the model did against the baselines on the log's held-out latest window."""
        return self.model.record.verdict

    @property
    def data_age(self) -> float:
        """Seconds since the model's latest event, or without timestamps since it last changed."""
        latest, generation = self.model.latest_event / SECOND, self.origin.generation
        if not self.model.schema.timed:
            latest = datetime.fromisoformat(generation.created).timestamp() if generation else float("inf")
        return max(wall_clock() / SECOND - latest, 0)

    def recommend(
        self,
        users: Ids | None = None,
        k: int = 10,
        *,
        session: Id | None = None,
        history: HistoryEntries | None = None,
        features: Mapping[str, Any] | None = None,
        only_items: Ids | None = None,
        exclude_items: Ids | None = None,
        where: Conditions = None,
        max_per: Mapping[str, int] | None = None,
        context: Mapping[str, Any] | None = None,
        at: Moment | None = None,
        rerank: bool = True,
        seen: str | None = None,
        titles: bool = False,
        explain: bool = False,
        **steering: Unpack[SteeringOptions],
    ) -> pd.DataFrame:
        """The best `k` items for each user, as rows of user_id, item_id, rank, score and source.

        `session`, `history` (oldest first) and `features` add to what is known of one user, or of a visitor if
        `users` is None. Nothing is stored. `explain` adds retrieval_rank, reasons and moves.
        `seen` is "auto", "hide" (only items that are new to the user) or "show" (all but those they rejected).
        Every kind of list also takes `boost`, `value`, `pin`, `diversity`, `explore` and `offset`.

        >>> recommender.recommend(7, boost="brand=Acme:1.5", pin="P042:1", diversity=0.3, offset=10)
        >>> recommender.recommend([7, 12], k=5, where="price<20", max_per={"brand": 2})
        >>> recommender.recommend(session="a81f", history=[{"item_id": "P042", "event_type": "view"}])
        >>> recommender.recommend(history=["P042", "P007"], features={"age": 30}, explain=True)
        """
        options = Options(
            k=k,
            only_items=only_items,
            exclude_items=exclude_items,
            where=where,
            max_per=max_per,
            context=context,
            at=at,
            rerank=rerank,
            seen=seen,
            **steering,
        )
        people, answer = self.users.find(users, history, features, session), explained if explain else Engine.recommend
        engine = self.live_for(len(people)).latest()
        return as_frame(answer(engine, people, options.request(engine), titles))

    def similar(
        self,
        items: Ids,
        k: int = 10,
        *,
        only_items: Ids | None = None,
        exclude_items: Ids | None = None,
        where: Conditions = None,
        max_per: Mapping[str, int] | None = None,
        titles: bool = False,
        **steering: Unpack[SteeringOptions],
    ) -> pd.DataFrame:
        """The `k` nearest items to each item, as rows of similar_to, item_id, rank, score and source.

        >>> recommender.similar("P042", k=5, where="price<20")
        """
        options = Options(
            k=k, only_items=only_items, exclude_items=exclude_items, where=where, max_per=max_per, **steering
        )
        ids = inputs.distinct_items(self.model, items)
        engine = self.live_for(len(ids)).catalogue()
        return as_frame(similar(engine, ids, options.request(engine), titles))

    def related(
        self,
        items: Ids,
        k: int = 10,
        *,
        user: Id | None = None,
        session: Id | None = None,
        history: HistoryEntries | None = None,
        each: bool = False,
        only_items: Ids | None = None,
        exclude_items: Ids | None = None,
        where: Conditions = None,
        max_per: Mapping[str, int] | None = None,
        seen: str | None = None,
        titles: bool = False,
        **steering: Unpack[SteeringOptions],
    ) -> pd.DataFrame:
        """What is taken together with `items`, as rows of related_to, item_id, rank, score and source.

        They are one cart, unless `each` asks for a list per item. `user`, `session` or `history` make it personal.

        >>> recommender.related(["P042", "P007"], k=5, user=7)
        """
        options = Options(
            k=k, only_items=only_items, exclude_items=exclude_items, where=where, max_per=max_per, seen=seen, **steering
        )
        ids, person = inputs.distinct_items(self.model, items), self.users.one(user, history, session=session)
        engine = self.live_for(len(ids) if each else 1).latest()
        return as_frame(related(engine, ids, person, options.request(engine), titles, as_cart=not each))

    def rank(
        self,
        user: Id | None,
        items: Ids,
        *,
        session: Id | None = None,
        history: HistoryEntries | None = None,
        features: Mapping[str, Any] | None = None,
        context: Mapping[str, Any] | None = None,
        at: Moment | None = None,
        rerank: bool = True,
        titles: bool = False,
        **steering: Unpack[SteeringOptions],
    ) -> pd.DataFrame:
        """Every one of `items`, once, best first for this user or visitor, in `recommend`'s columns.

        >>> recommender.rank(7, ["P042", "P007", "P101"])
        """
        engine, options = self.live.latest(), Options(context=context, at=at, rerank=rerank, **steering)
        ids, person = inputs.distinct_items(self.model, items), self.users.one(user, history, features, session)
        return as_frame(ranked(engine, person, ids, options.request(engine), titles))

    def audience(self, item: Id, k: int = 100, *, seen: str | None = None) -> pd.DataFrame:
        """The `k` users most likely to convert on `item`, as rows of item_id, user_id, rank, score and source.

        The score is the chance that they do within the model's horizon.

        >>> recommender.audience("P042", k=500)
        """
        return as_frame(audience_of(self.live.catalogue(), self.users, item, k, seen))

    def predict(
        self, pairs: TableSource, *, context: Mapping[str, Any] | None = None, at: Moment | None = None
    ) -> pd.DataFrame:
        """A score for each row of user_id and item_id, in their order: a probability if the log had labels.

        Rows may have context columns and a timestamp. `context` and `at` serve where they do not.

        >>> recommender.predict(pd.DataFrame({"user_id": [7, 7], "item_id": ["P042", "P007"]}))
        """
        table = read_table(pairs, "pairs", self.model.schema.settings)
        frame = as_frame(predictions(self.live_for(len(table)).latest(), self.users, table, context, at))
        return frame.set_axis(pairs.index) if isinstance(pairs, pd.DataFrame) else frame

    def evaluate(
        self,
        events: TableSource,
        k: int = 10,
        *,
        recommendations: TableSource | None = None,
        only_items: Ids | None = None,
        exclude_items: Ids | None = None,
        where: Conditions = None,
        max_per: Mapping[str, int] | None = None,
        seen: str | None = None,
        goal: str | Sequence[str] | None = None,
        **steering: Unpack[SteeringOptions],
    ) -> Evaluation:
        """Judge the model, the baselines and any other `recommendations` on events that came after training.

        `goal` names the types of event that count as hits, in place of the model's own. With caps or any of
        `recommend`'s boosts, pins and the like, one more row shows the lists without them. `value` adds revenue.

        >>> pd.DataFrame(recommender.evaluate(next_week).results)
        """
        options = Options(
            k=k, only_items=only_items, exclude_items=exclude_items, where=where, max_per=max_per, seen=seen, **steering
        )
        return self.judged(events, options, recommendations, goal_names(goal))

    def judged(
        self, events: TableSource, options: Options, recommendations: TableSource | None, goal: Sequence[str] | None
    ) -> Evaluation:
        """`evaluate`, for options that have been put together."""
        schema = self.model.schema
        supplied = None if recommendations is None else read_table(recommendations, "recommendations", schema.settings)
        rows = growth.later_events(self.model.data, read_table(events, "events", schema.settings), goal)
        engine = self.live_for(len(rows)).counted
        return replace(later.evaluate(engine, rows, options.request, supplied), clicks=judge_predictions(engine, rows))

    def write_report(
        self, path: str | os.PathLike[str], evaluation: Evaluation | None = None, *, examples: int = 0
    ) -> None:
        """Write one self-contained HTML page on `evaluation`, or else on the training's verdict.

        It holds nothing about any one user, unless `examples` asks for some users' histories and lists.
        """
        from recsys.evaluation.report import write_report

        facts = [*what_was_read(self.model.data), *what_was_learnt(self.model)]
        write_report(Path(path), self.engine, evaluation or self.verdict, facts, examples)

    def item_embeddings(self) -> pd.DataFrame:
        """item_id and embedding, for the catalogue. Each has length 1.

        >>> recommender.item_embeddings().to_parquet("items.parquet")
        """
        rows = true_at(self.model.on_offer)
        return _embeddings(ITEM, self.model.items.ids.ids(rows), self.model.index.vectors[rows])

    def user_embeddings(self, users: Ids | None = None) -> pd.DataFrame:
        """user_id and embedding, for everybody or for `users`. Its dot product with an item's is the towers' score.

        >>> recommender.user_embeddings([7, 12])
        """
        people = self.users.with_live(self.users.everybody()) if users is None else self.users.find(users)
        return _embeddings(USER, people.ids, self.live_for(len(people)).latest().user_vectors(people))


def _embeddings(key: str, ids: pa.Array, vectors: Tensor) -> pd.DataFrame:
    return as_frame(pa.table({key: ids, "embedding": vector_column(vectors.numpy(), np.ones(len(ids), bool))}))
