"""Both stages, run over any number of queries in bounded batches."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from recsys.data.log import Clock
from recsys.data.schema import Schema
from recsys.device import at_once, in_threads, keep_freed_memory
from recsys.pipeline.assembly import Assembly, Pool
from recsys.pipeline.lists import GIVEN, Lists
from recsys.pipeline.steering import NO_STEERING, Steering
from recsys.ranking.collector import ClickInputs, ListInputs
from recsys.ranking.inputs import ItemInputs
from recsys.ranking.scorer import Scorer
from recsys.retrieval.retriever import Candidates, EligibleItems, Retrieved, Retriever
from recsys.retrieval.sources import Bounds
from recsys.signals.batch import Queries
from recsys.signals.popularity import Popularity
from recsys.tensors.ragged import lookup

CANDIDATES_AT_ONCE = 19_200  # the largest tensor is [candidates, DNN width], about 7 MB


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
        size = max(at_once(CANDIDATES_AT_ONCE, lengths.device, megabytes=192) // max(self.n_candidates, k), 1)

        @torch.no_grad()
        def run(rows: Tensor) -> Done:
            return work(rows, queries.take(rows))

        keep_freed_memory()
        return in_threads(run, lengths.argsort(stable=True).split(size) if len(queries) else [], lengths.device)

    def by_query(self, work: Callable[[Tensor, Queries], Tensor], queries: Queries, k: int = 0) -> Tensor:
        """`in_batches`, with the results joined in the queries' order."""
        done = self.in_batches(lambda rows, batch: (rows, work(rows, batch)), queries, k)
        return torch.cat([values for _, values in done])[torch.cat([rows for rows, _ in done]).argsort()]

    def retrieve(self, queries: Queries, eligible: EligibleItems) -> Retrieved:
        """The ranker's candidates: the best of the sources' proposals, in order."""
        pool = self.retriever.pool(queries, self.clock, eligible, self.n_candidates)
        return replace(pool, candidates=pool.candidates.best(self.n_candidates))

    def lists(
        self,
        queries: Queries,
        eligible: EligibleItems,
        k: int,
        rerank: bool,
        steering: Steering = NO_STEERING,
        seeds: Tensor | None = None,
    ) -> Lists:
        assembly = Assembly(eligible, steering, self.n_candidates)
        seeds = torch.arange(len(queries), device=queries.history.item.device) if seeds is None else seeds
        if len(queries) == 1:
            return self._lists(assembly, queries, seeds, k, rerank)

        def work(rows: Tensor, batch: Queries) -> tuple[Tensor, Lists]:
            return rows, self._lists(assembly, batch, lookup(seeds, rows), k, rerank)

        done = self.in_batches(work, queries, k)
        return Lists.join([lists for _, lists in done]).take(torch.cat([rows for rows, _ in done]).argsort())

    @torch.inference_mode()
    def scores(self, queries: Queries, eligible: EligibleItems, items: Tensor, rerank: bool) -> Tensor:
        """[B, C]: the scores that `items`, distinct within a row and filled with -1, would have in a list."""
        retrieved = self.retrieve(queries, eligible)
        return self.scored(retrieved, rerank, self.retriever.assess(retrieved, items)).score

    @torch.inference_mode()
    def _lists(self, assembly: Assembly, queries: Queries, seeds: Tensor, k: int, rerank: bool) -> Lists:
        is_reordered = assembly.steering.bias is not None or assembly.steering.diversity > 0
        return assembly.lists(UserShelf(self, queries, rerank and self.scorer is not None, is_reordered), seeds, k)

    def scored(self, retrieved: Retrieved, rerank: bool, given: Candidates | None = None) -> Lists:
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


@dataclass(frozen=True)
class UserShelf:
    """What each user is likely to take next."""

    pipeline: Pipeline
    queries: Queries
    rerank: bool
    is_reordered: bool  # the rules pick other candidates than the blend would
    unit = 1.0

    @property
    def vectors(self) -> Tensor:
        return self.pipeline.retriever.index.vectors

    def take(self, rows: Tensor) -> Self:
        return replace(self, queries=self.queries.take(rows))

    def pool(self, eligible: EligibleItems, breadth: int, bounds: Bounds) -> Pool:
        pipeline = self.pipeline
        pool = pipeline.retriever.pool(self.queries, pipeline.clock, eligible, breadth, bounds)
        candidates = pipeline.scored(pool, rerank=False)

        def reranked(columns: Tensor) -> Lists:
            picked = pool.candidates.at(columns)
            # The ranker reads how far an item is behind the best candidates, which no rule must change.
            usual = pool.candidates.best(pipeline.n_candidates) if self.is_reordered else picked
            return pipeline.scored(replace(pool, candidates=usual), True, picked if self.is_reordered else None)

        return Pool(candidates, reranked if self.rerank else candidates.at)

    def given(self, eligible: EligibleItems, items: Tensor) -> Lists:
        pipeline, items = self.pipeline, items.expand(len(self.queries), -1).contiguous()
        scores = pipeline.scores(self.queries, eligible, items, self.rerank)
        return Lists.of(items, scores, GIVEN).without(
            pipeline.retriever.forbidden(self.queries, eligible), len(self.vectors)
        )
