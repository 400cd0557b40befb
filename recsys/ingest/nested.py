"""Lists in an event: its items become a row each, and its parameters become columns."""

from contextlib import suppress
from dataclasses import replace
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.ingest.columns import Column
from recsys.ingest.json_text import parsed_json
from recsys.ingest.parts import in_one_type, named
from recsys.ingest.roles import ITEM, is_role_name
from recsys.ingest.tables import Table, as_text, check_size, is_list, is_text, leaf, plain, share_matching
from recsys.ingest.vocabulary import SPELLINGS, WORDS, words_of

_OF_AN_ITEM = frozenset.union(*SPELLINGS[ITEM])


def with_named_parameters(table: Table) -> Table:
    """The settings may name an entry of a map, or of GA4's lists of keys and values: event_params.article_id."""
    for wanted in ",".join(table.settings.columns.values()).split(","):
        name, _, key = wanted.strip().rpartition(".")
        if name in table.names and (entries := _keys_and_values(table.column(name))) is not None:
            row, flat = pc.list_parent_indices(entries), pc.list_flatten(entries)
            values, is_wanted = flat.field("value"), pc.equal(flat.field("key"), key)
            values = pc.coalesce(*in_one_type(values.flatten())) if pa.types.is_struct(values.type) else values
            place = pc.index_in(pa.array(np.arange(len(table))), row.filter(is_wanted))
            table = table.with_column(wanted.strip(), values.filter(is_wanted).take(place))
    return table


def _keys_and_values(values: pa.Array) -> pa.Array | None:
    if pa.types.is_map(values.type):
        return values.cast(pa.list_(pa.struct({"key": values.type.key_type, "value": values.type.item_type})))
    is_pairs = is_list(values) and [field.name for field in getattr(values.type.value_type, "fields", [])] == [
        "key",
        "value",
    ]
    return values if is_pairs else None


def with_a_row_per_item(table: Table) -> Table:
    """A list serves the rows that name no item otherwise. Its fields join the columns beside it."""
    chosen = table.settings.columns.get(ITEM, "")
    flat = [name for name in table.names if not is_list(table.columns[name]) and _is_item_column(name, chosen)]
    if any(not table.columns[name].null_count for name in flat):
        return table
    for name in table.names:
        if (lists := _item_lists(table, name, chosen)) is not None:
            check_size(lists, table.where(name))
            lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
            has_item = reduce(np.logical_or, (table.column(other).is_valid() for other in flat if other != name), False)
            if (used := lengths * ~np.asarray(has_item)).any():
                return _exploded(table, name, pc.list_flatten(lists), lengths.cumsum() - lengths, used)
    return table


def _is_item_column(name: str, chosen: str) -> bool:
    return plain(name) == plain(chosen) if chosen else leaf(name) in _OF_AN_ITEM


def _item_lists(table: Table, name: str, chosen: str) -> pa.Array | None:
    is_chosen = bool(chosen) and f"{chosen.lower()}.".startswith(f"{name.lower()}.")
    is_plural, values = leaf(name) in WORDS["items"], table.columns[name]
    is_about_items = is_chosen or is_plural or not words_of(name).isdisjoint(WORDS["item"])
    if is_text(values) and is_about_items:  # a warehouse writes lists as text
        if share_matching(values.drop_null()[:100], r"^\[\s*[{\]]") == 1:
            with suppress(ValueError):
                values = parsed_json(as_text(table.column(name)))
        elif is_plural:
            values = Column(name, "list", separator=None).read(table, name)
    if not is_list(values):
        return None
    if pa.types.is_struct(entry := values.type.value_type):
        fields = {plain(field.name) for field in entry}
        has_items = is_chosen or fields & _OF_AN_ITEM or (is_about_items and "id" in fields)
    else:
        has_items = is_chosen or is_plural or _is_item_column(name, chosen)
    return (values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values) if has_items else None


def _exploded(table: Table, name: str, entries: pa.Array, starts: np.ndarray, lengths: np.ndarray) -> Table:
    counts = np.maximum(lengths, 1)  # an event without items may be a login
    row = np.repeat(np.arange(len(table)), counts)
    place = starts[row] + np.arange(len(row)) - (counts.cumsum() - counts)[row]
    fields = named(replace(table, columns=pa.table({name: entries.take(pa.array(place, mask=lengths[row] == 0))})))
    table = replace(table, columns=table.columns.drop_columns(name).take(row))
    if fields.names == [name]:
        others = [other for other in table.names if leaf(other) in _OF_AN_ITEM][:1]
        values = pc.coalesce(*in_one_type([fields.column(name), *map(table.column, others)]))
        return replace(table.with_column(name, values), roles={**table.roles, ITEM: name})
    aliases, beside = {}, name[: name.rfind(".") + 1]
    for field in fields.names:
        lifted, values = beside + field.removeprefix(f"{name}."), fields.column(field)
        there = table.find(lifted)
        # A line's own id or status is not the event's.
        is_apart = there and is_role_name(there, table.settings) and not _is_of_a_line(there)
        if leaf(field) == "id" or is_apart or (there and pa.types.is_nested(values.type)):
            table = table.with_column(field, values)
        else:
            values = pc.coalesce(*in_one_type([values, table.column(there)])) if there else values
            table, aliases[field] = table.with_column(there or lifted, values), there or lifted
    has_own_name = any(leaf(field) in _OF_AN_ITEM for field in fields.names)
    roles = {} if has_own_name or not (key := table.find(f"{name}.id")) else {ITEM: key}
    return replace(table, aliases=aliases, roles={**table.roles, **roles})


def _is_of_a_line(name: str) -> bool:
    return leaf(name) in _OF_AN_ITEM or any(leaf(name) in group for group in SPELLINGS["weight"])
