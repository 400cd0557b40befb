"""Every command on a synthetic shop, then on one ten times the size: python benchmarks/scale.py [USERS] [MINUTES]

The larger shop has USERS users (a million by default), as many items, and ten events per user.
Its training gets MINUTES (ten by default), and the smaller shop's a tenth of that.
"""

import json
import shutil
import sys

import pandas as pd
from common import RECSYS, WORK, apart, command, seconds, show
from run import start_up

import recsys
from recsys.api.live_engine import LiveEngine
from recsys.bundle.journal import Journal
from recsys.data.synthetic import make_shop

SCORED_SHARE = 0.2  # of the users


def write_shop(size, folder):
    shop = make_shop(size, size, round(size * 12.5))  # repeats and the held-out days bring it to about ten per user
    late = shop.events.timestamp > shop.events.timestamp.quantile(0.998)
    files = {"events": shop.events[~late], "later": shop.events[late], "items": shop.items, "users": shop.users}
    files["some_users"] = shop.users[["user_id"]].sample(frac=SCORED_SHARE, random_state=0)
    for name, table in files.items():
        table.to_parquet(folder / f"{name}.parquet")
    return int((~late).sum())


def time_python(folder, size):
    recommender, users = recsys.load(folder / "model"), iter(range(1, size))
    item = recommender.recommend(1).item_id[0]
    pair = pd.DataFrame({"user_id": [1], "item_id": item})

    def catch_up():
        time = str(pd.Timestamp(recommender.model.clock.now, unit="us"))
        journal.append([{"user_id": str(next(users)), "item_id": item, "timestamp": time} for _ in range(1000)])
        live.until(journal.last_place())

    # A journal of its own, so that the other calls do not meet these events.
    (folder / "live").mkdir(exist_ok=True)
    live = LiveEngine(recommender.engine, journal := Journal(folder / "live"))
    calls = {
        "recommend": lambda: recommender.recommend(next(users)),
        "with a new condition": lambda: recommender.recommend(user := next(users), where=f"price<{20 + user / 1e6}"),
        "with a condition": lambda: recommender.recommend(next(users), where="price<20"),
        "with a cap": lambda: recommender.recommend(next(users), max_per={"department": 2}),
        "explained": lambda: recommender.recommend(next(users), explain=True),
        "similar": lambda: recommender.similar(item),
        "predict": lambda: recommender.predict(pair),
        "predict for an unknown item": lambda: recommender.predict(pair.assign(item_id="unknown")),
        "catching up with 1,000 live events": catch_up,
        "load": lambda: recsys.load(folder / "model"),
        "save": lambda: recommender.save(folder / "model"),
    }
    for name, call in calls.items():
        show(
            f"{size:,} users, Python: {name}", ms=1000 * seconds(call, 101 if name == "recommend" else 3, warm_up=True)
        )


def measure(size, minutes):
    folder = WORK / f"shop-{size}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    # A child's peak memory starts from its parent's, so this process stays small.
    n_events, figures = apart(write_shop, size, folder), {}
    for words in (
        "inspect events.parquet --items items.parquet --users users.parquet",
        f"train events.parquet --items items.parquet --users users.parquet --time-limit {minutes}m --force",
        "build-index --items items.parquet",
        "score --output lists --users some_users.parquet",
        "evaluate later.parquet --report report.html",
        "predict later.parquet --output scores.parquet",
        "embeddings items --output vectors.parquet",
        "update --events later.parquet",
        "rollback",
        "info",
    ):
        name = words.split()[0]
        figures[name] = command(*RECSYS, *words.split(), cwd=folder)
        show(f"{size:,} users, {n_events:,} events: {name}", seconds=figures[name][0], gib=figures[name][1])
    start_up(folder / "model", 1)
    apart(time_python, folder, size)
    rate = json.loads((folder / "lists" / "_SUCCESS").read_text())["users_per_second"]
    show(f"{size:,} users: score", users_per_s=rate)
    return {
        "memory": max(gib for _, gib in figures.values()),
        "training_per_event": figures["train"][0] / n_events,
        "scoring_per_user": 1 / rate,
    }


if __name__ == "__main__":
    size, minutes = int(sys.argv[1]) if sys.argv[1:] else 1_000_000, float(sys.argv[2]) if sys.argv[2:] else 10
    small, large = measure(size // 10, minutes / 10), measure(size, minutes)
    show("ten times the size", **{name: large[name] / small[name] for name in small})
