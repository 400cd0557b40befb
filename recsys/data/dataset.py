"""Three tables to one checked data set, with a record of what was understood."""

from dataclasses import dataclass

import pyarrow as pa

from recsys.config import DataConfig, DateOrder
from recsys.data.entities import Items, KeyedTable, Users
from recsys.data.events import read_events
from recsys.data.features import FeatureSet
from recsys.data.grading import Grading
from recsys.data.ids import IdMap, can_hold, id_type
from recsys.data.inference import fit_features
from recsys.data.log import EventLog
from recsys.data.roles import ITEM, USER, check_roles, event_columns, find_column
from recsys.data.tables import Table, TableSource, is_list, read_table
from recsys.errors import InputError, suggest

REPEAT_SHARE = 0.05  # above this, users come back to items
MIN_CATALOGUE_MATCH = 0.05


@dataclass(frozen=True)
class Schema:
    """How the tables were read. Later commands reuse it instead of guessing again."""

    columns: dict[str, str]  # of the events, by role
    title: str | None
    date_order: DateOrder | None
    grading: Grading
    repeats: bool
    item_features: FeatureSet
    user_features: FeatureSet

    @property
    def timed(self) -> bool:
        return "timestamp" in self.columns


@dataclass(frozen=True)
class Findings:
    dropped_rows: dict[str, int]
    unused_columns: dict[str, str]
    repeat_share: float


@dataclass(frozen=True)
class Dataset:
    schema: Schema
    findings: Findings
    users: Users
    items: Items
    log: EventLog


def read_dataset(
    events: TableSource, items: "TableSource | None", users: "TableSource | None", config: DataConfig, seed: int
) -> Dataset:
    check_roles(config.columns)
    table = read_table(events, "events")
    columns = event_columns(table, config.columns)
    item_table = None if items is None else KeyedTable.read(items, ITEM, columns[ITEM])
    user_table = None if users is None else KeyedTable.read(users, USER, columns.get(USER))
    grading = Grading.fit(table, columns, config.event_grades)
    rows = read_events(table, columns, grading, config.date_order)
    if not rows.grade.any():
        raise InputError(f"No event in {table.name} counts as a like: {'; '.join(grading.describe())}.")

    unused = {name: "it has no role in the events" for name in table.names if name not in columns.values()}
    item_features, user_features, title = FeatureSet(), FeatureSet(), None
    item_ids = IdMap.of(rows.item, id_type(table.column(columns[ITEM])))
    user_ids = IdMap.of(rows.user, id_type(table.column(columns.get(USER) or columns["session_id"])))
    if item_table:
        _check_join(table, rows.item, item_table, MIN_CATALOGUE_MATCH)
        item_features, skipped = fit_features(item_table.table, item_table.key, config.item_features, rows.date_order)
        title = _title_column(item_table, config.columns.get("title"))
        unused |= {name: reason for name, reason in skipped.items() if name != title}
    if user_table:
        _check_join(table, rows.user, user_table, 0)
        user_features, skipped = fit_features(user_table.table, user_table.key, config.user_features, rows.date_order)
        unused |= skipped
        user_ids = user_ids.extended(user_table.ids, user_ids.type)
    if not can_hold(user_ids.type, user_ids.text(user_ids.order)):
        user_ids = IdMap(user_ids.keys, user_ids.order, "string")

    all_items = Items.of(item_ids, item_features)
    if item_table:
        all_items = all_items.with_catalogue(item_table, item_features, title)
    log = EventLog.of(user_ids.rows(rows.user), item_ids.rows(rows.item), rows.time, rows.grade, len(user_ids), seed)
    # Viewing an item and then buying it is one decision, so only the strongest events show a habit.
    decisive = log.keep(log.grade > 0.7 * log.grade.max()) if grading.event_types else log
    repeat_share = decisive.repeat_share()
    repeats = repeat_share > REPEAT_SHARE if config.repeats is None else config.repeats
    return Dataset(
        Schema(columns, title, rows.date_order, grading, repeats, item_features, user_features),
        Findings(rows.dropped, unused, repeat_share),
        Users.of(user_ids, user_features, user_table),
        all_items,
        log,
    )


def _title_column(items: KeyedTable, named: str | None) -> str | None:
    table = items.table
    if named and named not in table.names:
        raise InputError(f'{table.name} has no column "{named}" for title. {suggest(named, table.names)}')
    title = None if named == "" else find_column(table, "title", named)
    return None if title is None or is_list(table.column(title)) else title


def _check_join(events: Table, ids: pa.Array, other: KeyedTable, least_share: float) -> None:
    known = IdMap.of(other.ids, "string").rows(ids) >= 0
    if known.float().mean() <= least_share:
        stranger = ids[int(known.byte().argmin())]
        raise InputError(
            f"Only {int(known.sum()):,} of the {len(ids):,} events in {events.name} match "
            f"{other.table.where(other.key)}: "
            f'the events have ids like "{stranger}", and the table has ids like "{other.ids[0]}".\n'
            "Write the ids the same way in both, leading zeros and prefixes included."
        )
