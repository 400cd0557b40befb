"""Fitting the weights of retrieval's sources."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from recsys.evaluation.compare import Holdout
from recsys.pipeline.stages import Pipeline
from recsys.retrieval.blend import Blend
from recsys.retrieval.retriever import Queries
from recsys.tensors.containers import Rows
from recsys.tensors.ragged import true_at
from recsys.training.listwise import gains, listwise_loss

MAX_QUERIES = 6000
PRIOR_STRENGTH = 2.0  # in queries: a tiny log keeps the starting weights


@dataclass(frozen=True)
class _Pools(Rows):
    signals: Tensor
    lengths: Tensor
    gain: Tensor
    empty: Tensor


def fit_blend(blend: Blend, example_sets: Sequence[tuple[Pipeline, Holdout]]) -> None:
    parts = [
        part
        for pipeline, holdout in example_sets
        for part in _pools(pipeline, holdout, MAX_QUERIES // len(example_sets))
    ]
    if not any(len(part.gain) for part in parts):
        return
    pools, prior = _Pools.join(parts), blend.weights.detach().clone()
    solver = torch.optim.LBFGS([blend.weights], max_iter=40, line_search_fn="strong_wolfe", tolerance_change=1e-5)

    def loss() -> Tensor:
        solver.zero_grad()
        misfit = listwise_loss(blend(pools.signals, pools.lengths), pools.gain, pools.empty).sum()
        total = (misfit + PRIOR_STRENGTH * (blend.weights - prior).square().sum()) / (1 + pools.gain.sum())
        if example_sets[0][0].retriever.clock.timed:
            total = total + blend.shortfall_on_a_surge().square().sum()
        total.backward()
        return total

    solver.step(loss)


def _pools(pipeline: Pipeline, holdout: Holdout, limit: int) -> list[_Pools]:
    eligible = pipeline.retriever.eligible(holdout.allowed)
    sample = torch.randperm(len(holdout), device=holdout.allowed.device)[:limit]

    def pools(rows: Tensor, queries: Queries) -> _Pools:
        pool = pipeline.retriever.pool(queries, eligible, pipeline.n_candidates).candidates
        gain = gains(holdout.truth.hits(pool.item, sample[rows]), holdout.truth.counts[sample[rows]])
        return _Pools(pool.signals, queries.history.lengths, gain, pool.item < 0).take(true_at(gain.any(dim=1)))

    return pipeline.in_batches(pools, holdout.queries.take(sample))
