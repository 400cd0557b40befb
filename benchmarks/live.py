"""A fast catalogue served with no update, beside one that is updated every hour: python benchmarks/live.py TASK [MODEL]

The task's later.parquet has the events after training, and its ask.parquet and truth.parquet say who comes in each hour
(`step`) and what they take. Events go to a real server through /events, and lists come from /recommend.
"""

import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
from common import RECSYS, address_of, show, tables

import recsys

K, BATCH = 10, 1000
ASKER = ["step", "user_id"]


def ndcg(lists, truth):
    """By asker."""
    hits = lists.merge(truth)
    gain = (1 / np.log2(hits["rank"] + 1)).groupby([hits[name] for name in ASKER]).sum()
    wanted = truth.groupby(ASKER).size()
    return (
        gain.reindex(wanted.index, fill_value=0) / np.cumsum(1 / np.log2(np.arange(2, K + 2)))[wanted.clip(upper=K) - 1]
    )


def updated_hourly(folder, events, asked):
    recommender, lists = recsys.load(folder), []
    for step, users in asked.groupby("step"):
        if len(fresh := events[events.step == step]):
            recommender.update(fresh.drop(columns="step"))
        lists.append(recommender.recommend(users.user_id, K).assign(step=step))
    return pd.concat(lists)


@contextmanager
def served(folder):
    with tempfile.TemporaryDirectory() as scratch:
        words = [*RECSYS, "serve", "--port", "0", "--model", shutil.copytree(folder, Path(scratch, "model"))]
        with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as server:
            try:
                address = address_of(server)
                with httpx.Client(base_url=address, timeout=60, trust_env=False) as client:
                    yield client
            finally:
                server.terminate()


def served_live(folder, events, asked):
    """`events` and `asked` have the time that they are `due`. Also returns the seconds that trends took to catch up."""
    lists, delays, n_sent = [], [], 0
    rows = events[["user_id", "item_id"]].assign(timestamp=events.timestamp.astype(str)).to_dict("records")
    with served(folder) as client:
        for (due, step), users in asked.groupby(["due", "step"]):
            n_due = int((events.timestamp < due).sum())
            for start in range(n_sent, n_due, BATCH):
                client.post("/events", json=rows[start : min(start + BATCH, n_due)]).raise_for_status()
            n_sent, sent_at = n_due, time.perf_counter()
            while client.get("/health").json()["live_events"] < n_sent:
                time.sleep(0.05)
            delays.append(time.perf_counter() - sent_at)
            for start in range(0, len(users), BATCH):
                body = {"user_ids": users.user_id[start : start + BATCH].tolist(), "k": K}
                answer = client.post("/recommend", json=body).raise_for_status().json()
                lists.append(pd.DataFrame(answer["items"]).assign(step=step))
    return pd.concat(lists), delays


def measure(task, folder):
    events, asked, truth = (pd.read_parquet(task / f"{name}.parquet") for name in ("later", "ask", "truth"))
    events = events.sort_values("timestamp", kind="stable")
    hourly = ndcg(updated_hourly(folder, events, asked), truth)
    show(f"{task.name}, updated every hour", ndcg=hourly.mean())
    # An hour's events arrive with the next step. A list is always made before its reader's first event of the hour.
    arrivals = events.assign(step=events.step - 1).groupby(ASKER, as_index=False).timestamp.min().merge(asked)
    for every in ("60min", "10min"):
        lists, delays = served_live(folder, events, arrivals.assign(due=arrivals.timestamp.dt.floor(every)))
        scores = ndcg(lists, truth)
        show(
            f"{task.name}, live, asked every {every}",
            ndcg=scores.mean(),
            over_hourly=(scores - hourly).mean(),
            margin=1.96 * (scores - hourly).sem(),
            median_delay_s=np.median(delays),
            longest_delay_s=max(delays),
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore", recsys.RecsysWarning)
    task = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        if not sys.argv[2:]:
            recsys.train(*tables(task), verbose=False).save(scratch)
        measure(task, Path(sys.argv[2] if sys.argv[2:] else scratch))
