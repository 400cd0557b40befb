"""Several rows for one id: copies, or the variants of a product."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recsys.errors import InputError
from recsys.ingest.numbers import share_of_numbers, to_numbers
from recsys.ingest.tables import Table, as_text, plain
from recsys.ingest.vocabulary import SPELLINGS, speaks_of

type Places = NDArray[np.int64]


def merged_rows(table: Table, key: str, ids: pa.Array, first: Places, noun: str) -> tuple[Table, bool]:
    """One row for each run of equal `ids`, which start at `first`; and whether the others were mere copies.

    A product export leaves a variant's row blank where its first says it all.
    """
    group = np.searchsorted(first, np.arange(len(table)), side="right") - 1
    has_variants = noun == "item" and any(speaks_of(name, "variant") for name in table.names)
    merged, are_copies = replace(table, columns=table.columns.take(first)), True
    for name in (name for name in table.names if name != key):
        text = _comparable(table.column(name))
        compared = text.fill_null("")
        if not (differs := pc.not_equal(compared, compared.take(first[group]))).true_count:
            continue
        are_copies, filled = False, np.flatnonzero(text.is_valid())
        source = first.copy()
        source[group[filled[::-1]]] = filled[::-1]  # each group's first row with a value
        if has_variants:
            differs = pc.not_equal(text, text.take(source[group])).fill_null(False)
        if not differs.true_count or (has_variants and _is_picture(name)):
            merged = merged.with_column(name, table.column(name).take(source))
        elif has_variants and (speaks_of(name, "variant") or speaks_of(name, "price") or speaks_of(name, "stock")):
            merged = merged.with_column(name, _of_variants(table, name, text, group, first))
        else:
            at = int(np.flatnonzero(differs)[0])
            ours = compared[(source if has_variants else first)[group[at]]].as_py()
            raise InputError(
                f'{table.name} has conflicting rows for {key} "{ids[at]}": its {name} is '
                f'"{ours[:60]}" and "{compared[at].as_py()[:60]}".\n'
                f"Each {noun} needs one row. Merge or drop the repeats, then run again."
            )
    return merged, are_copies


def _of_variants(table: Table, name: str, text: pa.Array, group: Places, first: Places) -> pa.Array:
    """Their whole stock, the least of any other number, or else all their values as a list."""
    if not speaks_of(name, "option") and share_of_numbers(text) == 1:
        numbers = to_numbers(text, table.where(name), table.settings.decimal_mark)
        if speaks_of(name, "stock"):
            return pa.array(np.add.reduceat(np.nan_to_num(numbers), first))
        return pa.array(np.fmin.reduceat(numbers, first), from_pandas=True)
    lists = pa.table({"group": group, "value": text}).group_by("group").aggregate([("value", "distinct")])
    return lists.sort_by("group")["value_distinct"].combine_chunks()


def _is_picture(name: str) -> bool:
    return plain(name).startswith(tuple(SPELLINGS["image"][0]))


def _comparable(values: pa.Array) -> pa.Array:
    if pa.types.is_nested(values.type) or pa.types.is_large_binary(values.type):
        return pa.array([None if value is None else str(value) for value in values.to_pylist()], pa.large_string())
    return as_text(values)
