"""A week's `update` beside a full training: python benchmarks/updates.py TASK_FOLDER...

One model trains on all but the last seven days. It is judged as it is, after an update with the rest, and after a
warm start. The tasks need timestamps. With --put-off, it gets the last 2% of the events, with and without a recount.
"""

import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from common import show, tables

import recsys
from recsys.updating.deferring import MOST_UNCOUNTED


def measure(task, folder):
    path, items, users = tables(task)
    events = pd.read_parquet(path)
    early = events.timestamp <= events.timestamp.max() - pd.Timedelta(days=7)

    def report(name, make):
        start = time.perf_counter()
        recommender = make()
        recommender.save(folder / name)
        seconds = time.perf_counter() - start
        ndcg = recommender.evaluate(task / "truth.parquet").overall[0].ndcg
        show(f"{task.name}, {name}", ndcg=ndcg, seconds=seconds)
        return ndcg, seconds

    def updated():
        recommender = recsys.load(folder / "stale")
        recommender.update(events[~early])
        return recommender

    report("stale", lambda: recsys.train(events[early], items, users, verbose=False))
    results = {
        "update": report("update", updated),
        "warm start": report(
            "warm", lambda: recsys.train(path, items, users, start_from=folder / "stale", verbose=False)
        ),
    }
    full = report("full", lambda: recsys.train(path, items, users, verbose=False))
    for name, (ndcg, seconds) in results.items():
        show(f"{task.name}, {name} over a full training", ndcg=ndcg / full[0], seconds=seconds / full[1])


def measure_put_off(task, folder):
    path, items, users = tables(task)
    events = pd.read_parquet(path).sort_values("timestamp", kind="stable")
    n_early = len(events) - int(0.98 * MOST_UNCOUNTED * len(events))
    recsys.train(events[:n_early], items, users, verbose=False).save(folder)
    for name, settings in (
        ("left as it was", None),
        ("put off", {"sample_events": 4 * len(events)}),
        ("recounted", {"sample_events": 10**12}),
    ):
        recommender = recsys.load(folder)
        if settings is not None:
            recommender.configure({"data": settings})
            recommender.update(events[n_early:])
        ndcg = recommender.evaluate(task / "truth.parquet").overall[0].ndcg
        show(f"{task.name}, {name}", ndcg=ndcg, uncounted=recommender.model.data.events.n_added)


if __name__ == "__main__":
    job = measure_put_off if "--put-off" in sys.argv else measure
    for name in (word for word in sys.argv[1:] if word != "--put-off"):
        with tempfile.TemporaryDirectory() as scratch:
            job(Path(name), Path(scratch))
