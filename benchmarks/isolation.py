"""Single requests beside a client that sends the costliest legal ones: python benchmarks/isolation.py TASK MODEL

The costly client is a process of its own, and all three share the machine's cores.
"""

import json
import sys
import time
from multiprocessing import get_context
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
from common import show, tables
from live import served

import recsys
from recsys.server import bodies

SECONDS = 10
JSON = {"content-type": "application/json"}


def costly_requests(model, users, items):
    """By name: the route, and a body for each round, so that no rule is ever in the server's cache."""
    columns = {column.type: column.name for column in model.schema.items.columns}
    capped = columns.get("list") or columns["category"]
    widest = {"user_ids": users[:100], "k": bodies.MAX_K}
    thousand = list(zip(users, items[: bodies.MAX_BATCH], strict=False))

    def steering(at):
        return {"boost": f"{capped} != v{at}:2", "diversity": 0.5, "explore": 0.5}

    return {
        "100 users, k 1,000": ("/recommend", lambda at: widest),
        "with a cap": ("/recommend", lambda at: widest | {"max_per": {capped: 200 + at}}),
        "explain at its limit": ("/recommend", lambda at: {"user_ids": users[:100], "k": 200, "explain": True}),
        "100 conditions": ("/recommend", lambda at: {"where": [f"{capped} != v{at}-{n}" for n in range(100)]}),
        "50,000 ids": ("/recommend", lambda at: {"exclude_items": list(range(at + 10**6, at + 10**6 + 50_000))}),
        "a history of 5,000": ("/recommend", lambda at: {"history": (items * 50)[: bodies.MAX_HISTORY]}),
        "a new cap in a small request": (
            "/recommend",
            lambda at: {"user_id": users[0], "k": 50, "max_per": {capped: 1 + at}},
        ),
        "new conditions in a small request": (
            "/recommend",
            lambda at: {"k": 160, "where": [f"{capped} != v{at}-{n}" for n in range(4)]},
        ),
        "every steering rule": ("/recommend", lambda at: widest | steering(at)),
        "steering in a small request": ("/recommend", lambda at: {"user_id": users[0], "k": 50} | steering(at)),
        "related, a cart of 500": ("/related", lambda at: {"item_ids": items[:500], "k": 150}),
        "rank, 10,000 items": ("/rank", lambda at: {"item_ids": items[: bodies.MAX_RANKED]}),
        "an audience": ("/audience", lambda at: {"item_id": items[at], "k": bodies.MAX_ROWS}),
        "one item's change": ("/items", lambda at: {"item_id": items[at], capped: f"v{at}"}),
        "1,000 items' changes": ("/items", lambda at: [{"item_id": item, capped: f"v{at}"} for item in items[:1000]]),
        "similar, 100,000 rows": ("/similar", lambda at: {"item_ids": items[:100], "k": bodies.MAX_K}),
        "predict, an unknown item": ("/predict", lambda at: {"pairs": [{"user_id": users[0], "item_id": f"new{at}"}]}),
        "predict, 1,000 pairs": (
            "/predict",
            lambda at: {"pairs": [{"user_id": user, "item_id": item} for user, item in thousand]},
        ),
        "1,000 events": ("/events", lambda at: [{"user_id": user, "item_id": item} for user, item in thousand]),
        "one user's events": ("/events", lambda at: [{"user_id": "bot", "item_id": item} for _, item in thousand]),
        "that user's list": ("/recommend", lambda at: {"user_id": "bot"}),
    }


def send_costly(address, path, contents, stop, results):
    seconds = []
    with httpx.Client(base_url=address, timeout=300, trust_env=False) as client:
        while not stop.is_set():
            start = time.perf_counter()
            client.post(path, content=contents[len(seconds) % len(contents)], headers=JSON).raise_for_status()
            seconds.append(time.perf_counter() - start)
    results.put(seconds)


def single_requests(client, users):
    waits, end, random = [], time.perf_counter() + SECONDS, np.random.default_rng(0)
    while (start := time.perf_counter()) < end:
        client.post("/recommend", json={"user_id": users[random.integers(len(users))]}).raise_for_status()
        waits.append(time.perf_counter() - start)
    return dict(zip(("median_ms", "p99_ms", "longest_ms"), 1000 * np.quantile(waits, [0.5, 0.99, 1]), strict=True))


def measure(task, folder):
    events, processes = pd.read_parquet(tables(task)[0]), get_context("fork")
    users, items = (events[name].value_counts().index.tolist() for name in ("user_id", "item_id"))
    with served(folder) as client:
        show(f"{task.name}, alone", **single_requests(client, users))
        for name, (path, body) in costly_requests(recsys.load(folder).model, users, items).items():
            stop, results = processes.Event(), processes.Queue()
            contents = [json.dumps(body(at)).encode() for at in range(20)]
            sender = processes.Process(target=send_costly, args=(str(client.base_url), path, contents, stop, results))
            sender.start()
            figures = single_requests(client, users)
            stop.set()
            show(f"{task.name}, beside {name}", **figures, costly_s=np.median(results.get(timeout=300)))
            sender.join()


if __name__ == "__main__":
    measure(Path(sys.argv[1]), Path(sys.argv[2]))
