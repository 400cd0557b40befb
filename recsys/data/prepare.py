"""Three tables to one checked data set."""

from dataclasses import dataclass, replace
from typing import Self

import pyarrow.compute as pc
from torch import Tensor

from recsys.config import DataConfig
from recsys.data.availability import find_launch_column, first_times
from recsys.data.context import CLOCK_FEATURES, encode_context, taste_follows_the_clock
from recsys.data.dataset import Dataset, Findings
from recsys.data.dating import latest_time
from recsys.data.earlier import has_catalogue_for, has_users_for, kept_items, kept_users, with_id_types
from recsys.data.entities import Users
from recsys.data.erasures import Erasures
from recsys.data.features import FeatureSet
from recsys.data.identity import Logins, identify
from recsys.data.ids import IdMap
from recsys.data.layout import Layout, Remarks, Values
from recsys.data.log import EventLog
from recsys.data.order_lines import LineHistory, OrderLines
from recsys.data.positions import position_column
from recsys.data.schema import Schema
from recsys.data.segments import SegmentedStore
from recsys.data.shards import user_sample
from recsys.data.standing import standing_events
from recsys.data.store import EventStore
from recsys.data.stored_events import EventRows
from recsys.data.tables import described_items, described_users, parent_column
from recsys.data.turnover import Turnover, measure_turnover
from recsys.errors import InputError, note
from recsys.ingest.damaged_values import without_damaged_rows
from recsys.ingest.doubts import ask_about_columns
from recsys.ingest.events import Events, read_events
from recsys.ingest.grading import Grading, note_unrecognised
from recsys.ingest.ids import id_type
from recsys.ingest.keyed import KeyedTable
from recsys.ingest.kinds import FINAL, GOAL, has_bit
from recsys.ingest.order_lines import column_owners
from recsys.ingest.placeholders import refuse_placeholders
from recsys.ingest.reading import TableSource, read_table
from recsys.ingest.roles import ITEM, TIME, USER, check_roles, context_columns, event_columns
from recsys.ingest.tables import Table
from recsys.ingest.vocabulary import is_personal
from recsys.tensors.spill import release_memory

REPEAT_SHARE = 0.05  # above this, users come back to items


@dataclass(frozen=True)
class Sources:
    events: Table
    items: KeyedTable | None
    users: KeyedTable | None

    @classmethod
    def read(
        cls, events: TableSource, items: TableSource | None, users: TableSource | None, settings: DataConfig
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
    events: TableSource, items: TableSource | None, users: TableSource | None, config: DataConfig, seed: int
) -> Dataset:
    return prepare(Sources.read(events, items, users, config), seed)


def prepare(sources: Sources, seed: int, earlier: Dataset | None = None, erasures: Erasures | None = None) -> Dataset:
    """`earlier` is that of the model to be replaced. Its types of id stay, and so do its tables if none is given."""
    erasures = erasures or Erasures.none()
    table, config = sources.events, sources.events.settings
    columns, named_context = event_columns(table), context_columns(table)
    table = without_damaged_rows(table, columns)
    grading = Grading.fit(table, columns)
    events = erasures.from_events(read_events(table, columns, grading))
    _check_events(events, columns, grading, sources)
    nobody = IdMap.empty(id_type(table.columns[columns.get(USER) or columns["session_id"]].type))
    active, user, logins = identify(events, Users.of(nobody, FeatureSet()), FeatureSet(), Logins.none())
    release_memory()
    user_ids = active.ids
    item_ids = IdMap.of(events.item, id_type(table.columns[columns[ITEM]].type))
    item = item_ids.rows(events.item)
    sources = replace(sources, users=sources.users and erasures.from_users(sources.users, user_ids))
    items_of = earlier if earlier and not sources.items and has_catalogue_for(earlier, item_ids, item) else None
    users_of = earlier if earlier and not sources.users and has_users_for(earlier, user_ids) else None
    has_table = {ITEM: bool(sources.items or items_of), USER: bool(sources.users or users_of)}
    position = position_column(events, columns, named_context, user, item)
    named_context += [position] if position else []
    context_layout, values, context_remarks = _context(events, named_context, position, columns, user, item)
    rows = EventRows.of(events, user, item, encode_context(context_layout.features, values, events.time, len(events)))
    store = EventStore.of(rows, events.clicked, len(user_ids), seed)

    spare = [name for name in table.names if name not in columns.values() and name not in named_context]
    owners = {name: role for name, role in _owners(events, columns, spare, user, item).items() if not has_table[role]}
    lines = {
        role: OrderLines.of(events, [name for name in owners if owners[name] == role], role, rows)
        for role in sorted(set(owners.values()))
    }
    keys = {role: name for role, name in columns.items() if role in (USER, ITEM)}
    settings = replace(config, date_order=events.date_order, columns=config.columns | keys)
    item_table = lines[ITEM].latest(item_ids) if ITEM in lines else sources.items
    user_table = lines[USER].latest(user_ids) if USER in lines else sources.users
    item_layout, items, display, item_remarks = (
        kept_items(item_ids, items_of) if items_of else described_items(item_ids, item, item_table, events, settings)
    )
    user_layout, users, described, user_remarks = (
        kept_users(user_ids, users_of) if users_of else described_users(user_ids, user, user_table, events, settings)
    )
    users = replace(users, session=active.grown(users.ids, FeatureSet()).session)
    items, users = with_id_types(items, users, has_table[ITEM], earlier)
    launch_column, timed, dropped = None, events.time is not None, dict(events.dropped)
    exports = () if timed else (events.digest(),)
    if has_table[ITEM] and events.time is not None:
        first, span = first_times(item, events.time, len(items)), (int(events.time.min()), latest_time(events.time))
        launch_column = find_launch_column(item_layout, items, first, span)

    del events, rows, user, item
    release_memory()
    sample = user_sample(store, config.sample_events)
    log = standing_events(sample.interactions.log)
    repeat_share = log.goal_events().final_events().repeat_share()
    is_weaker = (log.grade > 0) & ~(has_bit(log.code, GOAL) & has_bit(log.code, FINAL))
    note_unrecognised(grading, Grading(), config)
    schema = Schema(
        settings=settings,
        columns=columns,
        grading=grading,
        repeats=repeat_share > REPEAT_SHARE if config.repeats is None else config.repeats,
        seen="auto" if config.repeats is None else "show" if config.repeats else "hide",
        has_funnel=bool(is_weaker.any()) or (len(store.unclicked.log) > 0 and "label" not in columns),
        items=item_layout,
        users=user_layout,
        context=context_layout,
        display=display,
        order_lines=owners,
        has_catalogue=has_table[ITEM],
        launch_column=launch_column,
        turnover=_turnover(log, len(store) / len(sample)) if timed else None,
        position_column=position if position in context_layout.features.names else None,
        parent_column=items_of.schema.parent_column if items_of else parent_column(item_table, settings),
    )
    unused = {name: "it has no role in the events" for name in spare if name not in owners}
    odd: dict[str, str] = {}
    for remarks in (item_remarks, user_remarks, context_remarks):
        unused, odd = unused | remarks.unused, odd | remarks.odd_values
    for keyed in (sources.items, sources.users):
        dropped |= keyed.dropped if keyed else {}
    unused = {name: reason for name, reason in unused.items() if name not in display.values()}
    return Dataset(
        schema=schema,
        findings=Findings(dropped, unused, odd, repeat_share, described if has_table[USER] else None),
        users=users,
        logins=logins.stored(schema.timed),
        items=items,
        events=SegmentedStore.of(store.padded(len(users.ids))),
        exports=exports,
        line_history=LineHistory.from_nothing(schema, tuple(lines.values())) if lines else None,
    )


