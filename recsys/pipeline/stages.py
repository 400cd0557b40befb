"""Both stages, run over any number of queries in bounded batches."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from recsys.data.tensors import Rows
from recsys.ranking.serving import Scorer
from recsys.ranking.signals import Signals
from recsys.retrieval.retriever import Offer, Queries, Retrieved, Retriever

# Candidates per batch. The largest tensor is [candidates, DNN width]: about 10 MB on a CPU, 400 MB on a GPU.
CANDIDATES_AT_ONCE = {"cpu": 25_600, "cuda": 409_600}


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

    def batches(self, queries: Queries, k: int = 0) -> Iterator[tuple[Tensor, Queries]]:
        """Batches and their rows. Histories of like length go together, so little of the tower's work is padding."""
        lengths = queries.history.lengths
        size = max(CANDIDATES_AT_ONCE[lengths.device.type] // max(self.n_candidates, k), 1)
        if len(queries) <= size:
            yield torch.arange(len(queries), device=lengths.device), queries
        else:
            for rows in lengths.argsort(stable=True).split(size):
                yield rows, queries.take(rows)

    def retrieve(self, queries: Queries, offer: Offer, k: int, count: int) -> Retrieved:
        return self.retriever.retrieve(queries, offer, max(self.n_candidates, k), count)

    @torch.inference_mode()
    def lists(self, queries: Queries, offer: Offer, k: int, rerank: bool) -> Lists:
        done = [(rows, self._lists(batch, offer, k, rerank)) for rows, batch in self.batches(queries, k)]
        if len(done) == 1:
            return done[0][1]
        return Lists.join([lists for _, lists in done]).take(torch.cat([rows for rows, _ in done]).argsort())

    def _lists(self, queries: Queries, offer: Offer, k: int, rerank: bool) -> Lists:
        if rerank and self.scorer:
            retrieved = self.retrieve(queries, offer, k, max(self.n_candidates, k))
            scores = self.scorer(self.signals.requests(queries, retrieved))
            best = replace(retrieved.candidates, score=scores).best(k)
        else:
            best = self.retrieve(queries, offer, k, k).candidates
        return Lists(best.item, best.score, best.source)
