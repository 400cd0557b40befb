"""Three tables to one checked data set."""

from dataclasses import dataclass, replace
from typing import Self

import pyarrow.compute as pc
from torch import Tensor

from recsys.config import DataConfig, FeatureType
from recsys.data import order_lines
from recsys.data.context import CLOCK_FEATURES, encode_context, taste_follows_the_clock
from recsys.data.dataset import Dataset, Findings
from recsys.data.entities import Items, Users
from recsys.data.features import FeatureSet
from recsys.data.ids import IdMap
from recsys.data.layout import Layout, Remarks, Values
from recsys.data.schema import Schema
from recsys.data.store import EventRows, EventStore
from recsys.errors import InputError
from recsys.ingest import text_model
from recsys.ingest.events import Events, read_events
from recsys.ingest.files import TableSource, read_table
from recsys.ingest.grading import Grading
from recsys.ingest.ids import id_type
from recsys.ingest.keyed import KeyedTable
from recsys.ingest.placeholders import refuse_placeholders
from recsys.ingest.roles import (
    DISPLAY_ROLES,
    ITEM,
    TIME,
    USER,
    check_roles,
    context_columns,
    event_columns,
    find_column,
    named_column,
)
from recsys.ingest.tables import Table, as_text, is_list, share_matching

REPEAT_SHARE = 0.05  # above this, users come back to items
MIN_CATALOGUE_MATCH = 0.05


@dataclass(frozen=True)
class Sources:
    events: Table
    items: KeyedTable | None
    users: KeyedTable | None

    @classmethod
    def read(
        cls, events: TableSource, items: "TableSource | None", users: "TableSource | None", settings: DataConfig
    ) -> Self:
        check_roles(settings.columns)
        table = read_table(events, "events", settings)
        keys = {role: name for role, name in event_columns(table).items() if role in (USER, ITEM)}
        settings = replace(settings, columns=settings.columns | keys)
        item_table = None if items is None else KeyedTable.read(items, ITEM, settings)
        return cls(table, item_table, None if users is None else KeyedTable.read(users, USER, settings))

    @property
    def tables(self) -> list[Table]:
        return [self.events, *(keyed.table for keyed in (self.items, self.users) if keyed)]


def read_dataset(
    events: TableSource, items: "TableSource | None", users: "TableSource | None", config: DataConfig, seed: int
) -> Dataset:
    return prepare(Sources.read(events, items, users, config), seed)


def prepare(sources: Sources, seed: int) -> Dataset:
    table, config = sources.events, sources.events.settings
    columns, named_context = event_columns(table), context_columns(table)
    grading = Grading.fit(table, columns, config.event_grades)
    events = read_events(table, columns, grading)
    _check_events(events, columns, grading, sources)
    user_ids = IdMap.of(events.user, id_type(table.columns[columns.get(USER) or columns["session_id"]].type))
    item_ids = IdMap.of(events.item, id_type(table.columns[columns[ITEM]].type))
    user, item = user_ids.rows(events.user), item_ids.rows(events.item)

    spare = [name for name in table.names if name not in columns.values() and name not in named_context]
    owners = order_lines.owners(events, spare, user, item) if spare else {}
    owners = {name: role for name, role in owners.items() if not (sources.items if role == ITEM else sources.users)}
    item_table = sources.items or _from_lines(events, item_ids, item, owners, ITEM)
    user_table = sources.users or _from_lines(events, user_ids, user, owners, USER)
    keys = {role: name for role, name in columns.items() if role in (USER, ITEM)}
    settings = replace(config, date_order=events.date_order, columns=config.columns | keys)
    item_layout, items, display, item_remarks = _items(item_ids, item, item_table, table, settings)
    user_layout, users, described, user_remarks = _users(user_ids, user, user_table, table, settings)
    context_layout, values, context_remarks = _context(events, named_context, columns, user, item)

    context = encode_context(context_layout.features, values, events.time, len(events))
    store = EventStore.of(
        EventRows.of(events, user, item, context), events.clicked, len(users.ids), TIME in columns, seed
    )
    # Viewing an item and then buying it is one decision, so only the strongest events show a habit.
    log = store.interactions.log
    repeat_share = (log.keep(log.grade > 0.7 * log.grade.max()) if grading.event_types else log).repeat_share()
    schema = Schema(
        settings,
        columns,
        grading,
        repeat_share > REPEAT_SHARE if config.repeats is None else config.repeats,
        item_layout,
        user_layout,
        context_layout,
        display,
        owners,
        sources.items is not None,
    )
    unused = {name: "it has no role in the events" for name in spare if name not in owners}
    dropped = dict(events.dropped)
    odd: dict[str, str] = {}
    for remarks in (item_remarks, user_remarks, context_remarks):
        unused, odd = unused | remarks.unused, odd | remarks.odd_values
    for keyed in (sources.items, sources.users):
        dropped |= keyed.dropped if keyed else {}
    unused = {name: reason for name, reason in unused.items() if name not in display.values()}
    findings = Findings(dropped, unused, odd, repeat_share, described if sources.users else None)
    return Dataset(schema, findings, users, items, store, () if schema.timed else (events.digest(),))


