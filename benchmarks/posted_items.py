"""How soon a change through /items is in force: python benchmarks/posted_items.py [ITEMS]

It times the change, and then the next list too, which it checks. The shop is synthetic.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import show
from live import served

import recsys
from recsys.data.synthetic import make_shop

ROUNDS = 30


def changes(client):
    """Yields each one's name, and the seconds until its answer and until the next list."""

    def listed(**options):
        return [row["item_id"] for row in client.post("/recommend", json={"user_id": 1, **options}).json()["items"]]

    for at in range(ROUNDS):
        for name, item, stock in (("sold out", listed()[0], 0), ("launched", f"launch {at}", 5)):
            start = time.perf_counter()
            client.post("/items", json={"item_id": item, "stock": stock}).raise_for_status()
            answered = time.perf_counter()
            assert (item in listed(**({"pin": {item: 1}} if stock else {}))) == bool(stock)
            yield name, answered - start, time.perf_counter() - start


def measure(n_items):
    shop, rules = make_shop(n_users=20_000, n_items=n_items, n_events=300_000), {"rules": {"where": ["stock>0"]}}
    items = shop.items.assign(stock=np.arange(n_items) % 9)
    with tempfile.TemporaryDirectory() as scratch:
        recsys.train(shop.events, items, config=rules, time_limit=20, verbose=False).save(
            folder := Path(scratch, "model")
        )
        with served(folder) as client:
            timed = list(changes(client))
    for name in ("sold out", "launched"):
        waits = 1000 * np.array([seconds for kind, *seconds in timed if kind == name])
        (median, with_list), longest = np.median(waits, axis=0), waits[:, 0].max()
        show(f"{n_items:,} items, {name}", median_ms=median, longest_ms=longest, with_the_next_list_ms=with_list)


if __name__ == "__main__":
    measure(int(sys.argv[1]) if len(sys.argv) > 1 else 100_000)
