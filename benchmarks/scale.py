"""Every command on a synthetic shop, then on one ten times the size: python benchmarks/scale.py [USERS] [MINUTES]

The larger shop has USERS users (a million by default), as many items, and ten events per user.
Its training gets MINUTES (ten by default), and the smaller shop's a tenth of that.
"""

import json
import shutil
import sys

from common import RECSYS, WORK, command, seconds, show
from run import start_up

import recsys
from recsys.data.synthetic import make_shop


def write_shop(size, folder):
    shop = make_shop(size, size, round(size * 12.5))  # repeats and the held-out days bring it to about ten per user
    late = shop.events.timestamp > shop.events.timestamp.quantile(0.998)
    files = {"events": shop.events[~late], "later": shop.events[late], "items": shop.items, "users": shop.users}
    for name, table in files.items():
        table.to_parquet(folder / f"{name}.parquet")
    return int((~late).sum())


def measure(size, minutes):
    folder = WORK / f"shop-{size}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    n_events, figures = write_shop(size, folder), {}
    for words in (
        f"train events.parquet --items items.parquet --users users.parquet --time-limit {minutes}m",
        "build-index --items items.parquet",
        "score --output lists",
        "evaluate later.parquet --report report.html",
        "info",
    ):
        name = words.split()[0]
        figures[name] = command(*RECSYS, *words.split(), cwd=folder)
        show(f"{size:,} users, {n_events:,} events: {name}", seconds=figures[name][0], gib=figures[name][1])
    start_up(folder / "model", 1)
    recommender, users = recsys.load(folder / "model"), iter(range(1, size))
    show(
        "Python, ms",
        load=1000 * seconds(lambda: recsys.load(folder / "model")),
        recommend=1000 * seconds(lambda: recommender.recommend(next(users)), repeats=200),
        save=1000 * seconds(lambda: recommender.save(folder / "model")),
    )
    return {
        "memory": max(gib for _, gib in figures.values()),
        "training_per_event": figures["train"][0] / n_events,
        "scoring_per_user": 1 / json.loads((folder / "lists" / "_SUCCESS").read_text())["users_per_second"],
    }


if __name__ == "__main__":
    size, minutes = int(sys.argv[1]) if sys.argv[1:] else 1_000_000, float(sys.argv[2]) if sys.argv[2:] else 10
    small, large = measure(size // 10, minutes / 10), measure(size, minutes)
    show("ten times the size", **{name: large[name] / small[name] for name in small})
