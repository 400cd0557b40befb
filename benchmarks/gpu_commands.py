"""Each command on a device and on the CPU, from one model that was trained on that device. They must agree."""

import io
import json
import shutil
import subprocess
import urllib.request
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import pandas as pd
from common import RECSYS, address_of, show

from recsys.cli.main import app
from recsys.data.synthetic import Shop, make_shop
from recsys.data.synthetic_funnel import make_funnel

SMALL_SETTINGS = (
    "tower = {width = 16, layers = 1, history = 12, max_epochs = 3}\nranker = {candidates = 30, max_epochs = 2}"
)
TOLERANCE = 1e-3
LEAST_SAME_ITEMS = 0.98  # items whose scores differ only by rounding may change places
# Each ends with the command whose output is compared.
STEPS = {
    "recommend": ["recommend --user 7 --where price>8 --max-per department=4 --format json"],
    "recommend --explain": ["recommend --user 7 --explain --format json"],
    "recommend for a visitor": ["recommend --history {item} --format json"],
    "similar": ["similar --item {item} --max-per department=4 --format json"],
    "score": ["score --output out.parquet"],
    "score --no-rerank": ["score --no-rerank -k 50 --max-per department=20 --output out.parquet"],
    "predict": ["predict later.parquet --output out.parquet"],
    "evaluate": ["evaluate later.parquet --report report.html --report-examples 2 --format json"],
    "embeddings": ["embeddings users --output out.parquet"],
    "build-index": ["build-index --items items.parquet", "embeddings items --output out.parquet"],
    "update": ["update --events later.parquet", "score --output out.parquet"],
}


def click_log(is_small):
    shop, random = make_shop(*(150, 60, 1500) if is_small else (800, 300, 16_000)), np.random.default_rng(0)
    skipped = shop.events.assign(item_id=random.choice(shop.items.item_id, len(shop.events)), label=0)
    events = pd.concat([shop.events.assign(label=1), skipped]).sort_values("timestamp", kind="stable")
    return Shop(events.assign(page=random.choice(["home", "cart"], len(events))), shop.items, shop.users)


def check_commands(folder, device, is_small):
    """Returns the names of those that differ."""
    logs = {"funnel": (make_funnel(), ""), "clicks": (click_log(is_small), " --column context=page")}
    differing = []
    for log, (shop, options) in list(logs.items())[is_small:]:
        (folder / log).mkdir()
        with chdir(folder / log):
            _write(shop, SMALL_SETTINGS if is_small else "")
            tables = "events.parquet --items items.parquet --users users.parquet"
            _run(f"train {tables} --config settings.toml --model trained --force{options}", device)
            item = shop.events.item_id.iloc[0]
            for name, steps in {**STEPS, "serve": None}.items():
                ours, plain = (_result(steps, item, where) for where in (device, "cpu"))
                gap, same_items = _differences(ours, plain)
                show(f"{log}, {name}", rows=len(ours), largest_difference=gap, same_items=same_items)
                if not (gap <= TOLERANCE and same_items >= LEAST_SAME_ITEMS):
                    differing.append(f"{log}, {name}")
    return differing


def _write(shop, settings):
    is_late = shop.events.timestamp > shop.events.timestamp.quantile(0.95)
    tables = {"events": shop.events[~is_late], "later": shop.events[is_late], "items": shop.items, "users": shop.users}
    for name, table in tables.items():
        table.to_parquet(f"{name}.parquet", index=False)
    Path("settings.toml").write_text(settings)


def _run(words, device):
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), write_through=True)) as output, redirect_stderr(io.StringIO()):
        app([*words.split(), "--device", device], standalone_mode=False)
    return output.buffer.getvalue()


def _result(steps, item, device):
    shutil.rmtree("model", ignore_errors=True)
    shutil.copytree("trained", "model")
    if steps is None:
        with _server(device) as post:
            post("/events", {"user_id": 7, "item_id": item, **_as_the_log_has_it()})
            return pd.DataFrame(post("/recommend", {"user_ids": [7, 8]})["items"])
    for words in steps:
        output = _run(words.format(item=item) + " --force" * words.startswith("score"), device)
    if "--output" not in words:
        printed = json.loads(output)
        return pd.DataFrame(printed["results"] if isinstance(printed, dict) else printed)
    rows = pd.read_parquet("out.parquet")
    shutil.move("out.parquet", "read.parquet")
    return rows


def _as_the_log_has_it():
    last = pd.read_parquet("later.parquet").iloc[0]
    return {name: str(last[name]) for name in ("timestamp", "event_type") if name in last}


@contextmanager
def _server(device):
    server = subprocess.Popen([*RECSYS, "serve", "--port", "0", "--device", device], stderr=subprocess.PIPE, text=True)
    try:
        address = address_of(server)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def post(path, body):
            request = urllib.request.Request(
                address + path, json.dumps(body).encode(), {"Content-Type": "application/json"}
            )
            return json.load(direct.open(request))

        yield post
    finally:
        server.terminate()
        server.wait()


def _differences(ours, plain):
    """The largest between two numbers, and the share of rows with the same item."""
    if ours.shape != plain.shape or not len(ours):
        return np.inf, 0.0
    column = next(name for name in ("score", "embedding", "ndcg") if name in ours)
    gap = np.abs(np.stack(ours[column]) - np.stack(plain[column])).max()
    return float(gap), float((ours.item_id == plain.item_id).mean()) if "item_id" in ours else 1.0
