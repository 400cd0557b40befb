"""Reading and preparing a CSV log, beside a bare read and sort: python benchmarks/reading.py [EVENTS]

The rows are in no order, with ISO times, a tenth as many users, and a hundredth as many items. Each side runs in a
process of its own, and its imports are not timed.
"""

import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from common import apart, seconds, show
from pyarrow import csv


def write_log(path, size):
    random = np.random.default_rng(0)
    item = pa.array((size / 100 * random.random(size) ** 2).astype(int)).cast("string")
    columns = {
        "user_id": random.integers(1, size // 10, size),
        "item_id": pc.utf8_replace_slice(item, 0, 0, "P"),
        "timestamp": np.datetime64("2025-01-01", "s") + random.integers(365 * 86_400, size=size),
    }
    csv.write_csv(pa.table(columns), path, csv.WriteOptions(quoting_style="none"))


def bare(path):
    return timed(lambda: csv.read_csv(path).sort_by([("user_id", "ascending"), ("timestamp", "ascending")]))


def ours(path):
    from recsys.config import DataConfig
    from recsys.data.prepare import read_dataset

    return timed(lambda: read_dataset(path, None, None, DataConfig(), 0))


def timed(work):
    return seconds(work), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


if __name__ == "__main__":
    largest = int(sys.argv[1]) if sys.argv[1:] else 10_000_000
    with tempfile.TemporaryDirectory() as scratch:
        for size in (largest // 10, largest):
            apart(write_log, path := Path(scratch, "events.csv"), size)
            (their_time, _), (our_time, memory) = (min(apart(side, path) for _ in range(2)) for side in (bare, ours))
            show(f"{size:,} events", recsys_s=our_time, bare_s=their_time, ratio=our_time / their_time, gib=memory)
