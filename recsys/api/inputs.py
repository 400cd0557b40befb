"""The ways to name users, items and features, turned into Arrow arrays."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch

from recsys.data.features import Feature
from recsys.data.ids import id_text, id_type
from recsys.data.roles import ITEM, USER, id_column
from recsys.data.tables import Table, read_table
from recsys.data.tensors import true_at
from recsys.data.values import strict_numbers
from recsys.errors import InputError, suggest
from recsys.pipeline.engine import People
from recsys.pipeline.model import Model

Id: TypeAlias = str | int
Ids: TypeAlias = "Id | Iterable[Id] | os.PathLike[str] | pd.DataFrame"


def item_ids(model: Model, items: "Ids | None") -> pa.Array | None:
    """As text. None stays None, and an empty list stays empty."""
    if items is None:
        return None
    table = _as_table(items, ITEM)
    return _text(table, id_column(table, ITEM, model.schema.columns[ITEM]))


def everybody(model: Model) -> People:
    rows = torch.arange(len(model.users.ids))
    return People(model.users.ids.ids(rows), rows)


def people(model: Model, users: Ids) -> People:
    """Each user once. If `users` is a table with feature columns, they describe users that the model lacks."""
    table = _as_table(users, USER)
    key = id_column(table, USER, model.schema.columns.get(USER))
    text = _text(table, key)
    ids = pc.unique(text) if len(text) > 1 else text
    rows = model.users.ids.rows(ids)
    names = set(model.schema.user_features.names) & set(table.names)
    given = ids.cast(id_type(table.column(key)) if len(ids) else model.users.ids.type)
    if not names or not len(strangers := true_at(rows < 0)):
        return People(given, rows)
    places = pc.index_in(ids.take(strangers.numpy()), text)
    return People(given, rows, features={name: table.column(name).take(places) for name in names}, described=strangers)


def one_person(model: Model, user: "Ids | None", history: "Ids | None", features: Mapping[str, Any]) -> People:
    """A user or a visitor, with more history or other features than the model holds."""
    person = People(pa.nulls(1, model.users.ids.type), torch.tensor([-1])) if user is None else people(model, user)
    if len(person.rows) != 1:
        raise InputError(f"A history or features describe one user, but {len(person.rows):,} were given.")
    known = {feature.name: feature for feature in model.schema.user_features.features}
    columns = dict(person.features)
    for name, value in features.items():
        if name not in known:
            raise InputError(f'The model has no user feature "{name}". {suggest(name, known)}')
        columns[name] = _feature_value(known[name], value)
    return People(person.ids, person.rows, item_ids(model, history), columns, torch.tensor([0]) if columns else None)


def _feature_value(feature: Feature, value: Any) -> pa.Array:
    column = pa.array([value], from_pandas=True)
    if feature.type == "number":
        strict_numbers(column, f'the feature "{feature.name}"')
    return column


def _as_table(ids: Ids, role: str) -> Table:
    noun = f"{role.removesuffix('_id')}s"
    if isinstance(ids, os.PathLike | pd.DataFrame):
        return read_table(ids, noun)
    values = [ids] if isinstance(ids, str) or not isinstance(ids, Iterable) else ids
    if not isinstance(values, np.ndarray | pd.Series | pd.Index):
        values = list(values)
    try:
        column = pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # integers mixed with text, or beyond 64 bits
        column = pa.array(pd.Series(values, dtype=object).astype("str"))
    return Table(f"the list of {noun}", pa.table({role: column}))


def _text(table: Table, key: str) -> pa.Array:
    text = id_text(table.column(key), table.where(key))
    if text.null_count:
        raise InputError(f"In {table.name}, {text.null_count:,} ids are blank. Fill or drop them.")
    return text
