"""Time recsys beside its peers, in one run: python benchmarks/run.py [TASK_FOLDER...]

With no folder, MovieLens-100K is the task. The peers are installed on first use.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
from common import RECSYS, WORK, ask_peer, command, seconds, serving_speed, show, tables
from load import compare_http
from movielens import check_metrics, movielens_task
from xdeepfm import compare_xdeepfm

import recsys

PARTS = ("ranker", "training", "serving", "http", "precision", "start-up", "metrics")


def train(task, model):
    events, items, users = tables(task)
    options = [word for flag, path in (("--items", items), ("--users", users)) if path for word in (flag, path)]
    return command(*RECSYS, "train", events, *options, "--model", model)[0]


def serving(task, recommender):
    users, repeats = pd.read_parquet(tables(task)[0]).user_id.unique(), recommender.model.schema.repeats
    for rerank, job in ((True, "two_stage"), (False, "sasrec_serving")):
        theirs = ask_peer(job, task, repeats)
        ours = serving_speed(lambda users, rerank=rerank: recommender.recommend(users, rerank=rerank), users, 1000)
        show(f"{task.name}, recsys{'' if rerank else ' --no-rerank'}", **ours)
        show(f"{task.name}, RecTools {job}", **theirs)
        batch, one_user = ours["users_per_s"] / theirs["users_per_s"], theirs["median_ms"] / ours["median_ms"]
        show(f"{task.name}, times faster", batch=batch, one_user=one_user)


def precision(task, recommender):
    model = recommender.model
    config = replace(model.config, ranker=replace(model.config.ranker, precision="bfloat16"))
    both = (recommender, recsys.Recommender(replace(model, config=config)))
    full, reduced = (each.evaluate(task / "truth.parquet").overall[0].ndcg for each in both)
    show(f"{task.name}, NDCG@10", float32=full, bfloat16=reduced, per_cent=100 * (reduced / full - 1))


def start_up(model, user):
    def timed(*words):
        return seconds(lambda: command(*words), repeats=7, warm_up=True)

    torch, both = timed(sys.executable, "-c", "import torch"), timed(sys.executable, "-c", "import torch, pandas")
    helping, asking = timed(*RECSYS, "--help"), timed(*RECSYS, "recommend", "--user", user, "--model", model)
    show("recsys --help", seconds=helping, import_torch=torch, times_faster=torch / helping)
    show("recsys recommend", seconds=asking, import_torch_and_pandas=both, ratio=asking / both)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", type=Path)
    parser.add_argument("--only", action="append", choices=PARTS)
    options = parser.parse_args()
    parts = options.only or PARTS
    if "ranker" in parts:
        compare_xdeepfm()
    for task in (options.tasks or [movielens_task()]) if set(parts) - {"ranker"} else []:
        model = WORK / "models" / task.name
        if "training" in parts or not model.exists():
            show(f"{task.name}, recsys train", seconds=train(task, model))
        recommender = recsys.load(model)
        # Beyond a few thousand items SASRec needs hours to converge; "serving" reports the time of its epoch.
        if "training" in parts and len(recommender.model.items) < 3000:
            show(f"{task.name}, RecTools SASRec to its best", **ask_peer("sasrec_training", task))
        if "serving" in parts:
            serving(task, recommender)
        if "http" in parts:
            compare_http(task, model)
        if "precision" in parts:
            precision(task, recommender)
        if "start-up" in parts:
            start_up(model, pd.read_parquet(tables(task)[0]).user_id[0])
        if "metrics" in parts:
            check_metrics(recommender, task)


if __name__ == "__main__":
    main()
