"""Both stages, run over any number of queries in bounded batches."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from recsys.data.tensors import Rows, best_first
from recsys.device import Done, keep_freed_memory, side_by_side
from recsys.ranking.serving import Scorer
from recsys.ranking.signals import Signals
from recsys.retrieval.retriever import Offer, Queries, Retrieved, Retriever

# Candidates per batch. The largest tensor is [candidates, DNN width]: about 5 MB on a CPU, 400 MB on a GPU.
CANDIDATES_AT_ONCE = {"cpu": 12_800, "cuda": 409_600}


@dataclass(frozen=True)
class Lists(Rows):
    item: Tensor  # [B, k], best first, filled with -1
    score: Tensor
    source: Tensor


@dataclass(frozen=True)
class Pipeline:
    retriever: Retriever
    signals: Signals
    n_candidates: int
    scorer: Scorer | None = None

    def in_batches(self, work: Callable[[Tensor, Queries], Done], queries: Queries, k: int = 0) -> list[Done]:
        """`work(rows, batch)` for each batch. Like histories go together, so little of the tower's work is padding."""
        lengths = queries.history.lengths
        size = max(CANDIDATES_AT_ONCE[lengths.device.type] // max(self.n_candidates, k), 1)

        @torch.no_grad()
        def run(rows: Tensor) -> Done:
            return work(rows, queries.take(rows))

        keep_freed_memory()
        return side_by_side(run, lengths.argsort(stable=True).split(size) if len(queries) else [], lengths.device)

    def retrieve(self, queries: Queries, offer: Offer, k: int, count: int) -> Retrieved:
        return self.retriever.retrieve(queries, offer, max(self.n_candidates, k), count)

    def lists(self, queries: Queries, offer: Offer, k: int, rerank: bool) -> Lists:
        if len(queries) == 1:
            return self._lists(queries, offer, k, rerank)
        done = self.in_batches(lambda rows, batch: (rows, self._lists(batch, offer, k, rerank)), queries, k)
        return Lists.join([lists for _, lists in done]).take(torch.cat([rows for rows, _ in done]).argsort())

    @torch.inference_mode()
    def _lists(self, queries: Queries, offer: Offer, k: int, rerank: bool) -> Lists:
        if rerank and self.scorer:
            retrieved = self.retrieve(queries, offer, k, max(self.n_candidates, k))
            scores = self.scorer(self.signals.requests(queries, retrieved))
            candidates = retrieved.candidates
            columns = best_first(scores, candidates.item, k)
            return Lists(*(values.gather(1, columns) for values in (candidates.item, scores, candidates.source)))
        best = self.retrieve(queries, offer, k, k).candidates
        return Lists(best.item, best.score, best.source)
