"""Damaged rows, which stop a run unless `skip_bad_rows` allows for them."""

from collections import Counter
from dataclasses import replace

from recsys.errors import AmbiguousInputError
from recsys.ingest.tables import Table

DAMAGED = "damaged"


def with_bad_rows(table: Table, count: int, problem: str) -> Table:
    """With that many more counted as dropped. `problem` describes the first of them."""
    total, limit = table.dropped.get(DAMAGED, 0) + count, table.settings.skip_bad_rows
    if total > limit:
        how_many = f"{total:,} rows are damaged" if total > 1 else "No other row is known to be damaged"
        raise AmbiguousInputError(
            f"{problem}\n{how_many}. Check that the export is whole, or drop them with --skip-bad-rows {total}.",
            skip_bad_rows=total,
        )
    return replace(table, dropped=Counter(table.dropped) + Counter({DAMAGED: count}))
