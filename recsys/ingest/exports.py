"""The exports that recsys knows by their columns. They are listed in `vocabulary.toml`."""

import re
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.ingest.kinds import Action
from recsys.ingest.parts import in_one_type
from recsys.ingest.roles import ITEM, PARENT, TIME, find_column
from recsys.ingest.tables import Table, as_text, is_text, plain, share_matching, without
from recsys.ingest.vocabulary import SPELLINGS, VOCABULARY, action_named

_TYPED_NAME = re.compile(r"(.+):(token|float)(_seq)?")
_DAY, _CLOCK = r"^[^:]+$", r"^\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[AaPp][Mm])?$"


@dataclass(frozen=True)
class Export:
    """Each text that names columns is a regular expression."""

    name: str
    table: str  # "events" or "items"
    marks: list[str]  # it has a column for each
    roles: dict[str, list[str]] = field(default_factory=dict)  # the first of these that has any value
    merged: dict[str, list[str]] = field(default_factory=dict)  # likewise, but row by row
    unused: str = ""  # its columns that say nothing of an item or a taste; spaces in it are ignored
    blanks: list[str] = field(default_factory=list)  # what it writes for no value
    same_within: str = ""  # rows with one value here are an order or a product, of which only the first says all
    per_row: str = ""  # the columns to which that does not apply
    cancelled_if: str = ""  # a row with a value here is cancelled, whatever its status
    rated_by: str = ""  # the rating, on rows whose type is one
    leave_out: dict[str, list[str]] = field(default_factory=dict)  # rows with such a value

    def applied(self, table: Table) -> Table:
        for name in table.names if self.blanks else ():
            if is_text(values := table.columns[name]):
                table = table.with_column(name, pc.if_else(pc.is_in(values, pa.array(self.blanks)), None, values))
        for key in _columns(table, self.same_within)[:1]:
            table = _filled_within(table, key, set(_columns(table, self.per_row)))
        table = self._with_roles(table)
        for pattern, words in self.leave_out.items():
            for name in _columns(table, pattern):
                unwanted = pc.is_in(pc.utf8_lower(as_text(table.column(name))), pa.array(words))
                table = table.dropping(unwanted, " or ".join(words))
        if (
            types := find_column(table, "event_type", table.settings.columns.get("event_type"))
        ) and self.table == "events":
            table = self._with_ratings(self._with_cancellations(table, types), types)
        return replace(self._without_unused(table), form="; ".join(filter(None, (table.form, f"from {self.name}"))))

    def _with_roles(self, table: Table) -> Table:
        roles = dict(table.roles)
        for role, patterns in self.roles.items():
            names = [name for pattern in patterns for name in _columns(table, pattern)]
            filled = [name for name in names if table.columns[name].null_count < len(table)]
            roles |= {role: filled[0]} if filled else {}
        for role, patterns in self.merged.items():
            if names := [name for pattern in patterns for name in _columns(table, pattern)]:
                table = table.with_column(role, pc.coalesce(*in_one_type(list(map(table.column, names)))))
                roles[role] = role
        if PARENT in roles and roles[PARENT] == roles.get(ITEM):
            roles[PARENT] = ""
        return replace(table, roles=roles)

    def _with_cancellations(self, table: Table, types: str) -> Table:
        for name in _columns(table, self.cancelled_if):
            is_cancelled = as_text(table.column(name)).is_valid()
            table = table.with_column(types, pc.if_else(is_cancelled, "cancelled", as_text(table.column(types))))
        return table

    def _with_ratings(self, table: Table, types: str) -> Table:
        names, chosen = _columns(table, self.rated_by), table.settings.columns.get("rating", "rating")
        if not names or chosen != "rating" or table.find("rating") not in (None, names[0]):
            return table
        kinds = as_text(table.column(types))
        rated = [name for name in pc.unique(kinds).drop_null().to_pylist() if action_named(name) is Action.GOOD_RATING]
        is_other = pc.invert(pc.is_in(kinds, pa.array(rated, kinds.type)))
        if not rated and names[0] != "rating":
            return table
        rest = replace(table, columns=table.columns.drop_columns(names[0]))
        return rest.with_column("rating", without(table.column(names[0]), is_other))

    def _without_unused(self, table: Table) -> Table:
        settings = table.settings
        chosen = [*",".join(settings.columns.values()).split(","), *settings.item_features, *settings.user_features]
        wanted = {*table.roles.values(), "rating", *map(table.find, chosen)}
        unused = [name for name in _columns(table, self.unused, re.VERBOSE) if name not in wanted]
        return replace(table, columns=table.columns.drop_columns(unused))


EXPORTS = [Export(**entry) for entry in VOCABULARY["exports"]]


def as_exported(table: Table, purpose: str) -> Table:
    """With what its kind of export says of it."""
    for export in EXPORTS:
        if export.table == purpose and all(_columns(table, mark) for mark in export.marks):
            return export.applied(table)
    return _with_clock_times(_with_each_lines_status(table)) if purpose == "events" else table


def without_types_in_names(table: Table) -> Table:
    """RecBole's header is name:type, and the entries of its sequences have spaces between them."""
    matches = [match for name in table.names if (match := _TYPED_NAME.fullmatch(name))]
    if len(matches) < max(len(table.names), 1):
        return table
    columns = {}
    for match in matches:
        values, is_title = table.column(match[0]), any(plain(match[1]) in group for group in SPELLINGS["title"])
        if match[3] and not is_title:
            values = pc.utf8_split_whitespace(as_text(values))
        columns[match[1]] = values.cast(pa.large_list(pa.float32())) if match[3] and match[2] == "float" else values
    return replace(table, columns=pa.table(columns))


def _columns(table: Table, pattern: str, flags: int = 0) -> list[str]:
    return [name for name in table.names if re.fullmatch(pattern, name, re.IGNORECASE | flags)]


def _filled_within(table: Table, key: str, per_row: set[str]) -> Table:
    group = pc.dictionary_encode(table.column(key)).indices.fill_null(-1).to_numpy()
    _, firsts, place = np.unique(group, return_index=True, return_inverse=True)
    first = np.where(group < 0, np.arange(len(group)), firsts[place])
    for name in set(table.names) - per_row:
        if (values := table.column(name)).null_count:
            table = table.with_column(name, pc.coalesce(values, values.take(first)))
    return table


def _with_each_lines_status(table: Table) -> Table:
    """An order's status may stand on its first line alone, and a blank would be a purchase."""
    statuses = {name for name in table.names if plain(name).endswith("status") and table.columns[name].null_count}
    order = find_column(table, "order_id", table.settings.columns.get("order_id")) if statuses else None
    return _filled_within(table, order, set(table.names) - statuses) if order else table


def _with_clock_times(table: Table) -> Table:
    """A time of day that has a column of its own joins the date."""
    clock, days = table.find("time"), [name for name in table.names if plain(name) in SPELLINGS[TIME][2]]
    if not clock or len(days) != 1 or any(pa.types.is_nested(table.columns[name].type) for name in (clock, *days)):
        return table
    day, time = as_text(table.column(days[0])), as_text(table.column(clock))
    day = pc.replace_substring_regex(day, r" 00:00:00(\.0+)?$", "")  # as a sheet has a date
    if share_matching(time, _CLOCK) < 1 or share_matching(day, _DAY) < 1 or share_matching(day, r"^\d+$"):
        return table
    both = pc.binary_join_element_wise(day, time.fill_null("00:00:00"), pa.scalar(" ", day.type))
    return replace(table, columns=table.with_column(days[0], both).columns.drop_columns(clock))
