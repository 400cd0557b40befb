"""Training and an update on a very large synthetic shop: python benchmarks/large.py [MILLIONS] [MINUTES]

The shop has about MILLIONS million events (100 by default), a tenth as many users, and a hundredth as many items.
Training gets MINUTES (30 by default). The files are made once, and kept.
"""

import argparse
import os
import shutil
import sys
from statistics import median

import pandas as pd
import pyarrow as pa
from common import RECSYS, WORK, apart, command, seconds, show
from pyarrow import parquet

from recsys.data.synthetic import make_shop

COHORTS, UPDATE_EVENTS, NEW_USERS, NEW_ITEMS = 10, 20_000, 2000, 100


def write_shop(folder, n_events):
    users, latest, writer = [], [], None
    for cohort in range(1, COHORTS + 1):
        shop = make_shop(n_events // 10 // COHORTS, n_events // 100, round(1.133 * n_events / COHORTS), cohort=cohort)
        table = pa.Table.from_pandas(shop.events[: -UPDATE_EVENTS // COHORTS], preserve_index=False)
        writer = writer or parquet.ParquetWriter(folder / "events.parquet", table.schema)
        writer.write_table(table)
        users.append(shop.users)
        latest.append(shop.events[-UPDATE_EVENTS // COHORTS :])
    writer.close()
    shop.items.to_parquet(folder / "items.parquet")
    pd.concat(users).to_parquet(folder / "users.parquet", index=False)
    # As in any real update, some of the users and items are new.
    later = pd.concat(latest).sample(frac=1, random_state=0).reset_index(drop=True)
    new_items = shop.items[:NEW_ITEMS].assign(item_id=lambda items: "N" + items.item_id)
    later.loc[: NEW_USERS - 1, "user_id"] += n_events
    later.loc[later.index[-5 * NEW_ITEMS :], "item_id"] = new_items.item_id.repeat(5).to_numpy()
    new_items.to_parquet(folder / "new_items.parquet")
    later.to_parquet(folder / "later.parquet")


def shop_of(millions):
    if not ((folder := WORK / f"large-{millions}") / "later.parquet").exists():
        folder.mkdir(parents=True, exist_ok=True)
        apart(write_shop, folder, millions * 10**6)  # a child's peak memory starts from its parent's
    return folder


def size_of(model):
    return sum(path.stat().st_size for path in (model / "files").iterdir()) / 2**20


def time_update(folder):
    start_up = seconds(lambda: command(sys.executable, "-c", "import recsys.api.recommender"), 3, warm_up=True)
    words, times = "update --events later.parquet --items new_items.parquet --model updated", []
    for _ in range(3):
        shutil.rmtree(folder / "updated", ignore_errors=True)
        shutil.copytree(folder / "model", folder / "updated", copy_function=os.link)  # no file is ever written twice
        times.append(command(*RECSYS, *words.split(), cwd=folder)[0] - start_up)
    size = size_of(folder / "model")
    written = size_of(folder / "updated") - size
    show("update", beyond_start_up_s=median(times), slowest_s=max(times), written_mib=written, model_mib=size)
    taken, memory = command(*RECSYS, "build-index", "--model", "updated", cwd=folder)
    show("build-index, with the recount", seconds=taken, gib=memory)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("millions", nargs="?", type=int, default=100)
    parser.add_argument("minutes", nargs="?", type=int, default=30)
    options = parser.parse_args()
    folder = shop_of(options.millions)
    shutil.rmtree(folder / "model", ignore_errors=True)
    words = f"train events.parquet --items items.parquet --users users.parquet --time-limit {options.minutes}m"
    taken, memory = command(*RECSYS, *words.split(), cwd=folder)
    n_events = parquet.read_metadata(folder / "events.parquet").num_rows
    show(f"train on {n_events:,} events", minutes=taken / 60, gib=memory)
    time_update(folder)
