"""Giving the items that the towers have not learnt their share of the lists.

Less is known of them, so even well-calibrated scores keep them near the average, and out of a top ten. Then they get
no events, and never become better known.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from recsys.config import RankerConfig
from recsys.ranking.ranker import Ranker
from recsys.ranking.scorer import Scorer
from recsys.tensors.keys import split_key
from recsys.tensors.ragged import lookup
from recsys.training.folds import Fold
from recsys.training.listwise import LIST_LENGTH

QUERIES_PER_FOLD = 1000
LIFTS = tuple(step / 10 for step in range(-10, 31))  # in log odds


def new_item_lift(folds: Sequence[Fold], ranker: Ranker, config: RankerConfig) -> float:
    """What their scores need for as large a share of the slots as of the demand, where launches were staged."""
    slots, demand = torch.zeros(len(LIFTS)), 0.0
    for fold in folds:
        holdout, learnt = fold.holdout, fold.pipeline.retriever.view.learnt
        pipeline = replace(fold.pipeline, scorer=Scorer(ranker, fold.pipeline.items, config), new_item_lift=0.0)
        rows = torch.arange(0, len(holdout), len(holdout) // QUERIES_PER_FOLD + 1, device=learnt.device)
        eligible = pipeline.retriever.eligible(holdout.allowed)
        lists = pipeline.lists(holdout.queries.take(rows), eligible, pipeline.n_candidates, rerank=True)
        uncertainty = pipeline.uncertainty(lists.item)
        is_new = (lists.item >= 0) & (uncertainty > 0)
        for at, lift in enumerate(LIFTS):
            best = (lists.score + lift * uncertainty).topk(min(LIST_LENGTH, is_new.shape[1]), dim=1).indices
            slots[at] += float(is_new.gather(1, best).float().mean())
        wanted = split_key(holdout.truth.keys)[1]
        demand += float((lookup(holdout.allowed & ~learnt, wanted)).float().mean().nan_to_num())
    return min(zip((slots - demand).abs().tolist(), LIFTS, strict=True), key=lambda pair: (pair[0], abs(pair[1])))[1]
