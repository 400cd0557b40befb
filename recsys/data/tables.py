"""The item table and the user table, joined to the ids of the events."""

from collections.abc import Mapping
from dataclasses import replace

import pyarrow.compute as pc
from torch import Tensor

from recsys.config import DataConfig, FeatureType
from recsys.data.availability import first_times, hindsight_columns
from recsys.data.entities import Items, Users
from recsys.data.features import FeatureSet
from recsys.data.ids import IdMap
from recsys.data.layout import Layout, Remarks, Values
from recsys.errors import InputError
from recsys.ingest import text_model
from recsys.ingest.events import Events
from recsys.ingest.keyed import KeyedTable
from recsys.ingest.roles import DISPLAY_ROLES, PARENT, find_column, named_column
from recsys.ingest.tables import Table, as_text, is_list, plain, share_matching
from recsys.ingest.vocabulary import is_personal

MIN_CATALOGUE_MATCH = 0.05


def _fit_layout(
    keyed: KeyedTable, chosen: Mapping[str, FeatureType], first: Tensor | None, text_model: str | None = None
) -> tuple[Layout, Values, Remarks]:
    """`first` is the time of the first event of each of the table's rows."""
    layout, values, remarks = Layout.fit(keyed.table, keyed.other_columns, chosen, text_model)
    if first is None:
        return layout, values, remarks
    hindsight = [name for name in hindsight_columns(layout, values, first) if plain(name) not in map(plain, chosen)]
    unused = dict.fromkeys(hindsight, "it changes after the events, so it would give them away")
    return layout.without_features(hindsight), values, replace(remarks, unused=remarks.unused | unused)


def _first_events(ids: IdMap, key: Tensor, keyed: KeyedTable, events: Events) -> Tensor | None:
    return None if events.time is None else first_times(key, events.time, len(ids))[ids.rows(keyed.ids)]


def described_items(
    ids: IdMap, item: Tensor, keyed: KeyedTable | None, events: Events, settings: DataConfig
) -> tuple[Layout, Items, dict[str, str], Remarks]:
    if keyed is None:
        return Layout(), Items.of(ids, FeatureSet(), in_catalogue=True), {}, Remarks()
    keyed = replace(keyed, table=replace(keyed.table, settings=settings))
    _check_join(events.table, ids, item, keyed, MIN_CATALOGUE_MATCH)
    display = {role: name for role in DISPLAY_ROLES if (name := _display_column(keyed.table, role))}
    chosen: dict[str, FeatureType] = {name: "ignore" for role, name in display.items() if role == "image"}
    if parent := parent_column(keyed, settings):
        chosen[parent] = "category"  # whatever its values look like
    chosen |= settings.item_features
    if settings.text_model:
        text_model.allow(settings.text_model)
    ids = replace(ids.extended(keyed.ids), type=keyed.id_type)
    layout, values, remarks = _fit_layout(keyed, chosen, _first_events(ids, item, keyed, events), settings.text_model)
    items = Items.of(ids, layout.features, in_catalogue=False)
    items = items.described(keyed.ids, values, layout).listing(items.ids.rows(keyed.ids))
    shown = {column.name for column in layout.columns if column.type in ("text", "category")}
    return layout, items, {role: name for role, name in display.items() if name in shown}, remarks


def described_users(
    ids: IdMap, user: Tensor, keyed: KeyedTable | None, events: Events, settings: DataConfig
) -> tuple[Layout, Users, int, Remarks]:
    if keyed is None:
        return Layout(), Users.of(ids, FeatureSet()), 0, Remarks()
    described = _check_join(events.table, ids, user[user >= 0], keyed, 0)
    keyed = replace(keyed, table=replace(keyed.table, settings=settings))
    ids = ids.extended(keyed.ids)
    personal = [name for name in keyed.other_columns if is_personal(name) and name not in settings.user_features]
    keyed = replace(keyed, table=replace(keyed.table, columns=keyed.table.columns.drop_columns(personal)))
    layout, values, remarks = _fit_layout(keyed, settings.user_features, _first_events(ids, user, keyed, events))
    remarks = replace(remarks, unused=remarks.unused | dict.fromkeys(personal, "names and addresses are never stored"))
    users = Users.of(ids, layout.features).described(keyed.ids, values, layout.features)
    return layout.features_only(), users, described, remarks


def parent_column(keyed: KeyedTable | None, settings: DataConfig) -> str | None:
    if keyed is None or (named := settings.columns.get(PARENT)) == "":
        return None
    return named_column(keyed.table, PARENT, named) if named else find_column(keyed.table, PARENT)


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
