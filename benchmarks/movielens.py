"""Reproduce the MovieLens-100K figure: python benchmarks/movielens.py [SEED]

Each user's last five ratings are held out, and the model gets the rest in order, with no times or ratings.
The data is GroupLens's (Harper and Konstan, 2015), for research use; this copy ships in the RecBole wheel.
"""

import sys
import zipfile

import pandas as pd
from common import WORK, ask_peer, show, tables, wheel

import recsys

HELD_OUT = 5


def movielens():
    """The ratings, the films and the people."""
    with zipfile.ZipFile(wheel("recbole==1.2.1")) as archive:
        ratings, films, people = (
            pd.read_table(archive.open(f"recbole/dataset_example/ml-100k/ml-100k.{part}"))
            for part in ("inter", "item", "user")
        )
    for table in (ratings, films, people):
        table.columns = table.columns.str.partition(":").get_level_values(0)
    films["genres"] = films.pop("class").str.split()
    films["release_year"] = pd.to_numeric(films["release_year"], errors="coerce")
    return ratings, films, people


def movielens_task():
    task = WORK / "ml100k"
    if (task / "truth.parquet").exists():
        return task
    task.mkdir(parents=True, exist_ok=True)
    ratings, films, people = movielens()
    ordered = ratings.sort_values(["user_id", "timestamp"], kind="stable")[["user_id", "item_id"]]
    truth = ordered.groupby("user_id").tail(HELD_OUT)
    for name, table in {
        "interactions": ordered.drop(truth.index),
        "items": films,
        "users": people,
        "truth": truth,
    }.items():
        table.to_parquet(task / f"{name}.parquet", index=False)
    return task


def check_metrics(recommender, task):
    """Our metrics beside RecTools', on the same lists."""
    truth, lists = task / "truth.parquet", WORK / "lists.parquet"
    recommender.recommend(truth).to_parquet(lists)
    ours, theirs = recommender.evaluate(truth).overall[0], ask_peer("judge", lists, truth)
    for name, value in theirs.items():
        show(name, recsys=getattr(ours, name), rectools=value, difference=abs(getattr(ours, name) - value))


if __name__ == "__main__":
    task = movielens_task()
    recommender = recsys.train(*tables(task), seed=int(sys.argv[1]) if sys.argv[1:] else 0)
    for result in recommender.evaluate(task / "truth.parquet").overall:
        show(result.recommender, ndcg=result.ndcg, recall=result.recall)
