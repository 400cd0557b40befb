"""Reading a log from Postgres, and writing lists to it: python benchmarks/postgres.py ADDRESS [EVENTS]

It makes the tables recsys_benchmark and recsys_benchmark_lists there, and drops them. Each side runs in a process of
its own, and its imports are not timed.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from adbc_driver_postgresql import dbapi
from common import apart, seconds, show
from pyarrow import csv, parquet
from reading import ours, write_log

TABLE = "recsys_benchmark"


def load(address, folder, size):
    write_log(folder / "events.csv", size)
    parquet.write_table(events := csv.read_csv(folder / "events.csv"), folder / "events.parquet")
    with dbapi.connect(address, autocommit=True) as connection, connection.cursor() as cursor:
        cursor.adbc_ingest(TABLE, events)
        cursor.execute(f"vacuum analyze {TABLE}")


def bare(address):
    with dbapi.connect(address) as connection, connection.cursor() as cursor:
        return seconds(lambda: cursor.execute(f"select * from {TABLE}").fetch_arrow_table()), 0


def write_lists(address, n_users):
    from recsys.batch.places import open_output

    user, rank = np.divmod(np.arange(10 * n_users), 10)
    rows = {"user_id": user, "item_id": user[::-1], "rank": rank + 1, "score": np.float32(1 / (1 + rank))}
    lists = pa.table(rows | {"source": pa.repeat("tower", len(user))})
    output = open_output(f"{address}#{TABLE}_lists")
    return [seconds(lambda: output.write_file([lists])) for _ in range(2)]


if __name__ == "__main__":
    address, size = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 10_000_000
    with tempfile.TemporaryDirectory() as scratch:
        apart(load, address, Path(scratch), size)
        try:
            sides = ((bare, address), (ours, Path(scratch, "events.parquet")), (ours, f"{address}#{TABLE}"))
            driver, from_file, whole = (min(apart(*side)[0] for _ in range(2)) for side in sides)
            show(
                f"{size:,} events",
                recsys_s=whole,
                driver_s=driver,
                parquet_s=from_file,
                ratio=whole / (driver + from_file),
            )
            first, again = apart(write_lists, address, size // 100)
            show(f"{size // 10:,} rows of lists", first_s=first, replacing_s=again)
        finally:
            with dbapi.connect(address, autocommit=True) as connection, connection.cursor() as cursor:
                cursor.execute(f"drop table if exists {TABLE}, {TABLE}_lists")
