"""A model as files. Nothing is pickled, and arrays are mapped rather than read."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, get_type_hints

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from recsys.bundle.parts import NO_PARTS, Parts
from recsys.bundle.writer import Content, Version
from recsys.config import Config
from recsys.data.dataset import Dataset, Findings
from recsys.data.entities import Items, Users
from recsys.data.features import Features
from recsys.data.identity import Logins
from recsys.data.ids import IdMap
from recsys.data.layout import Values
from recsys.data.log import Clock
from recsys.data.schema import Schema
from recsys.data.segments import SegmentedStore
from recsys.data.store import EventStore
from recsys.device import CPU
from recsys.index.item_index import IndexFacts, ItemIndex
from recsys.ingest.ids import IdType
from recsys.model.model import Model
from recsys.model.networks import SHELF_SIGNALS, IdRows, Networks, ShelfNetworks
from recsys.model.plan import SignalPlan
from recsys.model.record import TrainingRecord
from recsys.model.snapshot import Snapshot
from recsys.parsing import parse
from recsys.ranking.inputs import RankerShape
from recsys.ranking.ranker import Ranker
from recsys.retrieval.blend import Blend
from recsys.retrieval.towers import UserTower
from recsys.shelves.copurchases import Copurchases
from recsys.signals.group import TASKS
from recsys.signals.statistics import ItemTables
from recsys.tensors.containers import Tensors, field_names
from recsys.tensors.named import Names


@dataclass(frozen=True)
class _Facts:
    config: Config
    schema: Schema
    findings: Findings
    exports: tuple[str, ...]
    record: TrainingRecord
    clock: Clock
    index: IndexFacts
    plan: SignalPlan
    layouts: dict[str, Names]  # of the saved tables of each signal group and source
    rankers: dict[str, RankerShape]
    id_types: dict[str, IdType]
    journal_place: int
    item_place: int = 0
    removed: tuple[str, ...] = ()
    shelves: tuple[str, ...] = ()  # the names of their networks' signals


def version_of(model: Model, stored: Parts = NO_PARTS) -> Version:
    """What has not changed since it was loaded from `stored` is neither read nor written."""
    data, index = model.data, model.index
    rankers = {name: ranker for name in ("ranker", "click_ranker") if (ranker := getattr(model.networks, name))}
    tables: dict[str, Users | Items] = {"users": model.users, "items": model.items}
    statistics = {_part(type(tables)): tables for tables in model.snapshot.statistics if tables.is_saved}
    facts = _Facts(
        config=model.config,
        schema=model.schema,
        findings=data.findings,
        exports=data.exports,
        record=model.record,
        clock=model.clock,
        index=index.facts,
        plan=model.networks.plan,
        layouts={part: counted.layout(model.schema) for part, counted in statistics.items()},
        rankers={name: ranker.shape for name, ranker in rankers.items()},
        id_types={name: table.ids.type for name, table in tables.items()},
        journal_place=model.journal_place,
        item_place=model.item_place,
        removed=model.removed,
        shelves=SHELF_SIGNALS if model.networks.shelves else (),
    )
    arrays: dict[str, Any] = {
        "items.in_catalogue": model.items.in_catalogue,
        "items.vectors": index.vectors,
        "items.listed": model.items.listed,
    }
    for name, table in tables.items():
        arrays |= {f"{name}.keys": table.ids.keys, f"{name}.order": table.ids.order, f"{name}.long": table.ids.long}
        arrays |= _flatten(f"{name}.features", table.features)
    arrays |= _flatten("events", data.events.base)
    if len(data.events.users) or len(data.events.changed):
        arrays |= _flatten("changed_events", data.events.changed) | {"changed_events.users": data.events.users}
    for part, counted in statistics.items():
        arrays |= _flatten(part, counted)
    arrays |= _flatten("id_rows", model.networks.id_rows) | {"users.trained_lengths": model.trained_lengths}
    arrays |= _flatten("logins", data.logins) | {"users.session": model.users.session}
    networks = {"user_tower": model.networks.user_tower, "blend": model.networks.blend, **rankers}
    networks |= vars(model.networks.shelves) if model.networks.shelves else {}
    weights = {name: network.state_dict() for name, network in networks.items()} | {"item_tower": model.item_tower}

    files: dict[str, Content | Path] = {}
    for name, array in arrays.items():
        files |= stored.files_for(name, array.numpy() if isinstance(array, Tensor) else array)
    for name, tensors in weights.items():
        files |= stored.files_for_weights(name, tensors)
    files["items.arrow"], files["index.faiss"] = _table_content(model.items.attributes), [index.serialised.data]
    return asdict(facts), files


def model_of(saved_facts: object, files: Parts) -> Model:
    facts = parse(_Facts, saved_facts)
    config, schema = facts.config, facts.schema

    def ids(name: str) -> IdMap:
        keys, order, long = (files.array(f"{name}.{part}") for part in ("keys", "order", "long"))
        return IdMap(keys, order, long, facts.id_types[name])

    def trained[Network: torch.nn.Module](name: str, network: Network) -> Network:
        network.load_state_dict(files.weights(name))
        return network.eval().requires_grad_(False)

    def ranker(name: str) -> Ranker | None:
        if (shape := facts.rankers.get(name)) is None:
            return None
        widths = (shape.user_signals, shape.pair_signals, shape.vector_width, shape.field_width or 0)
        has_rows = 0 < shape.n_ids <= len(vectors) + 1 and 0 <= shape.n_user_ids <= len(users.ids) + 1
        if not has_rows or not all(0 <= width < 10_000 for width in widths):
            raise ValueError("its ranker is larger than its files")
        return trained(name, Ranker(schema.item_features, schema.query_features, shape, config.ranker))

    table = pa.ipc.open_file(pa.py_buffer(files.content("items.arrow"))).read_all()
    attributes = {name: column.chunk(0) for name, column in zip(table.column_names, table.columns, strict=True)}
    in_catalogue, vectors, listed = (
        torch.from_numpy(files.array(f"items.{name}")) for name in ("in_catalogue", "vectors", "listed")
    )
    users = Users(
        ids("users"), _gather(Features, files, "users.features"), torch.from_numpy(files.array("users.session"))
    )
    items = Items(ids("items"), _gather(Features, files, "items.features"), in_catalogue, attributes, listed)
    data = Dataset(
        schema,
        facts.findings,
        users,
        items,
        _segments(files, len(users.ids)),
        _gather(Logins, files, "logins"),
        facts.exports,
    )
    kinds, shelves = facts.plan.tables(*TASKS), None
    if facts.shelves == SHELF_SIGNALS:
        shelves = ShelfNetworks(
            **{name: trained(name, blank) for name, blank in vars(ShelfNetworks.untrained()).items()}
        )
        kinds.append(Copurchases)
    saved = [kind for kind in kinds if kind.is_saved and facts.layouts.get(_part(kind)) == kind.layout(schema)]
    counted = [_gather(kind, files, _part(kind)) for kind in saved]
    with torch.random.fork_rng(devices=[]):  # building a network must not move the caller's random numbers
        networks = Networks(
            plan=facts.plan,
            user_tower=trained("user_tower", UserTower(schema, config.tower)),
            index=ItemIndex(vectors, facts.index, config.index, files.content("index.faiss")),
            blend=trained("blend", Blend(facts.plan.lists.blend)),
            id_rows=_gather(IdRows, files, "id_rows"),
            ranker=ranker("ranker"),
            click_ranker=ranker("click_ranker"),
            shelves=shelves,
        )
    return Model(
        config=config,
        snapshot=Snapshot.of(data, facts.clock, kinds, config.seed, CPU, counted),
        networks=networks,
        item_tower=files.weights("item_tower"),
        record=facts.record,
        trained_lengths=torch.from_numpy(files.array("users.trained_lengths")),
        journal_place=facts.journal_place,
        item_place=facts.item_place,
        removed=facts.removed,
    )


def _segments(files: Parts, n_users: int) -> SegmentedStore:
    base = _gather(EventStore, files, "events")
    if "changed_events.users.npy" not in files.paths:
        return SegmentedStore.of(base).padded(n_users)
    users = torch.from_numpy(files.array("changed_events.users"))
    return SegmentedStore(base, users, _gather(EventStore, files, "changed_events"), n_users)


def _part(kind: type[ItemTables]) -> str:
    return f"{kind.section}.{kind.name}"


def _flatten(prefix: str, group: Tensors) -> dict[str, Tensor]:
    flat: dict[str, Tensor] = {}
    for field_name in field_names(type(group)):
        name, value = f"{prefix}.{field_name}", getattr(group, field_name)
        flat |= _flatten(name, value) if isinstance(value, Tensors) else {name: value}
    return flat


def _gather[Group: Tensors](kind: type[Group], files: Parts, prefix: str) -> Group:
    hints = get_type_hints(kind)
    parts = (
        torch.from_numpy(files.array(f"{prefix}.{name}"))
        if hints[name] is Tensor
        else _gather(hints[name], files, f"{prefix}.{name}")
        for name in field_names(kind)
    )
    return kind(*parts)


def _table_content(columns: Values) -> Content:
    # `take` drops hidden bytes, which would change the checksum.
    batch = pa.record_batch({name: columns[name].take(np.arange(len(columns[name]))) for name in sorted(columns)})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, batch.schema) as file:
        file.write_batch(batch)
    return [memoryview(sink.getvalue())]
