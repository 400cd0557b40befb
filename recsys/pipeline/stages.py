"""Both stages, run over any number of queries in bounded batches."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from recsys.data.log import Clock, EventLog
from recsys.data.schema import Schema
from recsys.device import at_once, in_threads, keep_freed_memory
from recsys.index.exact import Veto, exact_search
from recsys.pipeline.lists import Lists, within_caps
from recsys.ranking.collector import ClickInputs, ListInputs
from recsys.ranking.inputs import ItemInputs
from recsys.ranking.scorer import Scorer
from recsys.retrieval.retriever import Candidates, EligibleItems, Retrieved, Retriever
from recsys.rules.caps import Caps
from recsys.signals.batch import Queries
from recsys.signals.popularity import Popularity
from recsys.tensors.ragged import lookup

CANDIDATES_AT_ONCE = 12_800  # the largest tensor is [candidates, DNN width], about 5 MB


@dataclass(frozen=True)
class ClickScorer:
    inputs: ClickInputs
    items: ItemInputs
    scorer: Scorer | None  # None where the log was too small to improve on the click rates

    @torch.inference_mode()
    def logits(self, queries: Queries, clock: Clock, candidates: Tensor, now: Tensor | int) -> Tensor:
        inputs = self.inputs(queries, clock, candidates, now)
        return self.scorer(inputs) if self.scorer else inputs.base_scores


@dataclass(frozen=True)
class Pipeline:
    clock: Clock
    retriever: Retriever
    n_candidates: int
    inputs: ListInputs
    items: ItemInputs
    scorer: Scorer | None
    clicks: ClickScorer | None
    new_item_lift: float

    @property
    def schema(self) -> Schema:
        return self.retriever.view.schema

    def at(self, time: int | None) -> Self:
        """With the ages of histories and of items taken at that time."""
        return self if time is None else replace(self, clock=replace(self.clock, now=time))

    def uncertainty(self, items: Tensor) -> Tensor:
        """1 for an item that nothing is known of, less with each user, and 0 once the towers have learnt it."""
        view, rows = self.retriever.view, items.clamp(min=0)
        return (
            (lookup(view.statistics[Popularity].n_users, rows) + 1).rsqrt_().masked_fill_(lookup(view.learnt, rows), 0)
        )

    def in_batches[Done](self, work: Callable[[Tensor, Queries], Done], queries: Queries, k: int = 0) -> list[Done]:
        """`work(rows, batch)` for each batch. Like histories go together, so little of the tower's work is padding."""
        lengths = queries.history.lengths
        size = max(at_once(CANDIDATES_AT_ONCE, lengths.device) // max(self.n_candidates, k), 1)

        @torch.no_grad()
        def run(rows: Tensor) -> Done:
            return work(rows, queries.take(rows))

        keep_freed_memory()
        return in_threads(run, lengths.argsort(stable=True).split(size) if len(queries) else [], lengths.device)

    def by_query(self, work: Callable[[Tensor, Queries], Tensor], queries: Queries, k: int = 0) -> Tensor:
        """`in_batches`, with the results joined in the queries' order."""
        done = self.in_batches(lambda rows, batch: (rows, work(rows, batch)), queries, k)
        return torch.cat([values for _, values in done])[torch.cat([rows for rows, _ in done]).argsort()]

    def retrieve(self, queries: Queries, eligible: EligibleItems, k: int, count: int) -> Retrieved:
        """For lists of `k`: the best `count` of the sources' proposals, in order."""
        pool = self.retriever.pool(queries, self.clock, eligible, max(self.n_candidates, k))
        return replace(pool, candidates=pool.candidates.best(count))

    def lists(self, queries: Queries, eligible: EligibleItems, k: int, rerank: bool, caps: Caps | None = None) -> Lists:
        if len(queries) == 1:
            return self._lists(queries, eligible, k, rerank, caps)
        done = self.in_batches(lambda rows, batch: (rows, self._lists(batch, eligible, k, rerank, caps)), queries, k)
        return Lists.join([lists for _, lists in done]).take(torch.cat([rows for rows, _ in done]).argsort())

    @torch.inference_mode()
    def scores(self, queries: Queries, eligible: EligibleItems, items: Tensor, rerank: bool, k: int = 0) -> Tensor:
        """[B, C]: the scores that `items`, distinct within a row and filled with -1, would have in a list."""
        retrieved = self.retrieve(queries, eligible, k, max(self.n_candidates, k))
        return self._scored(retrieved, rerank, self.retriever.assess(retrieved, items)).score

    @torch.inference_mode()
    def _lists(self, queries: Queries, eligible: EligibleItems, k: int, rerank: bool, caps: Caps | None) -> Lists:
        breadth, rerank = max(self.n_candidates, k), rerank and self.scorer is not None
        scored = self._scored(self.retrieve(queries, eligible, k, breadth if rerank or caps else k), rerank)
        if not caps:
            return scored.best(k) if rerank else scored

        def more(rows: Tensor, listed: EventLog, veto: Veto) -> Lists:
            short = queries.take(rows)
            retrieved, forbidden = self.retrieve(short, eligible, k, breadth), self.retriever.forbidden(short, eligible)
            listed = listed if forbidden is None else listed.followed_by(forbidden)
            items = exact_search(retrieved.batch.user_vectors, breadth, eligible.scope, listed, veto)
            return self._scored(retrieved, rerank, self.retriever.assess(retrieved, items))

        return within_caps(scored, caps, k, more)

    def _scored(self, retrieved: Retrieved, rerank: bool, given: Candidates | None = None) -> Lists:
        candidates = given or retrieved.candidates
        scores = candidates.score
        if rerank and self.scorer:
            scores = self.scorer(self.inputs(retrieved, given))
            if self.new_item_lift:
                scores += self.new_item_lift * self.uncertainty(candidates.item)
            if self.clicks:
                # Clicks alone reward whatever was shown most. This term asks how often a showing earned one.
                logits = self.clicks.logits(retrieved.batch.queries, self.clock, candidates.item, self.clock.now)
                scores += functional.logsigmoid(logits)
        return Lists(candidates.item, scores, candidates.source)
