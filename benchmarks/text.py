"""What the text extra does for new items: python benchmarks/text.py TASK_FOLDER [MODEL]

Every event on a random fifth of the items is hidden, and only those items are ranked. The answers are what users went
on to take among them. The interval is paired over users, each averaged over the seeds.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import show, tables

import recsys
from recsys.evaluation.compare import paired_interval

SEEDS = (0, 1)


def ndcg_by_user(lists, truth):
    gains = lists.merge(truth).assign(gain=lambda rows: 1 / np.log2(rows["rank"] + 1)).groupby("user_id").gain.sum()
    best = truth.groupby("user_id").size().clip(upper=10).map(lambda count: (1 / np.log2(np.arange(count) + 2)).sum())
    return torch.tensor((gains / best).fillna(0).to_numpy())


def main(task, text_model="sentence-transformers/all-MiniLM-L6-v2"):
    events, items, users = (path and pd.read_parquet(path) for path in tables(Path(task)))
    hidden = items.item_id.sample(frac=0.2, random_state=0)
    truth = pd.read_parquet(Path(task, "truth.parquet"))[["user_id", "item_id"]].drop_duplicates()
    events, truth = events[~events.item_id.isin(hidden)], truth[truth.item_id.isin(hidden)]

    def ndcg(settings, seed):
        model = recsys.train(events, items, users, config={"data": settings}, seed=seed, verbose=False)
        return ndcg_by_user(model.recommend(truth.user_id, only_items=hidden), truth)

    words, encoded = (
        sum(ndcg(settings, seed) for seed in SEEDS) / len(SEEDS) for settings in ({}, {"text_model": text_model})
    )
    gain, low, high = paired_interval(encoded - words)
    show(
        Path(task).name,
        users=len(words),
        words=words.mean().item(),
        encoded=encoded.mean().item(),
        gain=gain,
        low=low,
        high=high,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
