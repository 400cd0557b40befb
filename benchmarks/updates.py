"""A week's `update` beside a full training: python benchmarks/updates.py TASK_FOLDER...

One model trains on all but the last seven days. It is judged as it is, after an update with the rest, and after a
warm start. The tasks need timestamps.
"""

import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from common import show, tables

import recsys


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


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(name), Path(scratch))
