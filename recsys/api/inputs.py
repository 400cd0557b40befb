"""The ways to name users, items and features, turned into Arrow arrays."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch

from recsys.data.layout import Layout, Values
from recsys.errors import InputError, suggest
from recsys.ingest.columns import Column
from recsys.ingest.ids import id_text, id_type
from recsys.ingest.reading import read_table
from recsys.ingest.roles import ITEM, USER, find_column, id_column
from recsys.ingest.tables import Table
from recsys.model.model import Model
from recsys.pipeline.request import UserBatch, known
from recsys.tensors.ragged import true_at

type Id = str | int
type Ids = Id | Iterable[Id] | os.PathLike[str] | pd.DataFrame | Table


def id_table(model: Model, ids: Ids, role: str) -> Table:
    noun = f"{role.removesuffix('_id')}s"
    if isinstance(ids, os.PathLike | pd.DataFrame | Table):
        return read_table(ids, noun, model.schema.settings)
    values = [ids] if isinstance(ids, str) or not isinstance(ids, Iterable) else ids
    if not isinstance(values, np.ndarray | pd.Series | pd.Index):
        values = list(values)
    try:
        column = pa.array(values, from_pandas=True)
    except UnicodeError as error:
        raise InputError(f"One of the {noun} has an id that is not valid text.") from error
    except (pa.ArrowException, OverflowError):  # integers mixed with text, or beyond 64 bits
        column = pa.array(pd.Series(values, dtype=object).astype("str"))
    return Table(f"the list of {noun}", pa.table({role: column}))


def ids_in(table: Table, role: str) -> tuple[pa.Array, pa.DataType]:
    """A column of ids as text, and the type that it has."""
    key = id_column(table, role)
    text = id_text(column := table.column(key), table.where(key))
    if text.null_count:
        raise InputError(f"In {table.name}, {text.null_count:,} ids are blank. Fill or drop them.")
    return text, column.type


def id_list(model: Model, ids: Ids | None, role: str) -> pa.Array | None:
    """As text. None stays None, and an empty list stays empty."""
    return None if ids is None else ids_in(id_table(model, ids, role), role)[0]


def exclusions(model: Model, items: Ids | None) -> tuple[pa.Array | None, pa.Array | None]:
    """The items, and if the table names users too, whom each is for."""
    if items is None:
        return None, None
    table = id_table(model, items, ITEM)
    key = find_column(table, USER, table.settings.columns.get(USER))
    return ids_in(table, ITEM)[0], id_text(table.column(key), table.where(key)) if key else None


def distinct_ids(table: Table, role: str, usual_type: str) -> tuple[pa.Array, pa.Array]:
    """Every row's id as text, and each id once, in the type in which it is to come back."""
    text, kind = ids_in(table, role)
    ids = pc.unique(text) if len(text) > 1 else text
    return text, ids.cast(id_type(kind) if len(ids) else usual_type)


def distinct_items(model: Model, items: Ids) -> pa.Array:
    return distinct_ids(id_table(model, items, ITEM), ITEM, model.items.ids.type)[1]


def people(model: Model, users: Ids) -> UserBatch:
    """Each user once. If `users` is a table with feature columns, they describe users that the model lacks."""
    table = id_table(model, users, USER)
    text, ids = distinct_ids(table, USER, model.users.ids.type)
    rows = model.users.ids.rows(ids.cast(text.type))
    if len(table.names) == 1 or not len(unknown := true_at(rows < 0)):
        return UserBatch(ids, rows)
    places = pc.index_in(ids.take(unknown.numpy()).cast(text.type), text)
    features = model.schema.users.read(replace(table, columns=table.columns.take(places)))
    return UserBatch(ids, rows, features=features, described=unknown)


def one_person(model: Model, user: Ids | None, features: Mapping[str, Any]) -> UserBatch:
    """A user or a visitor, perhaps with other features than the model holds."""
    person = UserBatch(pa.nulls(1, model.users.ids.type), torch.tensor([-1])) if user is None else people(model, user)
    if len(person) != 1:
        raise InputError(f"A history, a session or features describe one user, but {len(person):,} were given.")
    columns = person.features | named_values(model.schema.users, features, "user feature")
    return UserBatch(person.ids, person.rows, features=columns, described=torch.tensor([0]) if columns else None)


def column_named(layout: Layout, name: str, noun: str) -> Column:
    derived = [Column(feature.name, feature.type) for feature in layout.features.features if feature.name == name]
    if not (column := layout.column(name) or next(iter(derived), None)):
        raise InputError(f'The model has no {noun} "{name[:100]}". {suggest(name[:100], layout.features.names)}')
    return column


def named_values(layout: Layout, given: Mapping[str, Any], noun: str) -> Values:
    """One row of typed columns."""
    return named_rows(layout, [given], noun)


def named_rows(layout: Layout, rows: Sequence[Mapping[str, Any]], noun: str) -> Values:
    """Typed columns, from rows that have the same names."""
    values = {}
    for name, value in rows[0].items():
        column = column_named(layout, name, noun)
        try:
            table = Table(f"the {noun}s", pa.table({name: pa.array([row[name] for row in rows], from_pandas=True)}))
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            raise InputError(f'The {noun} "{name}" cannot be {value!r:.100}.') from error
        values[column.name] = column.read(table, name, strict=True)
    return values


def removed_items(model: Model, to_remove: Ids | None, to_restore: Ids | None) -> tuple[str, ...]:
    """All that are then removed. One that the model does not know yet stays off the lists when it comes."""
    removed = set(model.removed)
    for ids, purpose, apply in (
        (to_restore, "to restore", removed.difference_update),
        (to_remove, "to remove", removed.update),
    ):
        if (text := id_list(model, ids, ITEM)) is not None:
            known(model.items.ids, text, purpose)
            apply(model.items.ids.stored_form(text).to_pylist())
    return tuple(sorted(removed))
