"""Events whose ids, time or numbers cannot be read. They are dropped only if `skip_bad_rows` asks for it."""

from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from recsys.ingest.damage import with_bad_rows
from recsys.ingest.ids import is_damaged_id
from recsys.ingest.numbers import NUMBER, to_numbers
from recsys.ingest.roles import ITEM, TIME, USER
from recsys.ingest.tables import Table, as_text, is_text, matching, present_text, share_matching, without
from recsys.ingest.times import to_times


def without_damaged_rows(table: Table, columns: Mapping[str, str]) -> Table:
    for role, name in columns.items() if table.settings.skip_bad_rows else ():
        if is_text(table.columns[name]) and (damaged := _is_damaged(table, role, name).fill_null(False)).true_count:
            example = table.column(name).filter(damaged)[0].as_py()[:60]
            table = with_bad_rows(table, damaged.true_count, f"In {table.where(name)}, {example!r} cannot be read.")
            table = replace(table, columns=table.columns.filter(pc.invert(damaged)))
    return table


def _is_damaged(table: Table, role: str, name: str) -> pa.Array:
    if role in (USER, ITEM, "session_id", "event_id"):
        return is_damaged_id(as_text(table.column(name)))
    text, where, settings = present_text(table.column(name)), table.where(name), table.settings
    if role == TIME:
        is_epoch = share_matching(text, NUMBER) > 0.5
        is_odd = pc.not_equal(matching(text, NUMBER), is_epoch).fill_null(False)
        read = to_times(without(text, is_odd), where, settings.date_order, strict=False)[0]
    elif role in ("rating", "weight", "label"):
        read = pa.array(to_numbers(text, where, settings.decimal_mark), from_pandas=True)
    else:
        read = text
    return pc.and_(text.is_valid(), read.is_null())
