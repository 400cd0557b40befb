"""`recsys serve` under load, while its model is swapped. The load comes from this process, on the same cores."""

import asyncio
import json
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import RECSYS, address_of, ask_peer, show, tables

import recsys
from recsys.bundle.folder import ModelFolder
from recsys.bundle.writer import roll_back

SECONDS, SWAPS = 15, 10


async def connection(port, bodies, stop, answers, path):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n".encode()
    while not stop.is_set():
        body, start = next(bodies), time.perf_counter()
        writer.write(head + b"Content-Length: %d\r\n\r\n" % len(body) + body)
        reply = await reader.readuntil(b"\r\n\r\n")
        content = await reader.readexactly(int(re.search(rb"content-length: (\d+)", reply)[1]))
        answers.append((int(reply[9:12]), time.perf_counter() - start, content.rpartition(b'"model":')[2][:18]))
    writer.close()


async def under_load(name, port, bodies, n_connections, meanwhile, path="/recommend"):
    stop, answers, start = asyncio.Event(), [], time.perf_counter()
    tasks = [asyncio.create_task(connection(port, bodies, stop, answers, path)) for _ in range(n_connections)]
    await meanwhile(answers)
    stop.set()
    await asyncio.gather(*tasks)
    statuses, waits, _ = zip(*answers, strict=True)
    rate, (median, p99) = len(answers) / (time.perf_counter() - start), 1000 * np.quantile(waits, [0.5, 0.99])
    show(
        f"{name}, {n_connections} connections",
        per_s=rate,
        median_ms=median,
        p99_ms=p99,
        failed=len(answers) - statuses.count(200),
    )
    return rate


def compare_http(task, model):
    events, random = pd.read_parquet(tables(task)[0]), np.random.default_rng(0)
    users, items = events.user_id.unique().tolist(), events.item_id.unique().tolist()

    def bodies(make):
        while True:
            yield json.dumps(make(users[random.integers(len(users))], items[random.integers(len(items))])).encode()

    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(model, Path(scratch, "model"))
        recommender = recsys.load(folder)
        versions = [recommender.id]
        recommender.update(remove_items=items[:1])
        versions.append(recommender.save(folder))

        async def swapping(answers):
            for swap in range(SWAPS):
                wanted = (await asyncio.to_thread(roll_back, ModelFolder(folder), versions[swap % 2])).id
                while not answers or wanted.encode() not in answers[-1][2]:
                    await asyncio.sleep(0.05)

        server = subprocess.Popen(
            [*RECSYS, "serve", "--port", "0", "--model", folder], stderr=subprocess.PIPE, text=True
        )
        try:
            port = int(address_of(server).rpartition(":")[2])

            def measure(name, make, n_connections, meanwhile=lambda _: asyncio.sleep(SECONDS / 5), path="/recommend"):
                return asyncio.run(
                    under_load(f"{task.name}, {name}", port, bodies(make), n_connections, meanwhile, path)
                )

            measure("warming up", lambda user, _: {"user_id": user}, 32)
            rate = measure("/recommend", lambda user, _: {"user_id": user}, 32, lambda _: asyncio.sleep(SECONDS))
            measure(f"/recommend over {SWAPS} swaps", lambda user, _: {"user_id": user}, 32, swapping)
            measure("/recommend", lambda user, _: {"user_id": user}, 1)
            measure("starting the helper", lambda user, _: {"user_id": user, "explain": True}, 1)
            measure("/recommend, explained", lambda user, _: {"user_id": user, "explain": True}, 1)
            kinds = {
                "known users again": lambda user, item: {"user_id": user},
                "visitors": lambda user, item: {
                    "history": [item, *(items[at] for at in random.integers(len(items), size=4))]
                },
                "visitors with times": lambda user, item: {"history": [{"item_id": item, "timestamp": 1_400_000_000}]},
                "sessions": lambda user, item: {"session_id": f"visit-{user}", "history": [item]},
            }
            rates = {kind: measure(f"/recommend for {kind}", make, 32) for kind, make in kinds.items()}
            known = rates.pop("known users again")
            show(f"{task.name}, over known users' rate", **{kind: rate / known for kind, rate in rates.items()})
            measure("/similar", lambda _, item: {"item_id": item}, 32, path="/similar")
            measure("/predict", lambda user, item: {"pairs": [{"user_id": user, "item_id": item}]}, 32, path="/predict")
            measure("/events", lambda user, item: {"user_id": user, "item_id": item}, 32, path="/events")
            measure("/recommend after those events", lambda user, _: {"user_id": user}, 32)
        finally:
            server.terminate()
    theirs = 1000 / ask_peer("two_stage", task, recommender.model.schema.repeats)["median_ms"]
    show(f"{task.name}, RecTools two-stage, one call at a time", per_s=theirs, times_faster=rate / theirs)
