"""The peers' side of the benchmarks. It runs in their environment, and prints one line of JSON."""

import json
import logging
import os
import sys
import time
import warnings
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as implicit asks; it runs its own threads

import pandas as pd
import torch
from catboost import CatBoostRanker
from common import seconds, serving_speed
from implicit.als import AlternatingLeastSquares
from implicit.nearest_neighbours import CosineRecommender
from pytorch_lightning import Callback, Trainer
from rectools import metrics, models
from rectools.dataset import Dataset
from rectools.model_selection import LastNSplitter
from rectools.models import ranking

SMALL = {"n_factors": 64, "n_heads": 2, "session_max_len": 50}  # several times faster than the default sizes
CORES = len(os.sched_getaffinity(0))
NDCG = metrics.NDCG(10, divide_by_achievable=True)


def read(task):
    events = pd.read_parquet(Path(task, "interactions.parquet"))
    times = events["timestamp"] if "timestamp" in events else pd.to_datetime(events.index, unit="s")
    return events[["user_id", "item_id"]].assign(weight=1.0, datetime=times)


def speed_of(model, dataset, repeats):
    def recommend(users):
        return model.recommend(users, dataset, k=10, filter_viewed=repeats == "False")

    return serving_speed(recommend, dataset.user_id_map.external_ids, n_calls=200)


def two_stage(task, repeats):
    """Popular items, item kNN and iALS propose 200 candidates, and CatBoost ranks them."""
    events = read(task).groupby(["user_id", "item_id"], as_index=False).agg({"weight": "sum", "datetime": "max"})
    sources = [
        (models.PopularModel(), 40),
        (models.ImplicitItemKNNWrapperModel(CosineRecommender(K=100, num_threads=CORES)), 80),
        (models.ImplicitALSWrapperModel(AlternatingLeastSquares(64, num_threads=CORES, random_state=0)), 80),
    ]
    model = ranking.CandidateRankingModel(
        [ranking.CandidateGenerator(source, count, True, True, -1.0, count + 1) for source, count in sources],
        LastNSplitter(1),
        ranking.CatBoostReranker(CatBoostRanker(iterations=200, verbose=False, allow_writing_files=False)),
        ranking.PerUserNegativeSampler(20, random_state=0),
    )
    dataset = Dataset.construct(events)
    return {"train_s": seconds(lambda: model.fit(dataset)), **speed_of(model, dataset, repeats)}


def sasrec(sizes, callbacks=(), **limits):
    torch.manual_seed(0)
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }

    def trainer():
        return Trainer(callbacks=list(callbacks), **quiet, **limits)

    return models.SASRecModel(**sizes, get_trainer_func=trainer)


def sasrec_serving(task, repeats):
    """Serving costs the same however long the training was. The epoch's time is scaled up from a sixth of one."""
    dataset, model = Dataset.construct(read(task)), sasrec(SMALL, max_epochs=1, limit_train_batches=1 / 6)
    return {"epoch_s": 6 * seconds(lambda: model.fit(dataset)), **speed_of(model, dataset, repeats)}


def sasrec_training(task):
    """With RecTools' default sizes, the training time up to its best test NDCG within five minutes."""
    dataset, truth = Dataset.construct(read(task)), pd.read_parquet(Path(task, "truth.parquet"))
    points = []

    class Look(Callback):
        trained = 0.0

        def on_train_epoch_start(self, trainer, module):
            self.start = time.perf_counter()

        def on_train_epoch_end(self, trainer, module):
            self.trained += time.perf_counter() - self.start
            if (epoch := trainer.current_epoch + 1) % 5 == 0:
                model.is_fitted = True
                lists = model.recommend(truth.user_id.unique(), dataset, k=10, filter_viewed=True)
                points.append((NDCG.calc(lists, truth), self.trained, epoch))
                print(*points[-1], file=sys.stderr)
                module.train()

    model = sasrec({}, [Look()], max_epochs=500, max_time={"minutes": 5})
    model.fit(dataset)
    return dict(zip(("ndcg", "train_s", "epochs"), max(points), strict=True))


def judge(lists, truth):
    measures = {"ndcg": NDCG, "recall": metrics.Recall(10), "hit_rate": metrics.HitRate(10), "map": metrics.MAP(10)}
    return metrics.calc_metrics(measures, pd.read_parquet(lists), pd.read_parquet(truth))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    jobs = {job.__name__: job for job in (two_stage, sasrec_serving, sasrec_training, judge)}
    print(json.dumps(jobs[sys.argv[1]](*sys.argv[2:])))
