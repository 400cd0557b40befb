"""Fitting the weights of retrieval's sources."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from recsys.evaluation.holdout import Holdout
from recsys.pipeline.stages import Pipeline
from recsys.retrieval.blend import Blend
from recsys.signals.batch import Queries
from recsys.tensors.containers import Rows
from recsys.training.folds import Fold
from recsys.training.listwise import auxiliary_loss, has_hit, listwise_loss, targets

MAX_QUERIES = 6000
PRIOR_STRENGTH = 2.0  # in queries: a tiny log keeps the starting weights


@dataclass(frozen=True)
class _Pools(Rows):
    signals: Tensor
    lengths: Tensor
    gain: Tensor
    interest: Tensor
    empty: Tensor

    def widened(self, width: int) -> Self:
        """With empty slots added, since a source may have fewer items to propose at an early cut-off."""
        extra = width - self.gain.shape[1]
        return replace(
            self,
            signals=functional.pad(self.signals, (0, 0, 0, extra)),
            gain=functional.pad(self.gain, (0, extra)),
            interest=functional.pad(self.interest, (0, extra if self.interest.shape[1] else 0)),
            empty=functional.pad(self.empty, (0, extra), value=True),
        )


def fit_blend(blend: Blend, folds: Sequence[Fold]) -> None:
    moments = [moment for fold in folds for moment in fold.moments]
    share = MAX_QUERIES / max(sum(len(moment.holdout) for moment in moments), 1)
    parts = [
        part for fold in moments for part in _pools(fold.pipeline, fold.holdout, math.ceil(share * len(fold.holdout)))
    ]
    if not any(len(part.gain) for part in parts):
        return
    width = max(part.gain.shape[1] for part in parts)
    pools, prior = _Pools.join([part.widened(width) for part in parts]), blend.weights.detach().clone()
    solver = torch.optim.LBFGS([blend.weights], max_iter=40, line_search_fn="strong_wolfe", tolerance_change=1e-5)

    def loss() -> Tensor:
        solver.zero_grad()
        scores = blend(pools.signals, pools.lengths)
        misfit = listwise_loss(scores, pools.gain, pools.empty).sum() + auxiliary_loss(
            scores, pools.interest, pools.empty
        )
        total = (misfit + PRIOR_STRENGTH * (blend.weights - prior).square().sum()) / (1 + pools.gain.sum())
        if folds[0].pipeline.clock.timed:
            total = total + blend.shortfall_on_a_surge().square().sum()
        total.backward()
        return total

    solver.step(loss)


def _pools(pipeline: Pipeline, holdout: Holdout, limit: int) -> list[_Pools]:
    eligible = pipeline.retriever.eligible(holdout.allowed)
    sample = torch.randperm(len(holdout), device=holdout.allowed.device)[:limit]

    def pools(rows: Tensor, queries: Queries) -> _Pools:
        pool = pipeline.retriever.pool(queries, pipeline.clock, eligible, pipeline.n_candidates).candidates
        wanted = targets(holdout, sample[rows], queries.history, pool.item)
        return _Pools(pool.signals, queries.history.lengths, *wanted, pool.item < 0).take(has_hit(*wanted))

    return pipeline.in_batches(pools, holdout.queries.take(sample))