def _check_events(events: Events, columns: dict[str, str], grading: Grading, sources: Sources) -> None:
    name = events.table.name
    if events.user.null_count == len(events):
        raise InputError(f"No event in {name} has a {USER}. Name the column of users with --column {USER}=NAME.")
    if not events.clicked.any():
        raise InputError(f"No event in {name} has a label above 0, so there are no clicks to learn from.")
    if not events.grade[events.clicked & events.by_someone].any():
        raise InputError(f"No event in {name} counts as a like: {'; '.join(grading.describe())}.")
    # A user table often has a row for "guest", so only the catalogue vouches for an id.
    listed = sources.items
    refuse_placeholders(
        events, columns, lambda role, id: bool(role == ITEM and listed and pc.is_in(id, listed.ids).true_count)
    )


def _from_lines(events: Events, ids: IdMap, key: Tensor, owners: dict[str, str], role: str) -> KeyedTable | None:
    names = [name for name, owner in owners.items() if owner == role]
    return order_lines.latest_values(events, ids, key, names) if names else None


def _items(
    ids: IdMap, item: Tensor, keyed: KeyedTable | None, events: Table, settings: DataConfig
) -> tuple[Layout, Items, dict[str, str], Remarks]:
    if keyed is None:
        return Layout(), Items.of(ids, FeatureSet(), in_catalogue=True), {}, Remarks()
    table = replace(keyed.table, settings=settings)
    _check_join(events, ids, item, keyed, MIN_CATALOGUE_MATCH)
    display = {role: name for role in DISPLAY_ROLES if (name := _display_column(table, role))}
    chosen: dict[str, FeatureType] = {name: "ignore" for role, name in display.items() if role == "image"}
    chosen |= settings.item_features
    if settings.text_model:
        text_model.allow(settings.text_model)
    layout, values, remarks = Layout.fit(table, keyed.other_columns, chosen, settings.text_model)
    items = Items.of(replace(ids.extended(keyed.ids), type=keyed.id_type), layout.features, in_catalogue=False)
    items = items.described(keyed.ids, values, layout).listing(items.ids.rows(keyed.ids), True)
    shown = {column.name for column in layout.columns if column.type in ("text", "category")}
    return layout, items, {role: name for role, name in display.items() if name in shown}, remarks


def _users(
    ids: IdMap, user: Tensor, keyed: KeyedTable | None, events: Table, settings: DataConfig
) -> tuple[Layout, Users, int, Remarks]:
    if keyed is None:
        return Layout(), Users(ids, FeatureSet().blank(len(ids))), 0, Remarks()
    described = _check_join(events, ids, user[user >= 0], keyed, 0)
    table = replace(keyed.table, settings=settings)
    layout, values, remarks = Layout.fit(table, keyed.other_columns, settings.user_features)
    ids = ids.extended(keyed.ids)
    users = Users(ids, layout.features.blank(len(ids))).described(keyed.ids, values, layout.features)
    return layout.features_only(), users, described, remarks


def _context(
    events: Events, named: list[str], columns: dict[str, str], user: Tensor, item: Tensor
) -> tuple[Layout, Values, Remarks]:
    table = events.table
    layout, values, remarks = Layout.fit(
        table, [name for name in named if name != columns.get(TIME)], table.settings.context_features
    )
    layout, liked = layout.features_only(), events.clicked & (user >= 0)
    if events.time is not None and (
        columns[TIME] in named or taste_follows_the_clock(user[liked], item[liked], events.time[liked])
    ):
        clock = tuple(feature for feature in CLOCK_FEATURES if not layout.column(feature.name))
        layout = replace(layout, features=FeatureSet(layout.features.features + clock))
    return layout, values, remarks


def _display_column(table: Table, role: str) -> str | None:
    if (named := table.settings.columns.get(role)) is not None:
        return named_column(table, role, named) if named else None
    found = find_column(table, role)
    if found is None or is_list(table.column(found)):
        return None
    # A column called "image" may as well hold vectors or a flag.
    return found if role == "title" or share_matching(as_text(table.column(found)), "/") > 0.4 else None


def _check_join(events: Table, ids: IdMap, rows: Tensor, other: KeyedTable, least_share: float) -> int:
    """How many of the events' ids the other table has."""
    listed = (found := ids.rows(other.ids))[found >= 0]
    known = rows.new_zeros(len(ids)).bool().index_fill_(0, listed, True)[rows]
    if known.count_nonzero() <= least_share * len(rows):
        stranger = ids.text(rows[known.byte().argmin()][None])[0]
        raise InputError(
            f"Only {int(known.sum()):,} of the {len(rows):,} events in {events.name} match "
            f"{other.table.where(other.key)}: "
            f'the events have ids like "{stranger}", and the table has ids like "{pc.min(other.ids)}".\n'
            "Write the ids the same way in both, leading zeros and prefixes included."
        )
    return len(listed)