def _owners(events: Events, columns: dict[str, str], spare: list[str], user: Tensor, item: Tensor) -> dict[str, str]:
    """ITEM or USER, for each spare column that describes one."""
    judged = spare + [name for role, name in columns.items() if role == "rating"]
    owners = column_owners(events, judged, user, item) if judged else {}
    ask_about_columns(events.table, columns, spare, owners)
    return {
        name: role for name, (role, _) in owners.items() if name in spare and not (role == USER and is_personal(name))
    }


def _turnover(sample: EventLog, scale: float) -> Turnover | None:
    """The log is `scale` times as long as the sample."""
    goals = sample.goal_events()
    turnover = measure_turnover(goals.keep(goals.time <= latest_time(goals.time)))
    return turnover and replace(turnover, events=round(turnover.events * scale))


def _check_events(events: Events, columns: dict[str, str], grading: Grading, sources: Sources) -> None:
    name = events.table.name
    if events.time is None and not events.table.is_ordered:
        note(f"{name} has no {TIME} and keeps no order, so nothing says which of a user's events came first.")
    if not len(events):
        raise InputError(f"No row of {name} has an {ITEM}. Check the columns, or set them with --column.")
    if events.user.null_count == len(events):
        raise InputError(f"No event in {name} has a {USER}. Name the column of users with --column {USER}=NAME.")
    if "label" in columns and not events.clicked.any():
        raise InputError(f"No event in {name} has a label above 0, so there are no clicks to learn from.")
    if not events.grade[events.clicked & events.by_someone].any():
        raise InputError(f"No event in {name} counts as a like: {'; '.join(grading.describe())}.")
    if not has_bit(events.code, GOAL)[events.clicked & events.by_someone].any():
        raise InputError(f"No user's event in {name} is of the goal: {grading.goal}. Choose another with --goal.")
    # A user table often has a row for "guest", so only the catalogue vouches for an id.
    listed = sources.items
    refuse_placeholders(
        events, columns, lambda role, id: bool(role == ITEM and listed and pc.is_in(id, listed.ids).true_count)
    )


def _context(
    events: Events, named: list[str], position: str | None, columns: dict[str, str], user: Tensor, item: Tensor
) -> tuple[Layout, Values, Remarks]:
    table = events.table
    layout, values, remarks = Layout.fit(
        table, [name for name in named if name != columns.get(TIME)], table.settings.context_features
    )
    layout, liked = layout.features_only(), events.clicked & (user >= 0)
    if events.time is not None and (columns[TIME] in named or taste_follows_the_clock(user, item, events.time, liked)):
        clock = tuple(feature for feature in CLOCK_FEATURES if not layout.column(feature.name))
        layout = replace(layout, features=FeatureSet(layout.features.features + clock))
    position_last = sorted(layout.features.features, key=lambda feature: feature.name == position)
    return replace(layout, features=FeatureSet(tuple(position_last))), values, remarks
