"""An event table to checked, graded columns."""

from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from recsys.config import DateOrder
from recsys.data.grading import Grading
from recsys.data.ids import id_text
from recsys.data.roles import ITEM, TIME, USER
from recsys.data.tables import Table
from recsys.data.values import strict_numbers, to_times
from recsys.errors import InputError


@dataclass(frozen=True)
class Events:
    user: pa.Array
    item: pa.Array
    time: Tensor | None
    grade: Tensor
    date_order: DateOrder | None
    dropped: dict[str, int]  # rows, by reason


def read_events(table: Table, columns: Mapping[str, str], grading: Grading, order: DateOrder | None) -> Events:
    if not len(table):
        raise InputError(f"{table.name} has no rows. Export the events again.")

    def ids(role: str) -> pa.Array:
        return id_text(table.column(columns[role]), table.where(columns[role]))

    rows = {
        USER: pc.coalesce(*(ids(role) for role in (USER, "session_id") if role in columns)),
        ITEM: ids(ITEM),
        "grade": pa.array(grading.grades(table, columns)),
    }
    if TIME in columns:
        rows[TIME], order = to_times(table.column(columns[TIME]), table.where(columns[TIME]), order)
    checks = {f"no {role}": rows[role].is_valid() for role in (ITEM, USER, TIME) if role in rows}
    if "label" in columns:
        labels = strict_numbers(table.column(columns["label"]), table.where(columns["label"]))
        checks["shown but not clicked"] = pa.array(labels > 0)

    usable, dropped = pa.repeat(True, len(table)), {}
    for reason, passed in checks.items():
        if count := pc.and_not(usable, passed).true_count:
            dropped[reason] = count
            usable = pc.and_(usable, passed)
    if not usable.true_count:
        reasons = ", ".join(f"{count:,} with {reason}" for reason, count in dropped.items())
        raise InputError(f"{table.name} has no usable rows: {reasons}.\nCheck the columns, or set them with --column.")
    rows = {name: values.filter(usable) for name, values in rows.items()}
    time = torch.tensor(rows[TIME].to_numpy()) if TIME in rows else None
    return Events(rows[USER], rows[ITEM], time, torch.tensor(rows["grade"].to_numpy()), order, dropped)
